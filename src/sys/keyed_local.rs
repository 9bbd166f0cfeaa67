//! Each thread's [`Local`], in a slot that the OS provides.
//!
//! Where std has no native thread-locals it allocates them, which would re-enter the allocator. And
//! macOS frees native ones before the thread's last allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::lock::Backoff;
use crate::thread::Local;

#[cfg(unix)]
mod slot {
    use super::c_void;

    pub fn create() -> usize {
        let mut key = 0;
        // SAFETY: `key` is valid for writing.
        if unsafe { libc::pthread_key_create(&raw mut key, Some(keep)) } != 0 {
            std::process::abort();
        }
        key as usize
    }

    /// The C library empties a slot in each round of destructors, and later ones may allocate.
    unsafe extern "C" fn keep(value: *mut c_void) {
        // SAFETY: the key was created.
        unsafe { set(super::key(), value) };
    }

    pub unsafe fn get(key: usize) -> *mut c_void {
        // SAFETY: the caller passes a key from `create`.
        unsafe { libc::pthread_getspecific(key as libc::pthread_key_t) }
    }

    pub unsafe fn set(key: usize, value: *mut c_void) {
        // SAFETY: the caller passes a key from `create`.
        unsafe { libc::pthread_setspecific(key as libc::pthread_key_t, value) };
    }
}

#[cfg(windows)]
mod slot {
    use windows_sys::Win32::Foundation::{GetLastError, SetLastError};
    use windows_sys::Win32::System::Threading::{TlsAlloc, TlsGetValue, TlsSetValue};

    use super::c_void;

    pub fn create() -> usize {
        // SAFETY: it has no preconditions.
        unsafe { TlsAlloc() as usize }
    }

    #[inline]
    pub unsafe fn get(key: usize) -> *mut c_void {
        // SAFETY: the caller passes a key from `create`.
        unsafe {
            // `TlsGetValue` clears the error, which the program may be about to read.
            let error = GetLastError();
            let value = TlsGetValue(key as u32);
            SetLastError(error);
            value
        }
    }

    pub unsafe fn set(key: usize, value: *mut c_void) {
        // SAFETY: the caller passes a key from `create`.
        unsafe { TlsSetValue(key as u32, value) };
    }
}

/// Threads that race to make the key waste one each. Waiting could need a thread-local.
#[inline]
fn key() -> usize {
    const NONE: usize = usize::MAX;
    static KEY: AtomicUsize = AtomicUsize::new(NONE);
    if KEY.load(Acquire) == NONE {
        let _ = KEY.compare_exchange(NONE, slot::create(), AcqRel, Acquire);
    }
    KEY.load(Acquire)
}

#[inline]
pub fn local() -> &'static Local {
    // SAFETY: the slot holds null or this thread's own `Local`, which lasts until `release_local`.
    // The reference cannot leave the thread, since `Local` is not `Sync`.
    unsafe { slot::get(key()).cast::<Local>().as_ref().unwrap_or_else(create) }
}

#[cold]
fn create<'a>() -> &'a Local {
    let mut backoff = Backoff::default();
    // SAFETY: the layout is not empty, and the block is written before it is used.
    unsafe {
        loop {
            let local = System.alloc(Layout::new::<Local>()).cast::<Local>();
            if !local.is_null() {
                local.write(Local::new());
                slot::set(key(), local.cast());
                return &*local;
            }
            backoff.wait();
        }
    }
}

/// # Safety
/// No reference from [`local`] is in use.
#[allow(dead_code, reason = "not every platform sees threads end")]
pub unsafe fn release_local() {
    // SAFETY: `create` allocated it, and the slot no longer points at it.
    unsafe {
        let local = slot::get(key());
        slot::set(key(), std::ptr::null_mut());
        if !local.is_null() {
            System.dealloc(local.cast(), Layout::new::<Local>());
        }
    }
}
