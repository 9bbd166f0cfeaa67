//! Keeps count of which pages of a segment are in use. It works on offsets, and touches no memory.

use std::ops::Range;

pub const MAX_PAGES: usize = u128::BITS as usize;
/// Unused pages are given back once there are this many, or as many as are in use.
const BATCH: u32 = 16;

/// A set of pages, with one bit for each.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Pages(u128);

impl Pages {
    pub fn count(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Its runs of neighbouring pages, lowest first.
    pub fn runs(mut self) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let first = self.0.trailing_zeros();
            let end = first + self.0.checked_shr(first)?.trailing_ones();
            self.0 &= u128::MAX.checked_shl(end).unwrap_or(0);
            Some(first as usize..end as usize)
        })
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

pub struct PageCounts {
    /// How many live blocks lie on each page, wholly or in part.
    blocks: [u16; MAX_PAGES],
    used: Pages,
    pub mapped: Pages,
    pub page_bits: u32,
}

impl PageCounts {
    /// `length` is at most [`MAX_PAGES`] pages.
    pub fn new(length: usize, page_size: usize) -> Self {
        let mapped = Pages(u128::MAX >> (MAX_PAGES - length / page_size));
        Self { blocks: [0; MAX_PAGES], used: Pages(0), mapped, page_bits: page_size.ilog2() }
    }

    pub fn add(&mut self, bytes: Range<usize>) {
        let mut page = bytes.start >> self.page_bits;
        while page << self.page_bits < bytes.end {
            self.blocks[page % MAX_PAGES] += 1;
            self.used.0 |= 1 << page;
            page += 1;
        }
    }

    /// Returns whether that left some page unused.
    pub fn remove(&mut self, bytes: Range<usize>) -> bool {
        let (mut page, used) = (bytes.start >> self.page_bits, self.used.0);
        while page << self.page_bits < bytes.end {
            let blocks = &mut self.blocks[page % MAX_PAGES];
            *blocks = blocks.wrapping_sub(1);
            if *blocks == 0 {
                self.used.0 &= !(1 << page);
            }
            page += 1;
        }
        self.used.0 != used
    }

    pub fn is_empty(&self) -> bool {
        self.used.0 == 0
    }

    /// The pages to give back now, if they are worth a system call. The first page holds the
    /// counts, so it is never among them.
    pub fn spare(&self) -> Option<Pages> {
        let unused = self.mapped.0 & !self.used.0 & !1;
        (unused.count_ones() >= self.used.0.count_ones().clamp(1, BATCH)).then_some(Pages(unused))
    }
}

#[test]
fn no_page_of_a_live_block_is_spare_and_few_others_are_kept() {
    const LENGTH: usize = 512 << 10;
    let mut random = fastrand::Rng::with_seed(3);
    for page_size in [4096, 16 << 10, 64 << 10].repeat(30) {
        let (mut counts, mut live, mut end) = (PageCounts::new(LENGTH, page_size), Vec::new(), 400);
        let largest = 1 << random.u32(8..18);
        while end < LENGTH {
            let start = end;
            end = LENGTH.min(start + random.usize(16..largest));
            counts.add(start..end);
            live.push(start..end);
        }
        random.shuffle(&mut live);
        while let Some(block) = live.pop() {
            if let Some(spare) = counts.remove(block).then(|| counts.spare()).flatten() {
                counts.mapped = counts.mapped.without(spare);
            }
            let mut is_needed = [false; MAX_PAGES];
            for block in &live {
                is_needed[block.start / page_size..block.end.div_ceil(page_size)].fill(true);
            }
            let mapped = Vec::from_iter(counts.mapped.runs().flatten());
            let needed = Vec::from_iter((0..MAX_PAGES).filter(|&page| is_needed[page]));
            assert!(needed.iter().chain(&[0]).all(|page| mapped.binary_search(page).is_ok()));
            assert!(mapped.len() <= 2 * needed.len() + 1 && mapped.len() == counts.mapped.count());
            assert_eq!(counts.is_empty(), live.is_empty());
        }
    }
}
