//! Holds all of the tracker still, for a scan or a fork.

use std::time::Duration;

use super::{cache, quarantine, sweep, turns};
use crate::base::{self, RawLock, lock};
use crate::slots;
use crate::sys::{Backoff, Deadline};
use crate::table::{self, Record, TABLE};
use crate::thread::{self, Busy, Mode};
use crate::{inspect, stack};

/// How long a thread may stay inside the allocator before a scan gives up.
const TIMEOUT: Duration = Duration::from_secs(3);

/// While this lives, every recorded block stays mapped. The holder can still take any of the tracker's
/// locks.
///
/// A span's records have no lock. So each other thread may still finish one allocation, and free a few
/// blocks, before it has to wait. Only while the threads are stopped is the table certain to be still.
pub struct AllLocked {
    /// Taken before our own locks, since a thread may allocate while it holds the C heap's.
    c_heap: Option<inspect::HeldHeap>,
    pub busy: Busy,
}

#[derive(Clone, Copy)]
pub enum LockError {
    /// The table does not show the whole heap.
    UntrackedBlocks,
    /// A thread stays inside the allocator, or the caller is inside it.
    StuckInAllocator,
}

/// Every lock, in the order of their ranks.
fn locks() -> impl Iterator<Item = &'static RawLock> {
    [RawLock::of(&sweep::SWEEP)]
        .into_iter()
        .chain(quarantine::all().map(RawLock::of))
        .chain([RawLock::of(&cache::CACHES)])
        .chain(slots::locks())
        .chain(thread::locks())
        .chain(stack::locks())
        .chain(super::ledger::locks())
        .chain(table::locks())
        .chain(base::locks())
}

/// The caller has deferred signals, since a handler that allocated would wait for these locks.
pub fn lock_all() -> Result<AllLocked, LockError> {
    if TABLE.has_untracked_blocks() {
        return Err(LockError::UntrackedBlocks);
    }
    let lock = || {
        let mut locked = (!thread::local().heap.is_in_realloc.get()).then(take_turn)??;
        let (deadline, mut backoff) = (Deadline::after(TIMEOUT), Backoff::default());
        while turns::has_realloc_in_progress() {
            (!deadline.has_passed()).then(|| backoff.wait())?;
        }
        locked.c_heap = Some(inspect::HeldHeap::default());
        // In a new epoch, a thread's next allocation needs a lock.
        locked.reserve_locks(Deadline::after(TIMEOUT)).inspect(|_| _ = thread::advance_epoch())
    };
    lock().ok_or(LockError::StuckInAllocator)
}

/// It does not wait for a block that is being resized. The inner allocator's own fork handler may
/// be holding that thread up, and in the child all that the block owns is a root anyway.
pub fn lock_all_for_fork() -> Option<AllLocked> {
    take_turn()?.reserve_locks(Deadline::NEVER).inspect(|_| lock::set_forking(true))
}

/// Fails if the caller is a signal handler that has interrupted the tracker.
fn take_turn() -> Option<AllLocked> {
    if thread::local().mode.get() == Mode::Busy || lock::is_reserving() {
        return None;
    }
    invariant!(!base::holds_a_lock(), "all locks are wanted by a thread that holds one");
    turns::wait_for_turn();
    lock::yield_to_waiters();
    Some(AllLocked { c_heap: None, busy: Busy::vouched_for() })
}

impl AllLocked {
    pub fn record_at(&self, address: usize) -> Option<Record> {
        // SAFETY: no span is unmapped while this lives.
        unsafe { TABLE.get(&self.busy, TABLE.spans.slot_at(address), address) }
    }

    fn reserve_locks(self, deadline: Deadline) -> Option<Self> {
        lock::set_reserving(true);
        locks().all(|lock| lock.reserve(deadline)).then_some(self)
    }

    /// Drops the claims of threads that exist only in the parent. If one of them had borrowed a
    /// lock, the tracker [is torn](turns::is_torn) from now on.
    ///
    /// # Safety
    /// This is a forked child.
    pub unsafe fn enter_forked_child(&self) {
        lock::forget_waiters();
        // SAFETY: this is a forked child, and a torn tracker takes no lock.
        let is_torn = locks().filter(|lock| unsafe { lock.reclaim() }).count() != 0;
        turns::enter_forked_child(is_torn);
        if is_torn {
            TABLE.note_untracked_block();
            thread::local().mode.set(Mode::Busy);
        }
    }
}

impl Drop for AllLocked {
    fn drop(&mut self) {
        lock::set_forking(false);
        locks().for_each(RawLock::unreserve);
        lock::set_reserving(false);
        turns::end_turn();
    }
}

#[cfg(feature = "__invariants")]
#[test]
fn locks_of_every_rank_are_reserved_in_order() {
    let mut ranks = Vec::from_iter(locks().map(|lock| lock.rank() as usize));
    ranks.dedup();
    assert_eq!(ranks, Vec::from_iter(0..=base::Rank::Mappings as usize));
}
