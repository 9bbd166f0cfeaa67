//! Registers and loads that need assembly.

cfg_if::cfg_if! {
    if #[cfg(all(not(miri), target_arch = "x86_64", target_pointer_width = "64"))] {
        mod x86_64;
        use x86_64 as cpu;
    } else if #[cfg(all(not(miri), target_arch = "aarch64", target_pointer_width = "64"))] {
        mod aarch64;
        use aarch64 as cpu;
    } else {
        mod other;
        use other as cpu;
    }
}

mod word;

pub use cpu::{
    clear_scratch_registers, code_address, is_under_valgrind, load_short, load_word, opaque,
    stack_pointer, untagged, weigh_stack,
};
pub use word::{Word, add_alone, load_relaxed, order_for_the_compiler, store_relaxed};

/// The address that a word may stand for. Programs keep tags, counters and the bits of a NaN above it.
#[inline(always)]
pub fn address_in(word: usize) -> usize {
    const BITS: u32 = if cfg!(target_arch = "x86_64") { 47 } else { 48 };
    word & const { ((1_u64 << BITS) - 1) as usize }
}

/// The number of one of Valgrind's client requests.
#[allow(dead_code, reason = "some CPUs cannot ask")]
const RUNNING_ON_VALGRIND: usize = 0x1001;

/// Where a function is in its execution: enough to unwind from it.
#[derive(Clone, Copy)]
pub struct Position {
    /// Like a return address, it lies just after an instruction of the function.
    pub address: usize,
    pub stack_pointer: usize,
    /// The address of a copy of the frame pointer register, in the function's own frame.
    pub frame_pointer_slot: usize,
}

impl Position {
    /// The position of the function into which this is inlined, if the platform can unwind from
    /// one. `slot` is a local of that function.
    #[inline(always)]
    pub fn here(slot: &mut usize) -> Option<Self> {
        if !super::HAS_RULES {
            return None;
        }
        let (address, stack_pointer) = cpu::registers(slot);
        Some(Self { address, stack_pointer, frame_pointer_slot: std::ptr::from_mut(slot).addr() })
    }
}
