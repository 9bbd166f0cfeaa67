//! Freed blocks that are kept from the inner allocator for a while.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;

use super::block::{self, Block};
use super::scrub;
use crate::base::{List, Mutex, Rank, mutex};
use crate::stack::StackId;
use crate::table::{Flags, Record};

/// The CRT's fill for freed memory.
pub const DEAD: u8 = 0xDD;

/// All threads start with the first. One that finds its own busy moves on to the next, so a program has
/// only as many as it needs, and they share the bound.
pub static QUARANTINES: [Aligned; 8] =
    [const { Aligned(mutex(Rank::Quarantine, Quarantine::new())) }; 8];
pub static IN_USE: AtomicUsize = AtomicUsize::new(1);
/// Paged blocks, which are inaccessible while they are here.
pub static PAGED_QUARANTINE: Mutex<Quarantine> = mutex(Rank::Quarantine, Quarantine::new());

#[repr(align(64))]
pub struct Aligned(pub Mutex<Quarantine>);

pub fn all() -> impl Iterator<Item = &'static Mutex<Quarantine>> {
    QUARANTINES.iter().map(|it| &it.0).chain([&PAGED_QUARANTINE])
}

#[derive(Clone, Copy)]
pub struct Freed {
    pub start: *mut u8,
    pub record: Record,
    /// Where it was freed, and the serial of the thread.
    pub stack: StackId,
    pub thread: u32,
}

// SAFETY: the quarantine owns its blocks, and a global allocator frees on any thread.
unsafe impl Send for Freed {}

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
            let is_intact = scrub::is_filled(self.start, self.record.size(), DEAD);
            if is_intact { None } else { block::differing(self.record.range(), DEAD) }
        }
    }

    /// A paged block's memory is given up, so only the number of such blocks is bounded.
    fn cost(&self) -> usize {
        if self.record.flags().any(Flags::PAGED) {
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
    pub unsafe fn exchange(
        &mut self,
        newcomer: Option<Freed>,
        bound: usize,
    ) -> (Option<Freed>, bool) {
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
