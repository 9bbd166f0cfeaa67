//! Frees the spans that no block, thread or check refers to.
//!
//! It runs inside allocations, so it takes a small step in each, and holds up no other thread. That
//! is sound because an idle span can only lose blocks.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::spans::SPANS;
use crate::lock::Mutex;
use crate::memory::List;
use crate::table::{Record, TABLE};
use crate::{freeze, heap};

/// A step ends once it has read about this many records. An empty shard counts as a few.
const STEP: usize = 2048;
const COST_OF_A_PART: usize = 8;

pub static SWEEP: Mutex<Option<Sweep>> = Mutex::new(None);
static IS_SPOILED: AtomicBool = AtomicBool::new(false);

pub struct Sweep {
    is_unused: List<bool>,
    /// The parts are the table's shards, and then the heap's memories of freed blocks.
    next_part: usize,
    blocks: usize,
}

/// For a record that has been out of the table and is back, and so may have been overlooked.
pub fn spoil() {
    IS_SPOILED.store(true, SeqCst);
}

/// The mode is `Busy`, and no lock is held.
#[cold]
pub fn step() {
    let Some(mut current) = SWEEP.try_lock() else { return };
    let Some(sweep) = &mut *current else {
        IS_SPOILED.store(false, SeqCst);
        let spans = SPANS.lock();
        let idle = spans.wants_sweep().then(|| spans.idle().ok()).flatten();
        *current = idle.map(|is_unused| Sweep { is_unused, next_part: 0, blocks: 0 });
        return;
    };
    if sweep.advance() && !freeze::has_blocks_in_flight() {
        if !IS_SPOILED.load(SeqCst) {
            SPANS.lock().reuse(&sweep.is_unused, sweep.blocks);
        }
        *current = None;
    }
}

impl Sweep {
    /// Returns whether every part has been read.
    fn advance(&mut self) -> bool {
        let (shards, mut cost) = (TABLE.shard_count(), 0);
        while self.next_part < shards + heap::REMEMBERED_PARTS {
            if cost > STEP {
                return false;
            }
            let note_use = |record: &Record| {
                (cost, self.blocks) = (cost + 1, self.blocks + 1);
                if let Some(is_unused) = self.is_unused.get_mut(record.stamp.span as usize) {
                    *is_unused = false;
                }
            };
            match self.next_part.checked_sub(shards) {
                None => TABLE.visit_shard(self.next_part, note_use),
                Some(part) => {
                    heap::visit_remembered(part, note_use);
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

    let record = |n: usize| {
        let (layout, stamp) =
            (std::alloc::Layout::new::<u8>(), super::Stamp { span: 1, offset: 0 });
        Record::new(n << 10, layout, Flags::NONE, StackId::NONE, stamp).unwrap()
    };
    (1..=100_000).for_each(|n| TABLE.insert(record(n)).unwrap());
    let is_unused = List::copy_of(&[true, true, false]).unwrap();
    let (mut sweep, mut read) = (Sweep { is_unused, next_part: 0, blocks: 0 }, 0);
    while !sweep.advance() {
        assert!(sweep.blocks - std::mem::replace(&mut read, sweep.blocks) < 2 * STEP);
    }
    assert_eq!((sweep.blocks, &*sweep.is_unused), (100_000, &[true, false, false][..]));
}
