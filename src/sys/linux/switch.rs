//! Calls a function on another stack.
//!
//! The registers that a call preserves are saved on the old stack, so a scan finds there all that
//! the program holds. Unwinders and debuggers can follow the call from one stack to the other.

use std::ops::Range;
use std::ptr::null_mut;

use crate::sys::unix::{KernelMask, block_signals_for_side_stack, errno, signal_stack_setting};

#[cfg(target_arch = "x86_64")]
weak_function!(
    "leakhound_switch_1",
    "push rbp",
    ".cfi_def_cfa_offset 16",
    ".cfi_offset rbp, -16",
    "mov rbp, rsp",
    ".cfi_def_cfa_register rbp",
    "push rbx; push r12; push r13; push r14; push r15",
    "mov rsp, rdx",
    "call rsi",
    "leave",
    ".cfi_def_cfa rsp, 8",
    "ret",
);

#[cfg(target_arch = "aarch64")]
weak_function!(
    "leakhound_switch_1",
    "stp x29, x30, [sp, #-160]!",
    ".cfi_def_cfa_offset 160",
    ".cfi_offset x29, -160",
    ".cfi_offset x30, -152",
    "mov x29, sp",
    ".cfi_def_cfa_register x29",
    "stp x19, x20, [sp, #16]",
    "stp x21, x22, [sp, #32]",
    "stp x23, x24, [sp, #48]",
    "stp x25, x26, [sp, #64]",
    "stp x27, x28, [sp, #80]",
    "stp d8, d9, [sp, #96]",
    "stp d10, d11, [sp, #112]",
    "stp d12, d13, [sp, #128]",
    "stp d14, d15, [sp, #144]",
    "mov sp, x2",
    "blr x1",
    "mov sp, x29",
    "ldp x29, x30, [sp], #160",
    ".cfi_def_cfa sp, 0",
    "ret",
);

type Work<'a> = &'a mut dyn FnMut();

unsafe extern "C" {
    #[allow(improper_ctypes, reason = "only Rust code reads the closure")]
    fn leakhound_switch_1(work: &mut Work<'_>, run: extern "C" fn(&mut Work<'_>), top: usize);
}

/// Runs `work` on `stack`, and leaves `errno` as it was. A panic in it aborts.
///
/// # Safety
/// `stack` is writable, has a guard page below it, ends at a multiple of 16, and has no other user.
#[inline(never)]
pub unsafe fn call_on_stack(stack: Range<usize>, work: Work<'_>) {
    let error = errno().get();
    let _signals = block_signals_for_side_stack();
    let signal_stack = signal_stack_setting();
    // SAFETY: the caller vouches for the stack.
    unsafe {
        if signal_stack.ss_flags & libc::SS_ONSTACK == 0 {
            leakhound_switch_1(&mut &mut *work, run, stack.end);
        } else {
            call_from_signal_stack(stack.end, work, signal_stack);
        }
    }
    errno().set(error);
}

extern "C" fn run(work: &mut Work<'_>) {
    work();
}

/// The kernel takes a signal stack for empty while the stack pointer is elsewhere, and the next
/// handler would overwrite its frames. So the thread has none while it is away.
///
/// # Safety
/// As for [`call_on_stack`], with a stack that ends at `top`.
#[cold]
#[inline(never)]
unsafe fn call_from_signal_stack(top: usize, work: Work<'_>, setting: libc::stack_t) {
    // SAFETY: the memory is the thread's own signal stack, which it has left.
    let set =
        |ss_flags| unsafe { libc::sigaltstack(&libc::stack_t { ss_flags, ..setting }, null_mut()) };
    // It cannot be changed from on it. No signal may come between a switch and the change.
    let mut closed = Some(KernelMask::block(u64::MAX));
    let mut without_it = || {
        set(libc::SS_DISABLE);
        closed = None;
        work();
        closed = Some(KernelMask::block(u64::MAX));
        set(0);
    };
    // SAFETY: the caller vouches for the stack.
    unsafe { leakhound_switch_1(&mut (&mut without_it as Work<'_>), run, top) };
}
