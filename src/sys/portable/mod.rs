//! Any target with std. Blocks, stacks and numbers are recorded, but nothing is scanned.
//!
//! `RUSTFLAGS="--cfg leakhound_portable"` selects this on any platform.

mod no_scan;
pub mod placed;
#[cfg(any(not(unix), miri))]
mod plain;

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub use no_scan::{
    HAS_SCAN, Image, Reader, call_on_stack, is_readable, visit_frames, visit_nearby_roots,
};
pub use os::{
    catch_interrupts, die_of_interrupt, exit_at_once, is_interrupted, map, notify_at_thread_end,
    page_size, spawn, std_is_shared, thread_handle, thread_handle as thread_id, trap_if_debugged,
    trusted_variable, unmap,
};
#[cfg(any(not(unix), miri))]
use plain as os;

use super::ShortName;
pub use super::no_resources as resources;
#[cfg(test)]
pub use super::no_rules::test_stacks;
pub use super::no_rules::{
    HAS_RULES, code_version, is_permanent_code, is_signal_return, lacks_unwind_table, may_unwind,
    read_rule,
};
#[cfg(all(unix, not(miri)))]
use super::unix as os;
use crate::sys::List;

pub type ThreadId = usize;

/// With no scan, nothing is a root.
pub const MALLOC_POINTS_AT_BLOCKS: bool = false;

/// The thread that started the tracker.
static MAIN: AtomicUsize = AtomicUsize::new(0);

/// No code runs before `main` here, so the tracker starts at the first allocation.
macro_rules! run_before_main {
    ($function:path) => {};
}

pub fn watch_process() {
    MAIN.store(thread_id(), Relaxed);
    #[cfg(all(unix, not(miri)))]
    os::watch_threads_and_forks();
    #[cfg(any(unix, windows))]
    {
        unsafe extern "C" {
            fn atexit(handler: extern "C" fn()) -> i32;
        }
        /// The program's own status cannot be known, so a failure replaces any.
        extern "C" fn at_exit() {
            if let Some(failing) = super::hooks::exit().and_then(|exit| exit(None)) {
                exit_at_once(failing);
            }
        }
        // SAFETY: the C library runs the handler before it unloads the handler's library.
        unsafe { atexit(at_exit) };
    }
}

pub fn is_main_thread() -> bool {
    MAIN.load(Relaxed) == thread_id()
}

/// Every stack counts as large enough, since no scan will run on it.
pub fn stack_bounds(_: usize) -> Option<Range<usize>> {
    Some(0..usize::MAX)
}

pub fn dead_stack(_: Range<usize>, _: bool) -> Range<usize> {
    0..0
}

pub fn std_is_starting_thread() -> bool {
    #[cfg(all(target_os = "linux", not(miri)))]
    return os::std_is_starting_thread();
    #[cfg(any(not(target_os = "linux"), miri))]
    false
}

pub fn short_thread_name() -> ShortName {
    [0; 16]
}

pub unsafe fn full_thread_name(
    _: &ShortName,
    _: crate::sys::HoldBlock,
    _: Range<usize>,
) -> Option<List<u8>> {
    #[allow(unused_mut)]
    let mut name = [0_u8; 64];
    #[cfg(any(target_vendor = "apple", all(target_os = "linux", target_env = "gnu")))]
    // SAFETY: it writes at most `name.len()` bytes.
    let _ = unsafe {
        libc::pthread_getname_np(libc::pthread_self(), name.as_mut_ptr().cast(), name.len())
    };
    List::copy_of(name.split(|&byte| byte == 0).next()?).ok()
}

pub fn progress_of(_: ThreadId) -> crate::sys::Progress {
    crate::sys::Progress::Asleep
}

/// It cannot be known, and the trap does no harm without a debugger.
#[cfg(all(unix, not(miri)))]
pub fn is_traced() -> bool {
    true
}

pub fn module_of(_: usize) -> Option<(String, usize)> {
    None
}

pub fn prefer_huge_pages(_: std::ptr::NonNull<u8>, _: usize) {}

pub fn max_mappings() -> usize {
    0
}

pub unsafe fn make_inaccessible(_: std::ptr::NonNull<u8>, _: usize) -> bool {
    false
}

pub fn catch_faults() {}

pub fn first_frame_of_main() -> Option<usize> {
    None
}

pub fn stack_holds_thread_locals() -> bool {
    true
}

pub fn program_thread_locals() -> (Range<usize>, usize) {
    (0..0, 0)
}

pub fn has_signal_stack() -> bool {
    false
}

pub fn is_sandboxed() -> bool {
    false
}

/// Outside Linux, a sanitizer's runtime is a shared library.
pub fn has_sanitizer() -> bool {
    #[cfg(all(unix, not(miri)))]
    // SAFETY: the name is a C string.
    return !unsafe {
        libc::dlsym(libc::RTLD_DEFAULT, c"__sanitizer_get_current_allocated_bytes".as_ptr())
    }
    .is_null();
    #[cfg(any(not(unix), miri))]
    false
}
