//! Questions about the whole heap, and breaks set from code.

use std::hint::black_box;
use std::sync::atomic::Ordering::Relaxed;

use crate::report::{self, NotExamined, Report, TaskGroup};
use crate::runtime::{self, Query};
use crate::scan::ScanError;
use crate::sys::{RootFrame, leakhound_break_alloc};
use crate::{heap, thread};

/// Whether a [`Tracker`](crate::Tracker) is the global allocator, and is recording blocks.
///
/// ```
/// if leakhound::is_active() {
///     assert!(leakhound::leaks().is_empty());
/// }
/// ```
#[must_use]
pub fn is_active() -> bool {
    runtime::is_active()
}

/// The blocks that nothing can reach now. They are reported again at exit.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// let report = leakhound::leaks();
/// assert!(report.is_empty(), "{report}");
/// # }
/// ```
///
/// # Panics
/// If [`Tracker`](crate::Tracker) is not the global allocator.
#[track_caller]
#[inline(never)]
pub fn leaks() -> Report {
    let marker = 0_u8;
    runtime::require_tracker();
    Query::Leaks.report(Some(RootFrame::Above(black_box(&raw const marker).addr())))
}

/// Every block that is live now, reachable or not, but for [`ignore`](crate::ignore)d ones.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// let buffer = std::hint::black_box(vec![0_u8; 4096]);
/// assert!(leakhound::live().bytes() >= buffer.len());
/// # }
/// ```
///
/// # Panics
/// If [`Tracker`](crate::Tracker) is not the global allocator.
#[track_caller]
pub fn live() -> Report {
    runtime::require_tracker();
    Query::Live.report(None)
}

/// Who holds the memory that is live: see [`Report::retainers`]. The report can also be written as a
/// [`Format::HeapSnapshot`](crate::Format::HeapSnapshot).
///
/// It stops the other threads while it copies the graph of blocks.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// for retainer in leakhound::retainers().retainers().iter().take(3) {
///     println!("{} bytes hang from {}", retainer.bytes(), retainer.root());
/// }
/// # }
/// ```
///
/// # Panics
/// If [`Tracker`](crate::Tracker) is not the global allocator.
#[track_caller]
#[inline(never)]
pub fn retainers() -> Report {
    let marker = 0_u8;
    runtime::require_tracker();
    Query::Retainers.report(Some(RootFrame::Above(black_box(&raw const marker).addr())))
}

/// The async tasks of the whole process that can never be woken, since nothing reachable has their waker.
///
/// It reads tokio 1.x, in a build with full debug information, and stops the other threads for a moment. When in
/// doubt, it does not list a task. A stale pointer on a stack can hide the newest task of a kind, so let a test
/// make several.
///
/// ```no_run
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() -> Result<(), leakhound::NotExamined> {
/// if let Some(tasks) = leakhound::stuck_tasks()?.first() {
///     panic!("{tasks}");
/// }
/// # Ok(()) }
/// ```
///
/// # Errors
/// If it has found none, but could not examine every task. So an empty list means that all were examined.
///
/// # Panics
/// If [`Tracker`](crate::Tracker) is not the global allocator.
#[track_caller]
#[inline(never)]
pub fn stuck_tasks() -> Result<Vec<TaskGroup>, NotExamined> {
    let marker = 0_u8;
    runtime::require_tracker();
    runtime::with_snapshot(
        RootFrame::Above(black_box(&raw const marker).addr()),
        report::stuck_tasks,
    )
}

/// Breaks on the allocation with this number, and returns the number that was set before. -1 is
/// off.
///
/// A break prints the block and its stack, then traps if a debugger is attached, and else goes on.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// assert_eq!(leakhound::set_break_alloc(3949), -1);
/// # }
/// ```
///
/// # Panics
/// If [`Tracker`](crate::Tracker) is not the global allocator.
#[track_caller]
pub fn set_break_alloc(number: i64) -> i64 {
    runtime::require_tracker();
    leakhound_break_alloc.swap(number, Relaxed)
}

/// Tests the guards of every block now, and under `debug_heap=1` every quarantined block too.
/// Returns whether all are intact. Damage is reported as a heap error, and fails the run.
///
/// If it cannot look, it prints a notice. It then returns false, unless the user has chosen that, as
/// by `enabled=0` or `strict=0`.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// assert!(leakhound::check_heap());
/// # }
/// ```
///
/// # Panics
/// If [`Tracker`](crate::Tracker) is not the global allocator.
#[track_caller]
pub fn check_heap() -> bool {
    runtime::require_tracker();
    let check =
        || thread::on_new_stack(|| Ok(heap::check_all()?)).unwrap_or(Err(ScanError::OutOfMemory));
    let errors = runtime::why_not_exact().map_or_else(check, Err);
    errors
        .inspect_err(|&error| report::notice_incomplete(error))
        .map_or_else(|error| !error.fails(), |errors| errors == 0)
}
