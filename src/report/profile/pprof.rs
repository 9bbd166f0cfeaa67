//! pprof's format: a gzipped protocol buffer. These are the fields of its schema that we set.

use std::collections::BTreeMap;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;

use super::{NO_STACK, caveat, name, samples};
use crate::config::Options;
use crate::report::Report;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mapping: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(int64, repeated, tag = "13")]
    comment: Vec<i64>,
}

#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    name: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    value: Vec<i64>,
}

/// Its flag keeps pprof from looking for the binary.
#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping_id: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    filename: i64,
}

#[derive(Default)]
struct Builder {
    profile: Profile,
    strings: BTreeMap<String, i64>,
    functions: BTreeMap<(i64, i64), u64>,
    locations: BTreeMap<(u64, u32), u64>,
}

impl Builder {
    fn string(&mut self, text: &str) -> i64 {
        *self.strings.entry(text.to_owned()).or_insert_with(|| {
            self.profile.string_table.push(text.to_owned());
            self.profile.string_table.len() as i64 - 1
        })
    }

    fn location(&mut self, function: &str, file: &str, line: u32) -> u64 {
        let (name, filename) = (self.string(function), self.string(file));
        let function_id = *self.functions.entry((name, filename)).or_insert_with(|| {
            let id = self.profile.function.len() as u64 + 1;
            self.profile.function.push(Function { id, name, filename });
            id
        });
        *self.locations.entry((function_id, line)).or_insert_with(|| {
            let id = self.profile.location.len() as u64 + 1;
            self.profile.location.push(Location {
                id,
                mapping_id: 1,
                line: vec![Line { function_id, line: line.into() }],
            });
            id
        })
    }
}

pub fn write(report: &Report, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let mut builder = Builder::default();
    // The schema wants the empty string first.
    builder.string("");
    builder.profile.mapping.push(Mapping { id: 1, has_functions: true });
    for (name, unit) in [("inuse_objects", "count"), ("inuse_space", "bytes")] {
        let value_type = ValueType { name: builder.string(name), unit: builder.string(unit) };
        builder.profile.sample_type.push(value_type);
    }
    builder.profile.comment =
        Vec::from_iter(caveat(report, options).map(|text| builder.string(&text)));
    for sample in samples(report, options) {
        let frames = sample.frames.into_iter();
        let mut location_id = Vec::from_iter(frames.map(|frame| {
            builder.location(
                &name(frame),
                frame.file().unwrap_or_default(),
                frame.line().unwrap_or(0),
            )
        }));
        if location_id.is_empty() {
            location_id.push(builder.location(NO_STACK, "", 0));
        }
        builder
            .profile
            .sample
            .push(Sample { location_id, value: vec![sample.blocks as i64, sample.bytes as i64] });
    }
    let mut zipped = GzEncoder::new(out, Compression::fast());
    zipped.write_all(&builder.profile.encode_to_vec())?;
    zipped.finish().map(drop)
}
