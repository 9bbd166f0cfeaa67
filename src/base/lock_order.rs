//! The one order in which the tracker's locks nest. Our own tests assert it at every lock.

use std::cell::Cell;

/// A thread that holds a lock may take only those that come later here.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub enum Rank {
    Sweep,
    Quarantine,
    ThreadCaches,
    Arena,
    SpareSpans,
    IdRanges,
    Threads,
    ThreadNames,
    StackDepot,
    Ledger,
    RootRegions,
    TableShard,
    Spans,
    Pool,
    Mappings,
}

// One bit for each rank that the thread holds.
per_thread!(held, release_thread_state: Cell<u16> = Cell::new(0));

/// Only under the feature `__invariants` can this be true.
pub fn holds_a_lock() -> bool {
    cfg!(feature = "__invariants") && held().get() != 0
}

#[cfg(feature = "__invariants")]
impl Rank {
    fn may_follow(self, held: u16) -> bool {
        held >> self as u16 == 0
    }

    /// It is called before the lock is tried, so that a wrong order fails even without a deadlock.
    pub(super) fn check(self) {
        let held = held().get();
        invariant!(self.may_follow(held), "{self:?} is locked under the ranks {held:#b}");
    }

    pub(super) fn note(self, is_held: bool) {
        held().set(held().get() & !(1 << self as u16) | u16::from(is_held) << self as u16);
    }
}

#[cfg(feature = "__invariants")]
#[test]
fn only_a_later_rank_may_follow_a_lock_that_is_held() {
    let (lock, ranks) = (super::mutex(Rank::Threads, ()), [Rank::Sweep, Rank::Threads, Rank::Pool]);
    let guard = lock.lock();
    assert_eq!(ranks.map(|rank| rank.may_follow(held().get())), [false, false, true]);
    drop(guard);
    assert!(!holds_a_lock());
}
