//! Chooses the allocations that get a stack.

use std::cell::Cell;

use crate::config::Options;

pub struct Sampler {
    allocations_left: Cell<u64>,
    bytes_left: Cell<u64>,
    random: Cell<u64>,
}

impl Sampler {
    pub const fn new() -> Self {
        Self { allocations_left: Cell::new(0), bytes_left: Cell::new(0), random: Cell::new(0) }
    }

    /// `number` seeds the choice, so that it differs between threads but repeats between runs.
    #[inline(always)]
    pub fn wants_stack(&self, options: &Options, size: usize, number: u64) -> bool {
        options.stacks
            && (options.sample_every == 1 || self.is_nth(options.sample_every, number))
            && (options.sample_bytes == 0
                || self.hits_byte(options.sample_bytes, size as u64, number))
    }

    #[inline]
    fn is_nth(&self, every: u64, number: u64) -> bool {
        let left = match self.allocations_left.get() {
            // Taking every thread's first allocation would overcount short threads.
            0 => (number.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 20) % every + 1,
            left => left,
        };
        self.allocations_left.set(if left == 1 { every } else { left - 1 });
        left == 1
    }

    /// Sampled bytes are a Poisson process, so no pattern of sizes can fall into step with them.
    #[inline]
    fn hits_byte(&self, mean: u64, size: u64, number: u64) -> bool {
        if self.bytes_left.get() == 0 {
            self.random.set(self.random.get() ^ number);
            self.bytes_left.set(self.next_gap(mean));
        }
        self.bytes_left.set(self.bytes_left.get().saturating_sub(size));
        self.bytes_left.get() == 0
    }

    #[cold]
    fn next_gap(&self, mean: u64) -> u64 {
        let state = self.random.get().wrapping_add(0x9E37_79B9_7F4A_7C15);
        self.random.set(state);
        let mixed = (state ^ state >> 31).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let uniform = ((mixed >> 11) + 1) as f64 / (1_u64 << 53) as f64;
        (-uniform.ln() * mean as f64).ceil().max(1.0) as u64
    }
}
