//! A wrapped allocator's limit is for the program's blocks, and never changes a verdict.
#![cfg(all(not(leakhound_portable), any(target_os = "linux", windows)))]

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use leakhound::{Options, Tracker};

/// Far less than it takes to look up names.
static ROOM: AtomicUsize = AtomicUsize::new(1 << 20);

struct Limited;

// SAFETY: every call that is not refused goes to the system's allocator.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match ROOM.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(layout.size())) {
            // SAFETY: the caller's contract is passed on.
            Ok(_) => unsafe { System.alloc(layout) },
            Err(_) => std::ptr::null_mut(),
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        ROOM.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's contract is passed on.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOC: Tracker<Limited> = Tracker::wrapping(Limited)
    .with_options(Options::new().suppression_rules("leak:lose_on_purpose"));

#[inline(never)]
fn lose_on_purpose() {
    std::mem::forget(black_box(vec![1_u8; 10]));
}

#[test]
fn a_rule_hides_its_own_leak_and_no_other() {
    let ((), report) = leakhound::find_leaks(|| {
        lose_on_purpose();
        std::mem::forget(black_box(vec![2_u8; 33]));
    });
    assert_eq!((report.incomplete_reason(), report.bytes()), (None, 33));
}
