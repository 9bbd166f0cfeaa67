//! Catches faults in guard pages, and passes all others on.

use std::ptr::NonNull;
use std::sync::Once;

use windows_sys::Win32::Foundation::EXCEPTION_ACCESS_VIOLATION;
use windows_sys::Win32::System::Diagnostics::Debug::{
    AddVectoredExceptionHandler, EXCEPTION_CONTINUE_SEARCH, EXCEPTION_POINTERS,
};
use windows_sys::Win32::System::Memory::{MEM_DECOMMIT, VirtualFree};

use crate::sys::{Fault, hooks};

pub unsafe fn make_inaccessible(start: NonNull<u8>, length: usize) -> bool {
    // SAFETY: the caller gives these pages up. Their addresses stay reserved.
    unsafe { VirtualFree(start.as_ptr().cast(), length, MEM_DECOMMIT) != 0 }
}

/// Windows has no such limit, but each mapping costs the kernel memory.
pub fn max_mappings() -> usize {
    1 << 18
}

pub fn catch_faults() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the handler stays loaded, since our module is pinned.
    INSTALLED.call_once(|| _ = unsafe { AddVectoredExceptionHandler(1, Some(on_exception)) });
}

unsafe extern "system" fn on_exception(exception: *mut EXCEPTION_POINTERS) -> i32 {
    // SAFETY: Windows passes valid pointers.
    let (record, context) =
        unsafe { (&*(*exception).ExceptionRecord, &*(*exception).ContextRecord) };
    if let (EXCEPTION_ACCESS_VIOLATION, Some(hooks)) = (record.ExceptionCode, hooks::installed()) {
        (hooks.fault)(Fault {
            address: record.ExceptionInformation[1],
            is_write: record.ExceptionInformation[0] == 1,
            instruction: context.Rip as usize,
            frame_pointer: context.Rbp as usize,
            stack_pointer: context.Rsp as usize,
        });
    }
    EXCEPTION_CONTINUE_SEARCH
}
