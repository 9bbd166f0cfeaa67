//! An allocator that never hands out an address twice.
//!
//! Most missed leaks are hidden by a word that is older than the block: it pointed at an earlier
//! block at the same address. No such word points at a fresh address.
//!
//! Small blocks are cut one after another from segments, and a large one has a mapping of its own.
//! Pages go back to the OS once their blocks are freed. Any request may be refused, and the caller
//! then uses the inner allocator's address.

mod addresses;
mod page_counts;
mod segment;

use std::alloc::Layout;

pub use addresses::{configure, contains};
pub use segment::{leave_a_gap, locks};

use super::scrub;
use crate::sys;
use crate::thread::Local;

/// A larger block gets a mapping of its own, as it does from glibc.
pub const MAX_SMALL: usize = 128 << 10;

/// To how many times its size a large block can grow before it has to move.
#[derive(Clone, Copy)]
pub enum Growth {
    New = 16,
    /// It has had to move once. Copying it again, at a greater size, would take much memory.
    Outgrown = 2048,
}

pub fn is_large(size: usize) -> bool {
    size > MAX_SMALL
}

/// The bytes that are set aside for a block. Sizes are rounded up by as much as an eighth, so that
/// a block which grows byte by byte moves seldom.
fn capacity(size: usize) -> usize {
    let step = match size {
        ..=1024 => 16,
        1025..=MAX_SMALL => 1 << (size.ilog2() - 3),
        _ => sys::page_size(),
    };
    (size + step - 1) & !(step - 1)
}

/// Returns zeroed memory. It refuses a layout that is aligned to more than both its size and a
/// page.
pub fn allocate(local: &Local, layout: Layout, growth: Growth) -> Option<*mut u8> {
    let length =
        Some(capacity(layout.size())).filter(|&length| layout.align() <= length.max(4096))?;
    let start = if is_large(layout.size()) {
        addresses::map(addresses::Part::LargeBlocks, length, length.saturating_mul(growth as usize))
    } else {
        // SAFETY: the length is at most `MAX_SMALL`, and so is the alignment.
        local.busy(|| unsafe { segment::allocate(local, length, layout.align()) })
    };
    Some(std::ptr::with_exposed_provenance_mut(start?))
}

/// Changes a block's size where it lies, if that can be done.
///
/// # Safety
/// `block` came from [`allocate`], and has the size `from`.
pub unsafe fn resize(block: *mut u8, from: usize, to: usize) -> bool {
    let (start, old_length, length) = (block.addr(), capacity(from), capacity(to));
    // SAFETY: the block is ours, and has `old_length` bytes, of which only the end is given up.
    unsafe {
        let is_resized = match (is_large(from), is_large(to)) {
            (true, true) => addresses::resize(start, old_length, length),
            (false, false) => old_length == length,
            _ => false,
        };
        if is_resized && to < from {
            scrub::clear(block.add(to), from.min(length) - to);
        }
        is_resized
    }
}

/// A small block's page may stay, and is a root. So the caller clears such a block first.
///
/// # Safety
/// `block` came from [`allocate`], has this size, and is not used again.
pub unsafe fn free(local: &Local, block: *mut u8, size: usize) {
    let (start, length) = (block.addr(), capacity(size));
    // SAFETY: `allocate` chose by the size in the same way.
    unsafe {
        if is_large(size) {
            addresses::unmap(start, std::iter::once(start..start + length));
        } else {
            local.busy(|| segment::free(start, length));
        }
    }
}
