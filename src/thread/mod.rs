//! Who allocated a block, when, and under which check.

mod label;
mod local;
mod registry;
mod spans;
pub mod sweep;

pub use label::ThreadLabel;
pub use local::{FRESH_CREDIT, Local, Mode, internally, spawn_helper};
pub use registry::{
    ThreadEntry, forget_other_threads, has_user_threads, is_running, known_threads,
};
pub use spans::{
    CheckId, Origin, SpanCopy, Stamp, advance_epoch, check_threads, count_allocation, count_free,
    has_heap_errors,
};

use crate::lock::RawLock;
pub use crate::sys::local;

pub fn locks() -> impl Iterator<Item = &'static RawLock> {
    [RawLock::of(&spans::SPANS), RawLock::of(&registry::THREADS), RawLock::of(&label::NAMES)]
        .into_iter()
}
