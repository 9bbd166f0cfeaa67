//! The blocks that each thread freed last, so that a second free is reported as a double free.

use std::sync::atomic::Ordering::Relaxed;

use crate::base::LazyWords;
use crate::sys;
use crate::table::Record;
use crate::thread::Local;

const PER_RING: usize = 128;
/// Threads share rings by their serials. Two may write an entry at once, which can only make
/// an error's message less exact.
pub const RINGS: usize = 64;

static FREED: LazyWords<{ RINGS * PER_RING * 3 }> = LazyWords::new();

#[inline(always)]
pub fn remember(local: &Local, record: &Record) {
    let Some(words) = FREED.get() else { return };
    let at = (local.serial() as usize % RINGS * PER_RING
        + local.heap.frees.get() as usize % PER_RING)
        * 3;
    let [first, second, third] = record.words();
    sys::store_relaxed(&words[at], first);
    sys::store_relaxed(&words[at + 1], second);
    sys::store_relaxed(&words[at + 2], third);
}

pub fn ring(ring: usize) -> impl Iterator<Item = Record> {
    let words = FREED.get().and_then(|words| words.chunks(PER_RING * 3).nth(ring));
    let entries = words.unwrap_or_default().chunks(3);
    entries.filter_map(|entry| Record::from_words([0, 1, 2].map(|at| entry[at].load(Relaxed))))
}
