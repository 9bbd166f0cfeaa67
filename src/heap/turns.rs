//! Who may hold all of the tracker still, and when.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::sys::Backoff;
use crate::thread;

static QUEUE: Queue = Queue {
    next_ticket: AtomicUsize::new(0),
    serving: AtomicUsize::new(0),
    reallocs: AtomicUsize::new(0),
    is_torn: AtomicBool::new(false),
};

/// Callers are served in order, so that a loop of scans cannot starve a fork or the exit.
struct Queue {
    next_ticket: AtomicUsize,
    serving: AtomicUsize,
    /// How many blocks are being resized, and so have no record.
    reallocs: AtomicUsize,
    is_torn: AtomicBool,
}

pub fn wait_for_turn() {
    let (ticket, mut backoff) = (QUEUE.next_ticket.fetch_add(1, SeqCst), Backoff::default());
    while QUEUE.serving.load(Acquire) != ticket {
        backoff.wait();
    }
}

pub fn end_turn() {
    QUEUE.serving.fetch_add(1, Release);
}

/// Drops the claims of threads that exist only in the parent. It is the forking thread's turn.
pub fn enter_forked_child(is_torn: bool) {
    QUEUE.next_ticket.store(QUEUE.serving.load(Relaxed).wrapping_add(1), Relaxed);
    QUEUE.reallocs.store(thread::local().heap.is_in_realloc.get().into(), Relaxed);
    QUEUE.is_torn.fetch_or(is_torn, Relaxed);
}

/// Whether this is a child that was forked while the tracker's data was half changed. Then every
/// thread stays in the mode `Busy`, in which the allocator records nothing and takes no lock.
pub fn is_torn() -> bool {
    QUEUE.is_torn.load(Relaxed)
}

pub fn has_realloc_in_progress() -> bool {
    QUEUE.reallocs.load(SeqCst) != 0
}

/// Lets a live block go without a record while it is resized. A scan waits for it to be dropped.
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
