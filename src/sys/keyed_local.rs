//! Per-thread state, in a slot that the OS provides.
//!
//! Where std has no native thread-locals it allocates them, which would re-enter the allocator. And
//! macOS frees native ones before the thread's last allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::sys::Backoff;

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
        // SAFETY: each value starts with its own key.
        unsafe { set(value.cast::<usize>().read(), value) };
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

const NO_KEY: usize = usize::MAX;

/// One `T` for each thread.
pub struct Keyed<T> {
    key: AtomicUsize,
    initial: fn() -> T,
}

#[repr(C)]
struct Value<T> {
    key: usize,
    value: T,
}

impl<T> Keyed<T> {
    pub const fn new(initial: fn() -> T) -> Self {
        Self { key: AtomicUsize::new(NO_KEY), initial }
    }

    /// Threads that race to make the key waste one each. Waiting could need a thread-local.
    #[inline]
    fn key(&self) -> usize {
        if self.key.load(Acquire) == NO_KEY {
            let _ = self.key.compare_exchange(NO_KEY, slot::create(), AcqRel, Acquire);
        }
        self.key.load(Acquire)
    }

    /// The current thread's value, which lasts until [`Self::release`].
    #[inline]
    pub fn get(&self) -> *const T {
        // SAFETY: the slot holds null or this thread's own value.
        unsafe {
            let found = slot::get(self.key()).cast::<Value<T>>();
            &raw const (*if found.is_null() { self.create() } else { found }).value
        }
    }

    #[cold]
    fn create(&self) -> *mut Value<T> {
        let (key, mut backoff) = (self.key(), Backoff::default());
        // SAFETY: the layout is not empty, and the block is written before it is used.
        unsafe {
            loop {
                let block = System.alloc(Layout::new::<Value<T>>()).cast::<Value<T>>();
                if !block.is_null() {
                    block.write(Value { key, value: (self.initial)() });
                    slot::set(key, block.cast());
                    return block;
                }
                backoff.wait();
            }
        }
    }

    /// # Safety
    /// The current thread's value is not in use.
    pub unsafe fn release(&self) {
        // SAFETY: `create` allocated it, and the slot no longer points at it.
        unsafe {
            let block = slot::get(self.key());
            slot::set(self.key(), std::ptr::null_mut());
            if !block.is_null() {
                System.dealloc(block.cast(), Layout::new::<Value<T>>());
            }
        }
    }
}

/// As in `native_local.rs`.
macro_rules! per_thread {
    ($get:ident, $release:ident: $type:ty = $initial:expr) => {
        static KEYED: crate::sys::locals::Keyed<$type> =
            crate::sys::locals::Keyed::new(|| $initial);

        #[inline]
        pub fn $get() -> &'static $type {
            // SAFETY: the value lasts until it is released, and the reference cannot leave the
            // thread, since the type is not `Sync`.
            unsafe { &*KEYED.get() }
        }

        /// # Safety
        /// No reference to the thread's value is in use.
        pub unsafe fn $release() {
            // SAFETY: the caller's promise is passed on.
            unsafe { KEYED.release() }
        }
    };
}
