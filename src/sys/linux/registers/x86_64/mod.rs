//! x86-64.

mod call_number;

use std::ops::Range;

pub use call_number::number_at;

use super::{EINTR, Interrupted};
use crate::sys::linux::procfs::Syscall;
use crate::sys::{self, Context, Fault, Frame};

/// Leaf functions may keep data this far below the stack pointer.
pub const RED_ZONE: usize = 128;
/// The sets that a tracer asks for: all of the extended state, and the part that any kernel has.
pub const VECTOR_SETS: [usize; 2] = [0x202, 2];
/// Whether a tracer can tell from the registers alone which call a thread has been woken from.
pub const SHOWS_THE_CALL: bool = true;

/// In place of a call's number, which a signal's handler is not told.
const NOT_TOLD: libc::c_long = libc::c_long::MIN;

/// What [`leakhound_replay_2`] takes of the stack, and where its `syscall` ends.
const REPLAY_FRAME: usize = RED_ZONE + 16;
const REPLAY_CALL_END: usize = 19;

// Makes an interrupted system call again, then goes back to the address in rcx, which any system
// call overwrites. A thread that sleeps here has run none of its own code since it was stopped. So
// a later scan knows its registers, and need not begin its timeout a third time. The call's number
// stays on the stack, for a signal that comes before any scan has seen the thread here.
weak_function!(
    "leakhound_replay_2",
    ".cfi_def_cfa rsp, 0",
    ".cfi_register rip, rcx",
    "lea rsp, [rsp - 144]",
    ".cfi_def_cfa_offset 144",
    "mov [rsp], rcx",
    ".cfi_offset rip, -144",
    "mov [rsp + 8], rax",
    "syscall",
    "mov rcx, [rsp]",
    ".cfi_register rip, rcx",
    "lea rsp, [rsp + 144]",
    ".cfi_def_cfa_offset 0",
    "jmp rcx",
);

unsafe extern "C" {
    fn leakhound_replay_2();
}

fn replay_start() -> usize {
    (leakhound_replay_2 as *const ()).addr()
}

/// Whether the call that returns to `address` is one that a scan has made again.
pub fn is_replayed(address: usize) -> bool {
    address == replay_start() + REPLAY_CALL_END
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
    /// The number of the system call that the thread is in, or a negative one.
    orig_rax: libc::c_long,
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
        if self.orig_rax != NOT_TOLD {
            // With no number, the thread has left the call, and one of the program's signals ended it.
            return (self.orig_rax >= 0).then(|| here(self.orig_rax));
        }
        let seen = seen.filter(|seen| here(seen.number) == **seen).map(|seen| seen.number);
        // SAFETY: the thread is stopped in the function whose frame this is.
        let kept = is_replayed(self.rip).then(|| unsafe { sys::load_word(self.rsp + 8) } as _);
        kept.or_else(|| number_at(self.rip, self.rsp)).or(seen).map(here)
    }

    /// Has a traced thread make `call` again, unless a signal's handler runs first. Returns the words
    /// that have to be stored below its stack pointer, and where.
    pub fn replay(&mut self, call: &Syscall) -> Option<(usize, [usize; 2])> {
        const RESTART_UNLESS_HANDLED: usize = -514_isize as usize;
        self.rax = RESTART_UNLESS_HANDLED;
        if is_replayed(call.address) || !sys::linux::is_readable(self.rsp - REPLAY_FRAME) {
            return None;
        }
        self.rsp -= REPLAY_FRAME;
        self.rip = replay_start() + REPLAY_CALL_END;
        Some((self.rsp, [call.address, call.number as usize]))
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
            orig_rax: NOT_TOLD,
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
