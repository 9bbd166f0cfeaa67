//! What becomes of a heap error, and of an allocation that the user has chosen to break on.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::base::notice;
use crate::heap::{self, ErrorKind, HeapError};
use crate::stack::StackId;
use crate::table::{Record, TABLE};
use crate::{config, report, sys, thread};

pub static SINK: heap::Sink = heap::Sink { error: on_error, chosen: on_break };

static ERRORS: Errors =
    Errors { seen: AtomicUsize::new(0), printed: [const { AtomicU64::new(0) }; 100] };

struct Errors {
    seen: AtomicUsize,
    /// A hash of each kind of error that was printed, or 0. Further kinds are only counted.
    printed: [AtomicU64; 100],
}

impl Errors {
    /// Counts an error, and returns whether it is the first of its kind.
    fn add(&self, error: &HeapError) -> bool {
        self.seen.fetch_add(1, Relaxed);
        // Damage is the same error wherever it is noticed.
        let place =
            (!matches!(error.kind, ErrorKind::Overwritten(_))).then_some(error.noticed_by.0);
        let kind = (error.name(), place, error.block.map(|block| block.stack()));
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(kind) | 1;
        let mut claims =
            self.printed.iter().map(|slot| slot.compare_exchange(0, hash, Relaxed, Relaxed));
        claims.find(|&claim| claim.is_ok() || claim == Err(hash)).is_some_and(|claim| claim.is_ok())
    }
}

fn on_error(error: HeapError) {
    let (local, options) = (thread::local(), config::options());
    let is_fault = matches!(error.kind, ErrorKind::Fault(_));
    config::launch().inspect(|launch| launch.note_heap_error());
    thread::on_side_stack(|| {
        if ERRORS.add(&error) || is_fault {
            let block =
                error.block.or_else(|| local.busy(|busy| TABLE.containing(busy, error.address)));
            let block = block.map(|record| (record, local.busy(|busy| record.id.origin(busy))));
            let is_last = options.halt_on_error || is_fault;
            thread::internally(|may_allocate| {
                report::print_heap_error(may_allocate, options, &error, block, is_last);
            });
        }
    });
    if options.halt_on_error {
        std::process::abort();
    }
}

/// A fault in a guard page ends the process, since the instruction cannot go on.
pub fn on_fault(fault: sys::Fault) {
    let Some(error) = heap::fault_error(fault) else { return };
    on_error(error);
    if config::options().abort_on_error {
        std::process::abort();
    }
    sys::exit_at_once(config::options().status_if_unable_to_go_on())
}

fn on_break(record: &Record, stack: StackId) {
    let origin = thread::local().busy(|busy| record.id.origin(busy));
    thread::internally(|may_allocate| report::print_break(may_allocate, record, &origin, stack));
    if config::options().abort_on_break {
        std::process::abort();
    }
    sys::trap_if_debugged();
}

/// Says how many errors went unprinted, and returns whether there were any errors at all.
pub fn conclude() -> bool {
    let seen = ERRORS.seen.load(Relaxed);
    let printed = ERRORS.printed.iter().filter(|slot| slot.load(Relaxed) != 0).count();
    if seen > printed && !config::is_quiet() {
        let more = seen - printed;
        notice(format_args!("heap errors like those above were seen {more} more time(s)"));
    }
    seen != 0
}

/// A forked child answers only for its own errors.
pub fn forget_errors() {
    report::forget_printed_errors();
    ERRORS.seen.store(0, Relaxed);
    ERRORS.printed.iter().for_each(|slot| slot.store(0, Relaxed));
}
