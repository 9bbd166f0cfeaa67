//! Intended leaks, and owners that a scan could not see by itself.
//!
//! With no tracker these do nothing, so that a library can call them.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::notice;
use crate::table::{REGIONS, TABLE};
use crate::{heap, runtime, sys, thread};

/// Never reports the block that `pointer` points into, nor anything that the block reaches.
///
/// Use it for an intended leak, or for a block whose only pointer is hidden: kept by the kernel,
/// encoded, or stored in a static that the optimiser removes. The block stays ignored when it is
/// reallocated. With no tracker, or a pointer into no block, it does nothing. For a `Box`, pass
/// `&*boxed`: `&boxed` points at the variable, and gets a notice.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// let name: &'static str = String::from("for ever").leak();
/// leakhound::ignore(name);
/// # }
/// ```
#[track_caller]
pub fn ignore<T: ?Sized>(pointer: *const T) {
    static HAS_SAID: AtomicBool = AtomicBool::new(false);
    if !runtime::is_active() {
        return;
    }
    let (local, address) = (thread::local(), sys::untagged(pointer.addr()));
    let found = local.busy(|busy| {
        TABLE.containing(busy, address).map(|record| heap::ignore(local, busy, &record))
    });
    let is_local = sys::HAS_SCAN && found.is_none() && local.stack.bounds().contains(&address);
    if is_local && !HAS_SAID.swap(true, Relaxed) {
        notice(format_args!(
            "`ignore` at {} was given a local variable, and did nothing; pass the block: `&*boxed` or `vec.as_ptr()`",
            std::panic::Location::caller()
        ));
    }
}

/// Runs `body`, and [`ignore`]s all that this thread allocates meanwhile. With no tracker, it only
/// runs `body`.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// leakhound::ignoring(|| std::mem::forget(vec![String::from("a known leak")]));
/// # }
/// ```
pub fn ignoring<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            thread::local().heap.is_ignoring.set(self.0);
        }
    }

    if !runtime::is_active() {
        return body();
    }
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
    /// Makes `bytes` bytes from `start` a root. Parts that cannot be read are passed over. With no
    /// tracker, it does nothing.
    pub fn new<T>(start: *const T, bytes: usize) -> Self {
        let region = Self { start: !sys::untagged(start.addr()), bytes };
        if runtime::is_active()
            && thread::local().busy(|_| REGIONS.lock().push(region.range())).is_err()
        {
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
        if !runtime::is_active() {
            return;
        }
        thread::local().busy(|_| {
            let mut regions = REGIONS.lock();
            if let Some(at) = regions.iter().position(|region| *region == self.range()) {
                regions.remove(at);
            }
        });
    }
}
