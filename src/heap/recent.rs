//! Records of freed blocks, so that a second free is reported as a double free.
//!
//! A small block's record stays in its slot. For the others, each thread has a ring of its last frees.

use std::sync::atomic::Ordering::Relaxed;

use super::quarantine;
use crate::base::LazyWords;
use crate::sys;
use crate::table::Record;
use crate::thread::{Busy, Local};

const PER_RING: usize = 128;
/// Threads share rings by their serials. Two may write an entry at once, which can only make
/// an error's message less exact.
const RINGS: usize = 64;
/// How many parts [`visit_part`] has. The last is the quarantines.
pub const PARTS: usize = RINGS + 1;

static FREED: LazyWords<{ RINGS * PER_RING * 3 }> = LazyWords::new();

#[inline(never)]
pub fn remember(local: &Local, record: Record) {
    let Some(words) = FREED.get() else { return };
    let turn = local.heap.remembered.replace((local.heap.remembered.get() + 1) % PER_RING);
    let (at, [first, second, third]) =
        ((local.serial() as usize % RINGS * PER_RING + turn) * 3, record.words());
    sys::store_relaxed(&words[at], first);
    sys::store_relaxed(&words[at + 1], second);
    sys::store_relaxed(&words[at + 2], third);
}

fn ring(ring: usize) -> impl Iterator<Item = Record> {
    let words = FREED.get().and_then(|words| words.chunks(PER_RING * 3).nth(ring));
    let entries = words.unwrap_or_default().chunks(3);
    entries.filter_map(|entry| Record::from_words([0, 1, 2].map(|at| entry[at].load(Relaxed))))
}

pub fn last_freed(busy: &Busy, is_it: impl Fn(&Record) -> bool) -> Option<Record> {
    (0..RINGS).flat_map(ring).filter(is_it).max_by_key(|record| record.id.origin(busy).number)
}

/// Visits some of the records outside the table that an error may yet have to describe.
pub fn visit_part(_: &Busy, part: usize, mut visit: impl FnMut(&Record)) {
    if part < RINGS {
        return ring(part).for_each(|record| visit(&record));
    }
    for quarantine in quarantine::all() {
        quarantine.lock().held().iter().for_each(|freed| visit(&freed.record));
    }
}
