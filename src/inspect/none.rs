//! The types that a scan would use. The tracker does not start one here.

use std::ops::Range;

use super::view::{AreaVisitor, KnownStacks, ThreadView};
use crate::base::{List, OutOfMemory};
use crate::sys::{Error, Reader, ThreadId};

#[derive(Default)]
pub struct HeldHeap(());

pub struct World<'a>(&'a std::convert::Infallible);

impl World<'_> {
    pub fn with(
        _: &Reader,
        _: bool,
        _: &dyn Fn(ThreadId) -> KnownStacks,
        _: &mut dyn FnMut(&mut World<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        Err(Error::Unsupported)
    }

    pub fn threads(&self) -> std::iter::Empty<(ThreadId, ThreadView<'_>)> {
        match *self.0 {}
    }

    pub fn add_dead_signal_stacks(
        &self,
        _: bool,
        _: &mut List<Range<usize>>,
    ) -> Result<(), OutOfMemory> {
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

    pub fn visit_areas(&self, _: &Reader, _: &mut dyn AreaVisitor) -> bool {
        match *self {}
    }
}

pub fn visit_words_in_kernel(_: &mut dyn FnMut(usize)) -> Result<(), Error> {
    Ok(())
}
