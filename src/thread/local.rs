//! All of one thread's state, grouped by the part of the tracker that owns it.

use std::marker::PhantomData;

use super::identity::{IdCursor, Identity};
use super::mode::{Busy, Mode};
use super::sampler::Sampler;
use super::stack_state::StackState;
use crate::base::{self, Cell};
use crate::sys;

per_thread!(local, release_local: Local = Local::new());

/// It has no destructor, so it stays usable until the thread's very last instruction.
pub struct Local {
    pub mode: Cell<Mode>,
    pub stack: StackState,
    pub(super) identity: Identity,
    pub(super) ids: IdCursor,
    pub sampler: Sampler,
    pub heap: HeapState,
    pub start: StartState,
}

/// What the allocation path keeps for each thread.
pub struct HeapState {
    /// Whether its new blocks are intended leaks.
    pub is_ignoring: Cell<bool>,
    /// How many calls of the inner allocator it is in. They nest if that allocator allocates.
    inner_calls: Cell<u32>,
    /// Whether it is resizing a block, which has no record meanwhile.
    pub is_in_realloc: Cell<bool>,
    /// How many records it has put in its ring of freed blocks.
    pub remembered: Cell<usize>,
    /// Which quarantine it uses.
    pub quarantine: Cell<usize>,
    /// Allocations since the last one that got a guard page.
    pub unguarded_run: Cell<u64>,
    /// The address of its cache of slots, or 0.
    pub cache: Cell<usize>,
    /// Whether it has ended, and so keeps a cache only for the length of a call.
    pub has_ended: Cell<bool>,
}

/// What the start of the tracker needs to tell its own allocations from the program's.
pub struct StartState {
    /// Whether this thread is starting the tracker, which cannot record anything yet.
    pub is_starting_tracker: Cell<bool>,
    /// Set when an internal allocation arrives, to prove that the tracker is the global allocator.
    pub saw_internal: Cell<bool>,
}

impl Local {
    const fn new() -> Self {
        Self {
            mode: Cell::new(Mode::User),
            stack: StackState::new(),
            identity: Identity::new(),
            ids: IdCursor::new(),
            sampler: Sampler::new(),
            heap: HeapState {
                is_ignoring: Cell::new(false),
                inner_calls: Cell::new(0),
                is_in_realloc: Cell::new(false),
                remembered: Cell::new(0),
                quarantine: Cell::new(0),
                unguarded_run: Cell::new(0),
                cache: Cell::new(0),
                has_ended: Cell::new(false),
            },
            start: StartState {
                is_starting_tracker: Cell::new(false),
                saw_internal: Cell::new(false),
            },
        }
    }

    /// The optimiser takes it that `malloc` reads none of our memory, and would drop these stores.
    #[inline(always)]
    pub fn enter_inner(&self) {
        self.heap.inner_calls.set(self.heap.inner_calls.get().wrapping_add(1));
        sys::order_for_the_compiler();
    }

    #[inline(always)]
    pub fn leave_inner(&self) {
        sys::order_for_the_compiler();
        self.heap.inner_calls.set(self.heap.inner_calls.get().wrapping_sub(1));
    }

    /// Then a signal handler must not enter the inner allocator, and `malloc` is that allocator's.
    #[inline(always)]
    pub fn is_in_inner(&self) -> bool {
        self.heap.inner_calls.get() != 0
    }

    /// Runs `work`, which takes the tracker's locks.
    #[inline]
    pub fn busy<T>(&self, work: impl FnOnce(&Busy) -> T) -> T {
        self.in_mode(Mode::Busy, || work(&Busy::vouched_for()))
    }

    /// The same with no closure, for the allocator's own path. [`Self::leave_busy`] has to follow.
    #[inline(always)]
    pub fn enter_busy(&self) -> Busy {
        let before = self.mode.get();
        self.mode.set(Mode::Busy);
        sys::order_for_the_compiler();
        Busy::entered_from(before)
    }

    #[inline(always)]
    pub fn leave_busy(&self, busy: Busy) {
        sys::order_for_the_compiler();
        self.mode.set(busy.before);
    }

    fn in_mode<T>(&self, mode: Mode, work: impl FnOnce() -> T) -> T {
        struct Restore<'a>(&'a Cell<Mode>, Mode);
        impl Drop for Restore<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                sys::order_for_the_compiler();
                self.0.set(self.1);
            }
        }
        let _restore = Restore(&self.mode, self.mode.replace(mode));
        sys::order_for_the_compiler();
        work()
    }
}

/// Shows that the thread holds no lock, and that what it allocates counts as the tracker's own.
pub struct MayAllocate(PhantomData<*const ()>);

/// Runs our own code: what it allocates gets no number and is never reported.
pub fn internally<T>(work: impl FnOnce(&MayAllocate) -> T) -> T {
    invariant!(!base::holds_a_lock(), "code that allocates runs under a lock");
    local().in_mode(Mode::Internal, || work(&MayAllocate(PhantomData)))
}
