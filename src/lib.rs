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
//! nothing. One that leaks prints where, when it exits, and a status of 0 becomes 23. If it could not
//! be checked, it says why, and that becomes 24.
//!
//! | To | Use |
//! |---|---|
//! | fail the test that leaks | [`#[leakhound::test]`](test), [`check`], [`find_leaks`], [`check_all_freed`] |
//! | fail the test whose memory keeps growing | [`check_growth`], [`GrowthCheck`] |
//! | find async tasks that can never be woken | [`stuck_tasks`] |
//! | ask a running program | [`leaks`], [`live`], [`retainers`], [`Checkpoint`], [`Options::report_interval`] |
//! | see C's `malloc` too | [`track_malloc!`] |
//! | show that some code does not allocate | [`count_allocations`] |
//! | stop a debugger on an allocation | [`set_break_alloc`], [`Options::break_alloc`] |
//! | allow an intended leak | [`ignore`], [`ignoring`], [`RootRegion`], [`Options::suppressions`], [`Options::baseline`] |
//! | catch misuse of the heap | [`check_heap`], [`Options::debug_heap`], [`Options::guard_pages`] |
//! | change what is recorded or printed | [`Options`] |

// Each layer imports only those above it. `docs/architecture.md` says what each is for.
#[macro_use]
mod sys;

#[macro_use]
mod base;

mod inspect;

mod config;

mod thread;

mod stack;

mod table;

mod slots;

mod heap;

mod scan;

mod graph;

mod trend;

mod symbols;

mod report;

mod runtime;

mod api;

pub use api::{
    Checkpoint, Counts, GrowthCheck, RootRegion, Statistics, Tracker, check, check_all_freed,
    check_growth, check_heap, count_allocations, find_leaks, ignore, ignoring, is_active, leaks,
    live, retainers, set_break_alloc, stuck_tasks,
};
pub use config::{Color, Format, Options};
#[cfg(fuzzing)]
pub use config::{fuzz_baseline, fuzz_options, fuzz_suppressions};
pub use report::{
    Cause, Edge, Group, GrowthReport, Kind, Member, NotExamined, Report, Retainer, TaskGroup,
};
pub use symbols::Frame;
pub use sys::leakhound_break_alloc;

/// Also tracks the blocks of C's `malloc` family and of C++'s `new`, from any library.
///
/// They are numbered, reported and suppressed like Rust's, and what they point at is owned only while
/// they are reachable themselves. It goes beside the allocator line, in the executable.
///
/// ```
/// #[global_allocator]
/// static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// leakhound::track_malloc!();
/// # fn main() {}
/// ```
///
/// It needs Linux, on x86-64 or 64-bit Arm, with glibc as a shared library. On any other target it
/// builds, and does nothing. Nor does it under `record_all=0`.
#[macro_export]
macro_rules! track_malloc {
    () => {
        $crate::__define_malloc! {
            $crate::__private::malloc;
            malloc(size: usize) -> *mut u8;
            calloc(count: usize, size: usize) -> *mut u8;
            realloc(block: *mut u8, size: usize) -> *mut u8;
            free(block: *mut u8);
            memalign(align: usize, size: usize) -> *mut u8;
            aligned_alloc(align: usize, size: usize) -> *mut u8;
            posix_memalign(result: *mut *mut u8, align: usize, size: usize) -> i32;
            valloc(size: usize) -> *mut u8;
            pvalloc(size: usize) -> *mut u8;
            malloc_usable_size(block: *mut u8) -> usize;
            pthread_getattr_np(thread: usize, attributes: *mut ::core::ffi::c_void) -> i32;
            malloc_trim(pad: usize) -> i32;
            mallinfo2() -> $crate::__private::malloc::Usage<usize>;
            mallinfo() -> $crate::__private::malloc::Usage<i32>;
        }
    };
}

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

/// For the expansion of our macros, and for `cargo-leakhound`, only.
#[doc(hidden)]
pub mod __private {
    #[cfg(feature = "macros")]
    pub use leakhound_macros::checked;

    #[cfg(feature = "macros")]
    pub use crate::api::check_should_panic;
    pub use crate::api::malloc;
}
