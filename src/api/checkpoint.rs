//! What has been allocated since some moment, and how much.

use std::fmt;
use std::ops::Sub;

use crate::report::Report;
use crate::runtime::{self, Query};
use crate::{heap, thread};

/// A moment in the life of the heap, across all threads.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// use leakhound::Checkpoint;
///
/// let before = Checkpoint::now();
/// let cache = std::hint::black_box(vec![0_u8; 1000]);
/// assert_eq!(before.allocated_since().bytes(), 1000);
///
/// let change = Checkpoint::now().statistics() - before.statistics();
/// assert_eq!((change.live_bytes(), change.live_blocks()), (1000, 1));
/// # drop(cache) }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Checkpoint {
    epoch: u64,
    statistics: Statistics,
}

impl Checkpoint {
    /// It stops no thread, and takes microseconds however large the heap is.
    ///
    /// # Panics
    /// If [`Tracker`](crate::Tracker) is not the global allocator.
    #[track_caller]
    pub fn now() -> Self {
        let options = runtime::require_tracker();
        let local = thread::local();
        let epoch = thread::advance_epoch();
        let estimates = (!options.record_all).then(heap::sampled::estimates);
        let totals = estimates.map_or_else(|| local.busy(heap::totals), |(totals, _)| totals);
        let heap::Totals { live_bytes, live_blocks, bytes: total_bytes, blocks: total_blocks } =
            totals;
        let peak_bytes = estimates.map_or_else(|| heap::peak_bytes(live_bytes), |(_, peak)| peak);
        Self {
            epoch,
            statistics: Statistics {
                live_bytes,
                live_blocks,
                total_bytes,
                total_blocks,
                peak_bytes,
            },
        }
    }

    /// The blocks that any thread has allocated or reallocated since, and that are still live.
    pub fn allocated_since(&self) -> Report {
        Query::Since { epoch: self.epoch }.report(None)
    }

    /// The heap's figures at that moment.
    pub fn statistics(&self) -> Statistics {
        self.statistics
    }
}

/// The heap's figures at a [`Checkpoint`], or the difference of two, which may be negative.
///
/// They count the program's blocks, ignored ones too, at the sizes that it asked for. They display
/// as the CRT's do, with every block as a `Normal` one. Under `record_all=0` they are estimates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Statistics {
    live_bytes: i64,
    live_blocks: i64,
    total_bytes: i64,
    total_blocks: i64,
    peak_bytes: i64,
}

impl Statistics {
    /// The size of the blocks that are live.
    #[must_use]
    pub fn live_bytes(&self) -> i64 {
        self.live_bytes
    }

    /// How many blocks are live.
    #[must_use]
    pub fn live_blocks(&self) -> i64 {
        self.live_blocks
    }

    /// The size of all allocations and reallocations so far.
    #[must_use]
    pub fn total_bytes(&self) -> i64 {
        self.total_bytes
    }

    /// How many allocations and reallocations there have been.
    #[must_use]
    pub fn total_blocks(&self) -> i64 {
        self.total_blocks
    }

    /// The most bytes that have been live at once. With one thread it is exact; with more, it can
    /// be off by 64 KiB for each that is running. A block that `realloc` moves counts twice then.
    #[must_use]
    pub fn peak_bytes(&self) -> i64 {
        self.peak_bytes
    }
}

impl Sub for Statistics {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            live_bytes: self.live_bytes - earlier.live_bytes,
            live_blocks: self.live_blocks - earlier.live_blocks,
            total_bytes: self.total_bytes - earlier.total_bytes,
            total_blocks: self.total_blocks - earlier.total_blocks,
            peak_bytes: self.peak_bytes - earlier.peak_bytes,
        }
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for kind in ["Free", "Normal", "CRT", "Ignore", "Client"] {
            let (bytes, blocks) =
                if kind == "Normal" { (self.live_bytes, self.live_blocks) } else { (0, 0) };
            writeln!(f, "{bytes} bytes in {blocks} {kind} Blocks.")?;
        }
        writeln!(
            f,
            "Largest number used: {} bytes.\nTotal allocations: {} bytes.",
            self.peak_bytes, self.total_bytes
        )?;
        if crate::config::options().record_all {
            Ok(())
        } else {
            writeln!(f, "These are estimates, from samples.")
        }
    }
}
