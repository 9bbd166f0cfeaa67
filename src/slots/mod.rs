//! Which slots of the spans are free, and which of them is used next.
//!
//! Threads take slots and give them back in batches, so this is off the path of most calls.

mod arena;
mod class;
mod free_slots;
mod spare;
mod usage;

pub use arena::{ARENAS, Freshness, Request, Taken, give_back, take};
pub use class::{CLASSES, class_of, slot_size};
pub use spare::trim;

use crate::base::RawLock;

pub fn locks() -> impl Iterator<Item = &'static RawLock> {
    arena::locks().chain([RawLock::of(&spare::SPARE)])
}

/// Returns whether there is memory for spans.
pub fn prepare() -> bool {
    spare::learn_limits();
    usage::prepare()
}
