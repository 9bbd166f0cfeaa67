//! Memory at addresses of our choice.
//!
//! Nothing is reserved here, since reserved addresses would count against `RLIMIT_AS`.

use std::ops::Range;

use crate::sys::unix::errno;

/// A wide range that the kernel leaves empty: it lies above the executable and its heap, and far
/// below the libraries and the stacks.
pub fn unused_addresses() -> Range<usize> {
    // SAFETY: it has no preconditions. The answer points into the first thread's stack.
    let top = (unsafe { libc::getauxval(libc::AT_RANDOM) } as usize).next_power_of_two();
    top / 8 * 6..top / 8 * 7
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

pub fn reserve(_: Range<usize>) -> bool {
    true
}

/// Maps zeroed `pages`. Fails if any of them is taken.
///
/// # Safety
/// They lie in a range from [`reserve`].
pub unsafe fn commit(pages: Range<usize>) -> bool {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    let error = errno().get();
    // SAFETY: without `MAP_FIXED` the address is a hint, so nothing is replaced.
    let start = unsafe { libc::mmap(pages.start as *mut _, pages.len(), access, kind, -1, 0) };
    if start != libc::MAP_FAILED && start.addr() != pages.start {
        // SAFETY: this is the mapping that was just made.
        unsafe { libc::munmap(start, pages.len()) };
    }
    errno().set(error);
    start.expose_provenance() == pages.start
}

/// # Safety
/// These pages are committed, and are not used again until they are committed anew.
pub unsafe fn decommit(pages: Range<usize>) {
    let error = errno().get();
    // SAFETY: the caller gives them up.
    unsafe { libc::munmap(pages.start as *mut _, pages.len()) };
    errno().set(error);
}

/// # Safety
/// This starts a range from [`reserve`], in which nothing is committed.
pub unsafe fn release(_: usize) {}
