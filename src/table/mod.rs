//! The table of live blocks.
//!
//! A block's shard follows from the 64 KiB region in which it starts. Neighbours share a small,
//! hot table, and threads with arenas of their own seldom meet.

mod record;
mod slots;

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::lock_api::RawMutex;
pub use record::{Flags, Record};
use slots::Slots;

use crate::base::{List, Mutex, Rank, RawLock, mutex};

pub const REGION_BITS: u32 = 16;
const SHARDS: usize = 4096;
const COUNT_BITS: u32 = 24;

pub static TABLE: Table = Table::new();
/// The ranges that the program has declared to be roots.
pub static REGIONS: Mutex<List<Range<usize>>> = mutex(Rank::RootRegions, List::new());

/// Exact sums over the program's blocks, which the shards keep under their locks.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub live_bytes: u64,
    pub live_blocks: u64,
    pub bytes: u64,
    pub blocks: u64,
}

pub struct Table {
    shards: [Aligned; SHARDS],
    has_untracked_blocks: AtomicBool,
}

/// It is not a `Mutex`, whose guard takes several calls in a debug build.
#[repr(align(64))]
struct Aligned {
    lock: RawLock,
    shard: UnsafeCell<Shard>,
}

// SAFETY: the shard is touched only under the lock.
unsafe impl Sync for Aligned {}

/// Evaluates `$work` with the shard, under its lock. Nothing under that lock unwinds.
macro_rules! locked {
    ($aligned:expr, $shard:ident => $work:expr) => {{
        let aligned: &Aligned = $aligned;
        aligned.lock.lock();
        // SAFETY: the lock is held, and the reference ends with this block.
        let $shard = unsafe { &mut *aligned.shard.get() };
        let result = $work;
        // SAFETY: it was locked above.
        unsafe { aligned.lock.unlock() };
        result
    }};
}

/// All zeros at first, so that the table takes no room in the executable.
struct Shard {
    records: Slots,
    // These leave out the tracker's own blocks.
    allocated_bytes: u64,
    allocated_blocks: u64,
    /// The live bytes, and in the low [`COUNT_BITS`] bits the live blocks. They share a word, so
    /// that the shard fits a cache line.
    live: u64,
}

const _: () = assert!(size_of::<Aligned>() == 64);

impl Table {
    pub const fn new() -> Self {
        Self {
            shards: [const {
                let shard = Shard {
                    records: Slots::new(),
                    allocated_bytes: 0,
                    allocated_blocks: 0,
                    live: 0,
                };
                Aligned { lock: RawLock::new(Rank::TableShard), shard: UnsafeCell::new(shard) }
            }; SHARDS],
            has_untracked_blocks: AtomicBool::new(false),
        }
    }

    #[inline(always)]
    fn shard(&self, address: usize) -> &Aligned {
        let region = address >> REGION_BITS;
        // Arenas start at multiples of 64 MiB; the second term keeps their first regions apart.
        &self.shards[(region + (region >> 10) * 492) & (SHARDS - 1)]
    }

    /// Fails if there is no memory.
    ///
    /// # Safety
    /// If this is [`TABLE`], the record's block stays allocated, as its flags describe it, until
    /// the record is removed. Scans read it.
    #[inline(always)]
    #[must_use]
    pub unsafe fn insert(&self, record: Record) -> bool {
        locked!(self.shard(record.address()), shard => {
            let is_inserted = shard.records.insert(record);
            if is_inserted && !record.flags().any(Flags::INTERNAL) {
                let size = record.size() as u64;
                shard.allocated_bytes = shard.allocated_bytes.wrapping_add(size);
                shard.allocated_blocks += 1;
                shard.live = shard.live.wrapping_add(size << COUNT_BITS | 1);
            }
            is_inserted
        })
    }

    #[inline(always)]
    pub fn remove(&self, address: usize) -> Option<Record> {
        locked!(self.shard(address), shard => {
            let removed = shard.records.remove(address);
            if let Some(record) = &removed {
                if !record.flags().any(Flags::INTERNAL) {
                    shard.live = shard.live.wrapping_sub((record.size() as u64) << COUNT_BITS | 1);
                }
            }
            removed
        })
    }

    #[inline]
    pub fn get(&self, address: usize) -> Option<Record> {
        locked!(self.shard(address), shard => match shard.records.find(address) {
            Some(record) if address != 0 => Some(*record),
            _ => None,
        })
    }

    /// Runs `work` if these are exactly the bytes of a block, which cannot be freed meanwhile.
    pub fn hold(&self, bytes: Range<usize>, work: &mut dyn FnMut()) {
        locked!(self.shard(bytes.start), shard => {
            shard.records.find(bytes.start).filter(|it| bytes.start != 0 && it.range() == bytes).map(|_| work())
        });
    }

