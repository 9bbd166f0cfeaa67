//! A copy of the memory around the pointers of a snapshot.
//!
//! Whether a pointer is live depends on its neighbours: a vector's length, or an enum's tag. The program
//! goes on after the snapshot, so they are copied while it is stopped.

use std::ops::Range;

use super::marker::Memory;
use crate::base::{List, OutOfMemory};

const WORD: usize = size_of::<usize>();
/// Past this, a block's pointers all count as live.
const MAX_BYTES: usize = 256 << 20;
const NOT_COPIED: u32 = u32::MAX;
/// How far to each side of a root is copied.
const REACH: usize = 256;

/// It lies in private memory, where it owns nothing.
#[derive(Default)]
pub struct Contents {
    words: List<usize>,
    /// For each block, the place of its first word.
    blocks: List<u32>,
    /// Stretches around the roots, in order: each one's addresses and the place of its first word.
    stretches: List<(Range<usize>, u32)>,
}

impl Contents {
    fn copy(
        &mut self,
        range: Range<usize>,
        read: impl FnOnce(Range<usize>, &mut dyn FnMut(usize, &[usize])),
    ) -> u32 {
        let (first, length) = (self.words.len(), range.len() / WORD);
        if (first + length) * WORD > MAX_BYTES
            || range.start % WORD != 0
            || self.words.extend_zeroed(length).is_err()
        {
            return NOT_COPIED;
        }
        let start = range.start;
        read(range, &mut |at, words| {
            self.words[first + (at - start) / WORD..][..words.len()].copy_from_slice(words)
        });
        first as u32
    }

    /// Adds the next block. Only one that `has_pointers` is copied.
    ///
    /// # Safety
    /// The block has a record.
    pub(super) unsafe fn add_block(
        &mut self,
        memory: &mut impl Memory,
        block: Range<usize>,
        has_pointers: bool,
    ) -> Result<(), OutOfMemory> {
        let first = if has_pointers {
            // SAFETY: the caller's promise is passed on.
            self.copy(block, |it, words| unsafe { memory.read_block(it, words) })
        } else {
            NOT_COPIED
        };
        self.blocks.push(first)
    }

    /// The roots come in order of address.
    pub(super) fn add_root(
        &mut self,
        memory: &mut impl Memory,
        address: usize,
    ) -> Result<(), OutOfMemory> {
        let copied = self.stretches.last().map_or(0, |last| last.0.end);
        let range = (address & !(REACH - 1)).saturating_sub(REACH).max(copied)
            ..(address | (REACH - 1)) + 1 + REACH;
        match range.is_empty() {
            true => Ok(()),
            false => {
                let first = self.copy(range.clone(), |it, words| memory.read(it, words));
                self.stretches.push((range, first))
            }
        }
    }

    fn number(&self, first: u32, offset: usize, size: usize) -> Option<u64> {
        let word =
            *self.words.get((first != NOT_COPIED).then_some(first as usize)? + offset / WORD)?;
        number_in(word, offset % WORD, size)
    }

    /// The number of `size` bytes at `offset` in a block. It lies within one of the block's whole words.
    pub fn in_block(&self, block: usize, offset: usize, size: usize) -> Option<u64> {
        self.number(*self.blocks.get(block)?, offset, size)
    }

    pub fn near_root(&self, address: usize, size: usize) -> Option<u64> {
        let (range, first) =
            self.stretches.get(self.stretches.partition_point(|it| it.0.end <= address))?;
        self.number(*first, address.checked_sub(range.start)?, size)
    }
}

/// The little-endian number of `size` bytes that follows the `skipped` ones of a word.
pub fn number_in(word: usize, skipped: usize, size: usize) -> Option<u64> {
    (1..=WORD - skipped)
        .contains(&size)
        .then(|| word as u64 >> (8 * skipped) & u64::MAX >> (64 - 8 * size))
}
