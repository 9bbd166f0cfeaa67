//! Freed blocks that are kept from reuse for a while.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::block::{self, Block};
use super::policy::{POLICY, WRAPS};
use super::scrub;
use crate::base::{List, Mutex, Rank, RawLock, mutex};
use crate::stack::StackId;
use crate::table::{Flags, Record};
use crate::thread::{Busy, Local};

/// The CRT's fill for freed memory.
pub const DEAD: u8 = 0xDD;
const MAX_GUARDED: usize = 2048;

/// All threads start with the first. One that finds its own busy moves on to the next, so a program has
/// only as many as it needs, and they share the bound.
static FILLED: [Aligned; 8] = [const { Aligned(mutex(Rank::Quarantine, Quarantine::new())) }; 8];
static IN_USE: AtomicUsize = AtomicUsize::new(1);
/// Blocks that had a guard page, and are inaccessible while they are here.
static GUARDED: Mutex<Quarantine> = mutex(Rank::Quarantine, Quarantine::new());

#[repr(align(64))]
struct Aligned(Mutex<Quarantine>);

pub fn filled() -> impl Iterator<Item = &'static Mutex<Quarantine>> {
    FILLED.iter().map(|it| &it.0)
}

pub fn all() -> impl Iterator<Item = &'static Mutex<Quarantine>> {
    filled().chain([&GUARDED])
}

/// Returns the block that leaves in its place.
///
/// # Safety
/// The block stays mapped while it is held.
pub unsafe fn hold_guarded(_: &Busy, freed: Freed) -> Option<Freed> {
    // SAFETY: the caller's promise is passed on.
    unsafe { GUARDED.lock().exchange(Some(freed), MAX_GUARDED).0 }
}

/// Holds `freed` back, and passes older blocks to `release` until at most `bound` bytes are held.
///
/// # Safety
/// The block is not used again. It is filled with [`DEAD`].
pub unsafe fn hold(local: &Local, freed: Freed, bound: usize, release: &mut dyn FnMut(Freed)) {
    // C's `free` cannot reach a wrapped allocator, so then C's blocks are held apart from Rust's.
    let is_apart = POLICY.any(WRAPS) && freed.record.flags().any(Flags::FROM_C);
    let (own, shared) = (&local.heap.quarantine, FILLED.len() - usize::from(POLICY.any(WRAPS)));
    let mut exchange = |at: usize, mut newcomer: Option<Freed>, bound| loop {
        // SAFETY: the caller gives the block up, filled.
        let (leaving, is_over) =
            local.busy(|_| unsafe { FILLED[at].0.lock().exchange(newcomer.take(), bound) });
        if leaving.map(&mut *release).is_none() || !is_over {
            return;
        }
    };
    if !is_apart && RawLock::of(&FILLED[own.get()].0).is_held() {
        own.set((own.get() + 1) % shared);
        if IN_USE.fetch_max(own.get() + 1, Relaxed) <= own.get() {
            (0..own.get()).for_each(|at| exchange(at, None, bound / (own.get() + 1)));
        }
    }
    exchange(if is_apart { shared } else { own.get() }, Some(freed), bound / IN_USE.load(Relaxed));
}

#[derive(Clone, Copy)]
pub struct Freed {
    pub start: usize,
    pub record: Record,
    /// Where it was freed, and the serial of the thread.
    pub stack: StackId,
    pub thread: u32,
}

impl Freed {
    pub fn block(&self) -> Block {
        Block::of(self.start, &self.record)
    }

    /// The bytes that have been written since the free.
    ///
    /// # Safety
    /// The block is still ours, and was filled with [`DEAD`].
    pub unsafe fn damage(&self) -> Option<Range<usize>> {
        // SAFETY: the block can be read.
        unsafe {
            let is_intact = scrub::is_filled(self.start as *const u8, self.record.size(), DEAD);
            if is_intact { None } else { block::differing(self.record.range(), DEAD) }
        }
    }

    /// A guarded block's memory is given up, so only the number of such blocks is bounded.
    fn cost(&self) -> usize {
        if self.record.flags().any(Flags::GUARDED) {
            1
        } else {
            self.record.size() + size_of::<Self>()
        }
    }
}

pub struct Quarantine {
    /// Those before `oldest` have left.
    blocks: List<Freed>,
    oldest: usize,
    cost: usize,
}

impl Quarantine {
    const fn new() -> Self {
        Self { blocks: List::new(), oldest: 0, cost: 0 }
    }

    /// Adds `newcomer`, if there is one. If the cost of all blocks is then above `bound`, it
    /// removes and returns one, which may be the newcomer. It also returns whether the cost is
    /// still above.
    ///
    /// # Safety
    /// The newcomer stays allocated while it is held, since checks of the heap read it.
    unsafe fn exchange(&mut self, newcomer: Option<Freed>, bound: usize) -> (Option<Freed>, bool) {
        if let Some(freed) = newcomer {
            self.compact();
            if freed.cost() > bound || self.blocks.push(freed).is_err() {
                return (newcomer, false);
            }
            self.cost += freed.cost();
        }
        let leaving = self.held().first().copied().filter(|_| self.cost > bound);
        if let Some(freed) = leaving {
            self.oldest += 1;
            self.cost -= freed.cost();
        }
        (leaving, self.cost > bound)
    }

    fn compact(&mut self) {
        if self.oldest > self.blocks.len() / 2 {
            let held = self.held().len();
            self.blocks.copy_within(self.oldest.., 0);
            self.blocks.truncate(held);
            self.oldest = 0;
        }
    }

    /// Oldest first.
    pub fn held(&self) -> &[Freed] {
        &self.blocks[self.oldest..]
    }
}
