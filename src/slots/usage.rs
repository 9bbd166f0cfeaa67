//! What the heap keeps of each span.

use super::free_slots::FreeSlots;
use crate::base::LazyWords;
use crate::table::{MAX_SPANS, SpanId};

static ALL: LazyWords<{ MAX_SPANS * size_of::<Usage>() / 8 }> = LazyWords::new();

#[repr(C, align(64))]
pub struct Usage {
    pub slots: FreeSlots,
    pub class: usize,
    /// Its neighbours in the ring of its class's spans that have free slots.
    pub previous: u16,
    pub next: u16,
    /// Whether it was mapped only for the sake of fresh addresses.
    pub is_for_fresh: bool,
    /// It does not change while a slot is taken, so a thread that has one reads it with no lock.
    pub arena: u8,
}

/// Returns whether there is memory. It comes before the first span.
pub fn prepare() -> bool {
    ALL.address() != 0
}

/// It may be used under the lock of the span's arena. Zeros make a valid one.
#[inline(always)]
pub fn usage(span: SpanId) -> *mut Usage {
    ALL.known_address().wrapping_add((span & (MAX_SPANS - 1)).wrapping_mul(size_of::<Usage>()))
        as *mut Usage
}
