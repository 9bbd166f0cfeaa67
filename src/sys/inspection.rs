//! What the platforms share in reading the process's own memory.

use std::cell::OnceCell;

use super::platform::is_readable;
use super::{OutOfMemory, Reader, load_word, page_size};

/// Why the process could not be inspected.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[allow(dead_code, reason = "each platform meets only some")]
pub enum Error {
    Unsupported,
    OutOfMemory,
    NoProcessInfo,
    Unreadable,
    ThreadWouldNotStop,
    HiddenPages,
    Sandboxed,
}

impl From<OutOfMemory> for Error {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

/// A reader that is opened only once it is needed, since a sandbox may forbid that.
#[derive(Default)]
pub struct LazyReader(OnceCell<Result<Reader, Error>>);

impl LazyReader {
    pub fn get(&self) -> Result<&Reader, Error> {
        self.0.get_or_init(Reader::open).as_ref().map_err(|&error| error)
    }
}

/// Fills `words` from the aligned `address` on, if all those pages can be read.
///
/// # Safety
/// No other thread unmaps or protects them meanwhile.
pub unsafe fn read_if_readable(address: usize, words: &mut [usize]) -> bool {
    let Some(end) = address.checked_add(size_of_val(words)) else { return false };
    let page_size = page_size();
    if !(address & !(page_size - 1)..end).step_by(page_size).all(is_readable) {
        return false;
    }
    let mut at = 0;
    while at < words.len() {
        // SAFETY: its page could be read just now, and the caller promises that it still can.
        words[at] = unsafe { load_word(address + at * size_of::<usize>()) };
        at += 1;
    }
    true
}
