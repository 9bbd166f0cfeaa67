//! Live reports of what has grown, on a signal or at an interval, from a thread of our own.
//!
//! They lock one shard at a time. Only for the graph of blocks do they stop other threads.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{exit, history, query};
use crate::base::{HashSet, List, OutOfMemory, lock, notice};
use crate::report::{self, ByStack, History, Report};
use crate::scan::ScanError;
use crate::table::{Flags, TABLE};
use crate::thread::{self, MayAllocate};
use crate::{config, sys};

/// Polling keeps the signal's handler down to one store.
const POLL: Duration = Duration::from_millis(50);

/// A watch starts with a report after at most this long, so that there is something to compare with.
const FIRST_WAIT: Duration = Duration::from_secs(1);
/// A watch spends at most one part in so many of the time on its reports.
const PACE: u32 = 20;
static IS_ASKED: AtomicBool = AtomicBool::new(false);
static NEEDS_RESTART: AtomicBool = AtomicBool::new(false);

/// Starts the thread, if an option asks for live reports, or for one on an interrupt.
pub fn start() {
    let options = config::options();
    if options.report_signal.is_empty()
        && options.report_interval.is_zero()
        && !options.report_on_interrupt
    {
        return;
    }
    let local = thread::local();
    local.busy(|_| local.register());
    sys::reserve_signal(options.report_signal, &IS_ASKED);
    if !thread::internally(|may_allocate| thread::spawn_helper(may_allocate, run)) {
        notice(format_args!("there will be no live reports, since no thread could be started"));
    } else if options.report_on_interrupt {
        sys::catch_interrupts();
    }
}

/// A forked child has lost the thread. It gets a new one only if it allocates, and does not `exec`.
pub fn note_fork() {
    history::note_fork();
    NEEDS_RESTART.store(true, Relaxed);
}

pub fn restart_if_forked() {
    if NEEDS_RESTART.load(Relaxed) && !lock::is_reserving() && NEEDS_RESTART.swap(false, Relaxed) {
        start();
    }
}

fn run(may_allocate: &MayAllocate) {
    let options = config::options();
    sys::accept_signal(options.report_signal);
    let history = history::begin(may_allocate);
    let (interval, mut last_due) = (options.report_interval, Instant::now());
    let (mut wait, mut last_cost) = (interval, Duration::ZERO);
    if options.watches() {
        wait = wait.min(FIRST_WAIT);
        report::notice_if_no_fields(may_allocate);
    }
    // A process whose threads all end without `exit` must not be kept alive by this one.
    while thread::local().busy(|_| thread::has_user_threads()) {
        std::thread::sleep(POLL);
        if sys::is_interrupted() {
            if options.watches() && last_due.elapsed() > interval / 2 && !exit::has_begun() {
                next_report(may_allocate, &mut history.lock());
            }
            if options.detect_leaks && !exit::has_begun() {
                mention_possible_leaks(may_allocate);
            }
            exit::report(None);
        }
        let is_due = !interval.is_zero() && last_due.elapsed() >= wait;
        if !(IS_ASKED.swap(false, Relaxed) || is_due) || exit::has_begun() {
            continue;
        }
        let start = Instant::now();
        next_report(may_allocate, &mut history.lock()).inspect(|it| it.publish(may_allocate));
        if is_due {
            // A slow report must not be followed at once by the next, so the wait starts afresh.
            last_due = if last_due.elapsed() < 2 * wait { last_due + wait } else { Instant::now() };
            // Symbols are loaded only once, so one slow report says nothing of the next.
            let cost = std::mem::replace(&mut last_cost, start.elapsed()).min(last_cost);
            wait = if options.watches() { interval.max(PACE * cost) } else { interval };
        }
    }
}

/// A thread that is at work has temporaries that come and go. So a block has to be found twice.
fn mention_possible_leaks(may_allocate: &MayAllocate) -> Option<()> {
    let find = || {
        thread::on_new_stack(|| {
            report::find_possible_leaks(may_allocate, &query::snapshot(None).ok()?)
        })?
    };
    let mut leaks = find().filter(|it| !it.is_empty())?;
    std::thread::sleep(2 * POLL);
    let later = HashSet::from_iter(find()?);
    leaks.retain(|it| later.contains(it));
    report::print_possible_leaks(may_allocate, &leaks);
    Some(())
}

fn next_report<'a>(may_allocate: &MayAllocate, history: &'a mut History) -> Option<&'a Report> {
    let snapshot =
        || thread::on_new_stack(|| query::snapshot(None)).unwrap_or(Err(ScanError::OutOfMemory));
    let report = history.next_report(may_allocate, || live_by_stack().ok(), snapshot);
    if report.is_none() {
        notice(format_args!("there was no memory for a live report"));
    }
    report
}

/// What is live, by stack.
fn live_by_stack() -> Result<ByStack, OutOfMemory> {
    Report::has_room_for_growth().then_some(()).ok_or(OutOfMemory)?;
    let (mut amounts, mut blocks) = (ByStack::new(), List::new());
    for shard in 0..TABLE.shard_count() {
        // The map cannot grow under a shard's lock, so the blocks are copied out first.
        let mut outcome = Ok(());
        thread::local().busy(|busy| {
            TABLE.visit_shard(busy, shard, false, &mut |record| {
                if !record.flags().any(Flags::INTERNAL | Flags::IGNORED) {
                    outcome = outcome.and(blocks.push((record.stack(), record.size())));
                }
            });
        });
        outcome?;
        for run in blocks.chunk_by(|a, b| a.0 == b.0) {
            let amount = amounts.entry(run[0].0).or_default();
            run.iter().for_each(|&(_, size)| amount.add(size));
        }
        blocks.truncate(0);
    }
    Ok(amounts)
}
