//! Borrows the signal by which glibc makes all threads change their ids. glibc lets no program
//! block it, so it reaches a thread that has blocked "all" signals.

use std::ptr::{null, null_mut};

use crate::sys::linux::IS_GLIBC;

pub const RESERVED: i32 = 33;

/// The kernel's `sigaction`, on x86-64 and aarch64. glibc's wrapper refuses this signal.
#[repr(C)]
#[derive(Default)]
struct Action {
    handler: usize,
    flags: usize,
    restorer: usize,
    mask: u64,
}

fn action_of(signal: i32) -> Action {
    let mut action = Action::default();
    // SAFETY: the kernel only fills `action`.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, null::<Action>(), &raw mut action, 8) };
    action
}

fn set_action(action: &Action) {
    // SAFETY: the action came from the kernel, and its handler takes the same arguments.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, RESERVED, action, null_mut::<Action>(), 8) };
}

/// Gives the signal back when it is dropped. glibc's handler ignores one of ours that comes late.
pub struct Loan(Action);

impl Loan {
    /// Fails unless glibc has a handler for it, since a late signal would then end the process.
    pub fn new() -> Option<Self> {
        let action = action_of(RESERVED);
        let has_handler =
            action.handler > libc::SIG_IGN && action.flags & libc::SA_SIGINFO as usize != 0;
        (IS_GLIBC && has_handler).then(|| Self(action))
    }

    /// glibc's handler, which takes a `siginfo_t`.
    pub fn owner(&self) -> usize {
        self.0.handler
    }

    pub fn handle_like(&self, signal: i32) {
        set_action(&action_of(signal));
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        set_action(&self.0);
    }
}
