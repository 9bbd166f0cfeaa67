//! One block and the bytes around it.
//!
//! ```text
//! | front | the user's block | tail |
//! ```
//! An allocator's own bookkeeping points at what it handed out. Padding makes those pointers fall
//! outside the user's block, where they cannot keep a leak alive. It also serves as a redzone.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::ops::Range;

use super::{Policy, fresh, paged, scrub};
use crate::config::{self, Options};
use crate::sys::{self, Word};
use crate::table::{Flags, Record};
use crate::thread;

/// The redzone after a block.
const TAIL: usize = 8;
/// glibc's header of the next chunk overlaps the last eight bytes of this one, and glibc points at
/// it. One more byte keeps that address past the block's end, which would own the block.
pub const TAIL_PADDING: usize = TAIL + 1;
pub const FRONT: usize = 16;
/// The CRT's fill for redzones.
pub const REDZONE: u8 = 0xFD;
/// The CRT's fill for new memory.
const NEW: u8 = 0xCD;
pub const INTACT_TAIL: u64 = u64::from_ne_bytes([REDZONE; TAIL]);
/// A larger block has a redzone only under `debug_heap`, so that by default none of it is touched.
const MAX_WITH_REDZONE: usize = 256 << 20;

/// The front padding of every block. It is fixed before the first allocation.
static USUAL_FRONT: Word = Word::new(0);

pub fn configure(options: &Options, inner_points_at_blocks: bool) {
    if inner_points_at_blocks || options.debug_heap {
        USUAL_FRONT.set(FRONT);
    }
}

#[inline(always)]
fn has_tail(size: usize, debug_heap: bool) -> bool {
    size <= MAX_WITH_REDZONE || debug_heap
}

#[inline(always)]
pub fn usual_front() -> usize {
    USUAL_FRONT.get()
}

/// Evaluates a call of the inner allocator.
macro_rules! inside {
    ($call:expr) => {{
        let local = thread::local();
        local.enter_inner();
        let result = $call;
        local.leave_inner();
        result
    }};
}

#[derive(Clone, Copy)]
pub struct Block {
    pub start: *mut u8,
    pub layout: Layout,
    pub flags: Flags,
}

/// The front padding, and what an allocator is asked for. Fails if the size overflows. The padding
/// has `extra` bytes before its redzone.
#[inline(always)]
pub fn padded(layout: Layout, extra: usize) -> Option<(usize, Layout)> {
    let align = layout.align();
    let front = (USUAL_FRONT.get() + extra + align - 1) & !(align - 1);
    let size = (layout.size() + TAIL_PADDING).saturating_add(front);
    if size > isize::MAX as usize - (align - 1) {
        return None;
    }
    // SAFETY: the alignment is a layout's, and the size was just checked against it.
    Some((front, unsafe { Layout::from_size_align_unchecked(size, align) }))
}

impl Block {
    #[inline(always)]
    pub fn of(start: *mut u8, record: &Record) -> Self {
        Self { start, layout: record.layout(), flags: record.flags() }
    }

    #[inline(always)]
    pub fn obtain(
        inner: &dyn GlobalAlloc,
        layout: Layout,
        flags: Flags,
        zeroed: bool,
        policy: &Policy,
    ) -> Option<Self> {
        let (front, outer) = padded(layout, 0)?;
        // SAFETY: the tail makes the size non-zero.
        let base =
            unsafe { inside!(if zeroed { inner.alloc_zeroed(outer) } else { inner.alloc(outer) }) };
        // SAFETY: `base` has the padded layout.
        unsafe { Self::within(base, front, layout, flags, policy) }
    }

    /// The block inside what an allocator has just returned, with its redzones written.
    ///
    /// # Safety
    /// `base` is null, or has the layout and the `front` that [`padded`] gave for `layout`.
    #[inline(always)]
    pub unsafe fn within(
        base: *mut u8,
        front: usize,
        layout: Layout,
        flags: Flags,
        policy: &Policy,
    ) -> Option<Self> {
        if base.is_null() {
            return None;
        }
        // A scan may stop the thread here, and `base` owns nothing. `black_box` makes it hold
        // `start`.
        let start = black_box(base.wrapping_add(front));
        // SAFETY: both redzones lie in the padding.
        unsafe {
            if has_tail(layout.size(), policy.debug_heap) {
                start.add(layout.size()).cast::<u64>().write_unaligned(INTACT_TAIL);
            }
            // An allocator leaves the links of its free lists at `base`, so that is overwritten
            // too.
            if front != 0 {
                base.write_bytes(REDZONE, FRONT);
            }
            if front > FRONT {
                start.sub(FRONT).write_bytes(REDZONE, FRONT);
            }
        }
        Some(Self { start, layout, flags })
    }

