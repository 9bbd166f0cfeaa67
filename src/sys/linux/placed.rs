//! Memory at addresses of our choice.
//!
//! Nothing is reserved here, since reserved addresses would count against `RLIMIT_AS`.

use std::ops::Range;

use crate::sys::unix::errno;

/// A wide range that the kernel leaves empty: it lies above the executable and its heap, and
/// below the libraries and the stacks, also where their places are as random as they can be.
pub fn unused_addresses() -> Range<usize> {
    // SAFETY: it has no preconditions. The answer points into the first thread's stack.
    let top = (unsafe { libc::getauxval(libc::AT_RANDOM) } as usize).next_power_of_two();
    top / 128 * 102..top / 128 * 110
}

/// How many bytes the process may map.
pub fn limit() -> usize {
    let limit_on = |resource| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: it only fills `limit`.
        unsafe { libc::getrlimit(resource, &raw mut limit) };
        limit.rlim_cur as usize
    };
    limit_on(libc::RLIMIT_AS).min(limit_on(libc::RLIMIT_DATA))
}

/// Maps zeroed `pages`, which start at a multiple of 64 KiB and may later grow to `room` bytes. Fails
/// if any of them is taken. If all `will_be_used`, it is quicker to get them at once.
pub fn map(pages: Range<usize>, _room: usize, will_be_used: bool) -> bool {
    map_as(pages, if will_be_used { libc::MAP_POPULATE } else { 0 })
}

/// Adds zeroed `pages` to a mapping. Fails if any of them is taken.
///
/// # Safety
/// They follow a mapping from [`map`], within its room.
pub unsafe fn extend(pages: Range<usize>) -> bool {
    map_as(pages, 0)
}

fn map_as(pages: Range<usize>, flags: i32) -> bool {
    let (access, kind) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON | flags);
    let error = errno().get();
    // SAFETY: the address is a hint, so nothing is replaced. Only `discard` insists on it.
    let start = unsafe { libc::mmap(pages.start as *mut _, pages.len(), access, kind, -1, 0) };
    if start != libc::MAP_FAILED && start.addr() != pages.start {
        // SAFETY: this is the mapping that was just made.
        unsafe { libc::munmap(start, pages.len()) };
    }
    errno().set(error);
    start.expose_provenance() == pages.start
}

/// # Safety
/// These are the last pages of a mapping from [`map`], and are not used again.
pub unsafe fn shorten(pages: Range<usize>) {
    let error = errno().get();
    // SAFETY: the caller gives them up.
    unsafe { libc::munmap(pages.start as *mut _, pages.len()) };
    errno().set(error);
}

/// # Safety
/// This is a whole mapping from [`map`], and is not used again.
pub unsafe fn unmap(pages: Range<usize>) {
    // SAFETY: the caller gives them up.
    unsafe { shorten(pages) }
}

/// Zeroes `pages` by giving their memory back, and says whether that worked. A seccomp filter may forbid
/// `madvise`, so it maps them anew.
///
/// # Safety
/// They lie in a mapping from [`map`], and their contents are not needed.
pub unsafe fn discard(pages: Range<usize>) -> bool {
    map_as(pages, libc::MAP_FIXED)
}
