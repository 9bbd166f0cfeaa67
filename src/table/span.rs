//! A span: a mapping of ours with slots of one size, and an array with a record for each.
//!
//! ```text
//! | a cushion | a bit for each slot | the records | the slots |
//! ```
//! No lock guards a record. Only the thread that has the block writes it, and any may read it.

use std::ops::Range;

use super::record::{Flags, REGION_BITS, Record};
use crate::sys::{self, Word};

/// Spans start and end at multiples of this.
pub const GRANULE: usize = 1 << REGION_BITS;
/// A record has 24 bits for the size.
pub const MAX_SLOT: usize = 1 << 24;
/// No span with several slots is longer. That keeps the division by a reciprocal exact.
pub const MAX_SHARED: usize = 4 << 20;
const RECIPROCAL_BITS: u32 = 44;
const ENTRY: usize = size_of::<Entry>();
const FREED: usize = Flags::FREED.bits();
/// The most that a span needs besides its slots and what it has for each.
const OVERHEAD: usize = 4096;

/// Both words are 0 until the slot is first used.
#[repr(C)]
struct Entry {
    summary: Word,
    id: Word,
}

/// It lies in private memory, and has no slot while it is not mapped.
#[repr(align(64))]
pub struct Span {
    /// The first slot's address, negated. So no register is left with a pointer to that block.
    minus_slots: Word,
    reciprocal: Word,
    slot_size: Word,
    entries: Word,
    /// How many slots have ever been given to a thread. They are the first.
    used: Word,
    count: Word,
    start: Word,
    length: Word,
}

impl Span {
    /// The length of a span of about `wanted` bytes.
    pub fn length_for(slot_size: usize, wanted: usize) -> usize {
        wanted.min(MAX_SHARED).max(slot_size + OVERHEAD).next_multiple_of(GRANULE)
    }

    /// # Safety
    /// `mapping` is zeroed, has a length from [`Self::length_for`], and stays until [`Self::clear`].
    pub(super) unsafe fn lay_out(&self, mapping: Range<usize>, slot_size: usize) {
        // The cushion takes an overrun from the span before. It varies, so that the records of all
        // spans do not meet in one set of the CPU's cache.
        let cushion = 256 + mapping.start / GRANULE % 32 * 64;
        let count = ((mapping.len() - OVERHEAD) * 8 / (8 * (slot_size + ENTRY) + 1)).max(1);
        // Slots that end with the mapping are as well aligned as their size is.
        self.minus_slots.set((count * slot_size).wrapping_sub(mapping.end));
        self.reciprocal.set((1_u64 << RECIPROCAL_BITS).div_ceil(slot_size as u64) as usize);
        self.slot_size.set(slot_size);
        self.entries.set(mapping.start + cushion + bitmap_bytes(count));
        self.count.set(count);
        self.start.set(mapping.start);
        self.length.set(mapping.len());
    }

    pub(super) fn clear(&self) {
        [&self.used, &self.count, &self.length].into_iter().for_each(|word| word.set(0));
    }

    pub fn mapping(&self) -> Range<usize> {
        self.start.get()..self.start.get() + self.length.get()
    }

    #[inline(always)]
    pub fn slot_size(&self) -> usize {
        self.slot_size.get()
    }

    pub fn count(&self) -> usize {
        self.count.get()
    }

    #[inline(always)]
    pub fn used(&self) -> usize {
        self.used.get()
    }

    /// It comes before those slots are used.
    pub fn set_used(&self, used: usize) {
        self.used.set(used.min(self.count()));
    }

    /// The address of words with a bit for each slot, for the heap's own use. They start as zeros.
    pub fn bitmap(&self) -> usize {
        self.entries.get() - bitmap_bytes(self.count())
    }

    /// The slots from `index` on.
    #[inline(always)]
    pub fn row(&self, index: usize) -> Row {
        Row {
            minus_start: self.minus_slots.get().wrapping_sub(index * self.slot_size()),
            entries: self.entries.get() + index * ENTRY,
        }
    }

    /// The used slot that `address` is in. In the last bytes of a huge slot, it may find none.
    #[inline(always)]
    pub(super) fn slot_at(&self, address: usize) -> Slot {
        let offset = address.wrapping_add(self.minus_slots.get());
        let index = ((offset as u64).wrapping_mul(self.reciprocal.get() as u64) >> RECIPROCAL_BITS)
            as usize;
        if offset >= 2 * MAX_SLOT || index >= self.used() {
            return Slot::NONE;
        }
        let start = address.wrapping_sub(offset.wrapping_sub(index.wrapping_mul(self.slot_size())));
        Slot { start, entry: self.entries.get().wrapping_add(index.wrapping_mul(ENTRY)) }
    }

    #[inline(always)]
    pub fn index_of(&self, slot: SlotId) -> usize {
        slot.0.wrapping_sub(self.entries.get()) / ENTRY
    }

