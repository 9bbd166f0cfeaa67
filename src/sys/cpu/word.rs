//! An atomic word that is quick in a debug build too.
//!
//! Unoptimised, each of std's atomic operations is several calls and a test of its ordering. The
//! allocation path has dozens. On x86-64 each is one instruction, which is written out here.
#![allow(
    unused_variables,
    clippy::let_unit_value,
    reason = "each build uses one half of the macro"
)]

use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize, Ordering};

/// Loads acquire, and stores release.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Word(AtomicUsize);

/// Runs the assembly where it is quicker, and else the expression.
macro_rules! in_debug {
    (($($assembly:tt)*) => $result:expr, else $portable:expr) => {{
        #[cfg(all(leakhound_unoptimised, not(miri), target_arch = "x86_64", target_pointer_width = "64"))]
        // SAFETY: the word is aligned, and this is the instruction that std's operation becomes.
        let result = unsafe {
            std::arch::asm!($($assembly)*, options(nostack));
            $result
        };
        #[cfg(not(all(leakhound_unoptimised, not(miri), target_arch = "x86_64", target_pointer_width = "64")))]
        let result = $portable;
        result
    }};
}

impl Word {
    pub const fn new(value: usize) -> Self {
        Self(AtomicUsize::new(value))
    }

    #[inline(always)]
    pub fn get(&self) -> usize {
        let value: usize;
        in_debug!(("mov {}, [{}]", lateout(reg) value, in(reg) self) => value, else self.0.load(Ordering::Acquire))
    }

    #[inline(always)]
    pub fn set(&self, value: usize) {
        in_debug!(("mov [{}], {}", in(reg) self, in(reg) value) => (), else self.0.store(value, Ordering::Release))
    }

    /// Stores `to` if it holds `from`, and returns whether it did.
    #[inline(always)]
    pub fn exchange(&self, from: usize, to: usize) -> bool {
        let found: usize;
        in_debug!(
            ("lock cmpxchg [{}], {}", in(reg) self, in(reg) to, inout("rax") from => found) => found == from,
            else self.0.compare_exchange(from, to, Ordering::AcqRel, Ordering::Relaxed).is_ok()
        )
    }

    /// Returns what it held. This is sequentially consistent.
    pub fn add(&self, value: usize) -> usize {
        self.0.fetch_add(value, Ordering::SeqCst)
    }
}

#[inline(always)]
pub fn order_for_the_compiler() {
    in_debug!(("") => (), else std::sync::atomic::compiler_fence(Ordering::SeqCst))
}

#[inline(always)]
pub fn store_relaxed(word: &AtomicU64, value: u64) {
    in_debug!(("mov [{}], {}", in(reg) word, in(reg) value) => (), else word.store(value, Ordering::Relaxed))
}

/// Adds to a word that only this thread writes, and returns the sum.
#[inline(always)]
pub fn add_alone(word: &AtomicU64, value: u64) -> u64 {
    let sum: u64;
    in_debug!(
        ("add {0}, [{1}]; mov [{1}], {0}", inout(reg) value => sum, in(reg) word) => sum,
        else {
            let sum = word.load(Ordering::Relaxed).wrapping_add(value);
            word.store(sum, Ordering::Relaxed);
            sum
        }
    )
}

#[inline(always)]
pub fn load_relaxed(word: &AtomicI64) -> i64 {
    let value: i64;
    in_debug!(("mov {}, [{}]", lateout(reg) value, in(reg) word) => value, else word.load(Ordering::Relaxed))
}
