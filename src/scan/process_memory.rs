//! Reads the process's memory without ever faulting.

use std::ops::Range;

use super::marker::{Memory, Words};
use crate::base::{List, OutOfMemory};
use crate::heap::AllLocked;
use crate::sys;

const WORD: usize = size_of::<usize>();
pub const BUFFER_BYTES: usize = 64 << 10;
/// Plain loads would map each page of a larger range, though few may have been written.
const MAX_DIRECT_BYTES: usize = 2 << 20;

pub struct ProcessMemory<'a> {
    reader: &'a sys::LazyReader,
    /// Whether memory outside blocks is read with plain loads.
    is_direct: bool,
    buffer: List<usize>,
    /// A copy of one page, for the many small reads between blocks.
    page: List<usize>,
    /// That page's address, inverted so that it owns no block, and whether it could be read.
    cached: Option<(usize, bool)>,
    page_size: usize,
}

impl<'a> ProcessMemory<'a> {
    /// It borrows the locks, so a block that has a record stays mapped for as long as it lives.
    pub fn new(reader: &'a sys::LazyReader, _: &'a AllLocked) -> Result<Self, OutOfMemory> {
        // SAFETY: that holds for every shard.
        unsafe { Self::without_locks(reader) }
    }

    /// # Safety
    /// A block is read only while its shard is locked.
    pub unsafe fn without_locks(reader: &'a sys::LazyReader) -> Result<Self, OutOfMemory> {
        let page_size = sys::page_size();
        Ok(Self {
            reader,
            is_direct: false,
            buffer: List::filled(0, BUFFER_BYTES / WORD)?,
            page: List::filled(0, page_size / WORD)?,
            cached: None,
            page_size,
        })
    }

    pub fn reader(&self) -> Result<&'a sys::Reader, sys::Error> {
        self.reader.get()
    }

    /// # Safety
    /// While it is on, no other thread unmaps or protects what is passed to [`Memory::read`].
    pub unsafe fn set_direct(&mut self, is_direct: bool) {
        self.is_direct = is_direct;
    }

    /// For when other threads may have written since the last read.
    pub fn forget(&mut self) {
        self.cached = None;
    }

    /// Copies the page of `address` into `self.page`, if it can be read.
    #[inline(always)]
    fn load_page(&mut self, address: usize) -> bool {
        let start = address & !(self.page_size - 1);
        match self.cached {
            Some((cached, is_read)) if cached == !start => is_read,
            _ => {
                let is_read = self.reader.get().is_ok_and(|it| it.read(start, &mut self.page));
                self.cached = Some((!start, is_read));
                is_read
            }
        }
    }

    /// A program can protect the pages that lie wholly inside its own blocks, or that one starts.
    fn may_be_protected(&self, block: &Range<usize>) -> bool {
        block.end - block.start >= self.page_size || block.start & (self.page_size - 1) == 0
    }

    pub fn word(&mut self, address: usize) -> Option<usize> {
        let at = (address & (self.page_size - 1)) / WORD;
        if self.load_page(address) { Some(self.page[at]) } else { None }
    }

    /// The first 16 bytes of a recorded block, as far as they can be read, as a little-endian number.
    /// If the block is shorter, the rest means nothing.
    ///
    /// # Safety
    /// The block has a record.
    pub unsafe fn preview(&mut self, block: Range<usize>) -> u128 {
        let is_readable = !self.may_be_protected(&block) || !sys::HAS_SCAN;
        let (mut bytes, mut at) = (0, block.start);
        while at < block.end && at - block.start < size_of::<u128>() {
            let aligned = at & !(WORD - 1);
            let word = if is_readable {
                // SAFETY: an aligned word lies in the same page as the byte; see `read_block`.
                unsafe { sys::load_word(aligned) }
            } else {
                self.word(aligned).unwrap_or(0)
            };
            let from_here = usize::from_le(word) >> (8 * (at - aligned));
            bytes |= (from_here as u128) << (8 * (at - block.start));
            at = aligned + WORD;
        }
        bytes
    }

    fn read_through_kernel(&mut self, range: Range<usize>, words: Words<'_>) {
        let rest = whole_words(range);
        if rest.len() <= self.page_size {
            return self.read_by_pages(rest, words);
        }
        let Ok(reader) = self.reader() else { return };
        let mut read = |written: Range<usize>| {
            for start in written.clone().step_by(BUFFER_BYTES) {
                let piece = start..written.end.min(start + BUFFER_BYTES);
                let buffer = &mut self.buffer[..piece.len() / WORD];
                if reader.read(start, buffer) {
                    words(start, buffer);
                } else {
                    self.read_by_pages(piece, words);
                }
            }
        };
        // Pages that were never written hold no pointers, and reading them would commit them.
        if rest.len() > BUFFER_BYTES { reader.visit_written(rest, &mut read) } else { read(rest) }
    }

    fn read_by_pages(&mut self, mut range: Range<usize>, words: Words<'_>) {
        while !range.is_empty() {
            let end = range.end.min((range.start | (self.page_size - 1)) + 1);
            if self.load_page(range.start) {
                let rest = &self.page[(range.start & (self.page_size - 1)) / WORD..];
                words(range.start, &rest[..(end - range.start) / WORD]);
            }
            range.start = end;
        }
    }
}

fn whole_words(range: Range<usize>) -> Range<usize> {
    (range.start.saturating_add(WORD - 1) & !(WORD - 1))..range.end & !(WORD - 1)
}

impl Memory for ProcessMemory<'_> {
    fn read(&mut self, range: Range<usize>, words: Words<'_>) {
        if !self.is_direct || range.len() > MAX_DIRECT_BYTES {
            return self.read_through_kernel(range, words);
        }
        let mut rest = whole_words(range);
        while !rest.is_empty() {
            let end = rest.end.min((rest.start | (self.page_size - 1)) + 1);
            let buffer = &mut self.buffer[..(end - rest.start) / WORD];
            // SAFETY: the caller of `set_direct` has promised that the page stays as it is.
            if unsafe { sys::read_if_readable(rest.start, buffer) } {
                words(rest.start, buffer);
            }
            rest.start = end;
        }
    }

    unsafe fn read_block(&mut self, block: Range<usize>, words: Words<'_>) {
        if self.may_be_protected(&block) {
            return self.read_through_kernel(block, words);
        }
        let block = whole_words(block);
        let buffer = &mut self.buffer[..block.len() / WORD];
        let mut at = 0;
        while at < buffer.len() {
            // SAFETY: the block has a record, so it stays mapped while we borrow the locks.
            buffer[at] = unsafe { sys::load_word(block.start + at * WORD) };
            at += 1;
        }
        words(block.start, buffer);
    }
}

#[test]
fn a_preview_has_the_first_bytes_at_any_alignment() {
    let (bytes, reader) = (Vec::from_iter(1..=64_u8), sys::LazyReader::default());
    // SAFETY: only `bytes` is read, which outlives it.
    let mut memory = unsafe { ProcessMemory::without_locks(&reader) }.unwrap();
    for (offset, length) in (16..32).flat_map(|offset| (1..24).map(move |length| (offset, length)))
    {
        let (start, shown) = (bytes.as_ptr().expose_provenance() + offset, length.min(16));
        // SAFETY: as above.
        let preview = unsafe { memory.preview(start..start + length) };
        assert_eq!(preview.to_le_bytes()[..shown], bytes[offset..offset + shown]);
    }
}
