//! x86-64.

use std::ops::Range;

use super::{EINTR, Interrupted};
use crate::sys::linux::modules;
use crate::sys::linux::procfs::Syscall;
use crate::sys::{self, Context, Fault, Frame};

/// Leaf functions may keep data this far below the stack pointer.
pub const RED_ZONE: usize = 128;
/// The sets that a tracer asks for: all of the extended state, and the part that any kernel has.
pub const VECTOR_SETS: [usize; 2] = [0x202, 2];

/// What [`leakhound_replay_1`] takes of the stack, and where its `syscall` ends.
const REPLAY_FRAME: usize = RED_ZONE + 8;
const REPLAY_CALL_END: usize = 14;

// Makes an interrupted system call again, then goes back to the address in rcx, which any system
// call overwrites. A thread that sleeps here has run none of its own code since it was stopped. So
// a later scan knows its registers, and need not begin its timeout a third time.
weak_function!(
    "leakhound_replay_1",
    ".cfi_def_cfa rsp, 0",
    ".cfi_register rip, rcx",
    "lea rsp, [rsp - 136]",
    ".cfi_def_cfa_offset 136",
    "mov [rsp], rcx",
    ".cfi_offset rip, -136",
    "syscall",
    "mov rcx, [rsp]",
    ".cfi_register rip, rcx",
    "lea rsp, [rsp + 136]",
    ".cfi_def_cfa_offset 0",
    "jmp rcx",
);

unsafe extern "C" {
    fn leakhound_replay_1();
}

fn replay_start() -> usize {
    (leakhound_replay_1 as *const ()).addr()
}

/// Whether the call that returns to `address` is one that a scan has made again.
pub fn is_replayed(address: usize) -> bool {
    address == replay_start() + REPLAY_CALL_END
}

/// The number of the call that returns to `address`, if that is one of the C library's waits, and can be
/// proven. The call's result has overwritten it in its register.
pub fn number_at(address: usize, stack_pointer: usize) -> Option<libc::c_long> {
    const WAITS: [libc::c_long; 10] = [
        libc::SYS_poll,
        libc::SYS_ppoll,
        libc::SYS_select,
        libc::SYS_pselect6,
        libc::SYS_epoll_wait,
        libc::SYS_epoll_pwait,
        libc::SYS_nanosleep,
        libc::SYS_clock_nanosleep,
        libc::SYS_pause,
        libc::SYS_rt_sigtimedwait,
    ];
    let start = address.checked_sub(8).filter(|&start| modules::is_in_c_library(start..address))?;
    // SAFETY: the C library's code is mapped for good.
    let number = match unsafe { sys::load_word(start) }.to_le_bytes() {
        // `mov eax, number; syscall`
        [_, 0xB8, number, 0, 0, 0, 0x0F, 0x05] => number.into(),
        // `mov [rsp + 8], r11; syscall`
        [_, 0x4C, 0x89, 0x5C, 0x24, 0x08, 0x0F, 0x05] => {
            seventh_argument_of_caller(stack_pointer)? as libc::c_long
        }
        _ => return None,
    };
    WAITS.contains(&number).then_some(number)
}

/// Since glibc 2.41, every call that can be cancelled is made by `__syscall_cancel_arch`, which has no
/// frame. Its caller was given the call's number on the stack.
fn seventh_argument_of_caller(stack_pointer: usize) -> Option<usize> {
    // SAFETY: it has been tried, and a thread's stack is not unmapped while the thread waits for our locks.
    let word = |address| sys::is_readable(address).then(|| unsafe { sys::load_word(address) });
    let caller =
        word(stack_pointer).filter(|&it| it != 0 && modules::is_in_c_library(it - 1..it))?;
    match sys::read_rule(caller) {
        sys::Rule::Step { from_frame_pointer: false, base_offset, .. } => {
            word(stack_pointer + 8 + base_offset as usize)
        }
        _ => None,
    }
}

/// As the kernel hands them to a tracer.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Registers {
    r15: usize,
    r14: usize,
    r13: usize,
    r12: usize,
    rbp: usize,
    rbx: usize,
    r11: usize,
    r10: usize,
    r9: usize,
    r8: usize,
    rax: usize,
    rcx: usize,
    rdx: usize,
    rsi: usize,
    rdi: usize,
    /// The number of the system call that the thread is in, or -1.
    orig_rax: usize,
    rip: usize,
    cs_and_flags: [usize; 2],
    rsp: usize,
    segments: [usize; 7],
}

impl Registers {
    pub fn context(&self) -> Context {
        let Self {
            r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi, ..
        } = *self;
        let frame =
            Frame { address: self.rip + 1, stack_pointer: self.rsp, frame_pointer: rbp, link: 0 };
        let [_, fs_base, gs_base, ..] = self.segments;
        let general = [r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi];
        Context::new(frame, RED_ZONE, general.into_iter().chain([fs_base, gs_base]))
    }

