//! Cuts small blocks from segments, one after another.
//!
//! A thread uses one of a few arenas, and each arena has one open segment. One live block keeps its
//! whole page, so the memory that is wasted in this way has a budget.

use std::ops::Range;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use super::addresses;
use super::page_counts::{MAX_PAGES, PageCounts};
use crate::base::{Mutex, Rank, RawLock, mutex};
use crate::sys;
use crate::table::TABLE;
use crate::thread::{self, FRESH_CREDIT, Local};

const LENGTH: usize = MAX_PAGES * 4096;
/// Left free after the header and at the end, so that a small overrun is survived and reported.
const MARGIN: usize = 64;
/// A flag that is written over the low byte of an old pointer leaves a word that points somewhere into
/// the same 256 bytes. Two threads never share those, so one's stack cannot hide the other's leak.
const THREADS_APART: usize = 256;
/// How many bytes may be mapped beyond the live ones and a quarter more.
const BUDGET: isize = 28 << 20;
/// A thread with credit may go further, so that one wasteful test does not spoil all the others.
const BUDGET_WITH_CREDIT: isize = 52 << 20;

static ARENAS: [Arena; 16] = [const {
    Arena {
        open: mutex(Rank::FreshArena, Open { segment: 0, cut: 0, last_thread: 0 }),
        waste: AtomicIsize::new(0),
    }
}; 16];

#[repr(align(64))]
struct Arena {
    /// This lock also guards the counts of all the arena's segments.
    open: Mutex<Open>,
    /// Its share of the budget. It is written only under the lock.
    waste: AtomicIsize,
}

struct Open {
    /// 0 if there is none. An address in a static is a root, but this one points at no block.
    segment: usize,
    /// The offset up to which blocks have been cut.
    cut: usize,
    /// The serial of the thread that has cut the last block.
    last_thread: u32,
}

/// Starts each segment.
struct Header {
    counts: PageCounts,
    arena: &'static Arena,
}

pub fn locks() -> impl Iterator<Item = &'static RawLock> {
    ARENAS.iter().map(|arena| RawLock::of(&arena.open))
}

fn header_of(segment: usize) -> *mut Header {
    std::ptr::with_exposed_provenance_mut(segment)
}

fn arena_of(local: &Local) -> &'static Arena {
    &ARENAS[local.serial() as usize % ARENAS.len()]
}

/// Keeps the thread's next blocks away from its earlier ones. The mode is `Busy`.
///
/// A small field that is written over the low bytes of an old pointer leaves a word that points
/// somewhere into the same 64 KiB, and most often into their first page.
pub fn leave_a_gap(local: &Local) {
    if addresses::has_mappings_to_spare() {
        let mut open = arena_of(local).open.lock();
        open.cut = LENGTH.min(open.cut.next_multiple_of(64 << 10) + 4096);
    }
}

/// The mode is `Busy`.
///
/// # Safety
/// `length` and `align` are at most a quarter of a segment, and `align` is a power of two.
pub unsafe fn allocate(local: &Local, length: usize, align: usize) -> Option<usize> {
    // A thread has no serial before this, and would share its arena with every other new thread.
    local.register();
    let arena = arena_of(local);
    let mut open = arena.open.lock();
    if open.last_thread != local.serial() {
        (open.last_thread, open.cut) = (local.serial(), open.cut.next_multiple_of(THREADS_APART));
    }
    if open.segment == 0 || open.cut + align + length > LENGTH - MARGIN {
        let has_credit = (1..=FRESH_CREDIT).contains(&local.heap.fresh_credit.get());
        thread::on_side_stack_in_debug(|| arena.replace(&mut open, has_credit))?;
    }
    let offset = (open.cut + align - 1) & !(align - 1);
    open.cut = offset + length;
    // SAFETY: an open segment is mapped, and the lock guards its counts.
    unsafe { (*header_of(open.segment)).counts.add(offset..offset + length) };
    arena.add_waste(-allowance(length));
    Some(open.segment + offset)
}

/// The mode is `Busy`.
///
/// The address of a block's end is that of the next block, and a copy of it on the stack would hide
/// a leak. So it is never worked out.
///
/// # Safety
/// These are the bytes of a block from [`allocate`], which is not used again.
pub unsafe fn free(start: usize, length: usize) {
    let (segment, offset) = (start & !(LENGTH - 1), start % LENGTH);
    // SAFETY: the block keeps the header mapped. Its arena never changes, and guards the rest.
    unsafe {
        let arena = (*header_of(segment)).arena;
        let open = arena.open.lock();
        arena.add_waste(allowance(length));
        let counts = &mut (*header_of(segment)).counts;
        if counts.remove(offset..offset + length) && open.segment != segment {
            thread::on_side_stack_in_debug(|| arena.give_back(segment));
        }
    }
}

/// How many mapped bytes a live block justifies.
#[inline(always)]
fn allowance(length: usize) -> isize {
    (length + length / 4) as isize
}

impl Arena {
    #[inline(always)]
    fn add_waste(&self, bytes: isize) {
        self.waste.store(self.waste.load(Relaxed) + bytes, Relaxed);
    }

    /// Closes the open segment, and opens another if the budget allows.
    #[cold]
    fn replace(&'static self, open: &mut Open, has_credit: bool) -> Option<()> {
        if let full @ 1.. = std::mem::take(&mut open.segment) {
            // SAFETY: it was open, so it is mapped, and `open` shows that the lock is held.
            unsafe { self.give_back(full) };
        }
        let waste: isize = ARENAS.iter().map(|arena| arena.waste.load(Relaxed)).sum();
        if waste > if has_credit { BUDGET_WITH_CREDIT } else { BUDGET } {
            return None;
        }
        let segment = addresses::map(addresses::Part::Segments, LENGTH, LENGTH)?;
        let header = Header { counts: PageCounts::new(LENGTH, sys::page_size()), arena: self };
        // SAFETY: the mapping is new.
        unsafe { header_of(segment).write(header) };
        self.add_waste(LENGTH as isize);
        (open.segment, open.cut) = (segment, size_of::<Header>() + MARGIN);
        Some(())
    }

    /// Unmaps the pages that no block uses, and all of the segment if it is empty.
    ///
    /// # Safety
    /// The segment is this arena's, mapped and no longer open. The lock is held.
    #[cold]
    unsafe fn give_back(&self, segment: usize) {
        // SAFETY: the header is mapped, and the lock guards its counts.
        let counts = unsafe { &mut (*header_of(segment)).counts };
        let (mapped, bits) = (counts.mapped, counts.page_bits);
        let bytes = |run: Range<usize>| segment + (run.start << bits)..segment + (run.end << bits);
        let leaving = if counts.is_empty() {
            // SAFETY: no block is left, and the counts is not read again.
            unsafe { addresses::unmap(segment, mapped.runs().map(bytes)) };
            mapped
        } else {
            let Some(spare) = counts.spare() else { return };
            let kept = mapped.without(spare);
            if !addresses::change_pieces(mapped.runs().count(), kept.runs().count()) {
                return;
            }
            counts.mapped = kept;
            // SAFETY: no block lies on these pages, and no new one will.
            spare.runs().for_each(|run| unsafe { addresses::decommit(bytes(run)) });
            spare
        };
        self.add_waste(-((leaving.count() << bits) as isize));
        TABLE.trim(segment..segment + LENGTH);
    }
}
