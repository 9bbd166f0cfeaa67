//! How much one thread has allocated and freed, counted without a contended word.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use crate::base::Cell;
use crate::sys;

/// A thread publishes its count when that has moved this far.
const SLACK: i64 = 64 << 10;

/// The sum of what the threads have published, and the highest that the live bytes have been.
static SHARED: [AtomicI64; 2] = [const { AtomicI64::new(0) }; 2];

/// The blocks and the bytes that signal handlers have freed while their threads were counting.
static FREED_ASIDE: [AtomicI64; 2] = [const { AtomicI64::new(0) }; 2];

/// Exact sums over the program's blocks.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub live_bytes: i64,
    pub live_blocks: i64,
    pub bytes: i64,
    pub blocks: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub allocations: u64,
    pub bytes: u64,
    pub peak: i64,
}

/// Sums over a thread's life. Only that thread writes them, and any may read them.
pub struct Sums {
    blocks: AtomicU64,
    bytes: AtomicU64,
    frees: AtomicU64,
    live_bytes: AtomicU64,
}

/// Zeros make a new one.
pub struct Counter {
    pub sums: Sums,
    /// The live bytes when it last published, and the highest that they have been since.
    published: Cell<i64>,
    highest: Cell<i64>,
    /// The highest that they have been since the innermost tally began.
    peak: Cell<i64>,
}

impl Sums {
    pub fn add_to(&self, totals: &mut Totals) {
        let [blocks, bytes, frees, live_bytes] =
            [&self.blocks, &self.bytes, &self.frees, &self.live_bytes]
                .map(|it| it.load(Relaxed) as i64);
        totals.live_bytes += live_bytes;
        totals.live_blocks += blocks - frees;
        totals.bytes = totals.bytes.wrapping_add(bytes);
        totals.blocks += blocks;
    }
}

impl Counter {
    #[inline(always)]
    pub fn add(&self, bytes: usize) {
        sys::add_alone(&self.sums.blocks, 1);
        sys::add_alone(&self.sums.bytes, bytes as u64);
        let live = sys::add_alone(&self.sums.live_bytes, bytes as u64) as i64;
        if live > self.highest.get() {
            self.highest.set(live);
            if live.wrapping_sub(self.published.get()) > SLACK {
                self.publish();
            }
        }
    }

    /// Returns how many blocks the thread has now freed.
    #[inline(always)]
    pub fn subtract(&self, bytes: usize) -> u64 {
        let live = sys::add_alone(&self.sums.live_bytes, (bytes as u64).wrapping_neg()) as i64;
        if self.published.get().wrapping_sub(live) > SLACK {
            self.publish();
        }
        sys::add_alone(&self.sums.frees, 1)
    }

    #[cold]
    pub fn publish(&self) {
        let live = self.sums.live_bytes.load(Relaxed) as i64;
        let (before, highest) = (self.published.replace(live), self.highest.replace(live));
        self.peak.set(self.peak.get().max(highest));
        peak(SHARED[0].fetch_add(live - before, Relaxed) + highest - before);
    }

    /// Counts what this thread allocates while `work` runs.
    pub fn tally<T>(&self, work: impl FnOnce() -> T) -> (T, Tally) {
        /// Gives the tally around this one its peak back, also if `work` panics.
        struct Outer<'a>(&'a Cell<i64>, i64);
        impl Drop for Outer<'_> {
            fn drop(&mut self) {
                self.0.set(self.0.get().max(self.1));
            }
        }
        let sums = || (self.sums.blocks.load(Relaxed), self.sums.bytes.load(Relaxed));
        self.publish();
        let ((blocks, bytes), start) = (sums(), self.published.get());
        let _outer = Outer(&self.peak, self.peak.replace(start));
        let value = work();
        self.publish();
        let (allocations, bytes) = (sums().0 - blocks, sums().1.wrapping_sub(bytes));
        (value, Tally { allocations, bytes, peak: self.peak.get() - start })
    }
}

/// The most bytes that have been live, which is at least `live_now`.
pub fn peak(live_now: i64) -> i64 {
    SHARED[1].fetch_max(live_now, Relaxed).max(live_now)
}

pub fn count_free_aside(bytes: usize) {
    FREED_ASIDE[0].fetch_add(1, Relaxed);
    FREED_ASIDE[1].fetch_add(bytes as i64, Relaxed);
}

impl Totals {
    /// One thread's free may have been read and not another's allocation, so it keeps the sums above 0.
    pub fn settled(self) -> Self {
        let [blocks, bytes] = FREED_ASIDE.each_ref().map(|it| it.load(Relaxed));
        Self {
            live_bytes: (self.live_bytes - bytes).max(0),
            live_blocks: (self.live_blocks - blocks).max(0),
            ..self
        }
    }
}
