//! Marks the blocks that can be reached from some roots. It knows nothing of threads or the OS.

use std::ops::Range;

use super::index::{Index, Role};
use crate::base::{List, OutOfMemory};
use crate::sys;

const WORD: usize = size_of::<usize>();

/// Is given the address of some words, and then those.
pub type Words<'a> = &'a mut dyn FnMut(usize, &[usize]);

pub trait Memory {
    /// Passes on the aligned words of `range` that can be read.
    fn read(&mut self, range: Range<usize>, words: Words<'_>);

    /// The same for a block, which may be read more quickly.
    ///
    /// # Safety
    /// The block has a record.
    unsafe fn read_block(&mut self, block: Range<usize>, words: Words<'_>) {
        self.read(block, words);
    }
}

pub struct Marker<M> {
    marks: Marks,
    memory: M,
}

struct Marks {
    index: Index,
    /// Marked blocks that have not been read yet.
    pending: List<u32>,
    unmarked_candidates: usize,
    /// If this is set, nothing is marked. Each root's address and target are listed instead.
    roots: Option<List<(usize, u32)>>,
    outcome: Result<(), OutOfMemory>,
}

impl<M: Memory> Marker<M> {
    /// # Safety
    /// Every block in `index` may be passed to [`Memory::read_block`].
    pub unsafe fn new(index: Index, memory: M) -> Result<Self, OutOfMemory> {
        let pending = List::with_capacity(index.capacity())?;
        Ok(Self {
            marks: Marks { index, pending, unmarked_candidates: 0, roots: None, outcome: Ok(()) },
            memory,
        })
    }

    pub fn memory(&mut self) -> &mut M {
        &mut self.memory
    }

    pub fn index(&self) -> &Index {
        &self.marks.index
    }

    /// # Safety
    /// As for [`Self::new`]. No mark is used until [`Self::restart`].
    pub unsafe fn index_mut(&mut self) -> &mut Index {
        &mut self.marks.index
    }

    /// From now on, roots are listed and not followed. This forgets those listed so far.
    pub fn list_roots(&mut self) {
        (self.marks.roots, self.marks.unmarked_candidates) = (Some(List::new()), 1);
    }

    /// The address of each root, and its target's place in the index.
    pub fn take_roots(&mut self) -> List<(usize, u32)> {
        self.marks.roots.take().unwrap_or_default()
    }

    /// For each word of the block at `from` that points into a block, passes on its offset, and that
    /// block's place in the index.
    pub fn visit_targets(&mut self, from: usize, mut visit: impl FnMut(usize, usize)) {
        let (block, mut finder) = (self.index().entries[from].range(), self.marks.index.finder());
        let start = block.start;
        let mut find_all = |address: usize, words: &[usize]| {
            for (at, &word) in words.iter().enumerate() {
                if let Some(target) = finder.find(sys::address_in(word)) {
                    visit(address - start + at * WORD, target);
                }
            }
        };
        // SAFETY: the block is in the index, for which the caller of `new` has vouched.
        unsafe { self.memory.read_block(block, &mut find_all) };
    }

    /// An error if a marked block could not be listed, and so was never read.
    pub fn outcome(&self) -> Result<(), OutOfMemory> {
        self.marks.outcome
    }

    /// Forgets all marks, then marks from the blocks that are roots.
    pub fn restart(&mut self) {
        let Marks { index, pending, unmarked_candidates, outcome, .. } = &mut self.marks;
        pending.truncate(0);
        *unmarked_candidates = 0;
        for (at, entry) in index.entries.iter_mut().enumerate() {
            entry.set_marked(entry.is(Role::Root));
            if entry.is_marked() {
                *outcome = outcome.and(pending.push_reserved(at as u32));
            }
            *unmarked_candidates += usize::from(entry.is(Role::Candidate));
        }
        self.follow();
    }

    /// Once every candidate is marked, marking stops: the marks of other blocks mean nothing.
    pub fn is_done(&self) -> bool {
        self.marks.unmarked_candidates == 0
    }

    /// Registers count as lying at their thread's `stack_pointer`.
    pub fn mark_from_registers(&mut self, stack_pointer: usize, registers: &[usize]) {
        registers.iter().for_each(|&word| self.marks.note(stack_pointer, &[word]));
        self.follow();
    }

    /// Takes as roots the words of `range` that lie in no block.
    pub fn mark_from_range(&mut self, range: Range<usize>) {
        let mut from = range.start;
        while from < range.end && !self.is_done() {
            let block = self.index().next_block(from).unwrap_or(range.end..range.end);
            if block.start > from {
                let gap = from..block.start.min(range.end);
                self.memory.read(gap, &mut |at, words| self.marks.note(at, words));
            }
            from = block.end;
        }
        self.follow();
    }

