//! The table of live blocks.
//!
//! Each span is a shard, in which an address gives its record by arithmetic. The records of all other
//! blocks are in hashed shards. A caller that has a block's [`Slot`] need not know which it is.

mod buckets;
mod hashed;
mod record;
mod span;
mod spans;

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hashed::{SHARDS, Shard, shard_of};
#[cfg(test)]
pub use record::sample;
pub use record::{Flags, REGION_BITS, Record};
pub use span::{GRANULE, MAX_SLOT, Row, Slot, SlotId, Span};
pub use spans::{MAX_SPANS, SpanId, Spans};

use crate::base::{List, Mutex, Rank, RawLock, mutex};
use crate::thread::Busy;

pub static TABLE: Table = Table::new();
/// The ranges that the program has declared to be roots.
pub static REGIONS: Mutex<List<Range<usize>>> = mutex(Rank::RootRegions, List::new());

pub struct Table {
    pub spans: Spans,
    hashed: [Shard; SHARDS],
    has_untracked_blocks: AtomicBool,
}

impl Table {
    pub const fn new() -> Self {
        Self {
            spans: Spans::new(),
            hashed: [const { Shard::new() }; SHARDS],
            has_untracked_blocks: AtomicBool::new(false),
        }
    }

    /// In a span it replaces the slot's record. Elsewhere it fails if there is no memory.
    ///
    /// # Safety
    /// `slot` is the block's. If this is [`TABLE`], the block stays allocated, as its flags describe
    /// it, until the record is removed. Scans read it.
    #[inline(always)]
    #[must_use]
    pub unsafe fn insert(&self, busy: &Busy, slot: Slot, record: &Record) -> bool {
        if !slot.exists() {
            return self.insert_hashed(busy, *record);
        }
        // SAFETY: the block keeps its span mapped.
        unsafe { slot.write(record) };
        true
    }

    #[inline(never)]
    fn insert_hashed(&self, busy: &Busy, record: Record) -> bool {
        self.hashed[shard_of(record.address())].with(busy, |records| records.insert(record))
    }

