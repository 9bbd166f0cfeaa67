//! The records of one shard, by address.
//!
//! This is not hashbrown, whose layers of generic calls took half of a debug build's time. It is also
//! simpler than a map has to be, since a free nearly always finds its record. So a removal only
//! empties its bucket, and a search goes as far as any record has ever been put from its home.

use std::alloc::Layout;
use std::ptr::NonNull;

use allocator_api2::alloc::Allocator;

use super::record::{REGION_BITS, Record};
use crate::base::{OutOfMemory, Private};
use crate::thread;

/// A small table is kept half empty, and grows by leaps, since most go on growing.
const SMALL: usize = 256;

/// All zeros while it has no memory.
pub struct Buckets {
    /// The address of `mask + 1` records. One with the address 0 is an empty bucket.
    start: usize,
    mask: u32,
    /// At this length it has to grow.
    limit: u32,
    length: u32,
    most_probes: u32,
}

/// Neighbours get neighbouring buckets, so that a run of allocations or frees goes through them in order.
/// Each region starts somewhere else, and so does each 4 KiB of it, so that a regular stride does not
/// meet the same few buckets.
#[inline(always)]
fn home(address: usize) -> usize {
    (address >> 4) + (address >> 12) * 3 + (address >> REGION_BITS) * 157
}

impl Buckets {
    pub const fn new() -> Self {
        Self { start: 0, mask: 0, limit: 0, length: 0, most_probes: 0 }
    }

    pub fn len(&self) -> usize {
        self.length as usize
    }

    fn capacity(&self) -> usize {
        if self.start == 0 { 0 } else { self.mask as usize + 1 }
    }

    /// It can be used if there is memory.
    #[inline(always)]
    fn bucket(&self, at: usize) -> *mut Record {
        (self.start + (at & self.mask as usize) * size_of::<Record>()) as *mut Record
    }

    #[inline(always)]
    pub fn insert(&mut self, record: Record) -> bool {
        if self.length == self.limit && !self.grow() {
            return false;
        }
        self.place(record);
        true
    }

    /// There is an empty bucket. Steps that grow by one come to each bucket of a power of two.
    #[inline(always)]
    fn place(&mut self, record: Record) {
        let (mut at, mut probes) = (home(record.address()), 1);
        // SAFETY: there is memory, since there is an empty bucket.
        unsafe {
            while (*self.bucket(at)).address() != 0 {
                at += probes as usize;
                probes += 1;
            }
            *self.bucket(at) = record;
        }
        self.length += 1;
        if probes > self.most_probes {
            self.most_probes = probes;
        }
    }

    #[inline(always)]
    pub fn find(&mut self, address: usize) -> Option<&mut Record> {
        let (mut at, mut probes) = (home(address), 0);
        while probes < self.most_probes && address != 0 {
            // SAFETY: there is memory, since something has been put in it.
            let record = unsafe { &mut *self.bucket(at) };
            if record.address() == address {
                return Some(record);
            }
            probes += 1;
            at += probes as usize;
        }
        None
    }

    #[inline(always)]
    pub fn remove(&mut self, address: usize) -> Option<Record> {
        match self.find(address) {
            Some(bucket) => {
                let record = *bucket;
                bucket.erase();
                self.length -= 1;
                Some(record)
            }
            _ => None,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Record> {
        let all = match self.length {
            0 => &[],
            // SAFETY: these are the buckets, which were zeroed at first.
            _ => unsafe { std::slice::from_raw_parts(self.bucket(0), self.capacity()) },
        };
        all.iter().filter(|record| record.address() != 0)
    }

    #[cold]
    fn grow(&mut self) -> bool {
        let capacity = (self.capacity() * if self.capacity() < SMALL { 4 } else { 2 }).max(16);
        thread::on_side_stack_in_debug(|| self.resize(capacity)).is_ok()
    }

    /// `capacity` is a power of two, and more than it was.
    fn resize(&mut self, capacity: usize) -> Result<(), OutOfMemory> {
        let mask = u32::try_from(capacity - 1).map_err(|_| OutOfMemory)?;
        let layout = Layout::array::<Record>(capacity).map_err(|_| OutOfMemory)?;
        let start =
            Private.allocate_zeroed(layout).map_err(|_| OutOfMemory)?.as_ptr().expose_provenance();
        let limit = if capacity <= SMALL { mask / 2 + 1 } else { mask - mask / 8 };
        let old = std::mem::replace(self, Self { start, mask, limit, length: 0, most_probes: 0 });
        let (mut at, end) = (0, old.capacity());
        while at < end {
            // SAFETY: it has memory, since it has a capacity.
            let record = unsafe { *old.bucket(at) };
            if record.address() != 0 {
                self.place(record);
            }
            at += 1;
        }
        Ok(())
    }
}

impl Drop for Buckets {
    fn drop(&mut self) {
        if let (Some(start), Ok(layout)) =
            (NonNull::new(self.bucket(0)), Layout::array::<Record>(self.capacity()))
        {
            // SAFETY: `resize` allocated it with this layout.
            unsafe { Private.deallocate(start.cast(), layout) };
        }
    }
}

#[test]
fn no_stride_of_blocks_makes_searches_long() {
    for stride in (2..=64).chain([128, 256, 512]).map(|units| 16 * units) {
        let mut buckets = Buckets::new();
        // A shard of a large heap has several regions.
        let regions = (1..=8).map(|region| region << 26);
        for address in
            regions.flat_map(|start: usize| (start..start + (1 << REGION_BITS)).step_by(stride))
        {
            assert!(buckets.insert(super::record::sample(address, thread::AllocId::NONE)));
        }
        assert!(
            buckets.most_probes < 128,
            "{} probes at a stride of {stride}",
            buckets.most_probes
        );
    }
}
