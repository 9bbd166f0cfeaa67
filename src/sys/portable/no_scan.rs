//! The types that a scan would use. The tracker does not start one here.

use std::ops::Range;

use crate::sys::{Context, Error};

pub const HAS_SCAN: bool = false;

pub fn visit_frames(_: &mut dyn FnMut(Context, usize) -> bool) {}

pub fn visit_nearby_roots(_: &mut dyn FnMut(Range<usize>)) {}

/// No side stack is ever made here.
pub unsafe fn call_on_stack(_: Range<usize>, work: &mut dyn FnMut()) {
    work();
}

pub fn is_readable(_: usize) -> bool {
    false
}

pub struct Reader;

impl Reader {
    pub fn open() -> Result<Self, Error> {
        Err(Error::Unsupported)
    }

    pub fn read(&self, _: usize, _: &mut [usize]) -> bool {
        false
    }

    pub fn visit_written(&self, range: Range<usize>, visit: &mut dyn FnMut(Range<usize>)) {
        visit(range);
    }
}

/// No module is known here, so none is read.
pub enum Image {}

impl Image {
    pub fn open(_: &str) -> Option<Self> {
        None
    }

    pub fn base(&self) -> u64 {
        match *self {}
    }

    pub fn section(&self, _: &str) -> &'static [u8] {
        match *self {}
    }

    pub fn functions(&self) -> Vec<(u64, &'static str)> {
        match *self {}
    }

    pub fn variables(&self) -> Vec<crate::sys::Variable> {
        match *self {}
    }
}
