//! Memory at addresses of our choice. `linux/placed.rs` describes the functions.

use std::ops::Range;

use windows_sys::Win32::Foundation::{GetLastError, SetLastError};
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc, VirtualFree,
};

/// Heaps and stacks lie far below this range, and images above it.
pub fn unused_addresses() -> Range<usize> {
    0x6000 << 32..0x7000 << 32
}

pub fn limit() -> usize {
    usize::MAX
}

/// # Safety
/// Pages that are to be committed lie in a reservation of ours.
unsafe fn allocate(pages: Range<usize>, step: u32) -> bool {
    // SAFETY: reserving fails if any page is taken, and the caller owns those that it commits.
    unsafe {
        let error = GetLastError();
        let start = VirtualAlloc(pages.start as *const _, pages.len(), step, PAGE_READWRITE);
        SetLastError(error);
        start.expose_provenance() == pages.start
    }
}

pub fn map(pages: Range<usize>, room: usize, _: bool) -> bool {
    // SAFETY: only what has just been reserved is committed, or released.
    unsafe {
        let is_reserved = allocate(pages.start..pages.start + room, MEM_RESERVE);
        let is_mapped = is_reserved && extend(pages.clone());
        if is_reserved && !is_mapped {
            unmap(pages);
        }
        is_mapped
    }
}

pub unsafe fn extend(pages: Range<usize>) -> bool {
    // SAFETY: they lie in the mapping's room, which is reserved.
    unsafe { allocate(pages, MEM_COMMIT) }
}

pub unsafe fn shorten(pages: Range<usize>) {
    // SAFETY: the caller gives them up.
    unsafe { VirtualFree(pages.start as *mut _, pages.len(), MEM_DECOMMIT) };
}

pub unsafe fn unmap(pages: Range<usize>) {
    // SAFETY: the caller gives the mapping up.
    unsafe { VirtualFree(pages.start as *mut _, 0, MEM_RELEASE) };
}

/// Pages that were given back might not be had again.
pub unsafe fn discard(_pages: Range<usize>) -> bool {
    false
}
