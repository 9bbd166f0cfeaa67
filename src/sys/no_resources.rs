//! For platforms on which only the heap and the threads are counted.

use std::ops::Range;
use std::time::Duration;

use super::{Descriptor, ThreadId};

pub const ARE_COUNTED: bool = false;

pub fn descriptors() -> Option<Vec<Descriptor>> {
    None
}

pub fn names_of(_: &Descriptor) -> Vec<String> {
    Vec::new()
}

pub fn descriptor_limit() -> Option<usize> {
    None
}

pub fn resident_bytes() -> Option<usize> {
    None
}

pub fn mappings() -> Option<Vec<(Range<usize>, String)>> {
    None
}

pub fn cpu_time_of(_: ThreadId) -> Option<Duration> {
    None
}
