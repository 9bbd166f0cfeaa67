//! The report at exit.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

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

/// Reports on the process as it exits. Returns the status that should replace 0.
pub fn report(roots: Option<RootFrame>) -> Option<i32> {
    let options = config::options();
    if HAS_BEGUN.swap(true, Relaxed) {
        return None;
    }
    let local = thread::local();
    let has_failed = if local.mode.get() == Mode::Busy || local.heap.is_in_inner.get() {
        report::notice_incomplete(match TABLE.has_untracked_blocks() {
            true => ScanError::UntrackedBlocks,
            false => ScanError::ExitInsideAllocator,
        });
        options.strict
    } else {
        let is_expected = sys::HAS_SCAN || options.asks_for_verdict();
        let fails_leak_check =
            options.detect_leaks && options.leak_check_at_exit && is_expected && {
                let report = Query::Exit.report(roots);
                report.has_leaks() || (options.strict && !report.is_complete())
            };
        thread::on_new_stack(|| thread::internally(|_| heap::check_all()));
        heap_events::conclude() || fails_leak_check
    };
    if has_failed && options.abort_on_error {
        std::process::abort();
    }
    (has_failed && options.exitcode != 0).then_some(options.exitcode.into())
}
