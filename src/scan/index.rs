//! Finds the block that an address points into.

use std::ops::Range;

use crate::base::{List, OutOfMemory};
use crate::heap::AllLocked;
use crate::table::{REGION_BITS, Record, TABLE};

/// Addresses are stored shifted, so that a copy left in a register is no pointer.
const DISGUISE: u32 = 16;
const ROLE_BITS: u32 = 3;
const MARKED: u64 = 1 << 2;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Role {
    /// The scan wants to know whether it is reachable.
    Candidate = 0,
    /// It counts as reachable, as an ignored block does.
    Root = 1,
    /// It is not reported, but what it points at is reachable if it is.
    Other = 2,
    /// It holds no pointers, and is not read.
    NoPointers = 3,
}

#[derive(Clone, Copy)]
pub struct Entry {
    start: u64,
    size_and_state: u64,
}

impl Entry {
    #[inline(always)]
    pub fn new(block: Range<usize>, role: Role) -> Self {
        Self {
            start: (block.start as u64) << DISGUISE,
            size_and_state: (block.len() as u64) << ROLE_BITS | role as u64,
        }
    }

    #[inline(always)]
    pub fn range(&self) -> Range<usize> {
        let start = (self.start >> DISGUISE) as usize;
        start..start + (self.size_and_state >> ROLE_BITS) as usize
    }

    #[inline(always)]
    pub fn is(&self, role: Role) -> bool {
        self.size_and_state & (MARKED - 1) == role as u64
    }

    #[inline(always)]
    pub fn is_marked(&self) -> bool {
        self.size_and_state & MARKED != 0
    }

    #[inline(always)]
    pub fn set_marked(&mut self, marked: bool) {
        self.size_and_state = self.size_and_state & !MARKED | if marked { MARKED } else { 0 };
    }

    #[inline(always)]
    fn contains(&self, disguised: u64) -> bool {
        disguised.wrapping_sub(self.start) >> DISGUISE <= self.size_and_state >> ROLE_BITS
    }
}

/// The entries that start in one region, in order of address.
#[derive(Clone, Copy)]
struct Run {
    start: u64,
    first: u32,
    length: u32,
}

/// Only runs are sorted, and then the list of runs, so building it takes linear time.
pub struct Index {
    pub entries: List<Entry>,
    runs: List<Run>,
    /// From the first block's start to the last one's end.
    extent: Range<usize>,
    last_hit: usize,
}

impl Index {
    pub fn with_capacity(blocks: usize) -> Result<Self, OutOfMemory> {
        u32::try_from(blocks).map_err(|_| OutOfMemory)?;
        Ok(Self {
            entries: List::with_capacity(blocks)?,
            runs: List::new(),
            extent: 0..0,
            last_hit: 0,
        })
    }

    pub fn capacity(&self) -> usize {
        self.entries.capacity()
    }

    /// Takes in the entries from `first` on, which are all the blocks of some regions.
    pub fn close_regions(&mut self, mut first: usize) -> Result<(), OutOfMemory> {
        let added = &mut self.entries[first..];
        added.sort_unstable_by_key(|entry| entry.start);
        for run in added.chunk_by(|a, b| {
            a.start >> (DISGUISE + REGION_BITS) == b.start >> (DISGUISE + REGION_BITS)
        }) {
            self.runs.push(Run {
                start: run[0].start,
                first: first as u32,
                length: run.len() as u32,
            })?;
            first += run.len();
        }
        Ok(())
    }

    /// Must follow the last [`Self::close_regions`].
    pub fn finish(&mut self) {
        self.runs.sort_unstable_by_key(|run| run.start);
        if let (Some(first), Some(last)) = (self.runs.first(), self.runs.last()) {
            let last = self.entries[(last.first + last.length - 1) as usize];
            self.extent = self.entries[first.first as usize].range().start..last.range().end;
        }
    }

