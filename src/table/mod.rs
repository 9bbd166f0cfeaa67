//! The table of live blocks.
//!
//! A block's shard follows from the 64 KiB region in which it starts. Neighbours share a small,
//! hot table, and threads with arenas of their own seldom meet.

mod record;

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashTable;
pub use record::{Flags, Record};

use crate::base::{List, Mutex, OutOfMemory, Private, Rank, RawLock, mutex};
use crate::thread;

pub const REGION_BITS: u32 = 16;
const SHARDS: usize = 4096;
const SMALL_TABLE: usize = 448;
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

#[repr(align(64))]
struct Aligned(Mutex<Shard>);

/// All zeros at first, so that the table takes no room in the executable.
struct Shard {
    records: Option<HashTable<Record, Private>>,
    // These leave out the tracker's own blocks.
    allocated_bytes: u64,
    allocated_blocks: u64,
    /// The live bytes, and in the low [`COUNT_BITS`] bits the live blocks. They share a word, so
    /// that the shard fits a cache line.
    live: u64,
}

const _: () = assert!(size_of::<Aligned>() == 64);

/// hashbrown takes the bucket from the low bits and a tag from the high ones. Neighbours get
/// neighbouring buckets, so that a run of allocations or frees goes through the table in order.
#[inline(always)]
fn hash(address: usize) -> u64 {
    const MIX: u64 = 0x9E37_79B9_7F4A_7C15;
    let address = address as u64;
    let region_start = (address >> REGION_BITS).wrapping_mul(MIX) >> 32;
    address.wrapping_mul(MIX) & (0x7F << 57) | (region_start + (address >> 4))
}

impl Shard {
    #[inline(always)]
    fn with_room(&mut self) -> Result<&mut HashTable<Record, Private>, OutOfMemory> {
        let records = self.records.get_or_insert_with(|| HashTable::new_in(Private));
        // A small table is kept half empty, so that its probes end in their first group.
        let room = if records.len() < SMALL_TABLE { records.len() + 1 } else { 1 };
        if records.capacity() - records.len() < room {
            let grow = || records.try_reserve(room, |record| hash(record.address()));
            thread::on_side_stack_in_debug(grow).map_err(|_| OutOfMemory)?;
        }
        Ok(records)
    }

    fn iter(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().flatten()
    }
}

impl Table {
    pub const fn new() -> Self {
        Self {
            shards: [const {
                Aligned(mutex(
                    Rank::TableShard,
                    Shard { records: None, allocated_bytes: 0, allocated_blocks: 0, live: 0 },
                ))
            }; SHARDS],
            has_untracked_blocks: AtomicBool::new(false),
        }
    }

    #[inline(always)]
    fn shard(&self, address: usize) -> &Mutex<Shard> {
        let region = address >> REGION_BITS;
        // Arenas start at multiples of 64 MiB; the second term keeps their first regions apart.
        &self.shards[region.wrapping_add((region >> 10).wrapping_mul(492)) % SHARDS].0
    }

