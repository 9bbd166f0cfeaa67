//! How much memory some blocks take, and how much they stand for under sampling.

use crate::config;

#[derive(Clone, Copy, Debug, Default)]
pub struct Amount {
    pub bytes: usize,
    pub blocks: usize,
    estimated_bytes: f64,
    estimated_blocks: f64,
}

impl Amount {
    pub fn add(&mut self, size: usize) {
        let options = config::options();
        // Weighting each block by the inverse of its chance to get a stack leaves no bias.
        let chance = match options.sample_bytes {
            0 => 1.0,
            mean => -(-(size as f64) / mean as f64).exp_m1(),
        };
        let weight = options.sample_every as f64 / chance;
        self.bytes += size;
        self.blocks += 1;
        self.estimated_bytes += weight * size as f64;
        self.estimated_blocks += weight;
    }

    /// For blocks that have a stack: the bytes and blocks of all with that stack, sampled or not.
    pub fn estimate(&self) -> (u64, u64) {
        (self.estimated_bytes.round() as u64, self.estimated_blocks.round() as u64)
    }
}
