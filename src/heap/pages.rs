//! Mappings for single blocks: those that are too large for a span, and those with a guard page.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::{self, placed};
use crate::table::GRANULE;

static SPACE: OnceLock<Space> = OnceLock::new();

struct Space {
    range: Range<usize>,
    /// How far into the range the mappings have come. After terabytes, that wraps around.
    cursor: AtomicUsize,
    count: AtomicUsize,
    bytes: AtomicUsize,
    max_count: usize,
}

pub fn configure(range: Range<usize>, offset: usize) {
    // One with a guard page is two mappings to the kernel, and half of all are left to the program.
    let max_count = (sys::max_mappings() / 8).min(1 << 16);
    let _ = SPACE.set(Space {
        range,
        cursor: offset.into(),
        count: 0.into(),
        bytes: 0.into(),
        max_count,
    });
}

pub fn bytes() -> usize {
    SPACE.get().map_or(0, |space| space.bytes.load(Relaxed))
}

/// False only for an address that cannot be one of ours.
pub fn covers(address: usize) -> bool {
    SPACE.get().is_some_and(|space| space.range.contains(&address))
}

impl Space {
    /// How far a mapping that starts at an odd multiple of `step` may grow.
    fn room(&self, step: usize) -> usize {
        /// Addresses cost nothing, and a block that outgrows its room has to be copied.
        const GROWTH: usize = 256;
        step.saturating_mul(GROWTH).min(self.range.len() / 256).max(step).next_power_of_two()
    }
}

/// Maps `length` zeroed bytes. They are aligned to `length` or more.
///
/// A mapping's alignment tells its room to grow. It is no more aligned than it needs to be: just past a
/// multiple of 4 GiB, a pair of small numbers can look like a pointer to it.
pub fn map(length: usize, may_grow: bool) -> Option<usize> {
    let space = SPACE
        .get()
        .filter(|it| it.count.load(Relaxed) < it.max_count && length <= it.range.len() / 16)?;
    let step = length.max(GRANULE).next_power_of_two();
    let room = if may_grow { space.room(step) } else { step };
    // A place may be taken, by a block from before the addresses wrapped around or by the program.
    for leap in [0, space.range.len() / 256, space.range.len() / 16] {
        let start_after = |cursor: usize| {
            let start =
                (space.range.start + cursor + leap + step).next_multiple_of(2 * step) - step;
            if start + room <= space.range.end {
                start
            } else {
                space.range.start.next_multiple_of(2 * step) + step
            }
        };
        // The next one does not start where this room ends, since that address is left on the stack.
        let advance = |cursor| Some(start_after(cursor) - space.range.start + room + 1);
        let start = start_after(space.cursor.fetch_update(Relaxed, Relaxed, advance).ok()?);
        if placed::map(start..start + length, room, false) {
            space.count.fetch_add(1, Relaxed);
            space.bytes.fetch_add(length, Relaxed);
            return Some(start);
        }
    }
    None
}

/// # Safety
/// This is a mapping from [`map`] that may grow. If it shrinks, the rest is not used again.
pub unsafe fn resize(Range { start, end }: Range<usize>, length: usize) -> bool {
    let Some(space) = SPACE.get() else { return false };
    let room = space.room(1 << start.trailing_zeros());
    // SAFETY: the pages lie in the mapping's own room.
    unsafe {
        if start + length < end {
            placed::shorten(start + length..end);
        }
        if start + length > end && !(length <= room && placed::extend(end..start + length)) {
            return false;
        }
    }
    space.bytes.fetch_add(length.wrapping_sub(end - start), Relaxed);
    true
}

/// # Safety
/// This is a mapping from [`map`], and is not used again.
pub unsafe fn unmap(mapping: Range<usize>) {
    SPACE
        .get()
        .map(|it| (it.count.fetch_sub(1, Relaxed), it.bytes.fetch_sub(mapping.len(), Relaxed)));
    // SAFETY: the caller gives it up.
    unsafe { placed::unmap(mapping) };
}

/// # Safety
/// These pages are of a mapping from [`map`], and are not used again.
pub unsafe fn make_inaccessible(pages: Range<usize>) -> bool {
    // SAFETY: the caller gives them up.
    NonNull::new(pages.start as *mut u8)
        .is_some_and(|start| unsafe { sys::make_inaccessible(start, pages.len()) })
}
