//! Intended leaks, and owners that a scan could not see by itself.

use std::ops::Range;

use crate::table::{Flags, REGIONS, TABLE};
use crate::{runtime, sys, thread};

/// Never reports the block that `pointer` points into, nor anything that the block reaches.
///
/// Use it for an intended leak, or for a block whose only pointer is hidden: kept by the kernel,
/// encoded, or stored in a static that the optimiser removes. The block stays ignored when it is
/// reallocated. A pointer into no block does nothing.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// let name: &'static str = String::from("for ever").leak();
/// leakhound::ignore(name);
/// # }
/// ```
///
/// # Panics
/// If [`Tracker`](crate::Tracker) is not the global allocator.
#[track_caller]
pub fn ignore<T: ?Sized>(pointer: *const T) {
    runtime::require_tracker();
    let address = sys::untagged(pointer.addr());
    thread::local()
        .busy(|| TABLE.containing(address).map(|record| TABLE.add_flags(&record, Flags::IGNORED)));
}

/// Runs `body`, and [`ignore`]s all that this thread allocates meanwhile.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// leakhound::ignoring(|| std::mem::forget(vec![String::from("a known leak")]));
/// # }
/// ```
///
/// # Panics
/// If [`Tracker`](crate::Tracker) is not the global allocator.
#[track_caller]
pub fn ignoring<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            thread::local().heap.is_ignoring.set(self.0);
        }
    }

    runtime::require_tracker();
    let _restore = Restore(thread::local().heap.is_ignoring.replace(true));
    body()
}

/// Memory whose pointers own their blocks, for as long as this value lives.
///
/// Statics, stacks, C's heap and the program's own mappings are roots already. A region is for what
/// a scan leaves out: a device's memory, a read-only file mapping, or a part of a block that is
/// itself unreachable.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// let slots = [0_usize; 64];
/// let region = leakhound::RootRegion::new(slots.as_ptr(), size_of_val(&slots));
/// drop(region);
/// # }
/// ```
#[derive(Debug)]
#[must_use = "the region is a root only until this is dropped"]
pub struct RootRegion {
    /// Inverted, so that this value does not itself own a block that the region lies in.
    start: usize,
    bytes: usize,
}

impl RootRegion {
    /// Makes `bytes` bytes from `start` a root. Parts that cannot be read are passed over.
    ///
    /// # Panics
    /// If [`Tracker`](crate::Tracker) is not the global allocator.
    #[track_caller]
    pub fn new<T>(start: *const T, bytes: usize) -> Self {
        runtime::require_tracker();
        let region = Self { start: !sys::untagged(start.addr()), bytes };
        if thread::local().busy(|| REGIONS.lock().push(region.range())).is_err() {
            TABLE.note_untracked_block();
        }
        region
    }

    fn range(&self) -> Range<usize> {
        !self.start..(!self.start).saturating_add(self.bytes)
    }
}

impl Drop for RootRegion {
    fn drop(&mut self) {
        thread::local().busy(|| {
            let mut regions = REGIONS.lock();
            if let Some(at) = regions.iter().position(|region| *region == self.range()) {
                regions.remove(at);
            }
        });
    }
}
