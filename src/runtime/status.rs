//! Whether the tracker is the global allocator, and how much it can tell.

use std::hint::black_box;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::config::{self, Options};
use crate::scan::ScanError;
use crate::thread;

static IS_GLOBAL: AtomicBool = AtomicBool::new(false);
/// Why the tracker has turned itself off.
pub static UNABLE: OnceLock<ScanError> = OnceLock::new();

/// Why no block has a record, if that is so.
pub fn why_disabled() -> Option<ScanError> {
    (!config::options().enabled).then(|| UNABLE.get().copied().unwrap_or(ScanError::TurnedOff))
}

/// Why some blocks have none, so that there can be no verdict.
pub fn why_not_exact() -> Option<ScanError> {
    why_disabled().or((!config::options().record_all).then_some(ScanError::Sampled))
}

/// It allocates a block, and sees whether that reaches the tracker. Before `main`, that also starts
/// the tracker in a program that would allocate late or never.
pub fn is_global_allocator() -> bool {
    if !IS_GLOBAL.load(Relaxed) {
        let local = thread::local();
        local.start.saw_internal.set(false);
        thread::internally(|_| drop(black_box(Box::new(0_u8))));
        // A tracker that is disabled, or that samples, passes the block on unseen. For that one it is
        // enough to have started.
        if local.start.saw_internal.get() || (config::has_options() && why_not_exact().is_some()) {
            IS_GLOBAL.store(true, Relaxed);
        }
    }
    IS_GLOBAL.load(Relaxed)
}

pub fn is_active() -> bool {
    is_global_allocator() && config::options().enabled
}

/// Each function that gives a verdict starts here, so that none can pass in silence with nothing tracked.
#[track_caller]
pub fn require_tracker() -> &'static Options {
    assert!(
        is_global_allocator(),
        "leakhound::Tracker is not the global allocator. Add this to the program, or to the tests:\n\
         #[global_allocator]\nstatic ALLOC: leakhound::Tracker = leakhound::Tracker::new();"
    );
    config::options()
}
