//! Finds the blocks that nothing can reach.
//!
//! A scan first marks from the roots at hand, while other threads run. Only if some block is still
//! unaccounted for does it stop them and mark again from everything. Throughout, the table is
//! frozen and only private memory is used, since a stopped thread may be inside `malloc`.

mod findings;
mod index;
mod marker;
mod process_memory;
mod roots;

use std::fmt;
use std::time::Duration;

pub use findings::{Findings, Found, Preview, Status};
use index::{Entry, Index, Role};
use marker::Marker;
pub use process_memory::LazyReader;
use process_memory::ProcessMemory;
use roots::Roots;
#[allow(unused_imports, reason = "only Windows needs `visit_gaps`")]
pub use roots::{Caller, REGIONS, visit_gaps};

use crate::freeze::{Frozen, freeze};
use crate::memory::OutOfMemory;
use crate::sys::{self, World};
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, CheckId, Origin, SpanCopy};

/// How long a thread may stay inside the allocator, or ignore a request to stop.
pub const PATIENCE: Duration = Duration::from_secs(3);

/// Why a scan could not see everything.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[allow(dead_code, reason = "each platform meets only some")]
pub enum Obstacle {
    TurnedOff,
    Unsupported,
    OutOfMemory,
    UntrackedBlocks,
    StuckInAllocator,
    NoProcessInfo,
    Unreadable,
    ThreadWouldNotStop,
    HiddenPages,
    Sandboxed,
    SharedStd,
    AnotherChecker,
    ExitInsideAllocator,
    NoSymbols,
}

impl From<OutOfMemory> for Obstacle {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TurnedOff => "leak checking is turned off by enabled=0 or detect_leaks=0",
            Self::Unsupported => "this platform has no reachability scan",
            Self::OutOfMemory => "there was no memory for it",
            Self::UntrackedBlocks => {
                "some blocks have no record, for lack of memory or because a signal handler allocated"
            }
            Self::StuckInAllocator => "a thread would not leave the allocator",
            Self::NoProcessInfo => "the process's threads and mappings could not be listed (on Linux, from /proc)",
            Self::Unreadable => "the process may not read its own memory through the kernel",
            Self::ThreadWouldNotStop => "a thread could not be stopped",
            Self::NoSymbols => "the names that suppressions match could not be looked up",
            Self::HiddenPages => {
                "some memory that may hold pointers is paged out to a file or a server, or cannot be read"
            }
            Self::Sandboxed => "the program's seccomp filter may forbid stopping its threads",
            Self::SharedStd => {
                "std is a shared library that does not use the global allocator, as under -Cprefer-dynamic \
                 and in the tests of a proc-macro crate"
            }
            Self::AnotherChecker => "leakhound stands aside under Miri, Valgrind or a sanitizer",
            Self::ExitInsideAllocator => "a signal handler exited from inside the allocator",
        })
    }
}

/// The blocks that a report answers for.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    /// All that this process allocated.
    Process,
    /// The same, less what checks have reported.
    Exit,
    /// What these threads, sorted by serial, allocated under a check.
    Check { id: CheckId, threads: &'a [u32] },
}

impl Scope<'_> {
    fn role(&self, record: &Record, spans: &SpanCopy) -> Role {
        let flags = record.flags();
        let origin = || spans.origin(record.stamp);
        let first_own_epoch = crate::fork::first_own_epoch();
        if flags.any(Flags::INTERNAL) {
            // Most of our own memory is debug information that was read for a report.
            if record.align() < size_of::<usize>() {
                return Role::Inert;
            }
            // In a forked child, a thread that is gone may have been using it.
            return if first_own_epoch == 0 { Role::Bystander } else { Role::Root };
        }
        if flags.any(Flags::IGNORED) || (first_own_epoch != 0 && origin().epoch < first_own_epoch) {
            return Role::Root;
        }
        let is_ours = |id, threads: &[u32], origin: Origin| {
            origin.check == Some(id) && threads.binary_search(&origin.thread.serial).is_ok()
        };
        let answers = match *self {
            Self::Process => true,
            _ if flags.any(Flags::REPORTED) => false,
            Self::Exit => true,
            Self::Check { id, threads } => {
                flags.any(Flags::CHECKED) && is_ours(id, threads, origin())
            }
        };
        if answers { Role::Candidate } else { Role::Bystander }
    }
}

