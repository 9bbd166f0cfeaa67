//! Stops in a debugger.
//!
//! A trap copies the registers into memory that may outlive the thread, as Wine's signal stack does.
//! The address of the block that is broken on would stay there and hide its leak. So the registers
//! are saved on the stack, where a debugger's unwinder finds them, and cleared.

use windows_sys::Win32::System::Diagnostics::Debug::{DebugBreak, IsDebuggerPresent};

std::arch::global_asm!(
    ".ifndef leakhound_call_cleared_1",
    ".section .text$leakhound_call_cleared_1, \"xr\", discard, leakhound_call_cleared_1",
    ".globl leakhound_call_cleared_1",
    "leakhound_call_cleared_1:",
    ".seh_proc leakhound_call_cleared_1",
    ".irp r, rbx,rbp,r12,r13,r14,r15",
    "push \\r",
    ".seh_pushreg \\r",
    ".endr",
    "sub rsp, 40",
    ".seh_stackalloc 40",
    ".seh_endprologue",
    ".irp r, eax,ebx,ecx,edx,esi,ebp,r8d,r9d,r10d,r11d,r12d,r13d,r14d,r15d; xor \\r, \\r; .endr",
    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; pxor xmm\\n, xmm\\n; .endr",
    "call rdi",
    // An unwinder would take a return address at the epilogue to be inside it.
    "nop",
    "add rsp, 40",
    ".irp r, r15,r14,r13,r12,rbp,rbx; pop \\r; .endr",
    "ret",
    ".seh_endproc",
    ".text",
    ".endif",
);

// The System V convention makes the compiler save the registers that only Windows keeps.
unsafe extern "sysv64" {
    fn leakhound_call_cleared_1(function: unsafe extern "system" fn());
}

pub fn trap_if_debugged() {
    // SAFETY: a debugger is there to take the exception, and the assembly restores what it must.
    unsafe {
        if IsDebuggerPresent() != 0 {
            leakhound_call_cleared_1(DebugBreak);
        }
    }
}
