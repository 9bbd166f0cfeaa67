//! The report at exit.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::inquiry::Inquiry;
use crate::scan::Obstacle;
use crate::sys::RootFrame;
use crate::table::TABLE;
use crate::thread::{self, Mode};
use crate::{heap, options, report, stack, start, sys};

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

pub fn has_begun() -> bool {
    HAS_BEGUN.load(Relaxed)
}

pub fn is_wanted() -> bool {
    start::is_global_allocator() && start::has_a_word_at_exit()
}

/// Reports on the process as it exits. Returns the status that should replace 0.
pub fn report(roots: Option<RootFrame>) -> Option<i32> {
    let options = options::get();
    if HAS_BEGUN.swap(true, Relaxed) {
        return None;
    }
    let local = thread::local();
    let has_failed = if local.mode.get() == Mode::Busy || local.is_in_inner.get() {
        report::notice_incomplete(match TABLE.has_gaps() {
            true => Obstacle::UntrackedBlocks,
            false => Obstacle::ExitInsideAllocator,
        });
        options.strict
    } else {
        let is_expected = sys::HAS_SCAN || options.asks_for_verdict();
        let fails_leak_check =
            options.detect_leaks && options.leak_check_at_exit && is_expected && {
                let report = Inquiry::Exit.report(roots);
                report.has_leaks() || (options.strict && !report.is_complete())
            };
        stack::on_new_stack(|| thread::internally(heap::check_all));
        heap::conclude_errors() || fails_leak_check
    };
    if has_failed && options.abort_on_error {
        std::process::abort();
    }
    (has_failed && options.exitcode != 0).then_some(options.exitcode.into())
}
