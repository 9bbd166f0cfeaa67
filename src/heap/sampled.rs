//! The production mode, `record_all=0`: only sampled blocks have a record.
//!
//! No block is padded. So any block can go straight to the inner allocator, and a sampled one differs
//! only in that its record is removed first.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU8};

use super::allocate::{capture, count_removal, record};
use super::block::Block;
use super::counter::Totals;
use super::{realloc, sweep, turns};
use crate::base::LazyWords;
use crate::table::{Flags, Record, Slot, TABLE};
use crate::thread::{self, Mode};
use crate::{config, sys};

const COUNTERS: usize = 1 << 20;

/// For each 512 bytes of addresses, modulo its length, how many sampled blocks start there. A count
/// that has reached the most that it can hold stays.
static FILTER: LazyWords<{ COUNTERS / 8 }> = LazyWords::new();
/// Estimates of the live bytes and blocks, and of all bytes and blocks so far; then the peak.
static ESTIMATES: [AtomicI64; 5] = [const { AtomicI64::new(0) }; 5];

/// Returns whether there is memory for this mode.
pub fn prepare() -> bool {
    FILTER.address() != 0
}

#[inline(always)]
fn counter(block: *mut u8) -> &'static AtomicU8 {
    let at = (sys::untagged(block as usize) >> 9) % COUNTERS;
    // SAFETY: this mode starts only once the filter is mapped, and uses it only as bytes.
    unsafe { &*((FILTER.known_address() + at) as *const AtomicU8) }
}

#[inline(always)]
pub fn may_have_record(block: *mut u8) -> bool {
    counter(block).load(Relaxed) != 0
}

/// Counts an allocation's bytes down. If this is true, one of the functions below has to follow.
#[inline(always)]
pub fn is_due(size: usize) -> bool {
    thread::local().sampler.count_down(size)
}

/// The estimated totals, and the most bytes that have been live.
pub fn estimates() -> (Totals, i64) {
    let [live_bytes, live_blocks, bytes, blocks, peak] =
        ESTIMATES.each_ref().map(|it| it.load(Relaxed).max(0));
    (Totals { live_bytes, live_blocks, bytes, blocks }, peak)
}

/// `change` is 1 for a block that has got a record, and -1 for one that has lost it.
fn count(block: *mut u8, size: usize, change: i8) {
    let step = |count: u8| (count != u8::MAX).then(|| count.wrapping_add_signed(change));
    let _ = counter(block).fetch_update(Relaxed, Relaxed, step);
    let weight = config::options().weight_of(size) * f64::from(change);
    let [bytes, blocks] = [weight * size as f64, weight].map(|it| it.round() as i64);
    ESTIMATES[4].fetch_max(ESTIMATES[0].fetch_add(bytes, Relaxed) + bytes, Relaxed);
    for (estimate, part) in ESTIMATES[1..4].iter().zip([blocks, bytes.max(0), blocks.max(0)]) {
        estimate.fetch_add(part, Relaxed);
    }
}

/// # Safety
/// The block is null, or is new and will be freed through this module.
#[inline(always)]
unsafe fn record_if_due(start: *mut u8, layout: Layout) {
    let local = thread::local();
    // A signal handler may have interrupted us, and our own blocks are never sampled.
    if start.is_null()
        || !local.sampler.is_due()
        || local.mode.get() != Mode::User
        || turns::is_torn()
    {
        return local.sampler.skip();
    }
    thread::with_room(|| {
        let is_sampled = local.sampler.renew(config::options().sample_bytes, layout.size());
        let block = Block {
            start: start as usize,
            ..Block::homeless(layout.size(), layout.align(), Flags::NONE)
        };
        // SAFETY: its counter then shows that its record has to be removed.
        if is_sampled && unsafe { record(local, &block, capture(local, layout.size())) }.is_some() {
            count(start, layout.size(), 1);
        }
    });
}

#[inline(always)]
fn forget(block: *mut u8) -> Option<Record> {
    let local = thread::local();
    if !may_have_record(block) {
        return None;
    } else if local.mode.get() == Mode::Busy || turns::is_torn() {
        TABLE.note_untracked_block();
        return None;
    }
    let remove = |busy: &_| {
        // SAFETY: in this mode there is no span.
        unsafe { TABLE.remove(busy, Slot::NONE, sys::untagged(block as usize)) }
            .inspect(|it| _ = count_removal(local, it))
    };
    thread::with_room(|| local.busy(remove).inspect(|record| count(block, record.size(), -1)))
}

/// # Safety
/// As for [`GlobalAlloc::alloc`].
#[inline(never)]
pub unsafe fn allocate(inner: &dyn GlobalAlloc, layout: Layout, zeroed: bool) -> *mut u8 {
    // SAFETY: the caller's contract is passed on.
    unsafe {
        let block = if zeroed { inner.alloc_zeroed(layout) } else { inner.alloc(layout) };
        record_if_due(block, layout);
        block
    }
}

/// # Safety
/// As for [`GlobalAlloc::dealloc`].
#[inline(never)]
pub unsafe fn free(inner: &dyn GlobalAlloc, block: *mut u8, layout: Layout) {
    forget(block);
    // SAFETY: the caller's contract is passed on.
    unsafe { inner.dealloc(block, layout) };
}

/// The block is sampled afresh at its new size, so the estimates stay unbiased.
///
/// # Safety
/// As for [`GlobalAlloc::realloc`].
#[inline(never)]
pub unsafe fn reallocate(
    inner: &dyn GlobalAlloc,
    block: *mut u8,
    layout: Layout,
    size: usize,
) -> *mut u8 {
    let _ids = may_have_record(block).then(sweep::keep_id_ranges);
    let old = forget(block);
    // SAFETY: the caller's contract is passed on. If the call fails, the old block is still there.
    unsafe {
        let moved = inner.realloc(block, layout, size);
        record_if_due(moved, Layout::from_size_align_unchecked(size, layout.align()));
        if let Some(old) = old.filter(|_| moved.is_null()) {
            realloc::restore(thread::local(), &Block::of(block as usize, &old), old);
            count(block, old.size(), 1);
        }
        moved
    }
}
