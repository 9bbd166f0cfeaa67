//! The report at exit.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Query, heap_events};
use crate::report::Report;
use crate::scan::ScanError;
use crate::sys::{self, RootFrame};
use crate::table::TABLE;
use crate::thread::{self, MayAllocate, Mode};
use crate::{config, heap, report};

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

pub fn has_begun() -> bool {
    HAS_BEGUN.load(Relaxed)
}

/// There will be no report at exit, nor any live one.
pub fn cancel() {
    HAS_BEGUN.store(true, Relaxed);
}

/// Reports on the process as it exits. Returns the status that should replace 0.
pub fn report(roots: Option<RootFrame>) -> Option<i32> {
    if HAS_BEGUN.swap(true, Relaxed) {
        // The thread that has begun is about to end the process, with the signal.
        while sys::is_interrupted() {
            std::thread::sleep(Duration::from_millis(50));
        }
        return None;
    }
    let status = conclude(roots);
    if sys::is_interrupted() {
        sys::die_of_interrupt();
    }
    status
}

fn conclude(roots: Option<RootFrame>) -> Option<i32> {
    let options = config::options();
    let local = thread::local();
    let has_failed = if local.mode.get() == Mode::Busy || local.is_in_inner() {
        report::notice_incomplete(match TABLE.has_untracked_blocks() {
            true => ScanError::UntrackedBlocks,
            false => ScanError::ExitInsideAllocator,
        });
        options.strict
    } else {
        let is_expected = sys::HAS_SCAN || options.asks_for_verdict();
        let is_wanted = options.detect_leaks && options.leak_check_at_exit && is_expected;
        let fails = |report: Report| {
            report.has_leaks() || (config::options().strict && !report.is_complete())
        };
        let fails_leak_check = is_wanted && Query::Exit.answer(roots, fails);
        let fails_after = thread::on_new_stack(|| thread::internally(|it| finish(it, is_wanted)));
        heap_events::conclude() || fails_after.unwrap_or(options.write_baseline) || fails_leak_check
    };
    if has_failed && options.abort_on_error {
        std::process::abort();
    }
    (has_failed && options.exitcode != 0).then_some(options.exitcode.into())
}

/// Checks the heap, and writes the baseline. Returns whether either fails the run.
fn finish(may_allocate: &MayAllocate, has_scanned: bool) -> bool {
    let options = config::options();
    if options.record_all {
        let _ = heap::check_all();
    }
    let saw_all = has_scanned && !report::has_been_incomplete() && !sys::is_interrupted();
    options.write_baseline && options.enabled && !report::write_baseline(may_allocate, saw_all)
}
