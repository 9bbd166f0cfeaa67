//! Finds the blocks that nothing can reach.
//!
//! A scan first marks from the roots at hand, while other threads run. Only if some block is still
//! unaccounted for does it stop them and mark again from everything. Throughout, the table is
//! locked and only private memory is used, since a stopped thread may be inside `malloc`.

mod contents;
mod error;
mod findings;
mod index;
mod marker;
mod peek;
mod pointers;
mod process_memory;
mod roots;
mod snapshot;

pub use error::ScanError;
pub use findings::{Findings, Found, Preview, Status};
use index::{Index, Role, index_table};
use marker::Marker;
pub use peek::Peek;
pub use pointers::Pointers;
use process_memory::ProcessMemory;
pub use roots::Caller;
use roots::Roots;
pub use snapshot::{Root, Snapshot, snapshot};

use crate::base::List;
use crate::heap;
use crate::inspect::World;
use crate::sys;
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, CheckId, IdRangesCopy, Origin};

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
    fn role(&self, record: &Record, ranges: &IdRangesCopy) -> Role {
        let flags = record.flags();
        let origin = || ranges.origin(record.id);
        let first_own_epoch = thread::first_own_epoch();
        if flags.any(Flags::INTERNAL) {
            // Most of our own memory is debug information that was read for a report.
            if record.align() < size_of::<usize>() {
                return Role::NoPointers;
            }
            // In a forked child, a thread that is gone may have been using it.
            return if first_own_epoch == 0 { Role::Other } else { Role::Root };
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
        if answers { Role::Candidate } else { Role::Other }
    }
}

/// Lists the live blocks of `scope` from `first_epoch` on, with no scan.
///
/// A small table is held still, so that the list is of one moment. A large one is read shard by shard,
/// so that other threads go on.
pub fn list_live(scope: Scope<'_>, first_epoch: u64) -> Result<Findings, ScanError> {
    const MAX_HELD_STILL: usize = 100_000;
    let (_signals, local) = (sys::defer_signals(), thread::local());
    let length = local.busy(|busy| heap::totals(busy).live_blocks as usize);
    let is_exact = length <= MAX_HELD_STILL || matches!(scope, Scope::Check { .. });
    let locked = (is_exact || TABLE.has_untracked_blocks()).then(heap::lock_all).transpose()?;
    let (_ids, reader) = (heap::keep_id_ranges(), sys::LazyReader::default());
    // SAFETY: blocks are read only in `visit_shard`.
    let mut memory = unsafe { ProcessMemory::without_locks(&reader) }?;
    let (mut findings, mut part) = (Findings::default(), Findings::default());
    let mut ranges = local.busy(|_| IdRangesCopy::now())?;
    if first_epoch == 0 {
        findings.blocks = List::with_capacity(length)?;
    }
    for shard in 0..TABLE.shard_count() {
        let mut outcome = Ok(());
        local.busy(|busy| {
            TABLE.visit_shard(busy, shard, false, &mut |record| {
                // The copy may be older than the block, and then cannot tell its epoch.
                let may_be_new = locked.is_none() || ranges.origin(record.id).epoch >= first_epoch;
                if may_be_new && scope.role(record, &ranges) == Role::Candidate {
                    // SAFETY: the record is in the table.
                    outcome = outcome.and(unsafe { part.add(*record, Status::Live, &mut memory) });
                }
            });
        });
        outcome?;
        part.blocks.iter().try_for_each(|&found| findings.blocks.push(found))?;
        part.blocks.truncate(0);
    }
    if locked.is_none() {
        ranges = local.busy(|_| IdRangesCopy::now())?;
        findings.blocks.retain(|found| ranges.origin(found.record.id).epoch >= first_epoch);
    }
    Ok(Findings { ranges, ..findings })
}

/// Lists the leaks of `scope`, and its other blocks too if `with_reachable`.
pub fn find_leaks(
    scope: Scope<'_>,
    caller: &Caller,
    with_reachable: bool,
) -> Result<Findings, ScanError> {
    if !sys::HAS_SCAN {
        return Err(ScanError::Unsupported);
    }
    // Most scans need no other thread. One that does first lets those go that are ending.
    let is_alone = thread::local().busy(|_| !thread::has_had_others());
    if let Some(findings) = mark(scope, caller, with_reachable, is_alone)? {
        return Ok(findings);
    }
    thread::wait_for_ending_threads(if let Scope::Check { id, .. } = scope {
        Some(id)
    } else {
        None
    });
    mark(scope, caller, with_reachable, true)?.ok_or(ScanError::ThreadWouldNotStop)
}

/// Gives `None` if it would have to stop other threads, and may not.
fn mark(
    scope: Scope<'_>,
    caller: &Caller,
    with_reachable: bool,
    may_stop: bool,
) -> Result<Option<Findings>, ScanError> {
    // A handler that allocated would wait for locks that we hold.
    let _signals = sys::defer_signals();
    let locked = heap::lock_all()?;
    let (ranges, reader) = (IdRangesCopy::now()?, sys::LazyReader::default());
    let index = Index::with_capacity(TABLE.most_records(&locked.busy))?;
    // SAFETY: the index gets the table's blocks, which stay mapped while it is locked.
    let mut marker = unsafe { Marker::new(index, ProcessMemory::new(&reader, &locked)?) }?;
    let mut findings = Findings::default();
    let threads = thread::known_threads()?;
    let roots = Roots { caller, threads: &threads, locked: &locked };
    let restart = |marker: &mut Marker<_>| {
        // SAFETY: as above.
        index_table(&locked, unsafe { marker.index_mut() }, |record| scope.role(record, &ranges))
            .map(|()| marker.restart())
    };

    restart(&mut marker)?;
    roots.mark_from_nearby(&mut marker);
    if !marker.is_done() {
        if !may_stop {
            return Ok(None);
        }
        World::with(
            reader.get()?,
            matches!(scope, Scope::Exit),
            &|id| roots.stacks_of(id),
            &mut |world| {
                loop {
                    marker.memory().forget();
                    // Until they were stopped, other threads could still change some records.
                    restart(&mut marker)?;
                    let saw_all = roots.mark_from_all(&mut marker, world)?;
                    if marker.is_done() {
                        return Ok(());
                    } else if world.is_final()? {
                        marker.outcome()?;
                        saw_all.then_some(()).ok_or(sys::Error::HiddenPages)?;
                        return Ok(findings.add_unreachable(&locked, &mut marker)?);
                    }
                }
            },
        )?;
    }
    if with_reachable {
        findings.add_reachable(&locked, &mut marker)?;
    }
    Ok(Some(Findings { ranges, ..findings }))
}
