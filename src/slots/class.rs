//! The sizes of slots: steps of 16 bytes at first, and then eight steps for each doubling.
//!
//! A size that is a multiple of a power of two gets a slot that is one too.

use crate::table::MAX_SLOT;

pub const CLASSES: usize = class_of(MAX_SLOT) + 1;

/// The smallest class that holds `size` bytes, which is not 0.
#[inline(always)]
pub const fn class_of(size: usize) -> usize {
    let last = size.wrapping_sub(1);
    let doublings = (usize::BITS - 8).wrapping_sub((last | 128).leading_zeros());
    (doublings as usize).wrapping_mul(8).wrapping_add(last >> 4 >> doublings)
}

pub fn slot_size(class: usize) -> usize {
    if class < 16 { (class + 1) * 16 } else { (class % 8 + 9) << (class / 8 + 3) }
}

#[test]
fn each_size_gets_the_least_slot_that_holds_it_aligned() {
    let mut random = fastrand::Rng::with_seed(8);
    let edges = (0..CLASSES - 1).flat_map(|class| [slot_size(class), slot_size(class) + 1]);
    for size in edges.chain((0..10_000).map(|_| random.usize(1..=256) << random.u32(..=16))) {
        let class = class_of(size);
        assert!(slot_size(class) >= size && (class == 0 || slot_size(class - 1) < size));
        assert!(slot_size(class).trailing_zeros() >= size.trailing_zeros().max(4));
    }
    assert_eq!(slot_size(CLASSES - 1), MAX_SLOT);
}
