//! Linux, with glibc or musl.

mod c_caches;
mod c_heap;
mod epoll;
mod maps;
mod world;

pub use epoll::visit_words_in_kernel;
pub use maps::MemoryMap;
pub use world::World;

/// A scan needs none of `malloc`'s locks here.
#[derive(Default)]
pub struct HeldHeap(());
