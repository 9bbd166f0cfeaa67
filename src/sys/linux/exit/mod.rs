//! Runs the exit report last of all, and learns the status that the program is exiting with.

#[cfg(target_env = "gnu")]
mod glibc;
#[cfg(target_env = "musl")]
mod musl;

use crate::sys::{RootFrame, hooks};

/// Returns the status that should replace 0.
#[inline(always)]
fn report() -> Option<i32> {
    let marker = 0_u8;
    let (exit, above) = ((libc::exit as *const ()).addr(), (&raw const marker).addr());
    hooks::exit()?(Some(RootFrame::CallerOfExit { exit, above }))
}
