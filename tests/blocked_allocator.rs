//! The inner allocator's `realloc` waits for a lock that a forking thread holds, as jemalloc's
//! does.
#![cfg(target_os = "linux")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use leakhound::Tracker;

const LARGE: usize = 8 << 20;

static IS_BLOCKED: AtomicBool = AtomicBool::new(false);

struct Blocking;

// SAFETY: it passes each call on.
unsafe impl GlobalAlloc for Blocking {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is passed on.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if size >= LARGE {
            IS_BLOCKED.store(true, SeqCst);
            while IS_BLOCKED.load(SeqCst) {
                thread::yield_now();
            }
        }
        // SAFETY: the caller's contract is passed on.
        unsafe { System.realloc(block, layout, size) }
    }
}

#[global_allocator]
static ALLOC: Tracker<Blocking> = Tracker::wrapping(Blocking);

#[test]
fn a_fork_does_not_wait_for_it() {
    // SAFETY: it only sets the time limit.
    unsafe { libc::alarm(120) };
    let grower = thread::spawn(|| std::hint::black_box(vec![0_u8; LARGE / 2]).reserve_exact(LARGE));
    while !IS_BLOCKED.load(SeqCst) {
        thread::yield_now();
    }
    let mut status = -1;
    // SAFETY: the child only allocates and ends. `status` is valid for writing.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(*std::hint::black_box(Box::new(0))),
            child => libc::waitpid(child, &raw mut status, 0),
        };
    }
    IS_BLOCKED.store(false, SeqCst);
    grower.join().unwrap();
    assert_eq!(status, 0);
}
