//! Locks that never park, and the tracker's private memory.
//!
//! Private memory comes straight from the OS. So using it never re-enters the allocator, it is safe
//! while other threads are stopped inside `malloc`, and a scan can leave it out.

#[macro_use]
mod invariant;

mod cell;
mod collections;
mod headroom;
pub mod lock;
mod lock_order;
mod mappings;
mod pool;
mod side_stack;
mod text;
mod words;

pub use cell::Cell;
pub use collections::{HashMap, HashSet, sort_by_key};
pub use headroom::{BoundedBuffer, can_allocate};
pub use invariant::broken_invariant;
pub use lock::{Mutex, RawLock, mutex};
pub use lock_order::{Rank, holds_a_lock, release_thread_state};
pub use mappings::{Purpose, mapping_count, visit_mappings};
pub use pool::Private;
pub use side_stack::SideStack;
pub use text::{Change, Count, Escaped, Size, notice, write_stderr};
pub use words::{LazyWords, Words};

use crate::sys;
pub use crate::sys::OutOfMemory;

/// A vector in private memory, whose growth can fail but never aborts.
pub type List<T> = sys::List<T, Private>;

pub fn locks() -> impl Iterator<Item = &'static RawLock> {
    [RawLock::of(&pool::POOL), RawLock::of(&mappings::NEWEST)].into_iter()
}
