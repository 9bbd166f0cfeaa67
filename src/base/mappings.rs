//! Maps memory, and keeps a list of all that is mapped.

use std::ops::Range;
use std::ptr::{NonNull, null_mut};

use super::{Mutex, Rank, mutex};
use crate::sys;

/// Starts each mapping. Its size keeps what follows aligned to a cache line.
#[repr(align(64))]
struct Header {
    older: *mut Header,
    newer: *mut Header,
    length: usize,
    purpose: Purpose,
}

/// What one of our mappings is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Nothing in it owns a block of the program's.
    Data,
    /// The allocator runs on it, so its live frames may hold the only pointer to a block.
    AllocatorStack,
}

pub const ALIGN: usize = align_of::<Header>();

pub struct Newest(*mut Header);

// SAFETY: the headers belong to no thread, and are touched only under the lock.
unsafe impl Send for Newest {}

pub static NEWEST: Mutex<Newest> = mutex(Rank::Mappings, Newest(null_mut()));

/// Returns `size` zeroed bytes, aligned to [`ALIGN`].
pub fn map(size: usize, purpose: Purpose) -> Option<NonNull<u8>> {
    let length =
        size.checked_add(size_of::<Header>())?.checked_next_multiple_of(sys::page_size())?;
    // Held throughout, so that a scan never meets a mapping of ours that is not listed.
    let mut newest = NEWEST.lock();
    let header = sys::map(length)?.cast::<Header>();
    // SAFETY: the mapping is fresh and longer than a header; listed headers are mapped.
    unsafe {
        header.write(Header { older: newest.0, newer: null_mut(), length, purpose });
        if let Some(older) = newest.0.as_mut() {
            older.newer = header.as_ptr();
        }
        newest.0 = header.as_ptr();
        Some(header.add(1).cast())
    }
}

/// # Safety
/// `start` came from [`map`], and is not used again.
pub unsafe fn unmap(start: NonNull<u8>) {
    let mut newest = NEWEST.lock();
    // SAFETY: `map` put a header just before `start`; its neighbours are listed, so mapped.
    unsafe {
        let header = start.cast::<Header>().sub(1);
        let Header { older, newer, length, .. } = header.read();
        if let Some(older) = older.as_mut() {
            older.newer = newer;
        }
        match newer.as_mut() {
            Some(newer) => newer.older = older,
            None => newest.0 = older,
        }
        sys::unmap(header.cast(), length);
    }
}

/// `visit` must not allocate private memory.
pub fn visit_mappings(mut visit: impl FnMut(Range<usize>, Purpose)) {
    let newest = NEWEST.lock();
    let mut next = newest.0;
    // SAFETY: listed headers are mapped while the lock is held.
    while let Some(header) = unsafe { next.as_ref() } {
        visit(next.addr()..next.addr() + header.length, header.purpose);
        next = header.older;
    }
}

pub fn mapping_count() -> usize {
    let mut count = 0;
    visit_mappings(|_, _| count += 1);
    count
}
