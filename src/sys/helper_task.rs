//! Carries a closure through a C interface to a new thread.
#![cfg_attr(
    any(not(unix), miri),
    allow(dead_code, reason = "the portable layer uses std's threads there")
)]

use std::ffi::c_void;

/// Enough for symbols to be read by unoptimised code.
pub const HELPER_STACK: usize = 2 << 20;

pub struct HelperTask {
    prepare: fn(),
    work: Box<dyn FnOnce() + Send>,
}

impl HelperTask {
    /// `start` returns whether it has started a thread that will call [`Self::run`] on its
    /// argument.
    pub fn hand_over(
        prepare: fn(),
        work: Box<dyn FnOnce() + Send>,
        start: impl FnOnce(*mut c_void) -> bool,
    ) -> bool {
        let task = Box::into_raw(Box::new(Self { prepare, work }));
        let started = start(task.cast());
        if !started {
            // SAFETY: no thread has taken the box.
            drop(unsafe { Box::from_raw(task) });
        }
        started
    }

    /// # Safety
    /// `task` came from [`Self::hand_over`], and is run once.
    pub unsafe fn run(task: *mut c_void) {
        let task = task.cast::<Self>();
        // SAFETY: the box is ours. Freeing it has to wait until the thread is prepared.
        let work = unsafe {
            ((*task).prepare)();
            Box::from_raw(task).work
        };
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    }
}
