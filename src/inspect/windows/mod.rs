//! Windows on x86-64.

mod maps;
mod world;

pub use maps::MemoryMap;
pub use world::{HeldHeap, World};

/// Windows does not show the keys of its completion ports.
pub fn visit_words_in_kernel(_: &mut dyn FnMut(usize)) -> Result<(), crate::sys::Error> {
    Ok(())
}
