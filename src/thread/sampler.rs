//! Chooses the allocations that get a stack.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::Cell;
use crate::config::Options;

pub struct Sampler {
    allocations_left: Cell<u64>,
    bytes_left: Cell<u64>,
    random: Cell<u64>,
    /// In the production mode: the bytes until the next sample. It is 0 or less when that is due.
    countdown: Cell<i64>,
    has_gap: Cell<bool>,
}

impl Sampler {
    pub const fn new() -> Self {
        Self {
            allocations_left: Cell::new(0),
            bytes_left: Cell::new(0),
            random: Cell::new(0),
            countdown: Cell::new(0),
            has_gap: Cell::new(false),
        }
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

    #[inline(always)]
    pub fn count_down(&self, size: usize) -> bool {
        self.countdown.set(self.countdown.get().wrapping_sub(size as i64));
        self.is_due()
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.countdown.get() <= 0
    }

    /// For a block that cannot be recorded. If it has ended the countdown, the next block draws anew.
    pub fn skip(&self) {
        if self.is_due() {
            self.countdown.set(0);
            self.has_gap.set(false);
        }
    }

    /// Starts the next countdown. Returns whether the block of this `size`, which has ended the last
    /// one, is a sample. A thread's first countdown is drawn only now.
    pub fn renew(&self, mean: u64, size: usize) -> bool {
        static SEED: AtomicU64 = AtomicU64::new(0);
        let gap = || self.next_gap(mean).min(i64::MAX as u64) as i64;
        if self.random.get() == 0 {
            let place = (&raw const SEED).addr() as u64;
            self.random.set(
                SEED.fetch_add(1, Relaxed).wrapping_add(place).wrapping_mul(0xD6E8_FEB8_6659_FD93),
            );
        }
        let is_sampled = self.has_gap.replace(true) || gap() <= size as i64;
        self.countdown.set(gap());
        is_sampled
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
