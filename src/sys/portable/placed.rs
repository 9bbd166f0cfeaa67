//! With no scan, a block's address does not matter.

use std::ops::Range;

pub fn unused_addresses() -> Range<usize> {
    0..0
}

pub fn limit() -> usize {
    0
}

pub fn reserve(_: Range<usize>) -> bool {
    false
}

pub unsafe fn commit(_: Range<usize>) -> bool {
    false
}

pub unsafe fn decommit(_: Range<usize>) {}

pub unsafe fn release(_: usize) {}
