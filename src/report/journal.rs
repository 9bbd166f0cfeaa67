//! What a process tells `cargo leakhound`: a file with one JSON object on each line.
//!
//! Nothing here goes to the program's own streams, which a test may read or a runner may swallow.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use json_writer::{JSONObjectWriter, JSONWriterValue};

use crate::config;

static HAS_LOST_A_LINE: AtomicBool = AtomicBool::new(false);

/// False if the command has not heard all that this process had to say.
pub fn is_whole() -> bool {
    !HAS_LOST_A_LINE.load(Relaxed)
}

/// `line` ends with a line break.
pub fn add_line(line: io::Result<Vec<u8>>) {
    let Some(start) = config::launch().and_then(|launch| launch.value("journal")) else { return };
    let path = format!("{start}.{}.jsonl", std::process::id());
    let append =
        |line: Vec<u8>| File::options().create(true).append(true).open(path)?.write_all(&line);
    HAS_LOST_A_LINE.fetch_or(line.and_then(append).is_err(), Relaxed);
}

pub fn add(name: &str, value: impl JSONWriterValue) {
    let mut text = String::new();
    let mut object = JSONObjectWriter::new(&mut text);
    object.value(name, value);
    object.end();
    add_line(Ok((text + "\n").into_bytes()));
}
