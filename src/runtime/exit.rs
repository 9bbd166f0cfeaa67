//! The verdict at exit.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Query, coverage, heap_events, history};
use crate::config::{self, State};
use crate::heap;
use crate::report::{self, Report, journal};
use crate::scan::ScanError;
use crate::sys::{self, RootFrame};
use crate::table::TABLE;
use crate::thread::{self, MayAllocate, Mode};

/// Replaces 0 when something was not checked.
const UNCHECKED_STATUS: u8 = 24;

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
    let status = judge(roots).announce();
    if sys::is_interrupted() {
        sys::die_of_interrupt();
    }
    status
}

struct Verdict {
    /// A leak, a heap error, or a baseline that could not be written.
    has_failed: bool,
    /// Why some leak could have gone unseen.
    gap: Option<ScanError>,
}

fn judge(roots: Option<RootFrame>) -> Verdict {
    let (options, local) = (config::options(), thread::local());
    let is_wanted = options.detect_leaks && options.leak_check_at_exit;
    if local.mode.get() == Mode::Busy || local.is_in_inner() {
        let error = match TABLE.has_untracked_blocks() {
            true => ScanError::UntrackedBlocks,
            false => ScanError::ExitInsideAllocator,
        };
        report::notice_incomplete(error);
        let gap = if is_wanted && options.record_all { error } else { ScanError::TurnedOff };
        return Verdict { has_failed: heap_events::conclude(), gap: Some(gap) };
    }
    history::conclude();
    // This comes first, so that the report counts what it finds.
    if options.record_all {
        thread::on_new_stack(|| thread::internally(|_| _ = heap::check_all()));
    }
    let (has_leaks, gap) = match is_wanted {
        true => {
            Query::Exit.answer(roots, &mut |report: Report| (report.has_leaks(), report.error()))
        }
        false => (false, Some(ScanError::TurnedOff)),
    };
    let finished = thread::on_new_stack(|| thread::internally(|it| finish(it, gap)));
    let (is_written, gap) =
        finished.unwrap_or((!options.write_baseline, gap.or(Some(ScanError::OutOfMemory))));
    Verdict { has_failed: heap_events::conclude() || has_leaks || !is_written, gap }
}

/// Writes the baseline, if that is asked for. Returns whether all is well with it, and the whole run's gap.
fn finish(may_allocate: &MayAllocate, gap: Option<ScanError>) -> (bool, Option<ScanError>) {
    let options = config::options();
    let gap = gap.or_else(|| {
        coverage::why_partly_unseen(may_allocate).inspect(|&it| report::notice_incomplete(it))
    });
    let saw_all = gap.is_none() && !report::has_been_incomplete() && !sys::is_interrupted();
    let writes = options.write_baseline && options.enabled;
    (!writes || report::write_baseline(may_allocate, saw_all), gap)
}

impl Verdict {
    fn announce(self) -> Option<i32> {
        let options = config::options();
        let gap = self.gap.or((!journal::is_whole()).then_some(ScanError::NoJournal));
        let is_unchecked = gap.is_some_and(ScanError::fails);
        // A forked child shares its parent's record.
        if let Some(launch) = config::launch().filter(|_| thread::first_own_epoch() == 0) {
            launch.set_state(match gap {
                None => State::Checked,
                Some(gap) if is_unchecked => State::Unchecked(gap.reason()),
                Some(gap) => State::Excused(gap.reason()),
            });
        }
        if (self.has_failed || is_unchecked) && options.abort_on_error {
            std::process::abort();
        }
        let status = if self.has_failed { options.exitcode } else { UNCHECKED_STATUS };
        let keeps_status = options.exitcode == 0 || config::is_quiet();
        // The command replaces the status for what was not checked, since it may have been told to allow that.
        let is_ours_to_fail =
            is_unchecked && (config::launch().is_none() || thread::first_own_epoch() != 0);
        ((self.has_failed || is_ours_to_fail) && !keeps_status).then_some(status.into())
    }
}
