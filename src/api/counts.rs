//! Counts what one piece of code allocates.

use crate::heap::{self, Tally};
use crate::report;
use crate::runtime;

/// What one thread allocated during [`count_allocations`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Counts(Tally);

impl Counts {
    /// How many allocations and reallocations there were.
    #[must_use]
    pub fn allocations(&self) -> usize {
        self.0.allocations as usize
    }

    /// The sizes that they asked for, added up.
    #[must_use]
    pub fn bytes(&self) -> usize {
        self.0.bytes as usize
    }

    /// The most by which the bytes that it allocated exceeded those that it freed. A block that
    /// `realloc` moves counts twice for that moment.
    #[must_use]
    pub fn peak_bytes(&self) -> usize {
        self.0.peak as usize
    }
}

/// Runs `body`, and counts what the calling thread allocates meanwhile. Other threads do not count,
/// so it is exact while other tests run.
///
/// If the tracker is turned off, or under `record_all=0`, the counts are too low, and a notice says so.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// let (number, counts) = leakhound::count_allocations(|| "42".parse::<u32>());
/// assert_eq!((number, counts.allocations()), (Ok(42), 0));
/// # }
/// ```
///
/// # Panics
/// If [`Tracker`](crate::Tracker) is not the global allocator.
#[track_caller]
pub fn count_allocations<T>(body: impl FnOnce() -> T) -> (T, Counts) {
    runtime::require_tracker();
    runtime::why_not_exact().inspect(|&error| report::notice_incomplete(error));
    let (value, tally) = heap::tally(body);
    (value, Counts(tally))
}
