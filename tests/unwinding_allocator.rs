//! An inner allocator that panics, as none may, aborts the process and never unwinds through us.

mod support;

use std::alloc::{GlobalAlloc, Layout, System};

use leakhound::Tracker;

struct Panicking;

// SAFETY: it is not sound, which is the point. It panics only for the test's own block.
unsafe impl GlobalAlloc for Panicking {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        assert!(layout.align() != 2048, "in the inner allocator");
        // SAFETY: the caller's contract is passed on.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOC: Tracker<Panicking> = Tracker::wrapping(Panicking);

#[test]
fn a_panic_in_dealloc_aborts() {
    if std::env::var_os("IS_CHILD").is_some() {
        let layout = Layout::from_size_align(2048, 2048).unwrap();
        // SAFETY: the block is freed with its own layout.
        let free_one = || unsafe { ALLOC.dealloc(ALLOC.alloc(layout), layout) };
        let _ = std::panic::catch_unwind(free_one);
    } else {
        let mut child = support::target_command(&std::env::current_exe().unwrap());
        let run = support::Run::of(child.arg("--nocapture").env("IS_CHILD", "1"));
        run.says("in the inner allocator").aborts();
    }
}
