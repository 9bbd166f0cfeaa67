//! Threads.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use windows_sys::Win32::Foundation::{CloseHandle, LocalFree};
use windows_sys::Win32::System::Threading::{
    CreateThread, GetCurrentThread, GetCurrentThreadId, GetThreadDescription,
    STACK_SIZE_PARAM_IS_A_RESERVATION, SetThreadStackGuarantee,
};

use super::process::to_utf8;
use crate::sys::List;
use crate::sys::{HELPER_STACK, HelperTask, ShortName};

pub type ThreadId = u32;

/// The thread that started the tracker, which it does before `main`.
static MAIN: AtomicU32 = AtomicU32::new(0);

pub fn thread_id() -> ThreadId {
    // SAFETY: it has no preconditions.
    unsafe { GetCurrentThreadId() }
}

pub fn thread_handle() -> usize {
    thread_id() as usize
}

pub fn note_main_thread() {
    MAIN.store(thread_id(), Relaxed);
}

pub fn is_main_thread() -> bool {
    MAIN.load(Relaxed) == thread_id()
}

/// The thread's environment block may describe a side stack just now, so this asks about `here`.
pub fn stack_bounds(here: usize) -> Option<Range<usize>> {
    let region = super::memory::Region::at(here)?;
    Some(region.allocation()..region.range().end)
}

/// Windows unmaps it at once, but Wine only when the next thread ends.
pub fn dead_stack(stack: Range<usize>, _: bool) -> Range<usize> {
    stack
}

/// The last thing that std does to start a thread is to reserve stack for reporting an overflow.
pub fn std_is_starting_thread() -> bool {
    let mut reserved = 0;
    // SAFETY: given 0, it only reads the current size.
    unsafe { SetThreadStackGuarantee(&raw mut reserved) != 0 && reserved == 0 }
}

/// Windows has no cheap way to tell.
pub fn progress_of(_: ThreadId) -> crate::sys::Progress {
    crate::sys::Progress::Asleep
}

pub fn short_thread_name() -> ShortName {
    [0; 16]
}

pub unsafe fn full_thread_name(
    _: &ShortName,
    _: crate::sys::HoldBlock,
    _: Range<usize>,
) -> Option<List<u8>> {
    let mut wide = null_mut();
    // SAFETY: on success the description is a terminated string, which we are to free.
    unsafe {
        if GetThreadDescription(GetCurrentThread(), &raw mut wide) < 0 {
            return None;
        }
        let length = (0..).take_while(|&at| *wide.add(at) != 0).count();
        let name = to_utf8(std::slice::from_raw_parts(wide, length));
        LocalFree(wide.cast());
        name
    }
}

/// The loader calls these in the order of their sections' names, so this comes after std's
/// destructors of thread-locals.
#[used]
#[unsafe(link_section = ".CRT$XLY")]
static ON_THREAD_EVENT: extern "system" fn(*mut c_void, u32, *mut c_void) = {
    extern "system" fn on_event(_: *mut c_void, reason: u32, _: *mut c_void) {
        const DLL_THREAD_DETACH: u32 = 3;
        if reason == DLL_THREAD_DETACH {
            // SAFETY: the loader calls this from no code of ours.
            unsafe { crate::sys::hooks::thread_end() };
        }
    }
    on_event
};

/// Every thread's end is noticed, if the linker has kept the table of callbacks.
pub fn notify_at_thread_end() {
    unsafe extern "C" {
        static _tls_used: u8;
    }
    std::hint::black_box((&raw const _tls_used, &ON_THREAD_EVENT));
}

/// Starts a detached thread, which calls `prepare` before it allocates or frees anything. This
/// allocates.
pub fn spawn(prepare: fn(), work: Box<dyn FnOnce() + Send>) -> bool {
    unsafe extern "system" fn run(task: *mut c_void) -> u32 {
        // SAFETY: `spawn` gave this thread the task.
        unsafe { HelperTask::run(task) };
        0
    }
    HelperTask::hand_over(prepare, work, |task| {
        // SAFETY: the handle is ours to close.
        unsafe {
            let thread = CreateThread(
                null(),
                HELPER_STACK,
                Some(run),
                task,
                STACK_SIZE_PARAM_IS_A_RESERVATION,
                null_mut(),
            );
            if !thread.is_null() {
                CloseHandle(thread);
            }
            !thread.is_null()
        }
    })
}
