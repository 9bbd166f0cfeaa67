//! One block and the bytes around it.
//!
//! ```text
//! | front | the user's block | tail |
//! ```
//! The tail is a redzone, and keeps a pointer to the block's end from owning the next one. Only some
//! blocks have a front, which their flags tell.

use std::ops::Range;

use super::policy::{DEBUG_HEAP, POLICY};
use super::scrub;
use crate::sys;
use crate::table::{Flags, Record, Slot, TABLE};

pub const TAIL: usize = 8;
const FRONT: usize = 16;
/// The CRT's fill for redzones.
pub const REDZONE: u8 = 0xFD;
/// The CRT's fill for new memory.
const NEW: u8 = 0xCD;
const INTACT_TAIL: u64 = u64::from_ne_bytes([REDZONE; TAIL]);
/// A larger block has a redzone only under `debug_heap`, so that by default none of it is touched.
const MAX_WITH_REDZONE: usize = 256 << 20;

/// Unlike std's unaligned reads and writes, this takes no call in a debug build.
#[repr(C, packed)]
struct Tail(u64);

#[derive(Clone, Copy)]
pub struct Block {
    /// It is 0 until the block has a home. It may have a tag.
    pub start: usize,
    pub size: usize,
    pub align: usize,
    pub flags: Flags,
    pub slot: Slot,
    /// Whether a new block is known to hold only zeros.
    pub is_zeroed: bool,
}

#[inline(always)]
fn has_tail(size: usize) -> bool {
    size <= MAX_WITH_REDZONE || POLICY.any(DEBUG_HEAP)
}

impl Block {
    /// `size` and `align` make a layout.
    #[inline(always)]
    pub fn homeless(size: usize, align: usize, flags: Flags) -> Self {
        Self { start: 0, size, align, flags, slot: Slot::NONE, is_zeroed: false }
    }

    #[inline(always)]
    pub fn in_slot(start: usize, slot: Slot, record: &Record) -> Self {
        Self {
            start,
            size: record.size(),
            align: record.align(),
            flags: record.flags(),
            slot,
            is_zeroed: false,
        }
    }

    pub fn of(start: usize, record: &Record) -> Self {
        Self::in_slot(start, TABLE.spans.slot_at(record.address()), record)
    }

    #[inline(always)]
    pub fn front(&self) -> usize {
        self.flags.front(self.align)
    }

    /// Puts the block into the memory at `base`, and writes its redzones.
    ///
    /// # Safety
    /// That memory is the caller's, and has room for the block with its front and its tail.
    #[inline(always)]
    pub unsafe fn settle(&mut self, base: usize) {
        let front = self.front();
        // A scan may stop the thread once the block has a record, and has to find this very pointer.
        self.start = sys::opaque(base.wrapping_add(front));
        // SAFETY: both redzones lie in the padding.
        unsafe {
            if has_tail(self.size) {
                (*(self.start.wrapping_add(self.size) as *mut Tail)).0 = INTACT_TAIL;
            }
            if front != 0 {
                // An allocator leaves the links of its free lists at `base`.
                scrub::fill(base, REDZONE, FRONT);
                scrub::fill(self.start - FRONT, REDZONE, FRONT);
            }
        }
    }

    /// Makes the bytes from `offset` on own nothing, whatever was there before.
    ///
    /// # Safety
    /// The block is live, and these bytes are new.
    #[inline(always)]
    pub unsafe fn prepare(&self, offset: usize, fills: bool) {
        // SAFETY: both stay within the block.
        unsafe {
            if fills {
                scrub::fill(self.start + offset, NEW, self.size - offset);
            } else if !self.is_zeroed {
                scrub::clear((self.start + offset) as *mut u8, self.size - offset);
            }
        }
    }

    /// # Safety
    /// This block is new. It, and the one at `source`, have at least `size` bytes.
    #[inline(always)]
    pub unsafe fn copy_from(&self, source: usize, size: usize) {
        // SAFETY: a new block overlaps no other.
        unsafe { scrub::copy(source as *const u8, self.start as *mut u8, size, self.is_zeroed) };
    }

    /// A quick test for the usual case. If it fails, [`damage`] has the details.
    ///
    /// # Safety
    /// The block is live, and has no guard page.
    #[inline(always)]
    pub unsafe fn has_intact_tail(&self) -> bool {
        // SAFETY: the tail is ours, and was written.
        !has_tail(self.size)
            || unsafe { (*(self.start.wrapping_add(self.size) as *const Tail)).0 } == INTACT_TAIL
    }
}

/// From the first to the last byte of a redzone that has been overwritten. The caller passes
/// its own way to call [`differing`], since only it knows which bytes can be read.
pub fn damage(
    record: &Record,
    mut differing: impl FnMut(Range<usize>, u8) -> Option<Range<usize>>,
) -> Option<Range<usize>> {
    let Range { start, end } = record.range();
    if record.flags().any(Flags::GUARDED) {
        return differing(end..end.next_multiple_of(sys::page_size()), REDZONE);
    }
    let tail = if has_tail(record.size()) { TAIL } else { 0 };
    let front = if POLICY.any(DEBUG_HEAP) { record.flags().front(1).min(FRONT) } else { 0 };
    differing(end..end + tail, REDZONE).or_else(|| differing(start - front..start, REDZONE))
}

/// # Safety
/// The block is allocated, and its redzones can be read.
pub unsafe fn damage_now(record: &Record) -> Option<Range<usize>> {
    // SAFETY: `damage` asks only about the redzones.
    damage(record, |guard, fill| unsafe { differing(guard, fill) })
}

/// From the first to the last byte of `range` that is not `fill`.
///
/// # Safety
/// The range can be read. Another thread may be writing to it.
pub unsafe fn differing(range: Range<usize>, fill: u8) -> Option<Range<usize>> {
    const WORD: usize = size_of::<usize>();
    let filled = usize::from_ne_bytes([fill; WORD]);
    let mut found: Option<Range<usize>> = None;
    let mut at = range.start & !(WORD - 1);
    while at < range.end && range.start < range.end {
        // SAFETY: an aligned word lies in the same page as each of its bytes.
        let word = unsafe { sys::load_word(at) };
        let mut address = if at < range.start { range.start } else { at };
        while word != filled && address < range.end && address < at + WORD {
            if word.to_ne_bytes()[address - at] != fill {
                found = Some(found.map_or(address, |found| found.start)..address + 1);
            }
            address += 1;
        }
        at += WORD;
    }
    found
}
