//! Misuse of the heap, as data. What becomes of an error is up to the sink.

use std::alloc::Layout;
use std::ops::Range;
use std::sync::OnceLock;

use super::quarantine::Freed;
use crate::stack::{self, StackId};
use crate::table::Record;
use crate::{config, sys, thread};

/// Where the heap sends what the user has to hear of. No lock is held when these are called.
pub struct Sink {
    pub error: fn(HeapError),
    /// An allocation that the user has chosen to break on, with the current stack.
    pub chosen: fn(&Record, StackId),
}

static SINK: OnceLock<&Sink> = OnceLock::new();

pub fn set_sink(sink: &'static Sink) {
    let _ = SINK.set(sink);
}

pub fn sink() -> Option<&'static Sink> {
    SINK.get().copied()
}

#[derive(Clone)]
pub enum ErrorKind {
    DoubleFree,
    BadFree,
    WrongLayout(Layout),
    /// C has freed a block of Rust's, or Rust one of C's.
    Mismatch,
    /// These bytes were found changed, some time after the write.
    Overwritten(Range<usize>),
    /// An instruction faulted.
    Fault(sys::Fault),
}

#[derive(Clone)]
pub struct HeapError {
    pub kind: ErrorKind,
    pub address: usize,
    pub block: Option<Record>,
    /// The stack that freed the block, and that thread's serial.
    pub freed_by: Option<(StackId, u32)>,
    /// The same for where the error was noticed.
    pub noticed_by: (StackId, u32),
}

impl HeapError {
    #[cold]
    #[inline(never)]
    pub fn new(kind: ErrorKind, address: usize, block: Option<Record>) -> Self {
        let (local, context_size) = (thread::local(), config::options().malloc_context_size);
        let stack = local.busy(|busy| match &kind {
            ErrorKind::Fault(fault) => {
                stack::capture_from_fault(busy, fault.instruction, context_size)
            }
            _ => stack::capture_slowly(busy, context_size),
        });
        Self { kind, address, block, freed_by: None, noticed_by: (stack, local.serial()) }
    }

    pub fn overwritten(bytes: Range<usize>, block: Record) -> Self {
        Self::new(ErrorKind::Overwritten(bytes.clone()), bytes.start, Some(block))
    }

    pub fn after(self, free: &Freed) -> Self {
        Self { block: Some(free.record), freed_by: Some((free.stack, free.thread)), ..self }
    }

    /// AddressSanitizer's name for it.
    pub fn name(&self) -> &'static str {
        match self.kind {
            ErrorKind::DoubleFree => "double-free",
            ErrorKind::BadFree => "bad-free",
            ErrorKind::Mismatch => "alloc-dealloc-mismatch",
            ErrorKind::WrongLayout(_) => "new-delete-type-mismatch",
            _ if self.freed_by.is_some() => "heap-use-after-free",
            _ => "heap-buffer-overflow",
        }
    }

    /// Reports it, and fails the current thread's check too.
    #[cold]
    pub fn raise(self) {
        thread::local().fail_check();
        self.raise_for_the_run();
    }

    /// For an error that this thread has only come across.
    #[cold]
    pub fn raise_for_the_run(self) {
        if let Some(sink) = sink() {
            (sink.error)(self);
        }
    }
}
