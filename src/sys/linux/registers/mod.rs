//! The registers of a thread that a signal or a tracer has interrupted.

#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod cpu;

pub use cpu::{RED_ZONE, Registers, SHOWS_THE_CALL, VECTOR_SETS, is_replayed, number_at};

/// The state that the kernel has saved for a signal handler, and restores when that returns.
pub struct Interrupted<'a>(pub &'a mut libc::ucontext_t);

const EINTR: usize = -libc::EINTR as usize;
