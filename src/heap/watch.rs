//! Allocations that the user has chosen by number.

use super::errors;
use super::policy::{HAS_LISTS, POLICY};
use crate::config::{Numbers, Options};
use crate::table::Record;
use crate::{stack, sys, thread};

#[inline(always)]
pub fn may_concern(number: u64) -> bool {
    POLICY.any(HAS_LISTS) || is_set_break(number)
}

#[inline(always)]
fn is_set_break(number: u64) -> bool {
    number == sys::load_relaxed(&sys::leakhound_break_alloc) as u64
}

/// Our own blocks have the number 0, and are in no list.
pub fn is_listed(list: &Numbers, record: &Record, number: u64) -> bool {
    let mut origin = None;
    let is_relative = |name: &str, ordinal| {
        let origin =
            origin.get_or_insert_with(|| thread::local().busy(|busy| record.id.origin(busy)));
        origin.ordinal == ordinal && origin.thread.answers_to(name)
    };
    number != 0 && list.contains(number, is_relative)
}

#[cold]
#[inline(never)]
pub fn break_if_chosen(record: &Record, number: u64, options: &Options) {
    let is_set = number != 0 && is_set_break(number);
    if !is_set && !is_listed(&options.break_alloc, record, number) {
        return;
    }
    // Sampling may have left the record without a stack.
    let stack =
        thread::local().busy(|busy| stack::capture_slowly(busy, options.malloc_context_size));
    if let Some(sink) = errors::sink() {
        (sink.chosen)(record, stack);
    }
}
