//! Holds all of the tracker still, for a scan or a fork.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crate::base::{self, RawLock, lock};
use crate::stack;
use crate::sys::{self, Backoff};
use crate::table::{self, TABLE};
use crate::thread::{self, Mode};

/// How long a thread may stay inside the allocator before a scan gives up.
const TIMEOUT: Duration = Duration::from_secs(3);

static QUEUE: Queue = Queue {
    next_ticket: AtomicUsize::new(0),
    serving: AtomicUsize::new(0),
    reallocs: AtomicUsize::new(0),
};

static IS_TORN: AtomicBool = AtomicBool::new(false);

/// Whether this is a child that was forked while the tracker's data was half changed. Then every
/// thread stays in the mode `Busy`, in which the allocator records nothing and takes no lock.
pub fn is_torn() -> bool {
    IS_TORN.load(Relaxed)
}

/// Callers are served in order, so that a loop of scans cannot starve a fork or the exit.
struct Queue {
    next_ticket: AtomicUsize,
    serving: AtomicUsize,
    /// How many blocks are being resized, and so have no record.
    reallocs: AtomicUsize,
}

/// While this lives, no other thread can add, change or remove a record, so every recorded block
/// stays allocated. The holder can still take any of the tracker's locks.
pub struct AllLocked {
    /// Taken before our own locks, since a thread may allocate while it holds the C heap's.
    c_heap: Option<sys::HeldHeap>,
    is_per_thread: PhantomData<*const ()>,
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
    super::locks()
        .chain(thread::locks())
        .chain(stack::locks())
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
        let (deadline, mut backoff) = (Instant::now() + TIMEOUT, Backoff::default());
        while has_realloc_in_progress() {
            (Instant::now() <= deadline).then(|| backoff.wait())?;
        }
        locked.c_heap = Some(sys::HeldHeap::default());
        locked.reserve_locks(Some(Instant::now() + TIMEOUT))
    };
    lock().ok_or(LockError::StuckInAllocator)
}

/// It does not wait for a block that is being resized. The inner allocator's own fork handler may
/// be holding that thread up, and in the child all that the block owns is a root anyway.
pub fn lock_all_for_fork() -> Option<AllLocked> {
    take_turn()?.reserve_locks(None).inspect(|_| lock::set_forking(true))
}

pub fn has_realloc_in_progress() -> bool {
    QUEUE.reallocs.load(SeqCst) != 0
}

/// Fails if the caller is a signal handler that has interrupted the tracker.
fn take_turn() -> Option<AllLocked> {
    if thread::local().mode.get() == Mode::Busy || lock::is_reserving() {
        return None;
    }
    invariant!(!base::holds_a_lock(), "all locks are wanted by a thread that holds one");
    let (ticket, mut backoff) = (QUEUE.next_ticket.fetch_add(1, SeqCst), Backoff::default());
    while QUEUE.serving.load(Acquire) != ticket {
        backoff.wait();
    }
    lock::yield_to_waiters();
    Some(AllLocked { c_heap: None, is_per_thread: PhantomData })
}

impl AllLocked {
    fn reserve_locks(self, deadline: Option<Instant>) -> Option<Self> {
        lock::set_reserving(true);
        locks().all(|lock| lock.reserve(deadline)).then_some(self)
    }

    /// Drops the claims of threads that exist only in the parent. If one of them had borrowed a
    /// lock, the tracker [is torn](is_torn) from now on.
    ///
    /// # Safety
    /// This is a forked child.
    pub unsafe fn enter_forked_child(&self) {
        QUEUE.next_ticket.store(QUEUE.serving.load(Relaxed).wrapping_add(1), Relaxed);
        QUEUE.reallocs.store(thread::local().heap.is_in_realloc.get().into(), Relaxed);
        lock::forget_waiters();
        // SAFETY: this is a forked child, and a torn tracker takes no lock.
        if locks().filter(|lock| unsafe { lock.reclaim() }).count() != 0 {
            IS_TORN.store(true, Relaxed);
            TABLE.note_untracked_block();
            super::malloc::set_tracking(false);
            thread::local().mode.set(Mode::Busy);
        }
    }
}

impl Drop for AllLocked {
    fn drop(&mut self) {
        lock::set_forking(false);
        locks().for_each(RawLock::unreserve);
        lock::set_reserving(false);
        QUEUE.serving.fetch_add(1, Release);
    }
}

/// Lets a live block go without a record while it is resized. [`lock_all`] waits for it to be
/// dropped.
pub struct ReallocGuard(());

impl ReallocGuard {
    /// Fails while some thread wants all the locks.
    pub fn new() -> Option<Self> {
        thread::local().heap.is_in_realloc.set(true);
        QUEUE.reallocs.fetch_add(1, SeqCst);
        let guard = Self(());
        (QUEUE.next_ticket.load(SeqCst) == QUEUE.serving.load(SeqCst)).then_some(guard)
    }
}

impl Drop for ReallocGuard {
    fn drop(&mut self) {
        QUEUE.reallocs.fetch_sub(1, SeqCst);
        thread::local().heap.is_in_realloc.set(false);
    }
}

#[cfg(feature = "__invariants")]
#[test]
fn locks_of_every_rank_are_reserved_in_order() {
    let mut ranks = Vec::from_iter(locks().map(|lock| lock.rank() as usize));
    ranks.dedup();
    assert_eq!(ranks, Vec::from_iter(0..=base::Rank::Mappings as usize));
}
