//! Runs a scan, or lists the table, and makes the report.

use crate::memory::List;
use crate::report::{Report, Subject};
use crate::scan::{self, Caller, Findings, Obstacle, Scope};
use crate::sys::RootFrame;
use crate::table::{Flags, TABLE};
use crate::thread::{self, CheckId};
use crate::{options, stack, start};

pub enum Inquiry {
    /// The leaks that no check has reported. This one also publishes its report.
    Exit,
    Leaks,
    Live,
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

impl Inquiry {
    /// `roots` is where the current thread's own roots start. With none, all of its stack counts.
    pub fn report(self, roots: Option<RootFrame>) -> Report {
        stack::on_new_stack(|| self.make_report(roots)).unwrap_or_else(|| {
            let obstacle =
                if TABLE.has_gaps() { Obstacle::UntrackedBlocks } else { Obstacle::OutOfMemory };
            Report::incomplete(self.subject(), obstacle)
        })
    }

    fn make_report(&self, roots: Option<RootFrame>) -> Report {
        let local = thread::local();
        local.busy(|| local.register());
        let report = thread::internally(|| Report::new(self.subject(), self.find(roots)));
        match self {
            Self::Exit => thread::internally(|| report.publish()),
            Self::Check { .. } => local.busy(|| {
                report.records().for_each(|record| TABLE.add_flags(record, Flags::REPORTED));
            }),
            _ => {}
        }
        report
    }

    fn subject(&self) -> Subject {
        match self {
            Self::Live => Subject::Live,
            Self::Since { .. } => Subject::Since,
            Self::Check { scans: false, .. } => Subject::Unfreed,
            _ => Subject::Leaks,
        }
    }

    fn find(&self, roots: Option<RootFrame>) -> Result<Findings, Obstacle> {
        start::why_disabled().map_or(Ok(()), Err)?;
        let options = options::get();
        let scope = match self {
            Self::Exit => Scope::Exit,
            Self::Leaks | Self::Live | Self::Since { .. } => Scope::Process,
            Self::Check { id, threads, .. } => Scope::Check { id: *id, threads },
        };
        match self.subject() {
            Subject::Leaks if !options.detect_leaks => Err(Obstacle::TurnedOff),
            Subject::Leaks => scan::find_leaks(
                scope,
                &Caller::new(roots)?,
                matches!(self, Self::Exit) && options.show_reachable,
            ),
            _ => scan::list_live(scope, if let Self::Since { epoch } = self { *epoch } else { 0 }),
        }
    }
}
