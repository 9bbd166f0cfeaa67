//! Reads a little of a leaked block after the scan. Nothing can reach it, so it has not changed.

use crate::base::List;
use crate::sys;

const WORD: usize = size_of::<usize>();
/// No line crosses a page.
const LINE: usize = 512;

/// It reads through the kernel, and keeps its copy in private memory, where that owns nothing.
pub struct Peek {
    reader: sys::LazyReader,
    line: List<usize>,
    start: Option<usize>,
}

impl Peek {
    pub fn new() -> Option<Self> {
        let line = List::filled(0, LINE / WORD).ok()?;
        Some(Self { reader: sys::LazyReader::default(), line, start: None })
    }

    /// The little-endian number of `size` bytes at `address`. It must lie within one word.
    pub fn number(&mut self, address: usize, size: usize) -> Option<u64> {
        let (start, skipped) = (address & !(LINE - 1), address % WORD);
        if self.start != Some(start) {
            self.start = self.reader.get().ok()?.read(start, &mut self.line).then_some(start);
        }
        super::contents::number_in(self.line[(address - self.start?) / WORD], skipped, size)
    }
}
