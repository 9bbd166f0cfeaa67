//! With no scan, a block's address does not matter.

use std::ops::Range;

pub fn unused_addresses() -> Range<usize> {
    0..0
}

pub fn limit() -> usize {
    0
}

pub fn map(_: Range<usize>, _: usize, _: bool) -> bool {
    false
}

pub unsafe fn extend(_: Range<usize>) -> bool {
    false
}

pub unsafe fn shorten(_: Range<usize>) {}

pub unsafe fn unmap(_: Range<usize>) {}

pub unsafe fn discard(_pages: Range<usize>) -> bool {
    false
}
