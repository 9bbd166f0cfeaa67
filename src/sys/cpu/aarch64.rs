//! 64-bit Arm. The functions are described in `x86_64.rs`.

use std::arch::asm;
use std::ops::Range;

#[inline(always)]
pub unsafe fn load_word(address: usize) -> usize {
    let word;
    // SAFETY: the caller promises that the load cannot fault.
    unsafe {
        asm!("ldr {}, [{}]", lateout(reg) word, in(reg) address, options(nostack, readonly, preserves_flags))
    };
    word
}

#[inline(always)]
pub unsafe fn load_short(address: usize) -> usize {
    let value;
    // SAFETY: the caller promises that the load cannot fault.
    unsafe {
        asm!("ldarh {:w}, [{}]", lateout(reg) value, in(reg) address, options(nostack, preserves_flags))
    };
    value
}

#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: it does nothing.
    unsafe { asm!("/* {} */", inout(reg) value, options(nostack, preserves_flags)) };
    value
}

/// The CPU ignores a pointer's top byte, so programs and allocators keep tags there.
#[inline(always)]
pub fn untagged(pointer: usize) -> usize {
    pointer & (usize::MAX >> 8)
}

/// Pointer authentication signs a saved return address in the bits above the address.
#[inline(always)]
pub fn code_address(saved: usize) -> usize {
    saved & (usize::MAX >> 16)
}

#[inline(always)]
pub fn registers(frame_pointer: &mut usize) -> (usize, usize) {
    let (address, stack_pointer);
    // SAFETY: it writes only to `frame_pointer`. Claiming the link register has it saved by now.
    unsafe {
        asm!(
            "str x29, [{slot}]",
            "adr {address}, . + 4",
            "mov {stack_pointer}, sp",
            slot = in(reg) frame_pointer,
            address = lateout(reg) address,
            stack_pointer = lateout(reg) stack_pointer,
            out("lr") _,
            options(preserves_flags),
        );
    }
    (address, stack_pointer)
}

#[inline(always)]
pub unsafe fn weigh_stack(mut probes: Range<usize>, stack: usize) -> usize {
    let mut sum = 0_usize;
    while probes.start < probes.end {
        // SAFETY: the caller vouches for the probes, and for the words that they name.
        unsafe {
            let probe = load_word(probes.start);
            sum = sum.wrapping_add(
                probe.wrapping_mul(code_address(load_word(stack + 8 * (probe & 0xFFFF)))),
            );
        }
        probes.start += 8;
    }
    sum
}

#[inline(always)]
pub fn clear_scratch_registers() {
    // SAFETY: it changes only the registers that it declares.
    unsafe {
        asm!(
            ".irp n, 0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            "movi v\\n\\().2d, #0",
            ".endr",
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
            "mov x\\n, xzr",
            ".endr",
            clobber_abi("C"),
            options(nostack, nomem),
        );
    }
}

#[inline(always)]
pub fn stack_pointer() -> usize {
    let address;
    // SAFETY: it only reads a register.
    unsafe { asm!("mov {}, sp", out(reg) address, options(nomem, nostack, preserves_flags)) };
    address
}

pub fn is_under_valgrind() -> bool {
    let (request, mut answer) = ([super::RUNNING_ON_VALGRIND, 0, 0, 0, 0, 0], 0_usize);
    // SAFETY: the four rotations make two full turns.
    unsafe {
        asm!(
            "ror x12, x12, #3",
            "ror x12, x12, #13",
            "ror x12, x12, #51",
            "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") &raw const request,
            inout("x3") answer,
            options(nostack, readonly),
        );
    }
    answer != 0
}