    /// Shrinks the shards of `addresses` if they are mostly empty. Fresh addresses wander through
    /// all the shards, and each would otherwise stay as large as it ever was.
    #[cold]
    pub fn trim(&self, addresses: Range<usize>) {
        for address in addresses.step_by(1 << REGION_BITS) {
            locked!(self.shard(address), shard => shard.records.trim());
        }
    }

    /// Adds `IGNORED` or `REPORTED`. Does nothing if the block has been freed since `record` was
    /// read.
    pub fn add_flags(&self, record: &Record, flags: Flags) {
        locked!(self.shard(record.address()), shard => {
            let found = shard.records.find(record.address()).filter(|other| other.id == record.id);
            found.map(|found| found.add_flags(flags.only(Flags::IGNORED | Flags::REPORTED)))
        });
    }

    /// The block that `address` points into, or to the end of. A miss, or a large block, searches
    /// the whole table.
    pub fn containing(&self, address: usize) -> Option<Record> {
        let is_owner = |record: &&Record| address.wrapping_sub(record.address()) <= record.size();
        let near = [address, address.saturating_sub(1 << REGION_BITS)].map(|a| self.shard(a));
        let search = |it| locked!(it, shard => shard.records.iter().find(is_owner).copied());
        self.get(address).or_else(|| near.into_iter().chain(&self.shards).find_map(search))
    }

    /// Visits each shard's records under its lock, which keeps their blocks allocated.
    pub fn visit_shards(&self, mut visit: impl FnMut(&mut dyn Iterator<Item = &Record>)) {
        for it in &self.shards {
            locked!(it, shard => (shard.records.len() != 0).then(|| visit(&mut shard.records.iter())));
        }
    }

    pub fn visit(&self, mut visit: impl FnMut(&Record)) {
        self.visit_shards(|records| records.for_each(&mut visit));
    }

    pub fn shard_count(&self) -> usize {
        SHARDS
    }

    pub fn visit_shard(&self, shard: usize, visit: impl FnMut(&Record)) {
        locked!(&self.shards[shard], shard => shard.records.iter().for_each(visit));
    }

    pub fn totals(&self) -> Totals {
        self.shards.iter().fold(Totals::default(), |sum, it| {
            locked!(it, shard => Totals {
                live_bytes: sum.live_bytes + (shard.live >> COUNT_BITS),
                live_blocks: sum.live_blocks + shard.live % (1 << COUNT_BITS),
                bytes: sum.bytes.wrapping_add(shard.allocated_bytes),
                blocks: sum.blocks + shard.allocated_blocks,
            })
        })
    }

    pub fn len(&self) -> usize {
        self.shards.iter().map(|it| locked!(it, shard => shard.records.len())).sum()
    }

    /// Notes that the table no longer matches the heap, for good.
    #[cold]
    pub fn note_untracked_block(&self) {
        self.has_untracked_blocks.store(true, Relaxed);
    }

    pub fn has_untracked_blocks(&self) -> bool {
        self.has_untracked_blocks.load(Relaxed)
    }
}

pub fn locks() -> impl Iterator<Item = &'static RawLock> {
    let shards = TABLE.shards.iter().map(|shard| &shard.lock);
    [RawLock::of(&REGIONS)].into_iter().chain(shards)
}

#[cfg(test)]
mod tests {
    use std::alloc::Layout;
    use std::collections::BTreeMap;

    use super::*;
    use crate::stack::StackId;
    use crate::thread::AllocId;

    #[test]
    fn behaves_like_a_map() {
        static TABLE: Table = Table::new();
        let mut random = fastrand::Rng::with_seed(1);
        let mut model = BTreeMap::new();
        for step in 0..30_000 {
            let address = (random.usize(1..5) << 28) + random.usize(..3000) * 64;
            if let Some(expected) = model.remove(&address) {
                assert_eq!(TABLE.remove(address), Some(expected));
                assert_eq!(TABLE.remove(address), None);
                continue;
            }
            let layout =
                Layout::from_size_align(random.usize(1..64), 1 << random.u32(..7)).unwrap();
            let stack = StackId::from_low_bits(random.u64(..));
            let id = AllocId { range: step, offset: random.u32(..) };
            let record = Record::new(address, layout, Flags::CHECKED, stack, id).unwrap();
            assert_eq!((record.address(), record.layout()), (address, layout));
            assert_eq!((record.flags(), record.stack()), (Flags::CHECKED, stack));
            // SAFETY: no scan reads this table.
            assert!(unsafe { TABLE.insert(record) });
            model.insert(address, record);
            if step % 100 == 0 {
                TABLE.trim(address..address + 1);
                assert_eq!(TABLE.containing(record.range().end - 1), Some(record));
            }
        }
        let mut listed = BTreeMap::new();
        TABLE.visit(|record| assert!(listed.insert(record.address(), *record).is_none()));
        assert_eq!(listed, model);
        assert_eq!(TABLE.len(), model.len());
        assert_eq!(TABLE.containing(16), None);
    }
}
