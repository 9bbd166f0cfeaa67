//! What std alone can do, for targets that are not Unix, and for Miri.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CStr, c_char};
use std::io::Write;
use std::ptr::NonNull;

use crate::sys::{List, Stream};

pub fn page_size() -> usize {
    4096
}

pub fn map(length: usize) -> Option<NonNull<u8>> {
    // SAFETY: a mapping is never empty.
    NonNull::new(unsafe { System.alloc_zeroed(Layout::from_size_align(length, page_size()).ok()?) })
}

pub unsafe fn unmap(start: NonNull<u8>, length: usize) {
    // SAFETY: `map` allocated it with this layout.
    unsafe {
        System.dealloc(start.as_ptr(), Layout::from_size_align_unchecked(length, page_size()))
    }
}

/// std's own way allocates, so this needs a C library.
pub fn trusted_variable(name: &CStr) -> Option<List<u8>> {
    unsafe extern "C" {
        fn getenv(name: *const c_char) -> *mut c_char;
    }
    if cfg!(miri) || !cfg!(any(windows, target_os = "wasi")) {
        return None;
    }
    // SAFETY: `getenv` returns null or a C string, which is copied at once.
    List::copy_of(
        unsafe { CStr::from_ptr(NonNull::new(getenv(name.as_ptr()))?.as_ptr()) }.to_bytes(),
    )
    .ok()
}

pub fn exit_at_once(status: i32) -> ! {
    std::process::exit(status)
}

impl Stream {
    pub const TERMINALS_TAKE_COLOR: bool = false;

    pub fn is_terminal(self) -> bool {
        false
    }

    pub fn write(self, bytes: &[u8]) -> std::io::Result<()> {
        match self {
            Self::Stdout => std::io::stdout().write_all(bytes),
            Self::Stderr => std::io::stderr().write_all(bytes),
        }
    }
}

#[cfg(windows)]
pub fn thread_handle() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { windows_sys::Win32::System::Threading::GetCurrentThreadId() as usize }
}

#[cfg(not(windows))]
pub fn thread_handle() -> usize {
    thread_local!(static ANCHOR: std::cell::Cell<u8> = const { std::cell::Cell::new(0) });
    ANCHOR.with(std::ptr::from_ref).addr()
}

pub fn spawn(prepare: fn(), work: Box<dyn FnOnce() + Send>) -> bool {
    let run = move || {
        prepare();
        work();
    };
    std::thread::Builder::new().spawn(run).is_ok()
}

pub fn notify_at_thread_end() {}

pub fn trap_if_debugged() {}

pub fn std_is_shared() -> bool {
    false
}

pub fn catch_interrupts() {}

pub fn is_interrupted() -> bool {
    false
}

pub fn die_of_interrupt() -> ! {
    exit_at_once(130)
}
