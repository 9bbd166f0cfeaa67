//! The shards for blocks that lie in no span.
//!
//! A block's shard follows from the 64 KiB region in which it starts. Neighbours share a small,
//! hot table, and threads with arenas of their own seldom meet.

use std::cell::UnsafeCell;

use parking_lot::lock_api::RawMutex;

use super::buckets::Buckets;
use super::record::REGION_BITS;
use crate::base::{Rank, RawLock};
use crate::thread::Busy;

pub const SHARDS: usize = 4096;

/// It is all zeros at first, so that the table takes no room in the executable. It is not a `Mutex`,
/// whose guard takes several calls in a debug build.
#[repr(align(64))]
pub struct Shard {
    pub lock: RawLock,
    records: UnsafeCell<Buckets>,
}

// SAFETY: the records are touched only under the lock.
unsafe impl Sync for Shard {}

impl Shard {
    pub const fn new() -> Self {
        Self { lock: RawLock::new(Rank::TableShard), records: UnsafeCell::new(Buckets::new()) }
    }

    /// `work` must not unwind.
    #[inline(always)]
    pub fn with<T>(&self, _: &Busy, work: impl FnOnce(&mut Buckets) -> T) -> T {
        self.lock.lock();
        // SAFETY: the lock is held while the reference lives.
        unsafe {
            let result = work(&mut *self.records.get());
            self.lock.unlock();
            result
        }
    }
}

#[inline(always)]
pub fn shard_of(address: usize) -> usize {
    let region = address >> REGION_BITS;
    // Arenas start at multiples of 64 MiB; the second term keeps their first regions apart.
    (region + (region >> 10) * 492) & (SHARDS - 1)
}
