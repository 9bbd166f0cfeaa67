//! Heap errors, in AddressSanitizer's words or the CRT's.

use std::fmt::{self, Write};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::crt::{self, ADDRESS_DIGITS};
use super::lsan::RULE;
use super::{journal, output};
use crate::base::Escaped;
use crate::config::{Format, Options};
use crate::heap::{ErrorKind, HeapError};
use crate::stack::{self, StackId};
use crate::symbols::Stacks;
use crate::table::{Flags, Record};
use crate::thread::{MayAllocate, Origin};

/// How many errors this process has printed.
pub static PRINTED: AtomicU32 = AtomicU32::new(0);

/// A forked child answers only for its own.
pub fn forget_printed_errors() {
    PRINTED.store(0, Relaxed);
}

/// `block` is the one that the error is in or near. `is_last` says that the process ends after
/// this.
pub fn print_heap_error(
    may_allocate: &MayAllocate,
    options: &Options,
    error: &HeapError,
    block: Option<(Record, Origin)>,
    is_last: bool,
) {
    let ids = [
        Some(error.noticed_by.0),
        error.freed_by.map(|(id, _)| id),
        block.map(|(record, _)| record.stack()),
    ];
    let stacks = Stacks::resolve(may_allocate, ids.into_iter().flatten());
    let mut text = String::new();
    let _ = ErrorText { options, error, block, stacks, is_last }.write(&mut text);
    if output::is_gathered() {
        journal::add("heap_error", &text);
    }
    if output::is_published() {
        output::publish_text(&text);
    }
    PRINTED.fetch_add(1, Relaxed);
}

struct ErrorText<'a> {
    options: &'a Options,
    error: &'a HeapError,
    block: Option<(Record, Origin)>,
    stacks: Stacks,
    is_last: bool,
}

