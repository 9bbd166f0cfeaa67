//! Per-thread state, found from the thread's pointer where that is better than `thread_local!`.
//!
//! In a debug build `thread_local!` takes several calls. In a library it calls the loader, which may
//! call `malloc`, and so us again.

/// As in `native_local.rs`.
macro_rules! per_thread {
    ($get:ident, $release:ident: $type:ty = $initial:expr) => {
        #[inline(always)]
        pub fn $get() -> &'static $type {
            use std::sync::atomic::{AtomicUsize, Ordering};
            thread_local!(static VALUE: $type = const { $initial });
            const { assert!(!std::mem::needs_drop::<$type>()) };
            /// From the thread's pointer to the value, or 0 if that is not known.
            static DISTANCE: AtomicUsize = AtomicUsize::new(0);

            #[cold]
            fn find() -> usize {
                let address = VALUE.with(std::ptr::from_ref).expose_provenance();
                if crate::sys::has_static_thread_locals() {
                    DISTANCE.store(address.wrapping_sub(crate::sys::thread_pointer()), Ordering::Relaxed);
                }
                address
            }

            // SAFETY: with no destructor the value lasts as long as its thread, and the reference
            // cannot leave the thread, since the type is not `Sync`.
            unsafe {
                if !cfg!(any(leakhound_unoptimised, leakhound_preload)) {
                    return &*VALUE.with(std::ptr::from_ref);
                }
                &*(match crate::sys::load_word(&raw const DISTANCE as usize) {
                    0 => find(),
                    distance => crate::sys::thread_pointer().wrapping_add(distance),
                } as *const $type)
            }
        }

        /// # Safety
        /// No reference to the thread's value is in use.
        pub unsafe fn $release() {}
    };
}

#[inline(always)]
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: it only reads the register, or the word in which the C library keeps a copy of that.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags));
    }
    pointer
}
