//! Walks a stack by cached rules, with no need for frame pointers.

use std::ops::Range;

use super::Frames;
use super::rules::rule_for;
use crate::sys::{self, Position, Rule};

/// As far as a probe can reach. It is odd, and so is no real stack's last offset.
const UNBOUNDED: usize = (512 << 10) - 1;

/// The live part of the current thread's stack.
#[derive(Clone, Copy)]
pub struct Stack {
    start: Position,
    /// The greatest offset from the stack pointer at which a word can be read.
    last_offset: usize,
}

impl Stack {
    /// Fails if the thread is running on some other stack than `bounds`.
    ///
    /// # Safety
    /// `bounds` is the current thread's stack, and the frame at `start` is live while this is used.
    #[inline(always)]
    pub unsafe fn above(start: Position, bounds: Range<usize>) -> Option<Self> {
        let first_word_end = start.stack_pointer + size_of::<usize>();
        if start.stack_pointer < bounds.start || first_word_end > bounds.end {
            return None;
        }
        Some(Self { start, last_offset: bounds.end - first_word_end })
    }

    /// For a stack whose end is not known. As in any unwinder, the rules of its frames are trusted.
    ///
    /// # Safety
    /// The frame at `start` is live while this is used, and only words are read to which the rules of
    /// the frames before have led.
    pub unsafe fn unbounded(start: Position) -> Self {
        Self { start, last_offset: UNBOUNDED }
    }

    pub fn is_unbounded(&self) -> bool {
        self.last_offset == UNBOUNDED
    }

    #[inline(always)]
    pub fn start(&self) -> Position {
        self.start
    }

    #[inline(always)]
    pub fn last_offset(&self) -> usize {
        self.last_offset
    }

    /// Reads the word `offset` bytes above the stack pointer.
    #[inline(always)]
    pub fn word(&self, offset: usize) -> Option<usize> {
        if offset > self.last_offset {
            return None;
        }
        // SAFETY: all of a thread's stack above its stack pointer is mapped.
        Some(unsafe { sys::load_word(self.start.stack_pointer + offset) })
    }

    /// Fails if a frame has no usable rule, or leads out of the stack.
    #[inline(always)]
    pub fn walk(&self, frames: &mut Frames, mut on_read: impl FnMut(Read)) -> Option<()> {
        let origin = self.start.stack_pointer;
        let mut address = self.start.address;
        // Both are offsets from `origin`.
        let mut stack_pointer = 0;
        let mut frame_pointer_slot = self.start.frame_pointer_slot.wrapping_sub(origin);
        while address != 0 && frames.push(address) {
            let rule = rule_for(address);
            let Rule::Step {
                from_frame_pointer,
                base_offset,
                return_address_below,
                frame_pointer_below,
            } = rule
            else {
                return (rule == Rule::Outermost).then_some(());
            };
            let mut anchor = stack_pointer;
            if from_frame_pointer {
                anchor = self.word(frame_pointer_slot)?.wrapping_sub(origin);
                // A coroutine's first frame leads to the stack that resumed it.
                (anchor <= self.last_offset).then_some(())?;
                on_read(Read::FramePointer { offset: frame_pointer_slot, value: anchor });
            }
            let base =
                anchor.checked_add(base_offset as usize).filter(|&base| base > stack_pointer)?;
            if frame_pointer_below != 0 {
                frame_pointer_slot = base.wrapping_sub(frame_pointer_below as usize);
            }
            let offset = base.wrapping_sub(return_address_below as usize);
            address = sys::code_address(self.word(offset)?);
            on_read(Read::ReturnAddress { offset, value: address });
            stack_pointer = base;
        }
        Some(())
    }
}

/// A word that an unwind read, `offset` bytes above the stack pointer.
#[derive(Clone, Copy)]
pub enum Read {
    ReturnAddress {
        offset: usize,
        value: usize,
    },
    /// Its value is relative to the stack pointer too.
    FramePointer {
        offset: usize,
        value: usize,
    },
}
