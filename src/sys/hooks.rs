//! The functions that this layer calls when the OS tells it of an event.

use std::sync::OnceLock;

use super::{Fault, RootFrame, platform};

#[allow(dead_code, reason = "each platform sees only some of these events")]
pub struct Hooks {
    /// Whether `exit` is to be called.
    pub wants_exit: fn() -> bool,
    /// It is given where the exiting thread's roots start, and returns the status that replaces 0.
    pub exit: fn(Option<RootFrame>) -> Option<i32>,
    pub before_fork: fn(),
    pub after_fork_in_parent: fn(),
    /// Returns whether other threads were running, whose locks may now be held for ever.
    pub after_fork_in_child: unsafe fn() -> bool,
    /// It is called after the thread's other destructors, with no code of ours on its stack.
    pub thread_end: unsafe fn(),
    /// Whether a fault at this address is in a guard page. It runs on a signal's small stack.
    pub is_guard_page: fn(usize) -> bool,
    /// Ends the process if the fault is in a guard page, and else returns.
    pub fault: fn(Fault),
}

static HOOKS: OnceLock<&Hooks> = OnceLock::new();

/// Learns what has to be known of the process, and starts calling `hooks`. It is called once.
pub fn install_hooks(hooks: &'static Hooks) {
    let _ = HOOKS.set(hooks);
    platform::watch_process();
}

pub fn installed() -> Option<&'static Hooks> {
    HOOKS.get().copied()
}

/// The exit's hook, if it is wanted.
#[allow(dead_code, reason = "some platforms cannot see the exit")]
pub fn exit() -> Option<fn(Option<RootFrame>) -> Option<i32>> {
    installed().filter(|hooks| (hooks.wants_exit)()).map(|hooks| hooks.exit)
}

/// # Safety
/// No code of ours is on the thread's stack, and the thread is ending.
#[allow(dead_code, reason = "some platforms cannot see a thread end")]
pub unsafe fn thread_end() {
    if let Some(hooks) = installed() {
        // SAFETY: the caller's promise is passed on.
        unsafe { (hooks.thread_end)() };
    }
}
