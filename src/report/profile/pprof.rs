//! pprof's format: a gzipped protocol buffer, of the schema `profile.proto`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use super::{NO_STACK, caveat, name, samples};
use crate::config::Options;
use crate::report::Report;

// The numbers of the fields of `Profile`.
const SAMPLE_TYPE: u64 = 1;
const SAMPLE: u64 = 2;
const MAPPING: u64 = 3;
const LOCATION: u64 = 4;
const FUNCTION: u64 = 5;
const STRING_TABLE: u64 = 6;
const COMMENT: u64 = 13;

/// An encoded message. The schema needs only two kinds of field, which is less than a generator would add to a build.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    /// Each pair is a field's number and its value.
    fn of(fields: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let mut this = Self::default();
        fields.into_iter().for_each(|(field, value)| this.number(field, value));
        this
    }

    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    fn number(&mut self, field: u64, value: u64) {
        self.varint(field << 3);
        self.varint(value);
    }

    fn bytes(&mut self, field: u64, bytes: &[u8]) {
        self.varint(field << 3 | 2);
        self.varint(bytes.len() as u64);
        self.0.extend(bytes);
    }
}

#[derive(Default)]
struct Builder {
    profile: Message,
    strings: BTreeMap<String, u64>,
    functions: BTreeMap<(u64, u64), u64>,
    locations: BTreeMap<(u64, u32), u64>,
}

impl Builder {
    fn string(&mut self, text: &str) -> u64 {
        let place = self.strings.len() as u64;
        *self.strings.entry(text.to_owned()).or_insert_with(|| {
            self.profile.bytes(STRING_TABLE, text.as_bytes());
            place
        })
    }

    fn location(&mut self, function: &str, file: &str, line: u32) -> u64 {
        let (name, file, id) =
            (self.string(function), self.string(file), self.functions.len() as u64 + 1);
        let function = *self.functions.entry((name, file)).or_insert_with(|| {
            self.profile.bytes(FUNCTION, &Message::of([(1, id), (2, name), (4, file)]).0);
            id
        });
        let id = self.locations.len() as u64 + 1;
        *self.locations.entry((function, line)).or_insert_with(|| {
            // Its fields are its id, its mapping's id, and its `Line`.
            let mut location = Message::of([(1, id), (2, 1)]);
            location.bytes(4, &Message::of([(1, function), (2, line.into())]).0);
            self.profile.bytes(LOCATION, &location.0);
            id
        })
    }
}

pub fn write(report: &Report, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let mut builder = Builder::default();
    // The schema wants the empty string first.
    builder.string("");
    // Field 7, `has_functions`, keeps pprof from looking for the binary.
    builder.profile.bytes(MAPPING, &Message::of([(1, 1), (7, 1)]).0);
    for (name, unit) in [("inuse_objects", "count"), ("inuse_space", "bytes")] {
        let value_type = Message::of([(1, builder.string(name)), (2, builder.string(unit))]);
        builder.profile.bytes(SAMPLE_TYPE, &value_type.0);
    }
    if let Some(comment) = caveat(report, options).map(|text| builder.string(&text)) {
        builder.profile.number(COMMENT, comment);
    }
    for sample in samples(report, options) {
        let mut locations = Vec::from_iter(sample.frames.into_iter().map(|frame| {
            builder.location(
                &name(frame),
                frame.file().unwrap_or_default(),
                frame.line().unwrap_or(0),
            )
        }));
        if locations.is_empty() {
            locations.push(builder.location(NO_STACK, "", 0));
        }
        let fields =
            locations.into_iter().map(|id| (1, id)).chain([(2, sample.blocks), (2, sample.bytes)]);
        builder.profile.bytes(SAMPLE, &Message::of(fields).0);
    }
    let mut zipped = GzEncoder::new(out, Compression::fast());
    zipped.write_all(&builder.profile.0)?;
    zipped.finish().map(drop)
}