    /// Takes as roots all words of `range`, also inside blocks.
    pub fn mark_from_region(&mut self, range: Range<usize>) {
        if !self.is_done() {
            self.memory.read(range, &mut |at, words| self.marks.note(at, words));
            self.follow();
        }
    }

    fn follow(&mut self) {
        while let Some(at) = self.marks.pending.pop().filter(|_| !self.is_done()) {
            let block = self.index().entries[at as usize].range();
            // SAFETY: the block is in the index, for which the caller of `new` has vouched.
            unsafe { self.memory.read_block(block, &mut |at, words| self.marks.note(at, words)) };
        }
    }
}

impl Marks {
    fn note(&mut self, address: usize, words: &[usize]) {
        let mut finder = self.index.finder();
        let mut next = 0;
        while next < words.len() {
            if let Some(at) = finder.find(sys::address_in(words[next])) {
                let entry = &mut finder.entries[at];
                if let Some(roots) = &mut self.roots {
                    self.outcome = self.outcome.and(roots.push((address + next * WORD, at as u32)));
                } else if !entry.is_marked() {
                    entry.set_marked(true);
                    self.unmarked_candidates -= entry.is(Role::Candidate) as usize;
                    if !entry.is(Role::NoPointers) {
                        self.outcome = self.outcome.and(self.pending.push_reserved(at as u32));
                    }
                }
            }
            next += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::super::index::Entry;
    use super::*;
    use crate::table::REGION_BITS;

    struct Sparse(BTreeMap<usize, usize>);

    impl Memory for &Sparse {
        fn read(&mut self, range: Range<usize>, words: Words<'_>) {
            let inside = self.0.range(range.clone()).filter(|(at, _)| **at + WORD <= range.end);
            inside.for_each(|(&at, &word)| words(at, &[word]));
        }
    }

    /// Repeats until nothing changes: slow, and plainly right.
    fn model(blocks: &[(Range<usize>, Role)], memory: &Sparse, roots: &Range<usize>) -> Vec<bool> {
        let mut marked: Vec<bool> = blocks.iter().map(|(_, role)| *role == Role::Root).collect();
        let holder = |address: usize| blocks.iter().position(|(block, _)| block.contains(&address));
        loop {
            let before = marked.clone();
            for (&at, &word) in &memory.0 {
                let is_live = holder(at).map_or(roots.contains(&at), |block| marked[block]);
                let target = holder(word).or_else(|| holder(word - 1));
                if let Some(target) = target.filter(|_| is_live) {
                    marked[target] = true;
                }
            }
            if marked == before {
                return marked;
            }
        }
    }

    #[test]
    fn marks_what_the_model_marks() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut outcomes = [0, 0];
        for _ in 0..200 {
            let (mut blocks, mut end) = (Vec::new(), 1 << 20);
            for _ in 0..random.usize(1..40) {
                let scale = [2, 20, 20_000][random.usize(..3)];
                let start = end + random.usize(1..=scale) * WORD;
                end = start + random.usize(1..scale) * WORD;
                let role = [Role::Root, Role::Other].get(random.usize(..12)).copied();
                blocks.push((start..end, role.unwrap_or(Role::Candidate)));
            }
            let mut near_a_block = || {
                let (block, _) = &blocks[random.usize(..blocks.len())];
                [
                    block.start - 1,
                    block.start,
                    block.end - 1,
                    block.end,
                    block.end + 1,
                    random.usize(block.clone()),
                ][random.usize(..6)]
            };
            let memory =
                Sparse((0..50).map(|_| (near_a_block() / WORD * WORD, near_a_block())).collect());
            let roots = 0..near_a_block() / WORD * WORD;

            let mut index = Index::with_capacity(blocks.len()).unwrap();
            for shard in 0..3 {
                let in_shard = blocks
                    .iter()
                    .rev()
                    .filter(|(block, _)| (block.start >> REGION_BITS) % 3 == shard);
                let first = index.entries.len();
                in_shard.for_each(|(block, role)| {
                    index.entries.push(Entry::new(block.clone(), *role)).unwrap()
                });
                index.close_regions(first).unwrap();
            }
            index.finish();
            // SAFETY: this memory reads no real address.
            let mut marker = unsafe { Marker::new(index, &memory) }.unwrap();
            marker.restart();
            marker.mark_from_range(roots.clone());
            let index = &mut marker.marks.index;

            for ((block, role), expected) in blocks.iter().zip(model(&blocks, &memory, &roots)) {
                if *role == Role::Candidate {
                    let at = index.finder().find(block.start).unwrap();
                    assert_eq!(index.entries[at].is_marked(), expected);
                    outcomes[usize::from(expected)] += 1;
                }
            }
        }
        assert!(outcomes.iter().all(|&count| count > 300), "{outcomes:?}");
    }
}
