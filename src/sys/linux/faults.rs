//! Catches faults in guard pages, and passes all others on.

use std::ffi::c_void;
use std::ptr::{NonNull, null};
use std::sync::OnceLock;

use super::procfs::ProcFile;
use super::registers::Interrupted;
use super::{is_main_thread, modules};
use crate::sys::unix::{Handler, HandlerFn};
use crate::sys::{Hooks, hooks};

static HANDLER: OnceLock<Handler> = OnceLock::new();

/// Also gives the pages' memory back.
///
/// # Safety
/// These are whole pages of one of our mappings.
pub unsafe fn make_inaccessible(start: NonNull<u8>, length: usize) -> bool {
    let kind = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
    let error = crate::sys::unix::errno().get();
    // SAFETY: it replaces only those pages.
    let mapped = unsafe { libc::mmap(start.as_ptr().cast(), length, libc::PROT_NONE, kind, -1, 0) };
    crate::sys::unix::errno().set(error);
    mapped != libc::MAP_FAILED
}

pub fn max_mappings() -> usize {
    static LIMIT: OnceLock<usize> = OnceLock::new();
    let read = || {
        std::str::from_utf8(ProcFile::open(c"/proc/sys/vm/max_map_count")?.fill(&mut [0; 32])?)
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    *LIMIT.get_or_init(|| read().unwrap_or(65_530))
}

/// Called for each guarded block, since the first ones may come too early.
pub fn catch_faults() {
    if HANDLER.get().is_some() {
        return;
    }
    // SAFETY: it only fills the zeroed action.
    let has_handler = unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGSEGV, null(), &raw mut current);
        current.sa_sigaction != libc::SIG_DFL
    };
    // Before `main`, std would take any handler as a reason not to report stack overflows.
    if has_handler || modules::is_library() || !is_main_thread() {
        HANDLER.get_or_init(|| Handler::install(libc::SIGSEGV, on_fault, libc::SA_ONSTACK));
    }
}

extern "C" fn on_fault(signal: i32, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes valid pointers, and the earlier handler has the kind that it
    // states.
    unsafe {
        let is_guard_page = |hooks: &Hooks| (hooks.is_guard_page)((*info).si_addr().addr());
        if (*info).si_code > 0 && hooks::installed().is_some_and(is_guard_page) {
            // This stack is too small to unwind on. The instruction faults again, on its own stack.
            return std::mem::forget(Handler::install(libc::SIGSEGV, report, 0));
        }
        let Some(Handler { previous, .. }) = HANDLER.get() else { return };
        match previous.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, previous, std::ptr::null_mut());
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, HandlerFn>(handler)(signal, info, context)
            }
            handler => std::mem::transmute::<usize, extern "C" fn(i32)>(handler)(signal),
        }
    }
}

extern "C" fn report(signal: i32, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes valid pointers.
    let fault = unsafe { Interrupted(&mut *context.cast()).fault((*info).si_addr().addr()) };
    hooks::installed().inspect(|hooks| (hooks.fault)(fault));
    // Another thread has had a fault of its own meanwhile.
    on_fault(signal, info, context);
}
