//! Takes over C's `malloc`. That needs glibc as a shared library; elsewhere nothing here is called.

cfg_if::cfg_if! {
    if #[cfg(all(
        not(any(leakhound_portable, miri, target_feature = "crt-static")),
        target_os = "linux",
        target_env = "gnu",
        any(target_arch = "x86_64", target_arch = "aarch64"),
        target_pointer_width = "64",
    ))] {
        mod glibc;
        pub use glibc::*;
    } else {
        mod none;
        pub use none::*;
    }
}

/// Whether this is the library that `cargo leakhound` loads into other programs.
pub const IS_PRELOAD: bool = cfg!(leakhound_preload);

/// Who has called `malloc`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "most platforms cannot tell")]
pub enum Client {
    Program,
    CLibrary,
    /// These two may hold a lock that unwinding needs.
    Loader,
    Unwinder,
}

/// Why C's blocks cannot be tracked.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "most platforms meet only the first")]
pub enum Obstacle {
    /// Any other `malloc` has functions of its own that would free our blocks unseen.
    OtherMalloc,
    /// Some library could call glibc's own `free`.
    Bypass,
}

/// The fields of a `mallinfo` or a `mallinfo2`.
#[repr(C)]
#[derive(Default)]
pub struct Usage<T>(pub [T; 10]);

impl Usage<usize> {
    pub(crate) const ARENA: usize = 0;
    pub(crate) const IN_USE: usize = 7;
    pub(crate) const FREE: usize = 8;
}
