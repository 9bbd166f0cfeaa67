//! Memory at addresses of our choice.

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

/// `range` starts at a multiple of 64 KiB. Fails if any of it is taken.
pub fn reserve(range: Range<usize>) -> bool {
    // SAFETY: nothing is committed.
    unsafe { allocate(range, MEM_RESERVE) }
}

/// # Safety
/// These pages lie in a range from [`reserve`].
pub unsafe fn commit(pages: Range<usize>) -> bool {
    // SAFETY: the caller's promise is passed on.
    unsafe { allocate(pages, MEM_COMMIT) }
}

/// # Safety
/// These pages are committed, and are not used again until they are committed anew.
pub unsafe fn decommit(pages: Range<usize>) {
    // SAFETY: the caller gives them up.
    unsafe { VirtualFree(pages.start as *mut _, pages.len(), MEM_DECOMMIT) };
}

/// # Safety
/// This starts a range from [`reserve`], in which nothing is committed.
pub unsafe fn release(start: usize) {
    // SAFETY: the caller gives the range up.
    unsafe { VirtualFree(start as *mut _, 0, MEM_RELEASE) };
}