    /// # Safety
    /// If this is [`TABLE`], the record's block stays allocated, as its flags describe it, until
    /// the record is removed. Scans read it.
    #[inline(always)]
    pub unsafe fn insert(&self, record: Record) -> Result<(), OutOfMemory> {
        let mut shard = self.shard(record.address()).lock();
        // Unlike `insert_unique`, this is inlined, so the record goes from registers to its bucket.
        shard
            .with_room()?
            .entry(hash(record.address()), |_| false, |r| hash(r.address()))
            .insert(record);
        if !record.flags().any(Flags::INTERNAL) {
            let shard = &mut *shard;
            shard.allocated_bytes = shard.allocated_bytes.wrapping_add(record.size() as u64);
            shard.allocated_blocks += 1;
            shard.live = shard.live.wrapping_add((record.size() as u64) << COUNT_BITS | 1);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn remove(&self, address: usize) -> Option<Record> {
        let mut shard = self.shard(address).lock();
        let entry = shard.records.as_mut()?.find_entry(hash(address), |r| r.address() == address);
        let record = entry.ok()?.remove().0;
        if !record.flags().any(Flags::INTERNAL) {
            shard.live = shard.live.wrapping_sub((record.size() as u64) << COUNT_BITS | 1);
        }
        Some(record)
    }

    #[inline]
    pub fn get(&self, address: usize) -> Option<Record> {
        let shard = self.shard(address).lock();
        shard.records.as_ref()?.find(hash(address), |r| r.address() == address).copied()
    }

    /// Runs `work` if these are exactly the bytes of a block, which cannot be freed meanwhile.
    pub fn hold(&self, bytes: Range<usize>, work: &mut dyn FnMut()) {
        let shard = self.shard(bytes.start).lock();
        let is_it = |record: &Record| record.range() == bytes;
        if shard.records.as_ref().is_some_and(|all| all.find(hash(bytes.start), is_it).is_some()) {
            work();
        }
    }

    /// Shrinks the shards of `addresses` if they are mostly empty. Fresh addresses wander through
    /// all the shards, and each would otherwise stay as large as it ever was.
    #[cold]
    pub fn trim(&self, addresses: Range<usize>) {
        let rehash = |record: &Record| hash(record.address());
        for address in addresses.step_by(1 << REGION_BITS) {
            let mut shard = self.shard(address).lock();
            let is_sparse = |all: &&mut HashTable<_, _>| all.capacity() > 8 * all.len() + 16;
            let Some(records) = shard.records.as_mut().filter(is_sparse) else { continue };
            // `shrink_to_fit` would abort if there were no memory.
            let mut smaller = HashTable::new_in(Private);
            if smaller.try_reserve(records.len(), rehash).is_ok() {
                records
                    .iter()
                    .for_each(|record| _ = smaller.insert_unique(rehash(record), *record, rehash));
                *records = smaller;
            }
        }
    }

    /// Adds `IGNORED` or `REPORTED`. Does nothing if the block has been freed since `record` was
    /// read.
    pub fn add_flags(&self, record: &Record, flags: Flags) {
        let address = record.address();
        let is_same = |other: &Record| other.address() == address && other.id == record.id;
        let mut shard = self.shard(address).lock();
        if let Some(record) =
            shard.records.as_mut().and_then(|all| all.find_mut(hash(address), is_same))
        {
            record.add_flags(flags.only(Flags::IGNORED | Flags::REPORTED));
        }
    }

    /// The block that `address` points into, or to the end of. A miss, or a large block, searches
    /// the whole table.
    pub fn containing(&self, address: usize) -> Option<Record> {
        let is_owner = |record: &Record| address.wrapping_sub(record.address()) <= record.size();
        let near = [address, address.saturating_sub(1 << REGION_BITS)].map(|a| self.shard(a));
        let mut shards = near.into_iter().chain(self.shards.iter().map(|shard| &shard.0));
        self.get(address)
            .or_else(|| shards.find_map(|s| s.lock().iter().find(|r| is_owner(r)).copied()))
    }

    /// Visits each shard's records under its lock, which keeps their blocks allocated.
    pub fn visit_shards(&self, mut visit: impl FnMut(&mut dyn Iterator<Item = &Record>)) {
        for shard in &self.shards {
            let shard = shard.0.lock();
            if let Some(records) = &shard.records {
                visit(&mut records.iter());
            }
        }
    }

    pub fn visit(&self, mut visit: impl FnMut(&Record)) {
        self.visit_shards(|records| records.for_each(&mut visit));
    }

    pub fn shard_count(&self) -> usize {
        SHARDS
    }

    pub fn visit_shard(&self, shard: usize, visit: impl FnMut(&Record)) {
        self.shards[shard].0.lock().iter().for_each(visit);
    }

    pub fn totals(&self) -> Totals {
        self.shards.iter().fold(Totals::default(), |sum, shard| {
            let shard = shard.0.lock();
            Totals {
                live_bytes: sum.live_bytes + (shard.live >> COUNT_BITS),
                live_blocks: sum.live_blocks + shard.live % (1 << COUNT_BITS),
                bytes: sum.bytes.wrapping_add(shard.allocated_bytes),
                blocks: sum.blocks + shard.allocated_blocks,
            }
        })
    }

    pub fn len(&self) -> usize {
        let length = |shard: &Aligned| shard.0.lock().records.as_ref().map_or(0, HashTable::len);
        self.shards.iter().map(length).sum()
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
    let shards = TABLE.shards.iter().map(|shard| RawLock::of(&shard.0));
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
            unsafe { TABLE.insert(record) }.unwrap();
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
