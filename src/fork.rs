//! Keeps the tracker usable in a forked child, which has only the thread that forked.
#![allow(dead_code, reason = "some platforms cannot fork")]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::freeze::{Frozen, freeze_for_fork};
use crate::thread;

thread_local! {
    // No destructor, since registering one may allocate.
    static HELD: Cell<Option<ManuallyDrop<Frozen>>> = const { Cell::new(None) };
}

static FIRST_OWN_EPOCH: AtomicU64 = AtomicU64::new(0);
static HAS_LOST_THREADS: AtomicBool = AtomicBool::new(false);

/// Whether this process was forked while other threads ran, whose locks may be held for ever.
pub fn has_lost_threads() -> bool {
    HAS_LOST_THREADS.load(Relaxed)
}

/// Blocks of earlier epochs were inherited from the parent process.
pub fn first_own_epoch() -> u64 {
    FIRST_OWN_EPOCH.load(Relaxed)
}

pub extern "C" fn before() {
    HELD.set(freeze_for_fork().map(ManuallyDrop::new));
}

pub extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

pub extern "C" fn in_child() {
    FIRST_OWN_EPOCH.store(thread::advance_epoch(), Relaxed);
    if let Some(frozen) = HELD.take().map(ManuallyDrop::into_inner) {
        if !frozen.enter_forked_child() {
            // In this mode the allocator records nothing, and takes no lock.
            crate::table::TABLE.note_gap();
            return thread::local().mode.set(thread::Mode::Busy);
        }
        HAS_LOST_THREADS.fetch_or(thread::forget_other_threads(), Relaxed);
        crate::heap::forget_errors();
        crate::monitor::note_fork();
        crate::report::note_fork();
    }
}