pub fn freeze_table() -> Result<Frozen, Obstacle> {
    if TABLE.has_gaps() {
        return Err(Obstacle::UntrackedBlocks);
    }
    freeze(PATIENCE).ok_or(Obstacle::StuckInAllocator)
}

/// Lists the live blocks of `scope` from `first_epoch` on, with no scan.
pub fn list_live(scope: Scope<'_>, first_epoch: u64) -> Result<Findings, Obstacle> {
    let _signals = sys::defer_signals();
    let _frozen = freeze_table()?;
    let reader = LazyReader::default();
    let mut memory = ProcessMemory::new(&reader)?;
    let spans = SpanCopy::now()?;
    let mut findings = Findings::default();
    let mut outcome = Ok(());
    TABLE.visit(|record| {
        if scope.role(record, &spans) == Role::Candidate
            && spans.origin(record.stamp).epoch >= first_epoch
        {
            outcome = outcome.and_then(|()| findings.add(*record, Status::Live, &mut memory));
        }
    });
    outcome?;
    Ok(Findings { spans, ..findings })
}

/// Lists the leaks of `scope`, and its other blocks too if `with_reachable`.
pub fn find_leaks(
    scope: Scope<'_>,
    caller: &Caller,
    with_reachable: bool,
) -> Result<Findings, Obstacle> {
    if !sys::HAS_SCAN {
        return Err(Obstacle::Unsupported);
    }
    // A handler that allocated would wait for locks that we hold.
    let _signals = sys::defer_signals();
    let _frozen = freeze_table()?;
    let spans = SpanCopy::now()?;
    let mut marker = Marker::new(index_table(scope, &spans)?)?;
    let reader = LazyReader::default();
    let mut memory = ProcessMemory::new(&reader)?;
    let mut findings = Findings::default();
    let threads = thread::known_threads()?;
    let roots = Roots { caller, threads: &threads };

    marker.restart(&mut memory);
    roots.mark_from_nearby(&mut marker, &mut memory);
    if !marker.is_done() {
        World::with(reader.get()?, &|id| roots.stacks_of(id), &mut |world| {
            loop {
                memory.forget();
                marker.restart(&mut memory);
                let saw_all = roots.mark_from_all(&mut marker, &mut memory, world)?;
                if marker.is_done() {
                    return Ok(());
                } else if world.is_final()? {
                    marker.outcome?;
                    saw_all.then_some(()).ok_or(Obstacle::HiddenPages)?;
                    return findings.add_unreachable(&mut marker, &mut memory);
                }
            }
        })?;
    }
    if with_reachable {
        let reachable = marker
            .index
            .entries
            .iter()
            .filter(|entry| entry.is(Role::Candidate) && entry.is_marked());
        for record in reachable.filter_map(|entry| TABLE.get(entry.range().start)) {
            findings.add(record, Status::Reachable, &mut memory)?;
        }
    }
    Ok(Findings { spans, ..findings })
}

fn index_table(scope: Scope<'_>, spans: &SpanCopy) -> Result<Index, OutOfMemory> {
    let mut index = Index::with_capacity(TABLE.len())?;
    let mut outcome = Ok(());
    TABLE.visit_shards(|records| {
        let entries = records.map(|record| Entry::new(record.range(), scope.role(record, spans)));
        outcome = outcome.and(index.add_regions(entries));
    });
    index.finish();
    outcome.map(|()| index)
}
