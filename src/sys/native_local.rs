//! Each thread's [`Local`], where the platform has thread-locals that never allocate or go away.

use crate::thread::Local;

thread_local! {
    static LOCAL: Local = const { Local::new() };
}

#[inline(always)]
pub fn local() -> &'static Local {
    const { assert!(!std::mem::needs_drop::<Local>()) };
    // SAFETY: with no destructor it lasts as long as its thread, and the reference cannot leave the
    // thread, since `Local` is not `Sync`.
    unsafe { &*LOCAL.with(std::ptr::from_ref) }
}

/// There is nothing to free.
#[allow(dead_code, reason = "not every platform sees threads end")]
pub unsafe fn release_local() {}