    /// If a system call has just failed with EINTR, that call, as far as the registers show it.
    /// `seen` is the call that the thread was last seen in, if nothing says that it has left it.
    pub fn interrupted_call(&self, seen: Option<&Syscall>) -> Option<Syscall> {
        let here = |number| Syscall {
            number,
            arguments: [self.rdi, self.rsi, self.rdx, self.r10, self.r8, self.r9],
            stack_pointer: self.rsp,
            address: self.rip,
        };
        // `syscall` leaves its return address in rcx.
        if self.rax != EINTR || self.rcx != self.rip {
            return None;
        }
        let told = Some(self.orig_rax as libc::c_long).filter(|&number| number >= 0);
        let seen = seen.filter(|seen| here(seen.number) == **seen).map(|seen| seen.number);
        told.or_else(|| number_at(self.rip, self.rsp)).or(seen).map(here)
    }

    /// Has a traced thread make `call` again, unless a signal's handler runs first. Returns a word
    /// that has to be stored below its stack pointer, and where.
    pub fn replay(&mut self, call: &Syscall) -> Option<(usize, usize)> {
        const RESTART_UNLESS_HANDLED: usize = -514_isize as usize;
        self.rax = RESTART_UNLESS_HANDLED;
        if is_replayed(call.address) || !sys::linux::is_readable(self.rsp - REPLAY_FRAME) {
            return None;
        }
        self.rsp -= REPLAY_FRAME;
        self.rip = replay_start() + REPLAY_CALL_END;
        Some((self.rsp, call.address))
    }
}

impl Interrupted<'_> {
    fn get(&self, register: i32) -> usize {
        self.0.uc_mcontext.gregs[register as usize] as usize
    }

    fn set(&mut self, register: i32, value: usize) {
        self.0.uc_mcontext.gregs[register as usize] = value as i64;
    }

    pub fn registers(&self) -> Registers {
        Registers {
            r15: self.get(libc::REG_R15),
            r14: self.get(libc::REG_R14),
            r13: self.get(libc::REG_R13),
            r12: self.get(libc::REG_R12),
            rbp: self.get(libc::REG_RBP),
            rbx: self.get(libc::REG_RBX),
            r11: self.get(libc::REG_R11),
            r10: self.get(libc::REG_R10),
            r9: self.get(libc::REG_R9),
            r8: self.get(libc::REG_R8),
            rax: self.get(libc::REG_RAX),
            rcx: self.get(libc::REG_RCX),
            rdx: self.get(libc::REG_RDX),
            rsi: self.get(libc::REG_RSI),
            rdi: self.get(libc::REG_RDI),
            // A handler is not told the number.
            orig_rax: usize::MAX,
            rip: self.get(libc::REG_RIP),
            rsp: self.get(libc::REG_RSP),
            ..Registers::default()
        }
    }

    /// Passes on the parts of the signal's frame that hold vector registers.
    pub fn visit_vectors(&self, mut visit: impl FnMut(Range<usize>)) {
        const LEGACY_SIZE: usize = 512;
        const EXTENDED_MAGIC: u32 = 0x4650_5853;
        let general = self.0.uc_mcontext.gregs.as_ptr_range();
        // SAFETY: the pointer to those registers follows the general ones. musl gives it no name.
        let start = unsafe { sys::load_word(general.end.expose_provenance()) };
        if start != 0 {
            // SAFETY: the kernel describes the extended state at the end of the legacy one.
            let (magic, size) = unsafe {
                (sys::load_word(start + 464) as u32, sys::load_word(start + 480) as u32 as usize)
            };
            visit(start..start + if magic == EXTENDED_MAGIC { size } else { LEGACY_SIZE });
        }
    }

    pub fn fault(&self, address: usize) -> Fault {
        const WRITE: usize = 2;
        Fault {
            address,
            is_write: self.get(libc::REG_ERR) & WRITE != 0,
            instruction: self.get(libc::REG_RIP),
            frame_pointer: self.get(libc::REG_RBP),
            stack_pointer: self.get(libc::REG_RSP),
        }
    }

    /// Has the thread make `call` again when the handler returns.
    pub fn replay(&mut self, call: &Syscall) {
        const SYSCALL_LENGTH: usize = 2;
        let is_again = is_replayed(call.address);
        self.set(libc::REG_RAX, call.number as usize);
        self.set(
            libc::REG_RIP,
            if is_again { call.address - SYSCALL_LENGTH } else { replay_start() },
        );
    }
}

#[test]
fn the_replayed_call_ends_where_it_is_said_to() {
    // SAFETY: these bytes are in the function.
    let bytes = unsafe { sys::load_word(replay_start() + REPLAY_CALL_END - 2) }.to_le_bytes();
    assert_eq!(bytes[..2], [0x0F, 0x05]);
    assert_eq!(size_of::<Registers>(), 27 * 8);
}
