//! Holds all of the tracker still, for a scan or a fork.

use std::marker::PhantomData;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use crate::lock::{self, Backoff, RawLock};
use crate::thread::{self, Mode};
use crate::{heap, memory, scan, stack, sys, table};

// A ticket queue, so that a loop of scans cannot starve a fork or the exit.
static NEXT_TICKET: AtomicUsize = AtomicUsize::new(0);
static SERVING: AtomicUsize = AtomicUsize::new(0);

/// Blocks that are inside the inner allocator's `realloc`, and so have no record.
static IN_FLIGHT: AtomicUsize = AtomicUsize::new(0);

/// While this lives, no other thread can add, change or remove a record, so every recorded block
/// stays allocated. The holder can still take any of the tracker's locks.
pub struct Frozen {
    /// Taken before our own locks, since a thread may allocate while it holds the C heap's.
    c_heap: Option<sys::HeldHeap>,
    is_per_thread: PhantomData<*const ()>,
}

/// Every lock, in the one order in which they nest.
fn locks() -> impl Iterator<Item = &'static RawLock> {
    let above_table = [RawLock::of(&thread::sweep::SWEEP), RawLock::of(&scan::REGIONS)]
        .into_iter()
        .chain(heap::locks())
        .chain(thread::locks())
        .chain(stack::locks());
    above_table.chain(table::locks()).chain(memory::locks())
}

/// Fails if a thread stays inside the allocator for longer than `patience`, or if the caller is
/// inside it.
pub fn freeze(patience: Duration) -> Option<Frozen> {
    if thread::local().is_in_flight.get() {
        return None;
    }
    let mut frozen = take_turn()?;
    let deadline = Instant::now() + patience;
    let mut backoff = Backoff::default();
    while has_blocks_in_flight() {
        if Instant::now() > deadline {
            return None;
        }
        backoff.wait();
    }
    frozen.c_heap = Some(sys::HeldHeap::default());
    frozen.take_locks(Some(Instant::now() + patience))
}

/// A block in flight is not waited for: the inner allocator's own fork handler may be holding its
/// thread up, and in the child all that it owns is a root.
pub fn freeze_for_fork() -> Option<Frozen> {
    take_turn()?.take_locks(None).inspect(|_| lock::set_forking(true))
}

pub fn has_blocks_in_flight() -> bool {
    IN_FLIGHT.load(SeqCst) != 0
}

/// Fails if the caller is a signal handler that has interrupted the tracker.
fn take_turn() -> Option<Frozen> {
    let local = thread::local();
    if local.mode.get() == Mode::Busy || local.is_freezer.get() {
        return None;
    }
    let ticket = NEXT_TICKET.fetch_add(1, SeqCst);
    let mut backoff = Backoff::default();
    while SERVING.load(Acquire) != ticket {
        backoff.wait();
    }
    lock::let_sleepers_through();
    Some(Frozen { c_heap: None, is_per_thread: PhantomData })
}

impl Frozen {
    fn take_locks(self, deadline: Option<Instant>) -> Option<Self> {
        thread::local().is_freezer.set(true);
        locks().all(|lock| lock.freeze(deadline)).then_some(self)
    }

    /// Drops the claims of threads that exist only in the parent. Returns whether the tracker's data
    /// is intact, which it may not be if one of them had borrowed a lock.
    pub fn enter_forked_child(&self) -> bool {
        NEXT_TICKET.store(SERVING.load(Relaxed).wrapping_add(1), Relaxed);
        IN_FLIGHT.store(thread::local().is_in_flight.get().into(), Relaxed);
        lock::forget_sleepers();
        locks().filter(|lock| lock.reclaim()).count() == 0
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        lock::set_forking(false);
        locks().for_each(RawLock::thaw);
        thread::local().is_freezer.set(false);
        SERVING.fetch_add(1, Release);
    }
}

/// Permission to leave a live block without a record. A freeze waits for it to be dropped.
pub struct InFlight(());

impl InFlight {
    /// Fails while a freeze is wanted.
    pub fn new() -> Option<Self> {
        thread::local().is_in_flight.set(true);
        IN_FLIGHT.fetch_add(1, SeqCst);
        let permit = Self(());
        (NEXT_TICKET.load(SeqCst) == SERVING.load(SeqCst)).then_some(permit)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        IN_FLIGHT.fetch_sub(1, SeqCst);
        thread::local().is_in_flight.set(false);
    }
}
