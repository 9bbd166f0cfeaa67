//! Learns which system call the C library has made, from the code that made it.
//!
//! A signal's handler is not told, and the call's result has overwritten the number in rax.

use libc::c_long;

use crate::sys::linux::{IS_GLIBC, modules};
use crate::sys::{self, Rule};

/// The calls that a handler ends with EINTR even under `SA_RESTART`, as signal(7) lists them. Those on
/// a socket or a futex do so only if they have a timeout. `sigsuspend` is left out: its callers expect EINTR,
/// and would hang if one that their own signal caused were taken for ours.
const WAITS: &[c_long] = &[
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_select,
    libc::SYS_pselect6,
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_nanosleep,
    libc::SYS_clock_nanosleep,
    libc::SYS_futex,
    libc::SYS_pause,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_msgrcv,
    libc::SYS_msgsnd,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
];

const SYSCALL: [u8; 2] = [0x0F, 0x05];
/// `mov [rsp + 8], r11`, which comes last before the `syscall` in `__syscall_cancel_arch`.
const END_OF_CANCEL_ARCH: [u8; 5] = [0x4C, 0x89, 0x5C, 0x24, 0x08];
/// Enough code to set the number, and then all six arguments.
const CODE_WORDS: usize = 5;

/// The number of the call that returns to `address`, if that is one of the C library's waits, and can be
/// proven.
pub fn number_at(address: usize, stack_pointer: usize) -> Option<c_long> {
    let start = address.checked_sub(CODE_WORDS * 8)?;
    if !modules::is_in_c_library(start..address) {
        return None;
    }
    // SAFETY: the C library's code is mapped for good.
    let word = |at| unsafe { sys::load_word(start + at * 8) }.to_le_bytes();
    let words: [_; CODE_WORDS] = std::array::from_fn(word);
    let code = words.as_flattened().strip_suffix(&SYSCALL)?;
    // musl has the same instruction, but its caller's seventh argument is another.
    let number = if IS_GLIBC && code.ends_with(&END_OF_CANCEL_ARCH) {
        seventh_argument_of_caller(stack_pointer)? as c_long
    } else {
        constant_in_rax(code)?
    };
    WAITS.contains(&number).then_some(number)
}

/// What `code` leaves in rax, if it ends by putting a constant there and then only filling other registers.
fn constant_in_rax(code: &[u8]) -> Option<c_long> {
    (1..code.len()).rev().find_map(|at| {
        let (number, rest) = match code[at - 1..] {
            // This prefix would make it r8.
            [prefix, ..] if prefix & 0xF1 == 0x41 => return None,
            // `mov eax, number`
            [_, 0xB8, low, high, 0, 0, ref rest @ ..] => (u16::from_le_bytes([low, high]), rest),
            // `xor eax, eax`
            [prefix, 0x31, 0xC0, ref rest @ ..] if prefix & 0xF4 != 0x44 => (0, rest),
            _ => return None,
        };
        let mut rests = std::iter::successors(Some(rest), |code| past_an_argument(code));
        rests.any(<[u8]>::is_empty).then_some(number.into())
    })
}

/// The code after the first instruction, if that does no more than fill a register other than rax.
fn past_an_argument(code: &[u8]) -> Option<&[u8]> {
    let (prefix, code) = match *code {
        [prefix @ 0x40..=0x4F, ref rest @ ..] => (prefix, rest),
        _ => (0, code),
    };
    // A register's number is three bits of the instruction, and one of its prefix.
    let in_middle = |operands: u8| (operands >> 3 & 7) | (prefix & 4) << 1;
    let at_end = |operands: u8| (operands & 7) | (prefix & 1) << 3;
    let (register, rest) = match *code {
        // `mov` or `movsxd` from [rsp], [rsp + offset] or [rbp + offset]
        [0x8B | 0x63, it, 0x24, ref rest @ ..] if it & 0xC7 == 0x04 => (in_middle(it), rest),
        [0x8B | 0x63, it, 0x24, _, ref rest @ ..] if it & 0xC7 == 0x44 => (in_middle(it), rest),
        [0x8B | 0x63, it, _, ref rest @ ..] if it & 0xC7 == 0x45 => (in_middle(it), rest),
        // `mov` or `xor` from a register
        [0x89 | 0x31, it @ 0xC0..=0xFF, ref rest @ ..] => (at_end(it), rest),
        // `mov` of a 32-bit constant
        [it @ 0xB8..=0xBF, _, _, _, _, ref rest @ ..] if prefix & 8 == 0 => (at_end(it), rest),
        _ => return None,
    };
    (register != 0).then_some(rest)
}

/// Since glibc 2.41, every call that can be cancelled is made by `__syscall_cancel_arch`, which has no
/// frame. Its caller was given the call's number on the stack.
fn seventh_argument_of_caller(stack_pointer: usize) -> Option<usize> {
    // SAFETY: it has been tried, and a thread's stack is not unmapped while the thread waits for our locks.
    let word = |address| sys::is_readable(address).then(|| unsafe { sys::load_word(address) });
    let caller =
        word(stack_pointer).filter(|&it| it != 0 && modules::is_in_c_library(it - 1..it))?;
    match sys::read_rule(caller) {
        Rule::Step { from_frame_pointer: false, base_offset, .. } => {
            word(stack_pointer + 8 + base_offset as usize)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::constant_in_rax;

    fn constant_after(hex: &str) -> Option<libc::c_long> {
        let bytes = hex.split(' ').map(|byte| u8::from_str_radix(byte, 16).unwrap());
        constant_in_rax(&[0x90].into_iter().chain(bytes).collect::<Vec<_>>())
    }

    #[test]
    fn a_constant_is_found_behind_the_arguments() {
        for (code, number, text) in [
            ("b8 07 00 00 00", 7, "mov eax, 7"),
            ("b8 0e 01 00 00", 270, "mov eax, 270"),
            ("31 c0", 0, "xor eax, eax"),
            ("b8 0e 01 00 00 8b 7c 24 1c", 270, "then mov edi, [rsp + 28]"),
            (
                "b8 2d 00 00 00 48 8b 14 24 4c 8b 45 f8",
                45,
                "then rdx from [rsp], r8 from [rbp - 8]",
            ),
            ("b8 ca 00 00 00 45 31 c0 41 89 d8", 202, "then xor r8d, r8d; mov r8d, ebx"),
            ("b8 ca 00 00 00 41 b8 07 00 00 00", 202, "then mov r8d, 7"),
            ("b8 07 00 00 00 b8 22 00 00 00", 34, "the later of two"),
        ] {
            assert_eq!(constant_after(code), Some(number), "{text}");
        }
    }

    #[test]
    fn a_constant_that_may_be_gone_is_not() {
        for (code, text) in [
            ("41 b8 07 00 00 00", "mov r8d, 7"),
            ("45 31 c0", "xor r8d, r8d"),
            ("44 31 c0", "xor eax, r8d"),
            ("b8 07 00 00 00 89 d8", "then mov eax, ebx"),
            ("b8 07 00 00 00 48 8b 44 24 08", "then mov rax, [rsp + 8]"),
            ("b8 07 00 00 00 c3 89 df", "then ret"),
            ("b8 07 00 00 00 0f 05 89 df", "then another syscall"),
            ("b8 07 00 00 00 8b 7c 24", "then half of an instruction"),
        ] {
            assert_eq!(constant_after(code), None, "{text}");
        }
    }
}
