//! What users call.

mod check;
mod checkpoint;
mod counts;
mod growth;
mod inspect;
pub mod malloc;
mod owners;
mod tracker;

#[cfg(feature = "macros")]
pub use check::check_should_panic;
pub use check::{check, check_all_freed, find_leaks};
pub use checkpoint::{Checkpoint, Statistics};
pub use counts::{Counts, count_allocations};
pub use growth::{GrowthCheck, check_growth};
pub use inspect::{check_heap, is_active, leaks, live, retainers, set_break_alloc, stuck_tasks};
pub use owners::{RootRegion, ignore, ignoring};
pub use tracker::Tracker;
