//! The report at exit.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Query, heap_events};
use crate::scan::ScanError;
use crate::sys::{self, RootFrame};
use crate::table::TABLE;
use crate::thread::{self, Mode};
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
    let has_failed = if local.mode.get() == Mode::Busy || local.heap.is_in_inner.get() {
        report::notice_incomplete(match TABLE.has_untracked_blocks() {
            true => ScanError::UntrackedBlocks,
            false => ScanError::ExitInsideAllocator,
        });
        options.strict
    } else {
        let is_expected = sys::HAS_SCAN || options.asks_for_verdict();
        let is_wanted = options.detect_leaks && options.leak_check_at_exit && is_expected;
        let report = is_wanted.then(|| Query::Exit.report(roots));
        let saw_all = is_wanted && !report::has_been_incomplete();
        let write = || {
            thread::internally(|it| report::write_baseline(it, saw_all && !sys::is_interrupted()))
        };
        let fails_to_write =
            options.write_baseline && options.enabled && thread::on_new_stack(write) != Some(true);
        let fails_leak_check =
            report.is_some_and(|it| it.has_leaks() || (options.strict && !it.is_complete()));
        thread::on_new_stack(|| thread::internally(|_| heap::check_all()));
        heap_events::conclude() || fails_leak_check || fails_to_write
    };
    if has_failed && options.abort_on_error {
        std::process::abort();
    }
    (has_failed && options.exitcode != 0).then_some(options.exitcode.into())
}