    /// Visits the records in order of address.
    ///
    /// # Safety
    /// The span stays mapped meanwhile.
    pub(super) unsafe fn visit(&self, with_freed: bool, visit: &mut dyn FnMut(&Record)) {
        let (row, slot_size, used, mut index) = (self.row(0), self.slot_size(), self.used(), 0);
        while index < used {
            // SAFETY: the slot is one of the span's.
            if let Some(record) = unsafe { row.slot(index, slot_size).record(with_freed) } {
                visit(&record);
            }
            index += 1;
        }
    }
}

fn bitmap_bytes(count: usize) -> usize {
    count.div_ceil(128) * 16
}

/// Some slots that follow one another.
#[derive(Clone, Copy)]
pub struct Row {
    minus_start: usize,
    entries: usize,
}

impl Row {
    #[inline(always)]
    pub fn slot(self, index: usize, slot_size: usize) -> Slot {
        let start = index.wrapping_mul(slot_size).wrapping_sub(self.minus_start);
        Slot { start, entry: self.entries.wrapping_add(index.wrapping_mul(ENTRY)) }
    }
}

/// Names a slot, and is no pointer to its block.
#[derive(Clone, Copy)]
pub struct SlotId(pub(super) usize);

#[derive(Clone, Copy)]
pub struct Slot {
    pub start: usize,
    entry: usize,
}

/// # Safety
/// Each `unsafe` method needs a slot of a span that stays mapped meanwhile.
impl Slot {
    /// That of a block which lies in no span.
    pub const NONE: Self = Self { start: 0, entry: 0 };

    #[inline(always)]
    pub fn exists(self) -> bool {
        self.entry != 0
    }

    #[inline(always)]
    pub fn id(self) -> SlotId {
        SlotId(self.entry)
    }

    #[inline(always)]
    unsafe fn entry(self) -> &'static Entry {
        // SAFETY: it lies in the span's mapping, and any bits make an entry.
        unsafe { &*(self.entry as *const Entry) }
    }

    #[inline(always)]
    pub(super) unsafe fn record(self, may_be_freed: bool) -> Option<Record> {
        // SAFETY: the caller's promise is passed on.
        let entry = unsafe { self.entry() };
        let summary = entry.summary.get();
        if summary == 0 || (summary & FREED != 0 && !may_be_freed) {
            return None;
        }
        let address = self.start.wrapping_add(Record::front_of(summary as u64));
        Some(Record::in_slot(address, (summary & !FREED) as u64, entry.id.get() as u64))
    }

    /// The record of the live block that starts at `address`.
    #[inline(always)]
    pub(super) unsafe fn record_of(self, address: usize) -> Option<Record> {
        // SAFETY: the caller's promise is passed on.
        let entry = unsafe { self.entry() };
        let summary = entry.summary.get();
        if summary == 0
            || summary & FREED != 0
            || address.wrapping_sub(self.start) != Record::front_of(summary as u64)
        {
            return None;
        }
        Some(Record::in_slot(address, summary as u64, entry.id.get() as u64))
    }

    /// The summary goes last, so that a reader who sees it sees the rest too.
    #[inline(always)]
    pub(super) unsafe fn write(self, record: &Record) {
        // SAFETY: the caller's promise is passed on.
        let entry = unsafe { self.entry() };
        entry.id.set(record.id_bits() as usize);
        entry.summary.set(record.summary as usize);
    }

    #[inline(always)]
    pub(super) unsafe fn mark_freed(self, address: usize, record: &Record) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.entry() }.summary.set(record.summary as usize | FREED);
        // Until now a scan had to find a pointer to the block, and may have stopped this thread.
        sys::opaque(address);
    }

    /// Does nothing if the block has been freed or resized since `record` was read.
    pub(super) unsafe fn add_flags(self, record: &Record, flags: Flags) {
        // SAFETY: the caller's promise is passed on.
        let (entry, summary) = (unsafe { self.entry() }, record.summary as usize);
        entry.summary.exchange(summary, summary | flags.bits());
    }
}

#[test]
fn an_address_gives_its_slot_and_nothing_overlaps() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in (0..2000).filter(|_| sys::HAS_SCAN) {
        // SAFETY: zeros make words, and no record is read.
        let span: Span = unsafe { std::mem::zeroed() };
        let slot_size = random.usize(1..=16) << random.usize(4..=20);
        let length = Span::length_for(slot_size, random.usize(..2 * MAX_SHARED));
        let start = random.usize(1 << 10..1 << 14) * GRANULE;
        // SAFETY: as above.
        unsafe { span.lay_out(start..start + length, slot_size) };
        span.set_used(usize::MAX);
        let (slot, last) = (|index| span.row(0).slot(index, slot_size), span.count() - 1);
        assert!(span.bitmap() > start && slot(last).entry + ENTRY < slot(0).start);
        assert_eq!(slot(last).start + slot_size, start + length);
        assert!(!span.slot_at(slot(0).start - 1).exists() && !span.slot_at(start).exists());
        for index in [0, last, random.usize(..=last)] {
            let room = if last == 0 { slot_size - 16 } else { slot_size - 1 };
            for offset in [0, room, random.usize(..=room)] {
                let found = span.slot_at(slot(index).start + offset);
                assert_eq!((found.start, span.index_of(found.id())), (slot(index).start, index));
            }
        }
    }
}
