//! Keeps the tracker usable in a forked child, which has only the thread that forked.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use super::{heap_events, monitor};
use crate::heap::{self, AllLocked};
use crate::symbols;
use crate::thread;

thread_local! {
    // It has no destructor, since registering one may allocate.
    static HELD: Cell<Option<ManuallyDrop<AllLocked>>> = const { Cell::new(None) };
}

pub fn before() {
    HELD.set(heap::lock_all_for_fork().map(ManuallyDrop::new));
}

pub fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

/// Returns whether the parent had other threads.
///
/// # Safety
/// This is a forked child, in which no other thread has started.
pub unsafe fn in_child() -> bool {
    thread::disown_earlier_blocks();
    let Some(locked) = HELD.take().map(ManuallyDrop::into_inner) else { return false };
    // SAFETY: the caller's promise is passed on.
    unsafe { locked.enter_forked_child() };
    if heap::is_torn() {
        return true;
    }
    heap_events::forget_errors();
    monitor::note_fork();
    symbols::note_fork();
    thread::forget_other_threads()
}
