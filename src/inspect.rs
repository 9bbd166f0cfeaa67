//! Questions about the whole heap, and breaks set from code.

use std::hint::black_box;
use std::sync::atomic::Ordering::Relaxed;

use crate::inquiry::Inquiry;
use crate::scan::Obstacle;
use crate::sys::RootFrame;
use crate::{Report, heap, leakhound_break_alloc, report, stack, start};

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
    start::require_tracker();
    Inquiry::Leaks.report(Some(RootFrame::Above(black_box(&raw const marker).addr())))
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
    start::require_tracker();
    Inquiry::Live.report(None)
}

/// Breaks on the allocation with this number, and returns the number that was set before. -1 is off.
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
    start::require_tracker();
    leakhound_break_alloc.swap(number, Relaxed)
}

/// Tests the guards of every block now, and under `debug_heap=1` every quarantined block too.
/// Returns whether all are intact. Damage is reported as a heap error, and fails the run.
///
/// If it cannot look, as under `enabled=0`, it prints a notice, and returns false only under `strict=1`.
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
    let options = start::require_tracker();
    let check = || stack::on_new_stack(heap::check_all).unwrap_or(Err(Obstacle::OutOfMemory));
    let errors = start::why_disabled().map_or_else(check, Err);
    errors
        .inspect_err(|&obstacle| report::notice_incomplete(obstacle))
        .map_or(!options.strict, |errors| errors == 0)
}
