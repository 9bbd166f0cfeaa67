//! Runs a scan, or lists the table, and makes the report.

use std::time::{Duration, Instant};

use crate::base::List;
use crate::config::{self, Format};
use crate::report::{Report, Subject};
use crate::scan::{self, Caller, Findings, ScanError, Scope, Snapshot};
use crate::sys::{self, RootFrame};
use crate::table::{Flags, TABLE};
use crate::thread::{self, CheckId, MayAllocate};

pub enum Query {
    /// The leaks that no check has reported. This one also publishes its report.
    Exit,
    Leaks,
    Live,
    Retainers,
    /// The live blocks of this epoch and later ones.
    Since {
        epoch: u64,
    },
    /// What `threads` leaked under a check; or, unless `scans`, all that they left allocated.
    Check {
        id: CheckId,
        threads: List<u32>,
        scans: bool,
    },
}

impl Query {
    /// `roots` is where the current thread's own roots start. With none, all of its stack counts.
    pub fn report(self, roots: Option<RootFrame>) -> Report {
        // Unoptimised, each frame that returned a report would have copies of it.
        let mut report = Report::empty(self.subject());
        self.answer(roots, &mut |made| report = made);
        report
    }

    /// The same, but only what `then` makes of the report comes back to the program's small stack.
    pub fn answer<T>(self, roots: Option<RootFrame>, then: &mut dyn FnMut(Report) -> T) -> T {
        thread::on_new_stack(|| then(self.make_report(roots))).unwrap_or_else(|| self.give_up(then))
    }

    #[inline(never)]
    fn give_up<T>(&self, then: &mut dyn FnMut(Report) -> T) -> T {
        let error = if TABLE.has_untracked_blocks() {
            ScanError::UntrackedBlocks
        } else {
            ScanError::OutOfMemory
        };
        then(Report::incomplete(self.subject(), error))
    }

    fn make_report(&self, roots: Option<RootFrame>) -> Report {
        let local = thread::local();
        local.busy(|_| local.register());
        let mut report = thread::internally(|may_allocate| match self {
            Self::Retainers => Report::of_snapshot(may_allocate, snapshot(roots)),
            _ => Report::new(
                may_allocate,
                self.subject(),
                self.find(roots),
                !matches!(self, Self::Leaks),
            ),
        });
        match self {
            Self::Exit => thread::internally(|may_allocate| {
                let options = config::options();
                let is_wanted = options.show_reachable || options.format == Format::HeapSnapshot;
                if options.wants_snapshot() && is_wanted && !report.is_empty() {
                    report.add_snapshot(may_allocate, snapshot(roots), None);
                }
                if options.report_unused {
                    report.add_unused(may_allocate);
                }
                report.publish(may_allocate);
            }),
            Self::Check { .. } => local.busy(|busy| {
                report.records().for_each(|record| TABLE.add_flags(busy, record, Flags::REPORTED));
            }),
            _ => {}
        }
        report
    }

    fn subject(&self) -> Subject {
        match self {
            Self::Live => Subject::Live,
            Self::Retainers => Subject::Held,
            Self::Since { .. } => Subject::Since,
            Self::Check { scans: false, .. } => Subject::Unfreed,
            _ => Subject::Leaks,
        }
    }

    fn find(&self, roots: Option<RootFrame>) -> Result<Findings, ScanError> {
        super::why_disabled().map_or(Ok(()), Err)?;
        let options = config::options();
        let scope = match self {
            Self::Exit => Scope::Exit,
            Self::Check { id, threads, .. } => Scope::Check { id: *id, threads },
            _ => Scope::Process,
        };
        match self.subject() {
            Subject::Leaks if !options.record_all => Err(ScanError::Sampled),
            Subject::Leaks if !options.detect_leaks => Err(ScanError::TurnedOff),
            Subject::Leaks => {
                let caller = Caller::new(roots)?;
                let with_reachable = matches!(self, Self::Exit) && options.show_reachable;
                patiently(|| scan::find_leaks(scope, &caller, with_reachable))
            }
            _ => scan::list_live(scope, if let Self::Since { epoch } = self { *epoch } else { 0 }),
        }
    }
}

/// Waits out a cause that may pass, such as a thread in the middle of a `write`. All threads run meanwhile.
fn patiently<T>(scan: impl Fn() -> Result<T, ScanError>) -> Result<T, ScanError> {
    const PATIENCE: Duration = Duration::from_secs(4);
    let (mut first_failure, mut pause) = (None, Duration::from_millis(10));
    loop {
        match scan() {
            // A clean run does not even read the clock.
            Err(error)
                if error.may_pass()
                    && first_failure.get_or_insert_with(Instant::now).elapsed() < PATIENCE =>
            {
                sys::sleep(pause);
                pause = (2 * pause).min(PATIENCE / 16);
            }
            outcome => return outcome,
        }
    }
}

/// The thread is on a side stack.
pub fn snapshot(roots: Option<RootFrame>) -> Result<Snapshot, ScanError> {
    super::why_not_exact().map_or(Ok(()), Err)?;
    let caller = Caller::new(roots)?;
    patiently(|| scan::snapshot(&caller))
}

/// Gives `work` a snapshot, on a stack that is thrown away.
pub fn with_snapshot<T>(
    roots: RootFrame,
    work: impl Fn(&MayAllocate, Result<Snapshot, ScanError>) -> T,
) -> T {
    let local = thread::local();
    local.busy(|_| local.register());
    let done = thread::on_new_stack(|| thread::internally(|it| work(it, snapshot(Some(roots)))));
    done.unwrap_or_else(|| thread::internally(|it| work(it, Err(ScanError::OutOfMemory))))
}
