//! Walks a stack by cached rules, with no need for frame pointers.

use std::ops::Range;

use super::rules::step_from;
use super::shape::{Outline, ShapeRef, probe};
use crate::base::List;
use crate::sys::{self, Position};

const WORD: usize = size_of::<usize>();
/// No platform has smaller pages.
const PAGE: usize = 4096;
/// How far a stack whose end is not known is followed.
const UNBOUNDED: usize = 512 << 10;

/// The live part of the current thread's stack.
#[derive(Clone, Copy)]
pub struct Stack {
    start: Position,
    /// The greatest offset from the stack pointer at which a word can certainly be read.
    last_offset: usize,
    is_unbounded: bool,
}

/// What a walk has found.
pub struct Walk {
    pub fingerprint: usize,
    pub outline: Outline,
    /// False if a frame had no usable rule, or led out of the stack.
    pub is_whole: bool,
}

/// The return addresses and the probes of a walk. They are kept off the stack, which may have little room.
pub struct Notes {
    pub frames: List<usize>,
    pub shape: List<usize>,
}

impl Notes {
    pub fn new(max_frames: usize) -> Option<Self> {
        let mut shape = List::with_capacity(Outline::HEADER + 2 * max_frames + 4).ok()?;
        (0..Outline::HEADER).try_for_each(|_| shape.push_reserved(0)).ok()?;
        Some(Self { frames: List::with_capacity(max_frames).ok()?, shape })
    }

    /// A probe of 0 adds nothing to a fingerprint.
    pub fn pad_shape(&mut self) {
        let probes = self.shape.len() - Outline::HEADER;
        (probes..probes.max(1).next_multiple_of(4)).for_each(|_| _ = self.shape.push_reserved(0));
    }
}

impl Stack {
    /// Fails if the thread is running on some other stack than `bounds`.
    ///
    /// # Safety
    /// `bounds` is the current thread's stack, and the frame at `start` is live while this is used.
    #[inline(always)]
    pub unsafe fn above(start: Position, bounds: Range<usize>) -> Option<Self> {
        let first_word_end = start.stack_pointer.wrapping_add(WORD);
        if start.stack_pointer < bounds.start || first_word_end > bounds.end {
            return None;
        }
        Some(Self {
            start,
            last_offset: bounds.end.wrapping_sub(first_word_end),
            is_unbounded: false,
        })
    }

    /// For a stack whose end is not known. As in any unwinder, a walk trusts the rules of its frames.
    ///
    /// # Safety
    /// The frame at `start` is live while this is used.
    pub unsafe fn unbounded(start: Position) -> Self {
        Self { start, last_offset: PAGE - WORD - start.stack_pointer % PAGE, is_unbounded: true }
    }

    pub fn is_unbounded(&self) -> bool {
        self.is_unbounded
    }

    #[inline(always)]
    pub fn depth(&self) -> usize {
        self.last_offset
    }

    /// The fingerprint that it has if it has this shape.
    #[inline(always)]
    pub fn fingerprint(&self, shape: ShapeRef) -> Option<usize> {
        // SAFETY: it can be read up to its last offset.
        Some(
            unsafe { shape.weigh(self.start.stack_pointer, self.last_offset) }?
                .wrapping_add(self.seed()),
        )
    }

    /// What its fingerprint starts from.
    #[inline(always)]
    fn seed(&self) -> usize {
        self.start.address << 1 | self.is_unbounded as usize
    }

    /// Plain numbers and loops throughout, since debug builds run this for each new stack.
    pub fn walk(&self, max_frames: usize, mut notes: Option<&mut Notes>) -> Walk {
        let origin = self.start.stack_pointer;
        let last_offset = if self.is_unbounded { UNBOUNDED } else { self.last_offset };
        let outline = Outline { reach: 0, relative: 0, hash: 0 };
        let mut walk = Walk { fingerprint: self.seed(), outline, is_whole: false };
        macro_rules! read {
            ($offset:expr, $less:expr, $limit:expr) => {{
                let offset: usize = $offset;
                if offset > last_offset {
                    return walk;
                }
                // SAFETY: all of a stack above its stack pointer is mapped.
                let word = unsafe { sys::load_word(origin.wrapping_add(offset)) };
                let word = sys::code_address(word);
                let (value, probe) = (word.wrapping_sub($less), probe(offset));
                if value > $limit {
                    return walk;
                }
                walk.fingerprint = walk.fingerprint.wrapping_add(probe.wrapping_mul(value));
                walk.outline.hash = walk.outline.hash.wrapping_add(probe);
                let reach = walk.outline.reach;
                walk.outline.reach =
                    if offset > reach { offset } else { reach } | (offset | reach) & (WORD - 1);
                if let Some(notes) = &mut notes {
                    let _ = notes.shape.push_reserved(probe);
                }
                (value, probe)
            }};
        }
        let (mut address, mut frames) = (self.start.address, 0);
        // Both are offsets from `origin`.
        let (mut stack_pointer, mut frame_pointer_slot) =
            (0, self.start.frame_pointer_slot.wrapping_sub(origin));
        while address != 0 {
            if let Some(notes) = &mut notes {
                let _ = notes.frames.push_reserved(address);
            }
            frames += 1;
            if frames == max_frames {
                break;
            }
            let step = step_from(address);
            if !step.has_caller() {
                walk.is_whole = step.is_outermost();
                return walk;
            }
            let mut anchor = stack_pointer;
            if step.is_from_frame_pointer() {
                // A coroutine's first frame leads to the stack that resumed it.
                let (frame_pointer, probe) = read!(frame_pointer_slot, origin, last_offset);
                (anchor, walk.outline.relative) =
                    (frame_pointer, walk.outline.relative.wrapping_add(probe));
            }
            let base = anchor.wrapping_add(step.base_offset());
            if base <= stack_pointer {
                return walk;
            } else if step.frame_pointer_below() != 0 {
                frame_pointer_slot = base.wrapping_sub(step.frame_pointer_below());
            }
            address =
                read!(base.wrapping_sub(step.return_address_below()), 0, isize::MAX as usize).0;
            stack_pointer = base;
        }
        Walk { is_whole: true, ..walk }
    }
}
