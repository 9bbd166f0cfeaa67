//! Shows the process to a scan: stops its threads, and lists the memory that may hold pointers.
//!
//! Each platform has its own mechanism, built on the plain calls of `sys`. Other threads may be stopped
//! inside `malloc`, so nothing here uses the global allocator.

mod view;

by_platform! {
    linux => {
        mod linux;
        use linux as platform;
    }
    windows => {
        mod windows;
        use windows as platform;
    }
    portable => {
        mod none;
        use none as platform;
    }
}

pub use platform::{HeldHeap, MemoryMap, World, visit_words_in_kernel};
pub use view::{AreaVisitor, KnownStacks, ThreadView, visit_gaps};
