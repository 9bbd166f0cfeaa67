//! The relay: a small library that follows cargo into the programs that it starts. `build.rs` builds it.
//!
//! It takes itself out of the environment when it is loaded, and decides anew at each `exec`. A program
//! of the workspace gets the tracker and a launch record. Any other gets only the relay, if it can
//! bear that, so that a shell or a runner can pass it on.
//!
//! The hooks may run in the child of a `fork` or a `vfork`, so they neither allocate nor lock.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod executable;
mod hooks;
mod launch;
mod process;
#[path = "../src/record.rs"]
mod record;
mod side_stack;
mod text;
mod thread_name;

use std::ffi::{c_char, c_int};

use process::Process;

#[used]
#[unsafe(link_section = ".init_array")]
static START: unsafe extern "C" fn(c_int, *const *const c_char) = start;

/// # Safety
/// glibc calls it with the program's arguments.
unsafe extern "C" fn start(_: c_int, arguments: *const *const c_char) {
    if Process::current().is_some_and(launch::has_been_overlooked) {
        // SAFETY: these are the program's own arguments.
        unsafe { hooks::start_again(arguments) };
    }
}

/// The launch record of this process, or null if it is not to be checked. The tracker calls this.
#[unsafe(no_mangle)]
pub extern "C" fn leakhound_launch_1() -> *const u8 {
    Process::current().and_then(|process| process.record).map_or(std::ptr::null(), |it| it.start())
}
