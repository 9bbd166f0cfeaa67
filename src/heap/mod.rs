//! The allocation path: finds each block a home, and pads, numbers and records it.
//!
//! There is one `allocate`, one `free` and one `reallocate`, for Rust and for C. Nothing here may
//! panic, park, or allocate from the global allocator while it holds a lock.
//!
//! Frames have to stay small, since a coroutine's stack may be a few kibibytes. A debug build runs
//! all this unoptimised, so the usual steps are forced inline, and work on plain numbers.

mod allocate;
mod audit;
mod block;
mod cache;
mod counter;
mod errors;
mod free;
mod home;
mod ledger;
mod lock_all;
pub mod malloc;
mod pages;
mod policy;
mod quarantine;
mod realloc;
mod recent;
pub mod sampled;
mod scrub;
mod sweep;
mod turns;
mod watch;

pub use allocate::{Heap, enter};
pub use audit::{check_all, check_freed_under, fault_error, is_guard_page};
pub use cache::{begin_check, end_thread, peak_bytes, tally, totals};
pub use counter::{Tally, Totals};
pub use errors::{ErrorKind, HeapError, Sink};
pub use free::{Stated, may_be_ours};
pub use ledger::{Ledger, ignore};
pub use lock_all::{AllLocked, LockError, lock_all, lock_all_for_fork};
pub use sweep::{keep_id_ranges, sweep_step};
pub use turns::is_torn;

use crate::config::Options;
use crate::slots;
use crate::sys::placed;
use crate::table::TABLE;

/// Called once, before the first allocation.
pub fn configure(options: &Options, is_wrapping: bool, sink: &'static Sink) {
    errors::set_sink(sink);
    let unused = placed::unused_addresses();
    let quarter = unused.len() / 4;
    // The start is as random as the place of our statics. With these two bits set, the addresses look
    // neither like text nor like a small number beside half of a pointer.
    let random = (&raw const TABLE).addr().wrapping_mul(0x9E37_79B9) as u64;
    let offset =
        (random & !(1 << 38 | 1 << 30) | 1 << 39 | 1 << 31) as usize % (quarter / 2).max(1);
    let has_spans = options.enabled
        && options.record_all
        && TABLE.spans.configure(unused.start + offset..unused.start + quarter)
        && slots::prepare();
    pages::configure(unused.start + quarter..unused.end, offset);
    policy::configure(options, is_wrapping, has_spans);
}
