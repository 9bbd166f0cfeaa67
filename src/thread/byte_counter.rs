//! How much is allocated, counted without a contended word.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::Cell;

/// A thread publishes its count when it is this far from zero.
const SLACK: i64 = 64 << 10;

static PUBLISHED: AtomicI64 = AtomicI64::new(0);
static PEAK: AtomicI64 = AtomicI64::new(0);

/// The bytes that one thread has allocated less those that it has freed, since it last published.
pub struct ByteCounter {
    now: Cell<i64>,
    highest: Cell<i64>,
    /// These three are sums over the thread's whole life.
    allocations: Cell<u64>,
    allocated: Cell<u64>,
    published: Cell<i64>,
    /// The highest that the sum has been since the innermost tally began.
    peak: Cell<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub allocations: u64,
    pub bytes: u64,
    pub peak: i64,
}

impl ByteCounter {
    pub const fn new() -> Self {
        Self {
            now: Cell::new(0),
            highest: Cell::new(0),
            allocations: Cell::new(0),
            allocated: Cell::new(0),
            published: Cell::new(0),
            peak: Cell::new(0),
        }
    }

    #[inline(always)]
    pub fn add(&self, bytes: usize) {
        let now = self.now.get() + bytes as i64;
        self.now.set(now);
        self.allocations.set(self.allocations.get() + 1);
        self.allocated.set(self.allocated.get().wrapping_add(bytes as u64));
        if now > self.highest.get() {
            self.highest.set(now);
            if now > SLACK {
                self.publish();
            }
        }
    }

    #[inline(always)]
    pub fn subtract(&self, bytes: usize) {
        self.now.set(self.now.get() - bytes as i64);
        if self.now.get() < -SLACK {
            self.publish();
        }
    }

    #[cold]
    pub fn publish(&self) {
        let own = self.published.replace(self.published.get() + self.now.get());
        self.peak.set(self.peak.get().max(own + self.highest.get()));
        let before = PUBLISHED.fetch_add(self.now.replace(0), Relaxed);
        PEAK.fetch_max(before + self.highest.replace(0), Relaxed);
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
        self.publish();
        let (allocations, allocated, start) =
            (self.allocations.get(), self.allocated.get(), self.published.get());
        let _outer = Outer(&self.peak, self.peak.replace(start));
        let value = work();
        self.publish();
        let (allocations, bytes) =
            (self.allocations.get() - allocations, self.allocated.get().wrapping_sub(allocated));
        (value, Tally { allocations, bytes, peak: self.peak.get() - start })
    }

    /// The most bytes that have been live, which is at least `live_now`.
    pub fn peak(&self, live_now: i64) -> i64 {
        self.publish();
        PEAK.fetch_max(live_now, Relaxed).max(live_now)
    }
}
