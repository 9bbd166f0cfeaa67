//! Windows on x86-64.

mod maps;
mod world;

pub use maps::MemoryMap;
pub use world::{HeldHeap, World};
