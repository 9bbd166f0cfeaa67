//! Starts the tracker.

use std::fmt::Arguments;
use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::status::{UNABLE, is_global_allocator, why_disabled};
use super::{exit, fork, heap_events, monitor};
use crate::base::{Private, SideStack, notice};
use crate::config::{self, Options, State};
use crate::scan::ScanError;
use crate::sys::{self, Backoff};
use crate::table::TABLE;
use crate::{heap, stack, thread};

run_before_main!(is_global_allocator);

static SYS_HOOKS: sys::Hooks = sys::Hooks {
    wants_exit: || is_global_allocator() && reports_at_exit(),
    exit: exit::report,
    before_fork: fork::before,
    after_fork_in_parent: fork::in_parent,
    after_fork_in_child: fork::in_child,
    // SAFETY: the hook's contract is that of both.
    thread_end: || unsafe {
        heap::end_thread();
        thread::end_thread();
    },
    is_guard_page: heap::is_guard_page,
    fault: heap_events::on_fault,
};

static THREAD_HOOKS: thread::Hooks = thread::Hooks {
    outermost_frame: stack::outermost_of,
    hold_block: |bytes, work| thread::local().busy(|busy| TABLE.hold(busy, bytes, work)),
    before_new_ids: monitor::restart_if_forked,
    sweep: heap::sweep_step,
};

/// Identifies the one active tracker.
static ACTIVE: AtomicUsize = AtomicUsize::new(0);
/// What a tracker does with its calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Tracks,
    Samples,
    PassesOn,
    /// This call comes from the start itself. It is passed on, and its block is freed again before
    /// any other is made.
    Undecided,
}

impl Role {
    fn under(options: &Options) -> Self {
        match (options.enabled, options.record_all) {
            (true, true) => Self::Tracks,
            (true, false) => Self::Samples,
            (false, _) => Self::PassesOn,
        }
    }
}

/// Runs at a tracker's first call.
pub fn start(tracker: usize, mut options: Options, is_wrapping: bool) -> Role {
    let local = thread::local();
    match ACTIVE.compare_exchange(0, tracker, AcqRel, Acquire) {
        Ok(_) => {}
        Err(active) if active != tracker => return Role::PassesOn,
        Err(_) if local.start.is_starting_tracker.get() => {
            local.start.saw_internal.set(true);
            return Role::Undecided;
        }
        Err(_) => {
            let mut backoff = Backoff::default();
            while !config::has_options() {
                backoff.wait();
            }
            return Role::under(config::options());
        }
    }
    sys::lend_memory(&Private);
    thread::install_hooks(&THREAD_HOOKS);
    local.start.is_starting_tracker.set(true);
    config::find_launch();
    if let Err(error) = options.resolve() {
        refuse_to_start(format_args!("{error}"), &options);
    }
    if let Some(error) = options.enabled.then(|| why_unable_to_track(&options)).flatten() {
        (options.enabled, _) = (false, UNABLE.set(error));
    }
    local.start.is_starting_tracker.set(false);
    if options.help {
        notice(format_args!("{}", config::Help));
    }
    heap::configure(&options, is_wrapping, &heap_events::SINK);
    if options.enabled {
        // Mapping a side stack takes some stack, which a later caller may lack. So a spare is made
        // now.
        drop(SideStack::for_allocator());
    }
    config::set_options(options);
    if reports_at_exit() {
        sys::install_hooks(&SYS_HOOKS);
    }
    // Where std passes us by, the preloaded tracker can still check the program.
    if why_disabled() == Some(ScanError::SharedStd) && config::launch().is_some() {
        exit::cancel();
    } else if let Some(launch) = config::launch() {
        sys::malloc::dismiss_preload();
        launch.set_leak_status(options.exitcode);
        launch.set_state(match why_disabled() {
            Some(reason) if !reason.fails() => State::Excused(reason.reason()),
            _ => State::Started,
        });
    }
    if options.enabled {
        if let Err(error) = thread::internally(|_| {
            config::load_rules(&options).and_then(|()| config::load_baseline(&options))
        }) {
            refuse_to_start(format_args!("{error}"), &options);
        }
        monitor::start();
    }
    Role::under(&options)
}

fn why_unable_to_track(options: &Options) -> Option<ScanError> {
    if sys::is_under_another_checker() {
        Some(ScanError::AnotherChecker)
    } else if !options.record_all && !heap::sampled::prepare() {
        Some(ScanError::OutOfMemory)
    } else {
        (sys::std_is_shared() && std_bypasses_us()).then_some(ScanError::SharedStd)
    }
}

/// As a shared library, std may keep the system's allocator for its own code. Then it frees blocks
/// that we have made, and we are given blocks that it has made, so none can be padded or recorded.
fn std_bypasses_us() -> bool {
    let reaches_us = &thread::local().start.saw_internal;
    reaches_us.set(false);
    drop(black_box(Box::new(0_u8)));
    if !reaches_us.replace(false) {
        return false;
    }
    // This function is not generic and not inlined, so it runs in std's own module.
    let text = black_box(String::from_utf8_lossy(black_box(b"\xFF")));
    let is_bypassed = !reaches_us.get();
    if is_bypassed {
        // std took it from the system, so freeing it through the inner allocator would be wrong.
        std::mem::forget(text);
    }
    is_bypassed
}

/// Whether the exit gets a verdict, or the reason why a user who expects one gets none.
fn reports_at_exit() -> bool {
    !matches!(why_disabled(), Some(ScanError::TurnedOff | ScanError::AnotherChecker))
}

/// Ends the process over a bad setting. It does not allocate.
fn refuse_to_start(why: Arguments<'_>, options: &Options) -> ! {
    notice(why);
    let status = options.status_if_unable_to_go_on();
    if let Some(launch) = config::launch() {
        launch.set_leak_status(status as u8);
        launch.set_state(State::Unchecked(
            "an option, a rule or the baseline is wrong, as it has printed",
        ));
    }
    sys::exit_at_once(status)
}
