//! The only lock that `alloc` and `dealloc` take.
//!
//! It spins, yields and then sleeps, but never parks: `parking_lot` allocates while it holds its
//! buckets, so parking inside the allocator deadlocks a program that uses that crate too.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::lock_api::{self, GuardNoSend, RawMutex};

pub type Mutex<T> = lock_api::Mutex<RawLock, T>;

const HELD: u8 = 1;
/// Reserved for the thread that holds a [`Frozen`](crate::freeze::Frozen), which can still lock.
const FROZEN: u8 = 2;

/// A fork handler that runs after ours may be waiting for a thread that wants to allocate. So once
/// a fork has held a thread up for this long, the frozen locks are lent to whoever wants them.
const FORK_TIMEOUT: Duration = Duration::from_millis(100);

static SLEEPERS: AtomicUsize = AtomicUsize::new(0);
/// Set while every lock is frozen for a fork.
static IS_FORKING: AtomicBool = AtomicBool::new(false);
static IS_LENDING: AtomicBool = AtomicBool::new(false);

pub struct RawLock(AtomicU8);

// SAFETY: HELD is set only by an exchange from a state without it, so there is one holder.
unsafe impl RawMutex for RawLock {
    const INIT: Self = Self(AtomicU8::new(0));
    type GuardMarker = GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.try_lock() {
            self.lock_contended();
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        self.take(0, HELD)
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        self.0.store(self.0.load(Relaxed) & !HELD, Release);
    }
}

impl RawLock {
    /// The lock inside `mutex`, for freezing it.
    pub fn of<T>(mutex: &Mutex<T>) -> &Self {
        // SAFETY: `freeze` and `thaw` never release a lock that a guard holds.
        unsafe { mutex.raw() }
    }

    #[inline(always)]
    fn take(&self, from: u8, to: u8) -> bool {
        self.0.compare_exchange(from, to, Acquire, Relaxed).is_ok()
    }

    #[cold]
    fn lock_contended(&self) {
        let is_freezer = crate::thread::local().is_freezer.get();
        let mut backoff = Backoff::default();
        let (mut sleeper, mut fork_seen_at) = (None, None);
        loop {
            match self.0.load(Relaxed) {
                0 if self.try_lock() => return,
                FROZEN if is_freezer && self.take(FROZEN, FROZEN | HELD) => return,
                FROZEN if IS_FORKING.load(Relaxed) => {
                    if fork_seen_at.get_or_insert_with(Instant::now).elapsed() > FORK_TIMEOUT {
                        IS_LENDING.store(true, Relaxed);
                    }
                    if IS_LENDING.load(Relaxed) && self.borrow() {
                        return;
                    }
                    sleeper.get_or_insert_with(Sleeper::new);
                }
                FROZEN => _ = sleeper.get_or_insert_with(Sleeper::new),
                _ => {}
            }
            backoff.wait();
        }
    }

    /// Takes a lock that is frozen for a fork, but never one that a scan has frozen since.
    fn borrow(&self) -> bool {
        let is_taken = self.take(FROZEN, FROZEN | HELD);
        if is_taken && !IS_FORKING.load(Relaxed) {
            self.0.store(FROZEN, Release);
            return false;
        }
        is_taken
    }

    /// Shuts out every other thread. Fails if the lock is still held at `deadline`.
    pub fn freeze(&self, deadline: Option<Instant>) -> bool {
        let mut backoff = Backoff::default();
        while !self.take(0, FROZEN) {
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return false;
            }
            backoff.wait();
        }
        true
    }

    pub fn thaw(&self) {
        let mut backoff = Backoff::default();
        // A lock that has been lent comes back soon.
        while self.0.load(Relaxed) & FROZEN != 0
            && self.0.compare_exchange(FROZEN, 0, AcqRel, Relaxed).is_err()
        {
            backoff.wait();
        }
    }

    /// In a forked child, takes back a lock that was lent to a thread that is gone. Returns whether
    /// it was, in which case what it guards may be half changed.
    pub fn reclaim(&self) -> bool {
        self.0.load(Relaxed) & HELD != 0 && self.0.swap(FROZEN, Relaxed) != FROZEN
    }
}

/// Says whether every lock is now frozen for a fork.
pub fn set_forking(is_forking: bool) {
    IS_LENDING.store(false, Relaxed);
    IS_FORKING.store(is_forking, Relaxed);
}

/// Waits a little longer each time.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    pub fn wait(&mut self) {
        self.0 = self.0.saturating_add(1);
        match self.0 {
            ..64 => std::hint::spin_loop(),
            64..96 => std::thread::yield_now(),
            rounds => std::thread::sleep(Duration::from_micros(rounds.min(1000).into())),
        }
    }
}

/// Counts the current thread as waiting for a thaw while it lives.
struct Sleeper;

impl Sleeper {
    fn new() -> Self {
        SLEEPERS.fetch_add(1, Relaxed);
        Self
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        SLEEPERS.fetch_sub(1, Relaxed);
    }
}

/// Gives waiting threads a turn, so that one scan after another cannot starve them.
pub fn let_sleepers_through() {
    let deadline = Instant::now() + Duration::from_millis(3);
    while SLEEPERS.load(Relaxed) != 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// The parent's waiting threads do not exist in a forked child.
pub fn forget_sleepers() {
    SLEEPERS.store(0, Relaxed);
}
