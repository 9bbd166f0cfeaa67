//! The only lock that `alloc` and `dealloc` take.
//!
//! It spins, yields and then sleeps, but never parks: `parking_lot` allocates while it holds its
//! buckets, so parking inside the allocator deadlocks a program that uses that crate too.
//!
//! A scan or a fork *reserves* every lock. That shuts other threads out, while the reserving thread
//! can still lock and unlock as usual.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use parking_lot::lock_api::{self, GuardNoSend, RawMutex};

use super::Rank;
use crate::sys::{self, Backoff, Deadline, Word};

pub type Mutex<T> = lock_api::Mutex<RawLock, T>;

pub const fn mutex<T>(rank: Rank, value: T) -> Mutex<T> {
    Mutex::const_new(RawLock::new(rank), value)
}

const HELD: usize = 1;
const RESERVED: usize = 2;

/// A fork handler that runs after ours may be waiting for a thread that wants to allocate. So once
/// a fork has held a thread up for this long, the reserved locks are lent to whoever wants them.
const FORK_TIMEOUT: Duration = Duration::from_millis(100);

static RESERVATION: Reservation = Reservation {
    owner: AtomicUsize::new(0),
    waiters: AtomicUsize::new(0),
    is_for_fork: AtomicBool::new(false),
    is_lending: AtomicBool::new(false),
};

/// Only one thread at a time reserves locks.
struct Reservation {
    /// That thread's handle, or 0.
    owner: AtomicUsize,
    waiters: AtomicUsize,
    is_for_fork: AtomicBool,
    is_lending: AtomicBool,
}

pub struct RawLock {
    state: Word,
    #[cfg(feature = "__invariants")]
    rank: Rank,
}

// SAFETY: HELD is set only by an exchange from a state without it, so there is one holder.
unsafe impl RawMutex for RawLock {
    const INIT: Self = Self::new(Rank::Mappings);
    type GuardMarker = GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.try_lock() {
            self.lock_contended();
            #[cfg(feature = "__invariants")]
            self.rank.note(true);
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        #[cfg(feature = "__invariants")]
        self.rank.check();
        let is_taken = self.take(0, HELD);
        #[cfg(feature = "__invariants")]
        self.rank.note(is_taken);
        is_taken
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        #[cfg(feature = "__invariants")]
        self.rank.note(false);
        self.state.set(self.state.get() & !HELD);
    }
}

impl RawLock {
    pub const fn new(_rank: Rank) -> Self {
        Self {
            state: Word::new(0),
            #[cfg(feature = "__invariants")]
            rank: _rank,
        }
    }

    #[cfg(all(test, feature = "__invariants"))]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The lock inside `mutex`, for reserving it.
    pub fn of<T>(mutex: &Mutex<T>) -> &Self {
        // SAFETY: no safe method of this type releases a lock that a guard holds.
        unsafe { mutex.raw() }
    }

    pub fn is_held(&self) -> bool {
        self.state.get() == HELD
    }

    #[inline(always)]
    fn take(&self, from: usize, to: usize) -> bool {
        self.state.exchange(from, to)
    }

    #[cold]
    fn lock_contended(&self) {
        let (is_owner, mut backoff) = (is_reserving(), Backoff::default());
        let (mut waiter, mut fork_deadline) = (None, None);
        loop {
            match self.state.get() {
                0 if self.take(0, HELD) => return,
                RESERVED if is_owner && self.take(RESERVED, RESERVED | HELD) => return,
                RESERVED if RESERVATION.is_for_fork.load(Relaxed) => {
                    if fork_deadline
                        .get_or_insert_with(|| Deadline::after(FORK_TIMEOUT))
                        .has_passed()
                    {
                        RESERVATION.is_lending.store(true, Relaxed);
                    }
                    if RESERVATION.is_lending.load(Relaxed) && self.borrow() {
                        return;
                    }
                    waiter.get_or_insert_with(Waiter::new);
                }
                RESERVED => _ = waiter.get_or_insert_with(Waiter::new),
                _ => {}
            }
            backoff.wait();
        }
    }

    /// Takes a lock that is reserved for a fork, but never one that a scan has reserved since.
    fn borrow(&self) -> bool {
        let is_taken = self.take(RESERVED, RESERVED | HELD);
        if is_taken && !RESERVATION.is_for_fork.load(Relaxed) {
            self.state.set(RESERVED);
            return false;
        }
        is_taken
    }

    /// Shuts out every other thread. Fails if the lock is still held at `deadline`.
    pub fn reserve(&self, deadline: Deadline) -> bool {
        let mut backoff = Backoff::default();
        while !self.take(0, RESERVED) {
            if deadline.has_passed() {
                return false;
            }
            backoff.wait();
        }
        true
    }

    pub fn unreserve(&self) {
        let mut backoff = Backoff::default();
        // A lock that has been lent comes back soon.
        while self.state.get() & RESERVED != 0 && !self.state.exchange(RESERVED, 0) {
            backoff.wait();
        }
    }

    /// Takes back a lock that was lent to a thread that is gone, and returns whether it was.
    ///
    /// # Safety
    /// This is a forked child. If this returns true, what the lock guards may be half changed, and
    /// is not used again.
    pub unsafe fn reclaim(&self) -> bool {
        let is_lent = self.state.get() & HELD != 0;
        self.state.set(RESERVED);
        is_lent
    }
}

/// Says that the current thread is about to reserve locks, or has given them all up.
pub fn set_reserving(is_reserving: bool) {
    RESERVATION.owner.store(if is_reserving { sys::thread_handle() } else { 0 }, Relaxed);
}

pub fn is_reserving() -> bool {
    RESERVATION.owner.load(Relaxed) == sys::thread_handle()
}

/// Says whether every lock is now reserved for a fork.
pub fn set_forking(is_forking: bool) {
    RESERVATION.is_lending.store(false, Relaxed);
    RESERVATION.is_for_fork.store(is_forking, Relaxed);
}

/// Counts the current thread as waiting for a reserved lock while it lives.
struct Waiter;

impl Waiter {
    fn new() -> Self {
        RESERVATION.waiters.fetch_add(1, Relaxed);
        Self
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        RESERVATION.waiters.fetch_sub(1, Relaxed);
    }
}

/// Gives waiting threads a turn, so that one scan after another cannot starve them.
pub fn yield_to_waiters() {
    let deadline = Deadline::after(Duration::from_millis(3));
    while RESERVATION.waiters.load(Relaxed) != 0 && !deadline.has_passed() {
        sys::sleep(Duration::from_micros(100));
    }
}

/// The parent's waiting threads do not exist in a forked child.
pub fn forget_waiters() {
    RESERVATION.waiters.store(0, Relaxed);
}