    /// For a block in a span, it takes no lock.
    ///
    /// # Safety
    /// `slot` is the one at `address`, and its span is not being unmapped.
    #[inline(always)]
    pub unsafe fn get(&self, busy: &Busy, slot: Slot, address: usize) -> Option<Record> {
        if !slot.exists() {
            return self.get_hashed(busy, address);
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { slot.record_of(address) }
    }

    #[inline(never)]
    fn get_hashed(&self, busy: &Busy, address: usize) -> Option<Record> {
        self.hashed[shard_of(address)].with(busy, |records| records.find(address).copied())
    }

    /// # Safety
    /// As for [`Self::get`].
    #[inline(always)]
    pub unsafe fn remove(&self, busy: &Busy, slot: Slot, address: usize) -> Option<Record> {
        if !slot.exists() {
            return self.remove_hashed(busy, address);
        }
        // SAFETY: the caller's promise is passed on.
        unsafe {
            let found = slot.record_of(address);
            if let Some(record) = &found {
                slot.mark_freed(address, record);
            }
            found
        }
    }

    #[inline(never)]
    fn remove_hashed(&self, busy: &Busy, address: usize) -> Option<Record> {
        self.hashed[shard_of(address)].with(busy, |records| records.remove(address))
    }

    /// Runs `work` with the slot at `address`, if there is one, and keeps its span mapped meanwhile.
    fn in_span<T>(&self, _: &Busy, address: usize, work: impl FnOnce(Slot) -> T) -> Option<T> {
        let _held = self.spans.covers(address).then(|| self.spans.places.lock())?;
        Some(self.spans.slot_at(address)).filter(|slot| slot.exists()).map(work)
    }

    /// The last block that has had the slot at `address`, whether it has been freed or not.
    pub fn last_in_slot(&self, busy: &Busy, address: usize) -> Option<Record> {
        // SAFETY: its span stays mapped.
        self.in_span(busy, address, |slot| unsafe { slot.record(true) })?
    }

    /// Runs `work` if these are exactly the bytes of a block, which stay mapped meanwhile.
    pub fn hold(&self, busy: &Busy, bytes: Range<usize>, work: &mut dyn FnMut()) {
        let mut run =
            |record: Option<Record>| record.filter(|it| it.range() == bytes).map(|_| work());
        // SAFETY: its span stays mapped.
        if self.in_span(busy, bytes.start, |slot| run(unsafe { slot.record(false) })).is_none() {
            self.hashed[shard_of(bytes.start)]
                .with(busy, |records| run(records.find(bytes.start).copied()));
        }
    }

    /// Adds `IGNORED` or `REPORTED`. Does nothing if the block has been freed since `record` was
    /// read.
    pub fn add_flags(&self, busy: &Busy, record: &Record, flags: Flags) {
        let (address, flags) = (record.address(), flags.only(Flags::IGNORED | Flags::REPORTED));
        // SAFETY: its span stays mapped.
        let in_slot = |slot: Slot| unsafe {
            slot.record(false)
                .filter(|now| now.id == record.id)
                .map(|now| slot.add_flags(&now, flags))
        };
        if self.in_span(busy, address, in_slot).is_none() {
            self.hashed[shard_of(address)].with(busy, |records| {
                records
                    .find(address)
                    .filter(|now| now.id == record.id)
                    .map(|now| now.add_flags(flags))
            });
        }
    }

    /// The block that `address` points into, or to the end of. Outside the spans, a miss or a large
    /// block searches all the hashed shards.
    pub fn containing(&self, busy: &Busy, address: usize) -> Option<Record> {
        let is_owner = |record: &Record| address.wrapping_sub(record.address()) <= record.size();
        if self.spans.id_at(address) != 0 {
            // SAFETY: its span stays mapped.
            let in_slot =
                |address| self.in_span(busy, address, |slot| unsafe { slot.record(false) });
            return in_slot(address).or_else(|| in_slot(address - 16))?.filter(is_owner);
        }
        let near = [address, address.saturating_sub(GRANULE)].map(shard_of);
        let search =
            |shard: usize| self.hashed[shard].with(busy, |it| it.iter().copied().find(is_owner));
        self.get_hashed(busy, address)
            .or_else(|| near.into_iter().chain(0..SHARDS).find_map(search))
    }

    /// It grows when a span is added.
    pub fn shard_count(&self) -> usize {
        SHARDS + self.spans.id_end()
    }

    /// Visits a shard's records, whose blocks stay mapped meanwhile. `with_freed` adds those of freed
    /// blocks that are still kept.
    pub fn visit_shard(
        &self,
        busy: &Busy,
        shard: usize,
        with_freed: bool,
        visit: &mut dyn FnMut(&Record),
    ) {
        match self.hashed.get(shard) {
            Some(shard) => {
                shard.with(busy, |it| _ = (it.len() != 0).then(|| it.iter().for_each(visit)))
            }
            None => self.spans.visit(busy, shard - SHARDS, with_freed, visit),
        }
    }

    pub fn visit(&self, busy: &Busy, mut visit: impl FnMut(&Record)) {
        (0..self.shard_count()).for_each(|shard| self.visit_shard(busy, shard, false, &mut visit));
    }

    /// The most records that there can be until some thread takes a lock.
    pub fn most_records(&self, busy: &Busy) -> usize {
        let mut count = self.hashed.iter().map(|shard| shard.with(busy, |it| it.len())).sum();
        self.spans.visit_spans(busy, |span| count += span.used());
        count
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
    let shards = TABLE.hashed.iter().map(|shard| &shard.lock);
    [RawLock::of(&REGIONS)].into_iter().chain(shards).chain([RawLock::of(&TABLE.spans.places)])
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::stack::StackId;
    use crate::sys::placed;
    use crate::thread::{self, AllocId};

    #[test]
    fn both_kinds_of_shard_behave_like_a_map() {
        static TABLE: Table = Table::new();
        let (busy, mut random) = (&thread::local().enter_busy(), fastrand::Rng::with_seed(1));
        let mut starts = Vec::from_iter((1..4).map(|n: usize| n << 28));
        // The heap's own tests use the start of these addresses.
        let unused = placed::unused_addresses();
        if TABLE.spans.configure(unused.end - unused.len() / 64..unused.end) {
            // SAFETY: there is a span.
            let span =
                unsafe { TABLE.spans.get(TABLE.spans.map(busy, 128, 1 << 20, false).unwrap()) };
            span.set_used(3000);
            starts.push(span.row(0).slot(0, 128).start);
        }
        let mut model = BTreeMap::<usize, Record>::new();
        for step in 0..30_000 {
            let start = starts[random.usize(..starts.len())] + random.usize(..3000) * 128;
            let slot = TABLE.spans.slot_at(start);
            // SAFETY: the span stays, and no scan reads this table.
            unsafe {
                if let Some(expected) = model.remove(&start) {
                    let removed =
                        [1, 0, 0].map(|past| TABLE.remove(busy, slot, expected.address() + past));
                    assert_eq!(removed, [None, Some(expected), None]);
                    assert_eq!(TABLE.last_in_slot(busy, start), slot.exists().then_some(expected));
                    continue;
                }
                let (size, align) = (random.usize(1..56), 1 << random.u32(..7));
                let flags =
                    Flags::CHECKED | [Flags::NONE, Flags::FRONT, Flags::TOKEN][random.usize(..3)];
                let (address, stack) =
                    (start + flags.front(align), StackId::from_low_bits(random.u64(..)));
                let id = AllocId { range: step, offset: random.u32(..) };
                let mut record = Record::pack(address, size, align, flags, stack, id);
                assert_eq!((record.range(), record.align()), (address..address + size, align));
                assert_eq!((record.flags(), record.stack()), (flags, stack));
                assert!(TABLE.insert(busy, slot, &record));
                if step % 100 == 0 {
                    TABLE.add_flags(busy, &record, Flags::IGNORED);
                    record.add_flags(Flags::IGNORED);
                    assert_eq!(TABLE.containing(busy, record.range().end), Some(record));
                }
                model.insert(start, record);
            }
        }
        let mut listed = BTreeMap::new();
        TABLE.visit(busy, |record| {
            assert!(listed.insert(record.address() & !127, *record).is_none())
        });
        assert_eq!(listed, model);
        assert!(TABLE.most_records(busy) >= model.len());
        assert_eq!(TABLE.containing(busy, 16), None);
    }
}
