//! Maps memory at ever higher addresses, within the limits of the process.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::{self, placed};

/// Large blocks pass over addresses quickly, so segments have a part of the range to themselves.
#[derive(Clone, Copy)]
pub enum Part {
    Segments,
    LargeBlocks,
}

struct Space {
    range: Range<usize>,
    max_bytes: usize,
    max_mappings: usize,
}

/// It is not set if no scan will be made.
static SPACE: OnceLock<Space> = OnceLock::new();
/// How far into its part of the range each kind of mapping has come. After a terabyte or more, that
/// wraps around.
static CURSORS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static BYTES: AtomicUsize = AtomicUsize::new(0);
/// The kernel joins neighbouring mappings, so it may count fewer.
static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

pub fn configure() {
    let range = placed::unused_addresses();
    if !range.is_empty() {
        // The start is as random as the place of our statics. With these two bits set, the
        // addresses look neither like text nor like a small number beside half of a pointer.
        let random = (&raw const CURSORS).addr().wrapping_mul(0x9E37_79B9);
        let offset = (random as u64 & !(1 << 38 | 1 << 30) | 1 << 39 | 1 << 31) as usize;
        CURSORS.iter().for_each(|cursor| cursor.store(offset % (range.len() / 4), Relaxed));
        // Nearly all that the process may map is left to the program.
        let (max_bytes, max_mappings) = (placed::limit() / 32, sys::max_mappings() / 8);
        let _ = SPACE.set(Space { range, max_bytes, max_mappings });
    }
}

/// False only for an address that cannot be one of ours.
pub fn contains(address: usize) -> bool {
    SPACE.get().is_some_and(|space| space.range.contains(&address))
}

/// A mapping starts at an odd multiple of the room that it has for growing. So its address tells
/// both that room and its alignment.
fn room_at(start: usize) -> usize {
    1 << start.trailing_zeros()
}

impl Space {
    fn can_add(&self, bytes: usize) -> bool {
        BYTES.load(Relaxed).saturating_add(bytes) <= self.max_bytes
    }

    fn next_start(&self, part: Part, room: usize) -> usize {
        let quarter = self.range.len() / 4;
        let (first, length) = match part {
            Part::Segments => (self.range.start, quarter),
            Part::LargeBlocks => (self.range.start + quarter, 3 * quarter),
        };
        let start_after = |cursor: usize| {
            let start = (cursor + room).next_multiple_of(2 * room) - room;
            if start + room <= length { start } else { room }
        };
        // The next one does not start where this room ends, since that address is left on the stack.
        let advance = |cursor| Some(start_after(cursor) + room + 1);
        first
            + start_after(
                CURSORS[part as usize].fetch_update(Relaxed, Relaxed, advance).unwrap_or(0),
            )
    }
}

/// Maps `length` zeroed bytes, with room to grow to about `room`. They are aligned to `length` or
/// more.
pub fn map(part: Part, length: usize, room: usize) -> Option<usize> {
    const ATTEMPTS: usize = 3;
    let space = SPACE.get()?;
    let is_affordable = space.can_add(length) && MAPPINGS.load(Relaxed) < space.max_mappings;
    if !is_affordable || length > space.range.len() / 16 {
        return None;
    }
    let room = room.min(space.range.len() / 256).max(length).next_power_of_two();
    for _ in 0..ATTEMPTS {
        let start = space.next_start(part, room);
        if placed::reserve(start..start + room) {
            // SAFETY: this range has just been reserved.
            unsafe {
                if placed::commit(start..start + length) {
                    BYTES.fetch_add(length, Relaxed);
                    MAPPINGS.fetch_add(1, Relaxed);
                    return Some(start);
                }
                placed::release(start);
            }
        }
    }
    None
}

/// # Safety
/// The mapping at `start` has the length `from`. If it shrinks, the rest is not used again.
pub unsafe fn resize(start: usize, from: usize, to: usize) -> bool {
    let fits = |space: &Space| to <= room_at(start) && space.can_add(to - from);
    // SAFETY: the pages lie in the mapping's own room.
    unsafe {
        if to < from {
            decommit(start + to..start + from);
        } else if to > from {
            if !SPACE.get().is_some_and(fits) || !placed::commit(start + from..start + to) {
                return false;
            }
            BYTES.fetch_add(to - from, Relaxed);
        }
    }
    true
}

pub fn has_mappings_to_spare() -> bool {
    SPACE.get().is_some_and(|space| MAPPINGS.load(Relaxed) < space.max_mappings / 4)
}

/// Whether mappings may be cut into more pieces. If so, those are counted.
pub fn change_pieces(from: usize, to: usize) -> bool {
    let has_spare = |space: &Space| MAPPINGS.load(Relaxed) < 2 * space.max_mappings;
    let is_allowed = to <= from || SPACE.get().is_some_and(has_spare);
    if is_allowed {
        MAPPINGS.fetch_add(to.wrapping_sub(from), Relaxed);
    }
    is_allowed
}

/// # Safety
/// These pages came from [`map`], are still mapped, and are not used again.
pub unsafe fn decommit(pages: Range<usize>) {
    BYTES.fetch_sub(pages.len(), Relaxed);
    // SAFETY: the caller gives them up.
    unsafe { placed::decommit(pages) };
}

/// # Safety
/// `pieces` are all that is left of the mapping at `start`, and are not used again.
pub unsafe fn unmap(start: usize, pieces: impl IntoIterator<Item = Range<usize>>) {
    // SAFETY: the caller gives them up.
    unsafe {
        for piece in pieces {
            decommit(piece);
            MAPPINGS.fetch_sub(1, Relaxed);
        }
        placed::release(start);
    }
}