    /// # Safety
    /// The block is live and not paged. If this succeeds, it is not used again.
    pub unsafe fn resize(
        self,
        inner: &dyn GlobalAlloc,
        layout: Layout,
        policy: &Policy,
    ) -> Option<Self> {
        if self.flags.any(Flags::FRESH) {
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.resize_fresh(inner, layout, policy) };
        }
        let ((front, from), (_, to)) = (padded(self.layout, 0)?, padded(layout, 0)?);
        // SAFETY: this is the pointer and the layout that the inner allocator gave.
        unsafe {
            let base = inside!(inner.realloc(self.start.wrapping_sub(front), from, to.size()));
            Self::within(base, front, layout, self.flags, policy)
        }
    }

    /// # Safety
    /// The block came from `inner`, from [`Self::obtain_fresh`] or from [`paged::obtain`], and is
    /// not used again.
    #[inline(always)]
    pub unsafe fn release(self, inner: &dyn GlobalAlloc) {
        // SAFETY: the flags tell which of those has to be undone.
        unsafe {
            if self.flags.any(Flags::FRESH) {
                self.release_fresh(inner);
            } else if self.flags.any(Flags::PAGED) {
                paged::unmap(self);
            } else if let Some((front, outer)) = padded(self.layout, 0) {
                let inner =
                    if self.flags.any(Flags::INTERNAL) { &std::alloc::System } else { inner };
                inside!(inner.dealloc(self.start.wrapping_sub(front), outer));
            }
        }
    }

    /// Makes the bytes from `offset` on own nothing, whatever was there before.
    ///
    /// # Safety
    /// The block is live, and these bytes are new.
    #[inline(always)]
    pub unsafe fn prepare(self, offset: usize, fill: bool) {
        // SAFETY: both stay within the block.
        unsafe {
            let (start, size) = (self.start.add(offset), self.layout.size() - offset);
            if fill {
                start.write_bytes(NEW, size);
            } else if !self.flags.any(Flags::FRESH) {
                scrub::clear(start, size);
            }
        }
    }

    /// Makes the block own nothing once it has been released.
    ///
    /// # Safety
    /// The block is live, and its contents are no longer needed.
    #[inline(always)]
    pub unsafe fn clear(self) {
        if !self.flags.any(Flags::FRESH) || !fresh::is_large(self.layout.size()) {
            // SAFETY: this is the block.
            unsafe { scrub::clear(self.start, self.layout.size()) };
            // The optimiser drops writes that come just before a free, unless the block seems used.
            black_box(self.start);
        }
    }

    /// # Safety
    /// This block is new. It, and the one at `source`, have at least `size` bytes.
    #[inline(always)]
    pub unsafe fn copy_from(self, source: *const u8, size: usize) {
        // SAFETY: a new block overlaps no other, and a fresh one is zeroed.
        unsafe {
            if self.flags.any(Flags::FRESH) {
                scrub::copy_to_zeroed(source, self.start, size);
            } else {
                self.start.copy_from_nonoverlapping(source, size);
            }
        }
    }

    /// A quick test for the usual case. If it fails, [`damage`] has the details.
    ///
    /// # Safety
    /// The block is live and not paged, and `debug_heap` is off.
    #[inline(always)]
    pub unsafe fn has_intact_tail(self) -> bool {
        let size = self.layout.size();
        // SAFETY: the tail is ours, and was written.
        !has_tail(size, false)
            || unsafe { self.start.add(size).cast::<u64>().read_unaligned() } == INTACT_TAIL
    }

    #[inline(always)]
    pub fn address(self) -> usize {
        sys::untagged(self.start.addr())
    }
}

/// From the first to the last byte of a redzone that has been overwritten. The caller passes
/// its own way to call [`differing`], since only it knows which bytes can be read.
pub fn damage(
    record: &Record,
    mut differing: impl FnMut(Range<usize>, u8) -> Option<Range<usize>>,
) -> Option<Range<usize>> {
    let Range { start, end } = record.range();
    if record.flags().any(Flags::FROM_C) {
        return None;
    } else if record.flags().any(Flags::PAGED) {
        return differing(end..end.next_multiple_of(sys::page_size()), REDZONE);
    }
    let debug_heap = config::options().debug_heap;
    let tail = if has_tail(record.size(), debug_heap) { TAIL } else { 0 };
    differing(end..end + tail, REDZONE)
        .or_else(|| differing(start - if debug_heap { FRONT } else { 0 }..start, REDZONE))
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
