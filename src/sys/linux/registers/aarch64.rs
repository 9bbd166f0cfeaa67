//! 64-bit Arm. The functions are described in `x86_64/mod.rs`.

use std::ops::Range;

use super::{EINTR, Interrupted};
use crate::sys::linux::procfs::Syscall;
use crate::sys::{self, Context, Fault, Frame};

pub const RED_ZONE: usize = 0;
/// The scalable vectors, and the fixed ones.
pub const VECTOR_SETS: [usize; 2] = [0x405, 2];
pub const SHOWS_THE_CALL: bool = false;

const INSTRUCTION: usize = 4;
/// Where a signal's frame has its list of records, counted from the start of `mcontext_t`.
const RECORDS_OFFSET: usize = 288;

/// A system call leaves no register free here, so a replayed one cannot be marked as such.
pub fn is_replayed(_: usize) -> bool {
    false
}

/// The number would not be enough: a call's result overwrites its first argument.
pub fn number_at(_: usize, _: usize) -> Option<libc::c_long> {
    None
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Registers {
    x: [usize; 31],
    sp: usize,
    pc: usize,
    state: usize,
}

impl Registers {
    pub fn context(&self) -> Context {
        let frame = Frame {
            address: self.pc + 1,
            stack_pointer: self.sp,
            frame_pointer: self.x[29],
            link: sys::code_address(self.x[30]),
        };
        Context::new(frame, RED_ZONE, self.x)
    }

    pub fn interrupted_call(&self, seen: Option<&Syscall>) -> Option<Syscall> {
        let [result, b, c, d, e, f, _, _, number, ..] = self.x;
        let here = Syscall {
            number: number as libc::c_long,
            arguments: [seen?.arguments[0], b, c, d, e, f],
            stack_pointer: self.sp,
            address: self.pc,
        };
        (result == EINTR && Some(&here) == seen).then_some(here)
    }

    pub fn replay(&mut self, call: &Syscall) -> Option<(usize, [usize; 2])> {
        (self.x[0], self.pc) = (call.arguments[0], call.address - INSTRUCTION);
        None
    }
}

impl Interrupted<'_> {
    pub fn registers(&self) -> Registers {
        let machine = &self.0.uc_mcontext;
        let x = machine.regs.map(|register| register as usize);
        Registers { x, sp: machine.sp as usize, pc: machine.pc as usize, state: 0 }
    }

    /// The kind and the bytes of each record in the signal's frame.
    fn records(&self) -> impl Iterator<Item = (u32, Range<usize>)> {
        /// This record points at further ones, which did not fit in the frame's usual size.
        const EXTRA: u32 = 0x4558_5401;
        let mut at = std::ptr::from_ref(&self.0.uc_mcontext).expose_provenance() + RECORDS_OFFSET;
        std::iter::from_fn(move || {
            // SAFETY: each record starts with its kind and its size, and an empty one ends the
            // list.
            let header = unsafe { sys::load_word(at) };
            let (kind, bytes) = (header as u32, at..at + (header >> 32));
            // SAFETY: that record's second word is the pointer.
            at = if kind == EXTRA { unsafe { sys::load_word(at + 8) } } else { bytes.end };
            (!bytes.is_empty()).then_some((kind, bytes))
        })
    }

    pub fn visit_vectors(&self, mut visit: impl FnMut(Range<usize>)) {
        self.records().for_each(|(_, bytes)| visit(bytes));
    }

    pub fn fault(&self, address: usize) -> Fault {
        const SYNDROME: u32 = 0x4553_5201;
        const WRITE: usize = 1 << 6;
        let machine = &self.0.uc_mcontext;
        let syndrome = self.records().find(|&(kind, _)| kind == SYNDROME);
        // SAFETY: that record's second word describes the fault.
        let syndrome = syndrome.map_or(0, |(_, bytes)| unsafe { sys::load_word(bytes.start + 8) });
        Fault {
            address,
            is_write: syndrome & WRITE != 0,
            instruction: machine.pc as usize,
            frame_pointer: machine.regs[29] as usize,
            stack_pointer: machine.sp as usize,
        }
    }

    pub fn replay(&mut self, call: &Syscall) {
        let machine = &mut self.0.uc_mcontext;
        machine.regs[0] = call.arguments[0] as u64;
        machine.pc = (call.address - INSTRUCTION) as u64;
    }
}
