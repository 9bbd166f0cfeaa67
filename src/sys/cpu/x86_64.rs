//! x86-64.

use std::arch::asm;

/// Reads memory that another thread may be writing, or that is uninitialised. Rust's own reads
/// may do neither.
///
/// # Safety
/// The word at `address` is mapped and readable.
#[inline(always)]
pub unsafe fn load_word(address: usize) -> usize {
    let word;
    // SAFETY: the caller promises that the load cannot fault.
    unsafe {
        asm!("mov {}, [{}]", lateout(reg) word, in(reg) address, options(nostack, readonly, preserves_flags))
    };
    word
}

/// An atomic load of 16 bits.
///
/// # Safety
/// They are mapped and aligned.
#[inline(always)]
pub unsafe fn load_short(address: usize) -> usize {
    let value;
    // SAFETY: the caller promises that the load cannot fault.
    unsafe {
        asm!("movzx {:e}, word ptr [{}]", lateout(reg) value, in(reg) address, options(nostack, readonly, preserves_flags))
    };
    value
}

/// Has the value in a register here, and keeps the optimiser from working it out anew later.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: it does nothing.
    unsafe { asm!("/* {} */", inout(reg) value, options(nostack, preserves_flags)) };
    value
}

/// The address in a data pointer.
#[inline(always)]
pub fn untagged(pointer: usize) -> usize {
    pointer
}

/// The address in a saved return address.
#[inline(always)]
pub fn code_address(saved: usize) -> usize {
    saved
}

/// The instruction and stack pointers of the function into which this is inlined.
#[inline(always)]
pub fn registers(frame_pointer: &mut usize) -> (usize, usize) {
    let (address, stack_pointer);
    // SAFETY: it writes only to `frame_pointer`. Without `nostack`, the frame is set up by now.
    unsafe {
        asm!(
            "mov [{slot}], rbp",
            "lea {address}, [rip]",
            "mov {stack_pointer}, rsp",
            slot = in(reg) frame_pointer,
            address = lateout(reg) address,
            stack_pointer = lateout(reg) stack_pointer,
            options(preserves_flags),
        );
    }
    (address, stack_pointer)
}

/// Multiplies each of the `probes` with the word of `stack` that its low 16 bits give, and adds up.
///
/// # Safety
/// `probes` are the addresses of a multiple of four words, and not empty. All those words can be read.
#[inline(always)]
pub unsafe fn weigh_stack(probes: std::ops::Range<usize>, stack: usize) -> usize {
    let mut sum = 0;
    // SAFETY: it reads only what the caller has vouched for.
    unsafe {
        asm!(
            "2:",
            ".irp n, 0, 8, 16, 24",
            "mov {probe}, [{at} + \\n]",
            "movzx {index:e}, {probe:x}",
            "imul {probe}, [{stack} + 8 * {index}]",
            "add {sum}, {probe}",
            ".endr",
            "add {at}, 32",
            "cmp {at}, {end}",
            "jb 2b",
            at = inout(reg) probes.start => _,
            end = in(reg) probes.end,
            stack = in(reg) stack,
            sum = inout(reg) sum,
            probe = out(reg) _,
            index = out(reg) _,
            options(nostack, readonly),
        );
    }
    sum
}

/// The address of the top of the current stack.
#[inline(always)]
pub fn stack_pointer() -> usize {
    let address;
    // SAFETY: it only reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) address, options(nomem, nostack, preserves_flags)) };
    address
}

/// Clears the registers that a call may leave anything in.
#[inline(always)]
pub fn clear_scratch_registers() {
    let (has_avx, has_avx512) =
        (is_x86_feature_detected!("avx"), is_x86_feature_detected!("avx512f"));
    // SAFETY: it changes only the registers that it declares, with instructions that the CPU has.
    unsafe {
        if has_avx512 {
            // glibc's `memcpy` uses these, and little else does, so what it leaves there stays.
            asm!(
                ".irp n, 16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                "vpxord zmm\\n, zmm\\n, zmm\\n",
                ".endr",
                clobber_abi("sysv64"),
                options(nostack, nomem),
            );
        }
        if has_avx {
            asm!("vzeroall", clobber_abi("sysv64"), options(nostack, nomem));
        }
        asm!(
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; pxor xmm\\n, xmm\\n; .endr",
            ".irp r, eax,ecx,edx,esi,edi,r8d,r9d,r10d,r11d; xor \\r, \\r; .endr",
            clobber_abi("sysv64"),
            options(nostack, nomem),
        );
    }
}

/// Valgrind answers this sequence of instructions, which does nothing on a real CPU.
pub fn is_under_valgrind() -> bool {
    let (request, mut answer) = ([super::RUNNING_ON_VALGRIND, 0, 0, 0, 0, 0], 0_usize);
    // SAFETY: the four rotations make two full turns.
    unsafe {
        asm!(
            "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
            in("rax") &raw const request,
            inout("rdx") answer,
            options(nostack, readonly),
        );
    }
    answer != 0
}
