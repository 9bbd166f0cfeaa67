//! glibc has `on_exit`, whose handlers are told the status.

use std::ffi::c_void;

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(i32, *mut c_void), argument: *mut c_void) -> i32;
}

/// A handler that is registered this late runs after every library's destructors.
#[used]
#[unsafe(link_section = ".fini_array")]
static FINALISER: extern "C" fn() = {
    extern "C" fn register() {
        if crate::sys::hooks::exit().is_some() {
            // SAFETY: the handler stays loaded, since our module is pinned.
            unsafe { on_exit(at_exit, std::ptr::null_mut()) };
        }
    }
    register
};

extern "C" fn at_exit(status: i32, _: *mut c_void) {
    let failing_status = super::report();
    if let Some(failing) = failing_status.filter(|_| status as u8 == 0) {
        // SAFETY: glibc lets a handler call `exit`. Unlike `_exit`, that still flushes C's streams
        // and writes coverage data.
        unsafe { libc::exit(failing) }
    }
}
