//! The tracker's own memory.
//!
//! It comes straight from the OS, so using it never re-enters the allocator, is safe while other
//! threads are stopped inside `malloc`, and lets a scan leave it out.

mod list;
mod mappings;
mod pool;
mod side_stack;
mod words;

pub use list::List;
pub use mappings::{Purpose, mapping_count, visit_mappings};
pub use pool::Private;
pub use side_stack::SideStack;
pub use words::{LazyWords, Words};

use crate::lock::RawLock;

/// The OS refused to map more memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OutOfMemory;

pub fn locks() -> impl Iterator<Item = &'static RawLock> {
    [RawLock::of(&pool::POOL), RawLock::of(&mappings::NEWEST)].into_iter()
}
