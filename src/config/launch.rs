//! The record through which `cargo leakhound` sets this process up, and learns how it ended.
//!
//! It is a mapped file, so a clean exit can be noted with no system call, and with no rights.
//! `record.rs` in the command has its layout.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::sys;

const HEADER: usize = 512;
const STATE: usize = 0;
const HAS_HEAP_ERRORS: usize = 1;
const LEAK_STATUS: usize = 2;
const REASON: usize = 8;

static LAUNCH: OnceLock<Option<Launch>> = OnceLock::new();

pub struct Launch {
    header: &'static [AtomicU8],
    fields: &'static [u8],
}

#[derive(Clone, Copy)]
pub enum State {
    Started,
    Checked,
    Unchecked(&'static str),
    /// Not checked, as the user has chosen.
    Excused(&'static str),
}

/// `None` unless the command has started this process.
pub fn launch() -> Option<&'static Launch> {
    LAUNCH.get()?.as_ref()
}

/// Whether the command gathers the findings, so that the program's streams and status stay its own.
pub fn is_quiet() -> bool {
    launch().is_some_and(|launch| launch.value("quiet").is_some())
}

/// Whether the command makes a page of the findings.
pub fn command_makes_page() -> bool {
    launch().is_some_and(|launch| launch.value("page").is_some())
}

/// Runs at the start. It does not use the global allocator.
pub fn find_launch() {
    LAUNCH.get_or_init(|| {
        let (header, fields) = sys::malloc::launch_record(HEADER)?;
        Some(Launch { header, fields })
    });
}

impl Launch {
    /// A field that is empty counts as missing.
    pub fn value(&self, name: &str) -> Option<&'static str> {
        let value = |field: &'static [u8]| field.strip_prefix(name.as_bytes())?.strip_prefix(b"=");
        let value = self.fields.split(|&byte| byte == 0).find_map(value)?;
        std::str::from_utf8(value).ok().filter(|value| !value.is_empty())
    }

    pub fn set_state(&self, state: State) {
        let (code, reason) = match state {
            State::Started => (b'S', ""),
            State::Checked => (b'C', ""),
            State::Unchecked(reason) => (b'U', reason),
            State::Excused(reason) => (b'X', reason),
        };
        let bytes = reason.bytes().chain([0]);
        self.header[REASON..].iter().zip(bytes).for_each(|(slot, byte)| slot.store(byte, Relaxed));
        self.header[STATE].store(code, Release);
    }

    pub fn set_leak_status(&self, status: u8) {
        self.header[LEAK_STATUS].store(status, Relaxed);
    }

    pub fn note_heap_error(&self) {
        self.header[HAS_HEAP_ERRORS].store(1, Relaxed);
    }
}