impl ErrorText<'_> {
    fn write(&self, out: &mut String) -> fmt::Result {
        if self.options.format == Format::Crt && self.write_crt(out)? {
            writeln!(
                out,
                "leakhound: {} on {:#x}, noticed here:",
                self.error.name(),
                self.error.address
            )?;
            write!(out, "{}", self.lines(self.error.noticed_by.0))?;
        } else {
            self.write_asan(out)?;
        }
        if let Some((_, origin)) = self.block.filter(|(_, origin)| origin.number != 0) {
            let number = origin.number;
            writeln!(
                out,
                "leakhound: the block is {{{number}}}; break: LEAKHOUND_OPTIONS=\"break_alloc='{origin}'\""
            )?;
        }
        if self.is_last {
            writeln!(out, "{}ABORTING", output::prefix(self.options))
        } else {
            Ok(())
        }
    }

    fn lines(&self, id: StackId) -> impl fmt::Display {
        self.stacks.get(id).lines()
    }

    /// Returns whether the CRT has words for this error.
    fn write_crt(&self, out: &mut String) -> Result<bool, fmt::Error> {
        let (record, origin) = match (&self.error.kind, self.block) {
            (ErrorKind::DoubleFree | ErrorKind::BadFree, _) => {
                return writeln!(
                    out,
                    "Debug Assertion Failed!\n\nExpression: _CrtIsValidHeapPointer(block)"
                )
                .map(|()| true);
            }
            (ErrorKind::Overwritten(_), Some(block)) => block,
            (ErrorKind::Fault(fault), Some(block)) if fault.is_write => block,
            _ => return Ok(false),
        };
        let normal = |side| format!("{side} Normal block (#{})", origin.number);
        let (place, wrote_to) = match self.error.freed_by {
            Some(_) => ("on top of Free block".to_owned(), "a heap buffer that was freed"),
            None if self.error.address < record.address() => {
                (normal("before"), "memory before start of heap buffer")
            }
            None => (normal("after"), "memory after end of heap buffer"),
        };
        writeln!(
            out,
            "HEAP CORRUPTION DETECTED: {place} at 0x{:0ADDRESS_DIGITS$X}.",
            record.address()
        )?;
        writeln!(out, "CRT detected that the application wrote to {wrote_to}.")?;
        if let Some(location) = crt::location(self.stacks.get(record.stack())) {
            writeln!(out, "\nMemory allocated at {location}.")?;
        }
        Ok(true)
    }

    fn write_asan(&self, out: &mut String) -> fmt::Result {
        let (noticed_at, _) = self.error.noticed_by;
        write!(out, "{RULE}\n{}ERROR: AddressSanitizer: ", output::prefix(self.options))?;
        self.write_headline(out)?;
        writeln!(out, "{}", self.lines(noticed_at))?;
        if let Some((record, origin)) = self.block {
            self.write_block(&record, &origin, out)?;
        }
        write!(out, "SUMMARY: AddressSanitizer: {}", self.error.name())?;
        // Damage is noticed far from where it was done, so the allocation says more.
        let is_late = matches!(self.error.kind, ErrorKind::Overwritten(_));
        let stack = self
            .stacks
            .get(self.block.filter(|_| is_late).map_or(noticed_at, |(record, _)| record.stack()));
        if let Some(frame) = stack.users_frame().or(stack.first_outside_std()) {
            write!(out, "{} in {}", frame.location(), Escaped(frame.function().unwrap_or("??")))?;
        }
        writeln!(out)
    }

    fn write_headline(&self, out: &mut String) -> fmt::Result {
        let HeapError { address, noticed_by: (stack, thread), .. } = *self.error;
        let kind = self.error.name();
        let (access, size, registers) = match &self.error.kind {
            ErrorKind::DoubleFree => {
                return writeln!(
                    out,
                    "attempting double-free on {address:#x} in thread T{thread}:"
                );
            }
            ErrorKind::BadFree => {
                return writeln!(
                    out,
                    "attempting free on address which was not malloc()-ed: {address:#x} in thread T{thread}"
                );
            }
            ErrorKind::Mismatch => {
                let (pair, what) = match self
                    .block
                    .is_some_and(|it| it.0.flags().any(Flags::FROM_C))
                {
                    true => {
                        ("malloc vs Rust's dealloc", "a block from C's malloc was freed by Rust")
                    }
                    false => ("Rust's alloc vs free", "a block from Rust was given to C's free"),
                };
                return writeln!(
                    out,
                    "{kind} ({pair}) on {address:#x} in thread T{thread}: {what}"
                );
            }
            ErrorKind::WrongLayout(stated) => {
                let real = self.block.map_or(*stated, |(record, _)| record.layout());
                writeln!(
                    out,
                    "{kind} on {address:#x} in thread T{thread}:\n  object passed to delete has wrong type:"
                )?;
                writeln!(out, "  size of the allocated type:   {} bytes;", real.size())?;
                writeln!(out, "  size of the deallocated type: {} bytes.", stated.size())?;
                if real.align() != stated.align() {
                    writeln!(out, "  alignment of the allocated type:   {} bytes;", real.align())?;
                    writeln!(
                        out,
                        "  alignment of the deallocated type: {} bytes.",
                        stated.align()
                    )?;
                }
                return Ok(());
            }
            ErrorKind::Overwritten(bytes) => {
                let noticed_at = stack::frames_of(stack).first().copied().unwrap_or(0);
                (
                    "WRITE",
                    bytes.len(),
                    [
                        self.stacks
                            .get(stack)
                            .shown()
                            .next()
                            .map_or(noticed_at, |frame| frame.address),
                        0,
                        0,
                    ],
                )
            }
            // A fault tells only of the first byte that could not be reached.
            ErrorKind::Fault(fault) => (
                if fault.is_write { "WRITE" } else { "READ" },
                1,
                [fault.instruction, fault.frame_pointer, fault.stack_pointer],
            ),
        };
        let [pc, bp, sp] = registers;
        writeln!(out, "{kind} on address {address:#x} at pc {pc:#x} bp {bp:#x} sp {sp:#x}")?;
        writeln!(out, "{access} of size {size} at {address:#x} thread T{thread}")
    }

    fn write_block(&self, record: &Record, origin: &Origin, out: &mut String) -> fmt::Result {
        let (address, block) = (self.error.address, record.range());
        let (distance, side) = match address {
            _ if address < block.start => (block.start - address, "before"),
            _ if address < block.end => (address - block.start, "inside of"),
            _ => (address - block.end, "after"),
        };
        writeln!(
            out,
            "{address:#x} is located {distance} bytes {side} {}-byte region [{:#x},{:#x})",
            block.len(),
            block.start,
            block.end
        )?;
        let previously = match (self.error.freed_by, &self.error.kind) {
            (Some((stack, thread)), _) => {
                writeln!(out, "freed by thread T{thread} here:\n{}", self.lines(stack))
                    .map(|()| "previously ")?
            }
            (None, ErrorKind::DoubleFree) => writeln!(
                out,
                "freed earlier; run with LEAKHOUND_OPTIONS=debug_heap=1 to see where\n"
            )
            .map(|()| "previously ")?,
            (None, _) => "",
        };
        writeln!(
            out,
            "{previously}allocated by thread T{} here:\n{}",
            origin.thread.serial,
            self.lines(record.stack())
        )?;
        if matches!(self.error.kind, ErrorKind::Overwritten(_)) {
            writeln!(
                out,
                "HINT: the first stack is where the write was noticed; guard_pages=1 stops at the write itself"
            )?;
        }
        Ok(())
    }
}
