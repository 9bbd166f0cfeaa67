//! Per-thread state, where the platform has thread-locals that never allocate or go away.

/// Defines `$get()`, which returns the current thread's own `$type`, and `$release()`, which gives
/// its memory back. The type must not be `Sync`, and must have no destructor.
macro_rules! per_thread {
    ($get:ident, $release:ident: $type:ty = $initial:expr) => {
        #[inline(always)]
        pub fn $get() -> &'static $type {
            thread_local!(static VALUE: $type = const { $initial });
            const { assert!(!std::mem::needs_drop::<$type>()) };
            // SAFETY: with no destructor the value lasts as long as its thread, and the reference
            // cannot leave the thread, since the type is not `Sync`.
            unsafe { &*VALUE.with(std::ptr::from_ref) }
        }

        /// # Safety
        /// No reference to the thread's value is in use.
        pub unsafe fn $release() {}
    };
}
