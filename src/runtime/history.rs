//! Keeps the history of live reports where the exit can find it.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::notice;
use crate::config;
use crate::report::History;
use crate::thread::{self, MayAllocate};

/// How long the summary waits for a report that is being made.
const PATIENCE: Duration = Duration::from_secs(20);

/// A forked child gets a new one, since its parent's may be locked for ever.
static HISTORY: AtomicPtr<Mutex<History>> = AtomicPtr::new(std::ptr::null_mut());

pub fn begin(_: &MayAllocate) -> &'static Mutex<History> {
    let history: &'static Mutex<History> = Box::leak(Box::default());
    HISTORY.store(std::ptr::from_ref(history).cast_mut(), Release);
    history
}

pub fn note_fork() {
    HISTORY.store(std::ptr::null_mut(), Relaxed);
}

/// Sums the live reports up, at the end of a run that is watched or that makes a page.
pub fn conclude() {
    let options = config::options();
    let makes_page = options.format.is_page() || config::command_makes_page();
    if !options.watches() && (!makes_page || options.report_interval.is_zero()) {
        return;
    }
    let conclude = |may_allocate: &MayAllocate| {
        // SAFETY: it is null, or points at a value that is never freed.
        match unsafe { HISTORY.load(Acquire).as_ref() }.map(|it| it.try_lock_for(PATIENCE)) {
            Some(Some(history)) => history.conclude(may_allocate),
            Some(None) => {
                notice(format_args!("there is no summary, since a live report did not end"))
            }
            None if thread::first_own_epoch() == 0 => History::default().conclude(may_allocate),
            None => {}
        }
    };
    thread::on_new_stack(|| thread::internally(conclude));
}
