//! How much is allocated, counted without a contended word.

use std::cell::Cell;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

/// A thread publishes its count when it is this far from zero.
const SLACK: i64 = 64 << 10;

static PUBLISHED: AtomicI64 = AtomicI64::new(0);
static PEAK: AtomicI64 = AtomicI64::new(0);

/// The bytes that one thread has allocated less those that it has freed, since it last published.
pub struct ByteCounter {
    now: Cell<i64>,
    highest: Cell<i64>,
}

impl ByteCounter {
    pub const fn new() -> Self {
        Self { now: Cell::new(0), highest: Cell::new(0) }
    }

    #[inline(always)]
    pub fn add(&self, bytes: usize) {
        let now = self.now.get() + bytes as i64;
        self.now.set(now);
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
        let before = PUBLISHED.fetch_add(self.now.replace(0), Relaxed);
        PEAK.fetch_max(before + self.highest.replace(0), Relaxed);
    }

    /// The most bytes that have been live, which is at least `live_now`.
    pub fn peak(&self, live_now: i64) -> i64 {
        self.publish();
        PEAK.fetch_max(live_now, Relaxed).max(live_now)
    }
}
