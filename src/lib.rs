//! Finds memory leaks from inside the process, on stable Rust.
//!
//! ```
//! #[global_allocator]
//! static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
//! # fn main() {}
//! ```
//!
//! That is the whole set-up. A *leak* is a live block that nothing can reach: statics,
//! thread-locals, running threads and C libraries own what they point at. A clean program prints
//! nothing. One that leaks prints where, when it exits, and a status of 0 becomes 23.
//!
//! | To | Use |
//! |---|---|
//! | fail the test that leaks | [`#[leakhound::test]`](test), [`check`], [`find_leaks`], [`check_all_freed`] |
//! | ask a running program | [`leaks`], [`live`], [`Checkpoint`], [`Options::report_interval`] |
//! | stop a debugger on an allocation | [`set_break_alloc`], [`Options::break_alloc`] |
//! | allow an intended leak | [`ignore`], [`ignoring`], [`RootRegion`], [`Options::suppressions`] |
//! | catch misuse of the heap | [`check_heap`], [`Options::debug_heap`], [`Options::guard_pages`] |
//! | change what is recorded or printed | [`Options`] |

mod check;
mod checkpoint;
mod exit;
mod fork;
mod freeze;
mod handoff;
mod heap;
mod inquiry;
mod inspect;
mod lock;
mod memory;
mod monitor;
mod options;
mod owners;
mod report;
mod scan;
mod stack;
mod start;
mod suppress;
mod sys;
mod table;
mod thread;
mod tracker;

pub use check::{check, check_all_freed, find_leaks};
pub use checkpoint::{Checkpoint, Statistics};
pub use inspect::{check_heap, leaks, live, set_break_alloc};
pub use options::{Color, Format, Options};
pub use owners::{RootRegion, ignore, ignoring};
pub use report::{Cause, Frame, Group, Kind, Report};
pub use sys::leakhound_break_alloc;
pub use tracker::Tracker;
#[cfg(fuzzing)]
pub use {options::properties::fuzz_options, suppress::properties::fuzz_suppressions};

/// Makes a function a test, and puts a [`check`] around it.
///
/// It works alone, or above `#[tokio::test]` and the like. A leak also fails a `#[should_panic]`
/// test.
///
/// ```
/// #[global_allocator]
/// static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
///
/// #[leakhound::test]
/// fn parses() -> Result<(), std::num::ParseIntError> {
///     assert_eq!("7".parse::<u8>()?, 7);
///     Ok(())
/// }
/// # fn main() {}
/// ```
///
/// An `async fn` needs a runtime's attribute too:
///
/// ```compile_fail
/// #[leakhound::test]
/// async fn fetches() {}
/// ```
#[cfg(feature = "macros")]
pub use leakhound_macros::test;

/// For the attribute's expansion only.
#[cfg(feature = "macros")]
#[doc(hidden)]
pub mod __private {
    pub use leakhound_macros::checked;

    pub use crate::check::check_should_panic;
}
