//! Starts the tracker, and knows whether it is the global allocator.

use std::fmt::Arguments;
use std::hint::black_box;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::lock::Backoff;
use crate::memory::SideStack;
use crate::options::{self, Options};
use crate::scan::Obstacle;
use crate::{heap, monitor, report, suppress, sys, thread};

/// Identifies the one active tracker.
static ACTIVE: AtomicUsize = AtomicUsize::new(0);
static IS_GLOBAL: AtomicBool = AtomicBool::new(false);
/// Why the tracker has turned itself off.
static UNABLE: OnceLock<Obstacle> = OnceLock::new();

/// What a tracker does with its calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Tracks,
    PassesOn,
    /// This call comes from the start itself. It is passed on, and its block is freed again before
    /// any other is made.
    Undecided,
}

impl Role {
    fn under(options: &Options) -> Self {
        if options.enabled { Self::Tracks } else { Self::PassesOn }
    }
}

/// Runs at a tracker's first call.
pub fn start(tracker: usize, mut options: Options, is_wrapping: bool) -> Role {
    let local = thread::local();
    match ACTIVE.compare_exchange(0, tracker, AcqRel, Acquire) {
        Ok(_) => {}
        Err(active) if active != tracker => return Role::PassesOn,
        Err(_) if local.is_starting_tracker.get() => {
            local.saw_internal.set(true);
            return Role::Undecided;
        }
        Err(_) => {
            let mut backoff = Backoff::default();
            while !options::are_set() {
                backoff.wait();
            }
            return Role::under(options::get());
        }
    }
    local.is_starting_tracker.set(true);
    if let Err(error) = options.resolve() {
        refuse_to_start(format_args!("{error}"), &options);
    }
    if let Some(obstacle) = options.enabled.then(obstacle_to_tracking).flatten() {
        (options.enabled, _) = (false, UNABLE.set(obstacle));
    }
    local.is_starting_tracker.set(false);
    if options.help {
        report::notice(format_args!("{}", options::Help));
    }
    heap::configure(&options, is_wrapping);
    if options.enabled {
        // The first call that needs one may have too little stack left to map it.
        drop(SideStack::for_allocator());
    }
    options::set(options);
    if has_a_word_at_exit() {
        sys::install_hooks();
    }
    if options.enabled {
        if let Err(error) = thread::internally(|| suppress::load(&options)) {
            refuse_to_start(format_args!("{error}"), &options);
        }
        monitor::start();
    }
    Role::under(&options)
}

fn obstacle_to_tracking() -> Option<Obstacle> {
    if sys::is_under_another_checker() {
        Some(Obstacle::AnotherChecker)
    } else {
        (sys::std_is_shared() && std_bypasses_us()).then_some(Obstacle::SharedStd)
    }
}

/// As a shared library, std may keep the system's allocator for its own code. Then it frees blocks
/// that we have made, and we are given blocks that it has made, so none can be padded or recorded.
fn std_bypasses_us() -> bool {
    let reaches_us = &thread::local().saw_internal;
    reaches_us.set(false);
    drop(black_box(Box::new(0_u8)));
    if !reaches_us.replace(false) {
        return false;
    }
    // This function is not generic and not inlined, so it runs in std's own module.
    let text = black_box(String::from_utf8_lossy(black_box(b"\xFF")));
    let is_bypassed = !reaches_us.get();
    if is_bypassed {
        // The inner allocator may not be the one that made it.
        std::mem::forget(text);
    }
    is_bypassed
}

/// Why no block has a record, if that is so.
pub fn why_disabled() -> Option<Obstacle> {
    (!options::get().enabled).then(|| UNABLE.get().copied().unwrap_or(Obstacle::TurnedOff))
}

/// Whether the exit gets a verdict, or the reason why a user who expects one gets none.
pub fn has_a_word_at_exit() -> bool {
    matches!(why_disabled(), None | Some(Obstacle::SharedStd))
}

/// Ends the process over a bad setting. It does not allocate.
pub fn refuse_to_start(why: Arguments<'_>, options: &Options) -> ! {
    report::notice(why);
    sys::exit_at_once(options.status_if_unable_to_go_on())
}

/// Finds out by allocating. Before `main`, that also starts the tracker in a program that would
/// allocate late or never.
pub fn is_global_allocator() -> bool {
    if !IS_GLOBAL.load(Relaxed) {
        let local = thread::local();
        local.saw_internal.set(false);
        thread::internally(|| drop(black_box(Box::new(0_u8))));
        // A disabled tracker looks at no call, so having been started is all that it can show.
        if local.saw_internal.get() || (options::are_set() && !options::get().enabled) {
            IS_GLOBAL.store(true, Relaxed);
        }
    }
    IS_GLOBAL.load(Relaxed)
}

/// Every public function starts here, so that none can pass in silence with nothing tracked.
#[track_caller]
pub fn require_tracker() -> &'static Options {
    assert!(
        is_global_allocator(),
        "leakhound::Tracker is not the global allocator. Add this to the program, or to the tests:\n\
         #[global_allocator]\nstatic ALLOC: leakhound::Tracker = leakhound::Tracker::new();"
    );
    options::get()
}
