//! Frees the id ranges that no block, thread or check refers to.
//!
//! It runs inside allocations, so it takes a small step in each, and holds up no other thread. That
//! is sound because an idle id range can only lose blocks.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::{audit, lock_all};
use crate::base::{List, Mutex, Rank, mutex};
use crate::table::{Record, TABLE, Table};
use crate::thread::ID_RANGES;

/// A step ends once it has read about this many records. An empty shard counts as a few.
const STEP: usize = 2048;
const COST_OF_A_PART: usize = 8;

pub static SWEEP: Mutex<Option<Sweep>> = mutex(Rank::Sweep, None);
static IS_INVALID: AtomicBool = AtomicBool::new(false);
static KEEPERS: AtomicUsize = AtomicUsize::new(0);

pub struct Sweep {
    is_unused: List<bool>,
    /// The parts are the table's shards, and then the records that are kept of freed blocks.
    next_part: usize,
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

/// The mode is `Busy`, and no lock is held.
#[cold]
pub fn sweep_step() {
    let Some(mut current) = SWEEP.try_lock() else { return };
    let Some(sweep) = &mut *current else {
        IS_INVALID.store(false, SeqCst);
        let ranges = ID_RANGES.lock();
        let idle = ranges.wants_sweep().then(|| ranges.idle().ok()).flatten();
        *current = idle.map(|is_unused| Sweep { is_unused, next_part: 0, blocks: 0 });
        return;
    };
    if sweep.advance(&TABLE) && !lock_all::has_realloc_in_progress() {
        if !IS_INVALID.load(SeqCst) && KEEPERS.load(SeqCst) == 0 {
            ID_RANGES.lock().reuse(&sweep.is_unused, sweep.blocks);
        }
        *current = None;
    }
}

impl Sweep {
    /// Returns whether every part has been read.
    fn advance(&mut self, table: &Table) -> bool {
        let (shards, mut cost) = (table.shard_count(), 0);
        while self.next_part < shards + audit::REMEMBERED_PARTS {
            if cost > STEP {
                return false;
            }
            let note_use = |record: &Record| {
                (cost, self.blocks) = (cost + 1, self.blocks + 1);
                if let Some(is_unused) = self.is_unused.get_mut(record.id.range as usize) {
                    *is_unused = false;
                }
            };
            match self.next_part.checked_sub(shards) {
                None => table.visit_shard(self.next_part, note_use),
                Some(part) => {
                    audit::visit_remembered(part, note_use);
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
fn a_step_reads_a_bounded_part_and_frees_only_unused_spans() {
    use crate::stack::StackId;
    use crate::table::Flags;
    use crate::thread::AllocId;

    let record = |n: usize| {
        let (layout, id) = (std::alloc::Layout::new::<u8>(), AllocId { range: 1, offset: 0 });
        Record::new(n << 10, layout, Flags::NONE, StackId::NONE, id).unwrap()
    };
    static TABLE: Table = Table::new();
    // SAFETY: no scan reads this table.
    (1..=100_000).for_each(|n| assert!(unsafe { TABLE.insert(record(n)) }));
    let is_unused = List::copy_of(&[true, true, false]).unwrap();
    let (mut sweep, mut read) = (Sweep { is_unused, next_part: 0, blocks: 0 }, 0);
    while !sweep.advance(&TABLE) {
        assert!(sweep.blocks - std::mem::replace(&mut read, sweep.blocks) < 2 * STEP);
    }
    assert_eq!((sweep.blocks, &*sweep.is_unused), (100_000, &[true, false, false][..]));
}