    /// Finds blocks through plain slices, which are quick in a debug build too.
    pub fn finder(&mut self) -> Finder<'_> {
        let Self { entries, runs, extent, last_hit } = self;
        Finder {
            entries,
            runs,
            below: extent.start.saturating_sub(1),
            highest: extent.end,
            last_hit,
        }
    }

    /// The first block that ends after `address`.
    pub fn next_block(&self, address: usize) -> Option<Range<usize>> {
        // The kernel's own page lies beyond all blocks.
        (address as u64 >> (64 - DISGUISE) == 0).then_some(())?;
        let next_run = |run: usize| self.runs.get(run).map(|run| run.first as usize);
        let at = match at_or_before(&self.runs, &self.entries, (address as u64) << DISGUISE) {
            None => next_run(0),
            Some((_, at)) if self.entries[at].range().end > address => Some(at),
            Some((run, at))
                if at + 1 == (self.runs[run].first + self.runs[run].length) as usize =>
            {
                next_run(run + 1)
            }
            Some((_, at)) => Some(at + 1),
        };
        at.map(|at| self.entries[at].range())
    }
}

/// Has `index` list the table's blocks as they are now.
pub fn index_table(
    locked: &AllLocked,
    index: &mut Index,
    role_of: impl Fn(&Record) -> Role,
) -> Result<(), OutOfMemory> {
    index.entries.truncate(0);
    index.runs.truncate(0);
    (index.extent, index.last_hit) = (0..0, 0);
    for shard in 0..TABLE.shard_count() {
        let (first, mut has_room) = (index.entries.len(), true);
        TABLE.visit_shard(&locked.busy, shard, false, &mut |record| {
            has_room &=
                index.entries.push_reserved(Entry::new(record.range(), role_of(record))).is_ok();
        });
        if index.entries.len() != first {
            index.close_regions(first)?;
        }
        has_room.then_some(()).ok_or(OutOfMemory)?;
    }
    index.finish();
    Ok(())
}

/// The last entry that starts at or before an address, with its run.
#[inline]
fn at_or_before(runs: &[Run], entries: &[Entry], disguised: u64) -> Option<(usize, usize)> {
    // `partition_point` is ten times slower in a debug build.
    macro_rules! last_not_after {
        ($items:expr, $first:expr, $length:expr) => {{
            let (mut at, mut length) = ($first, $length);
            while length > 1 {
                let half = length / 2;
                at += if $items[at + half].start <= disguised { half } else { 0 };
                length -= half;
            }
            at
        }};
    }
    if runs.is_empty() || disguised < runs[0].start {
        return None;
    }
    let run = last_not_after!(runs, 0, runs.len());
    Some((run, last_not_after!(entries, runs[run].first as usize, runs[run].length as usize)))
}

pub struct Finder<'a> {
    pub entries: &'a mut [Entry],
    runs: &'a [Run],
    /// An address just before the first block. With no block, this and `highest` are 0.
    below: usize,
    highest: usize,
    last_hit: &'a mut usize,
}

impl Finder<'_> {
    /// Any address from a block's first byte to just past its last finds it. Safe Rust makes
    /// pointers to the end, and padding keeps the next block from starting there.
    #[inline(always)]
    pub fn find(&mut self, address: usize) -> Option<usize> {
        if address <= self.below || address > self.highest {
            return None;
        }
        let disguised = (address as u64) << DISGUISE;
        // Blocks that were allocated together tend to be pointed at together.
        let mut at = *self.last_hit;
        if !self.entries[at].contains(disguised) {
            at += 1;
        }
        if at >= self.entries.len() || !self.entries[at].contains(disguised) {
            at = at_or_before(self.runs, self.entries, disguised)?.1;
            if !self.entries[at].contains(disguised) {
                return None;
            }
        }
        *self.last_hit = at;
        Some(at)
    }
}

#[test]
fn an_empty_index_finds_nothing() {
    let mut index = Index::with_capacity(0).unwrap();
    index.finish();
    assert_eq!([0, 1, usize::MAX].map(|address| index.finder().find(address)), [None; 3]);
}
