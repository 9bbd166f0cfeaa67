//! Frees the id ranges that no block, thread or check refers to.
//!
//! It runs inside allocations, so it takes a small step in each, and holds up no other thread. That
//! is sound because an idle id range can only lose blocks.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::{recent, turns};
use crate::base::{List, Mutex, Rank, mutex};
use crate::table::{Record, TABLE, Table};
use crate::thread::{Busy, ID_RANGES};

/// A step ends once it has read about this many records. An empty shard counts as a few.
const STEP: usize = 2048;
const COST_OF_A_PART: usize = 8;

pub static SWEEP: Mutex<Option<Sweep>> = mutex(Rank::Sweep, None);
static IS_INVALID: AtomicBool = AtomicBool::new(false);
static KEEPERS: AtomicUsize = AtomicUsize::new(0);

pub struct Sweep {
    is_unused: List<bool>,
    /// The parts are the table's shards, and then the other records of freed blocks.
    next_part: usize,
    /// A span that comes later has no block of an idle id range.
    shards: usize,
    blocks: usize,
}

/// For a record that has been out of the table and is back, and so may have been overlooked.
pub fn invalidate() {
    IS_INVALID.store(true, SeqCst);
}

/// While the result lives, no id range is used anew. So a record's id keeps its meaning while it is out
/// of the table.
pub fn keep_id_ranges() -> impl Sized {
    struct Keeper;
    impl Drop for Keeper {
        fn drop(&mut self) {
            KEEPERS.fetch_sub(1, SeqCst);
        }
    }
    KEEPERS.fetch_add(1, SeqCst);
    Keeper
}

/// No lock is held.
#[cold]
pub fn sweep_step(busy: &Busy) {
    let Some(mut current) = SWEEP.try_lock() else { return };
    let Some(sweep) = &mut *current else {
        IS_INVALID.store(false, SeqCst);
        let ranges = ID_RANGES.lock();
        let idle = ranges.wants_sweep().then(|| ranges.idle().ok()).flatten();
        *current = idle.map(|is_unused| Sweep {
            is_unused,
            next_part: 0,
            shards: TABLE.shard_count(),
            blocks: 0,
        });
        return;
    };
    if sweep.advance(busy, &TABLE) && !turns::has_realloc_in_progress() {
        if !IS_INVALID.load(SeqCst) && KEEPERS.load(SeqCst) == 0 {
            ID_RANGES.lock().reuse(&sweep.is_unused, sweep.blocks);
        }
        *current = None;
    }
}

impl Sweep {
    /// Returns whether every part has been read.
    fn advance(&mut self, busy: &Busy, table: &Table) -> bool {
        let (shards, mut cost) = (self.shards, 0);
        while self.next_part < shards + recent::PARTS {
            if cost > STEP {
                return false;
            }
            let mut note_use = |record: &Record| {
                (cost, self.blocks) = (cost + 1, self.blocks + 1);
                if let Some(is_unused) = self.is_unused.get_mut(record.id.range as usize) {
                    *is_unused = false;
                }
            };
            match self.next_part.checked_sub(shards) {
                None => table.visit_shard(busy, self.next_part, true, &mut note_use),
                Some(part) => {
                    recent::visit_part(busy, part, note_use);
                    cost += STEP / 8;
                }
            }
            self.next_part += 1;
            cost += COST_OF_A_PART;
        }
        true
    }
}

#[test]
fn a_step_reads_a_bounded_part_and_frees_only_unused_ranges() {
    use crate::table::{Slot, sample};
    use crate::thread::{self, AllocId};

    let (busy, id) = (&thread::local().enter_busy(), AllocId { range: 1, offset: 0 });
    static TABLE: Table = Table::new();
    // SAFETY: no scan reads this table.
    (1..=100_000)
        .for_each(|n| assert!(unsafe { TABLE.insert(busy, Slot::NONE, &sample(n << 10, id)) }));
    let is_unused = List::copy_of(&[true, true, false]).unwrap();
    let (mut sweep, mut read) =
        (Sweep { is_unused, next_part: 0, shards: TABLE.shard_count(), blocks: 0 }, 0);
    while !sweep.advance(busy, &TABLE) {
        assert!(sweep.blocks - std::mem::replace(&mut read, sweep.blocks) < 2 * STEP);
    }
    assert_eq!((sweep.blocks, &*sweep.is_unused), (100_000, &[true, false, false][..]));
}
