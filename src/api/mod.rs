//! What users call.

mod check;
mod checkpoint;
mod inspect;
mod owners;
mod tracker;

#[cfg(feature = "macros")]
pub use check::check_should_panic;
pub use check::{check, check_all_freed, find_leaks};
pub use checkpoint::{Checkpoint, Statistics};
pub use inspect::{check_heap, leaks, live, retainers, set_break_alloc};
pub use owners::{RootRegion, ignore, ignoring};
pub use tracker::Tracker;
