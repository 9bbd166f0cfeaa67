//! Checks: the leaks of one closure, such as a test's body.

use std::hint::black_box;
use std::time::Duration;

use crate::base::List;
use crate::heap;
use crate::report::{Report, Subject};
use crate::runtime::{self, Query};
use crate::scan::ScanError;
use crate::sys::{self, Progress, RootFrame};
use crate::table::TABLE;
use crate::thread::{self, CheckId};

/// Runs `body`, and panics with a report if it leaked.
///
/// A check answers for the blocks that its own thread allocated while it ran, and for those of
/// threads spawned under it that have ended. So checks can run in parallel, as tests do. A block
/// that a static, a thread-local, another thread or the returned value still owns is no leak.
///
/// If `body` panics, that panic goes on, unchecked.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// let words = leakhound::check(|| vec!["owned by the caller".to_owned()]);
/// assert_eq!(words.len(), 1);
/// # }
/// ```
///
/// # Panics
/// On a leak; on a heap error, such as a double free; if it could not check, unless under `strict=0`; and
/// if [`Tracker`](crate::Tracker) is not the global allocator.
#[track_caller]
pub fn check<T>(body: impl FnOnce() -> T) -> T {
    let (value, outcome) = run(body, true);
    outcome.enforce("leaked memory");
    value
}

/// Like [`check`], but returns the report. Its leaks are not reported again at exit.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// use std::hint::black_box;
///
/// let ((), report) = leakhound::find_leaks(|| std::mem::forget(black_box(vec![0_u8; 100])));
/// if report.is_complete() {
///     assert_eq!((report.bytes(), report.blocks()), (100, 1));
/// }
/// # }
/// ```
///
/// # Panics
/// If [`Tracker`](crate::Tracker) is not the global allocator.
#[track_caller]
pub fn find_leaks<T>(body: impl FnOnce() -> T) -> (T, Report) {
    let (value, outcome) = run(body, true);
    (value, outcome.report)
}

/// Runs `body`, and panics if any block that it allocated is still live, reachable or not.
///
/// This is the CRT's rule. It needs no scan, so it works on every platform, but it also counts the
/// returned value, a cache that is filled on first use, and a test's captured output.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// let length = leakhound::check_all_freed(|| "a b c".split(' ').collect::<Vec<_>>().len());
/// assert_eq!(length, 3);
/// # }
/// ```
///
/// # Panics
/// As [`check`] does.
#[track_caller]
pub fn check_all_freed<T>(body: impl FnOnce() -> T) -> T {
    let (value, outcome) = run(body, false);
    outcome.enforce("left memory allocated");
    value
}

#[track_caller]
#[inline(always)]
fn run<T>(body: impl FnOnce() -> T, scans: bool) -> (T, Outcome) {
    /// The body's locals must die with a frame that the scan leaves out.
    #[inline(never)]
    fn call<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    let check = Check::begin();
    let value = call(body);
    // The value has to be in memory, and so a root, during the scan.
    black_box(&value);
    let outcome = check.finish(scans);
    (value, outcome)
}

struct Check(Result<CheckId, ScanError>);

impl Check {
    #[track_caller]
    #[inline(never)]
    fn begin() -> Self {
        runtime::require_tracker();
        let begin = || {
            let local = thread::local();
            let check = local.begin_check()?;
            heap::begin_check(local);
            Ok(check)
        };
        Self(runtime::why_not_exact().map_or_else(|| thread::with_room(begin), Err))
    }

    #[inline(never)]
    fn finish(self, scans: bool) -> Outcome {
        let marker = 0_u8;
        let roots = RootFrame::Above(black_box(&raw const marker).addr());
        thread::with_room(|| {
            let report = self.report(scans, roots);
            let has_heap_errors = self.0.is_ok_and(|id| {
                heap::check_freed_under(id);
                thread::local().busy(|_| thread::has_heap_errors(id))
            });
            drop(self);
            Outcome { report, has_heap_errors }
        })
    }

    fn report(&self, scans: bool, roots: RootFrame) -> Report {
        match self.0.and_then(|id| Ok((id, threads_to_answer_for(id)?))) {
            Err(error) => Report::incomplete(Subject::Leaks, error),
            Ok((_, threads)) if threads.is_empty() && !TABLE.has_untracked_blocks() => {
                Report::empty(Subject::Leaks)
            }
            Ok((id, threads)) => Query::Check { id, threads, scans }.report(Some(roots)),
        }
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        if let Ok(id) = self.0 {
            thread::local().end_check(id);
        }
    }
}

/// This thread and the ended ones, as far as they have live blocks under the check.
fn threads_to_answer_for(check: CheckId) -> Result<List<u32>, ScanError> {
    // `thread::scope` returns just before its threads end, so one that is awake gets time to end.
    // One that sleeps belongs to a pool.
    const PAUSE: Duration = Duration::from_micros(500);
    const MAX_PAUSES: u32 = 1000;
    const MAX_PAUSES_ASLEEP: u32 = 40;

    let local = thread::local();
    let running = |serial: u32| {
        local.busy(|_| thread::is_running(serial)).filter(|_| serial != local.serial())
    };
    let mut threads = local.busy(|_| thread::check_threads(check, true))?;
    let mut asleep = 0;
    for _ in 0..MAX_PAUSES {
        let mut others = threads.iter().filter_map(|&serial| running(serial)).peekable();
        if others.peek().is_none() || asleep == MAX_PAUSES_ASLEEP {
            break;
        }
        asleep = if others.any(|id| matches!(sys::progress_of(id), Progress::Awake(_))) {
            0
        } else {
            asleep + 1
        };
        std::thread::sleep(PAUSE);
    }
    threads.retain(|&serial| running(serial).is_none());
    Ok(threads)
}

struct Outcome {
    report: Report,
    has_heap_errors: bool,
}

impl Outcome {
    /// `what` completes "the checked code …" if the report lists blocks.
    fn failure(&self, what: &str) -> Option<String> {
        if !self.report.is_empty() || self.report.error().is_some_and(ScanError::fails) {
            thread::on_new_stack(|| {
                thread::internally(|may_allocate| self.report.log_check(may_allocate))
            });
        }
        thread::internally(|_| match self.report.error() {
            _ if !self.report.is_empty() => {
                Some(format!("leakhound: the checked code {what}\n{}", self.report.with_causes()))
            }
            _ if self.has_heap_errors => Some(
                "leakhound: the checked code misused the heap; the report is on stderr".to_owned(),
            ),
            Some(error) if error.fails() => Some(format!(
                "leakhound: could not check this code, since {error}. With strict=0 it passes."
            )),
            _ => None,
        })
    }

    #[track_caller]
    fn enforce(&self, what: &str) {
        if let Some(message) = self.failure(what) {
            std::panic::panic_any(message);
        }
    }
}

/// A `#[should_panic]` test passes by panicking, so on a leak this returns instead.
#[cfg(feature = "macros")]
#[track_caller]
pub fn check_should_panic(body: impl FnOnce()) {
    let (result, outcome) =
        run(|| std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)), true);
    match (outcome.failure("leaked memory"), result) {
        (Some(message), _) => {
            eprintln!("{message}\nleakhound: so this test does not panic, and fails")
        }
        (None, Err(payload)) => std::panic::resume_unwind(payload),
        (None, Ok(())) => {}
    }
}
