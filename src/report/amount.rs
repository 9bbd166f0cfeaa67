//! How much memory some blocks take, and how much they stand for under sampling.

use std::collections::BTreeMap;

use crate::config;
use crate::stack::StackId;

#[derive(Clone, Copy, Debug, Default)]
pub struct Amount {
    /// In the production mode, these two are the estimates as well.
    pub bytes: usize,
    pub blocks: usize,
    estimated_bytes: f64,
    estimated_blocks: f64,
}

impl Amount {
    pub fn add(&mut self, size: usize) {
        let options = config::options();
        let weight = options.weight_of(size);
        self.bytes += size;
        self.blocks += 1;
        self.estimated_bytes += weight * size as f64;
        self.estimated_blocks += weight;
        if !options.record_all {
            (self.bytes, self.blocks) = (self.estimate().0 as usize, self.estimate().1 as usize);
        }
    }

    /// For blocks that have a stack: the bytes and blocks of all with that stack, sampled or not.
    pub fn estimate(&self) -> (u64, u64) {
        (self.estimated_bytes.round() as u64, self.estimated_blocks.round() as u64)
    }
}

pub type ByStack = BTreeMap<StackId, Amount>;
