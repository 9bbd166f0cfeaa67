//! What the platforms share in showing a process to a scan.

use std::cell::OnceCell;
use std::ops::Range;
use std::time::Duration;

use super::platform::is_readable;
use super::{OutOfMemory, Reader, load_word, page_size};

/// How long a thread may ignore a request to stop.
#[allow(dead_code, reason = "the portable layer stops no thread")]
pub const STOP_TIMEOUT: Duration = Duration::from_secs(3);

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

/// What the tracker has learned of a thread's stacks, for stopping it with a signal.
#[derive(Default)]
#[allow(dead_code, reason = "only Linux sends signals")]
pub struct KnownStacks {
    pub own: Range<usize>,
    pub has_signal_stack: bool,
}

/// Is shown all of the process's memory that may hold pointers.
#[allow(dead_code, reason = "only Linux needs more than `area`")]
pub trait AreaVisitor {
    fn area(&mut self, range: Range<usize>);
    /// Pages that are in memory, though perhaps not yet in this process's page tables.
    fn resident_pages(&mut self, range: Range<usize>);
    /// The data of one chunk that `malloc` has handed out.
    fn chunk(&mut self, range: Range<usize>);
    /// Reads for the map's own use. `None` if that fails, or if nothing more is wanted.
    fn word(&mut self, address: usize) -> Option<usize>;
}

/// Visits the parts of `range` that lie in none of `holes`, whose starts and ends are in order.
pub fn visit_gaps(
    range: Range<usize>,
    holes: &[Range<usize>],
    mut visit: impl FnMut(Range<usize>),
) {
    let mut from = range.start;
    let overlapping = holes[holes.partition_point(|hole| hole.end <= range.start)..].iter();
    for hole in overlapping.take_while(|hole| hole.start < range.end) {
        visit(from..hole.start.max(from));
        from = from.max(hole.end);
    }
    visit(from..range.end.max(from));
}
