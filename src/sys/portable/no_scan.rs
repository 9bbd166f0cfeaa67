//! The types that a scan would use. The tracker does not start one here.

use std::ops::Range;

use crate::sys::Error;
use crate::sys::{Context, KnownStacks, ThreadId, ThreadView};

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

#[derive(Default)]
pub struct HeldHeap(());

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

pub struct World<'a>(&'a std::convert::Infallible);

impl World<'_> {
    pub fn with(
        _: &Reader,
        _: &dyn Fn(ThreadId) -> KnownStacks,
        _: &mut dyn FnMut(&mut World<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        Err(Error::Unsupported)
    }

    pub fn threads(&self) -> std::iter::Empty<(ThreadId, ThreadView<'_>)> {
        match *self.0 {}
    }

    pub fn is_final(&mut self) -> Result<bool, Error> {
        match *self.0 {}
    }
}

pub enum MemoryMap {}

impl MemoryMap {
    pub fn read(_: &Reader) -> Result<Self, Error> {
        Err(Error::Unsupported)
    }

    pub fn stack_around(&self, _: usize) -> Option<Range<usize>> {
        match *self {}
    }

    pub fn visit_areas(&self, _: &Reader, _: &mut dyn crate::sys::AreaVisitor) -> bool {
        match *self {}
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
