//! Calls a function on another stack.
//!
//! The registers that a call preserves are saved on the old stack, so a scan finds there all that
//! the program holds. The System V convention makes the compiler save those that only Windows
//! keeps.

use std::ops::Range;

use windows_sys::Win32::Foundation::{GetLastError, SetLastError};

// Windows checks frames against the bounds in the thread's environment block, so those change too.
std::arch::global_asm!(
    ".ifndef leakhound_switch_1",
    ".section .text$leakhound_switch_1, \"xr\", discard, leakhound_switch_1",
    ".globl leakhound_switch_1",
    "leakhound_switch_1:",
    ".seh_proc leakhound_switch_1",
    "push rbp",
    ".seh_pushreg rbp",
    "mov rbp, rsp",
    ".seh_setframe rbp, 0",
    ".seh_endprologue",
    "push rbx; push r12; push r13; push r14; push r15",
    "push qword ptr gs:[0x08]; push qword ptr gs:[0x10]; push qword ptr gs:[0x1478]",
    "mov gs:[0x08], rdx; mov gs:[0x10], rcx; mov gs:[0x1478], rcx",
    "mov rsp, rdx",
    "call rsi",
    "lea rsp, [rbp - 64]",
    "pop qword ptr gs:[0x1478]; pop qword ptr gs:[0x10]; pop qword ptr gs:[0x08]",
    "lea rsp, [rbp]",
    "pop rbp",
    "ret",
    ".seh_endproc",
    ".text",
    ".endif",
);

type Work<'a> = &'a mut dyn FnMut();

unsafe extern "sysv64" {
    #[allow(improper_ctypes, reason = "only Rust code reads the closure")]
    fn leakhound_switch_1(
        work: &mut Work<'_>,
        run: extern "sysv64" fn(&mut Work<'_>),
        top: usize,
        bottom: usize,
    );
}

/// Runs `work` on `stack`, and leaves the thread's last error as it was. A panic in it aborts.
///
/// # Safety
/// `stack` is writable, has a guard page below it, ends at a multiple of 16, and has no other user.
#[inline(never)]
pub unsafe fn call_on_stack(stack: Range<usize>, mut work: Work<'_>) {
    extern "sysv64" fn run(work: &mut Work<'_>) {
        work();
    }
    // SAFETY: the caller vouches for the stack.
    unsafe {
        let error = GetLastError();
        leakhound_switch_1(&mut work, run, stack.end, stack.start);
        SetLastError(error);
    }
}
