//! Empty spans that are kept for a while, since new pages are slow to fill.

use crate::base::{List, Mutex, Rank, mutex};
use crate::sys::{Word, placed};
use crate::table::{SpanId, TABLE};
use crate::thread::{self, Busy};

const MAX_BYTES: usize = 24 << 20;

pub static SPARE: Mutex<Spare> = mutex(Rank::SpareSpans, Spare { spans: List::new(), bytes: 0 });
static ADDRESSES: Word = Word::new(0);

pub struct Spare {
    /// Each one's class and id, oldest first.
    spans: List<(u16, u16)>,
    bytes: usize,
}

pub fn learn_limits() {
    ADDRESSES.set(placed::limit() / 64);
}

/// How much address space may lie unused. Under a limit on it, nearly all is left to the program.
pub fn addresses_to_spare() -> usize {
    ADDRESSES.get()
}

pub fn memory_to_spare() -> usize {
    MAX_BYTES.min(addresses_to_spare())
}

fn length(span: SpanId) -> usize {
    // SAFETY: there is a span.
    unsafe { TABLE.spans.get(span) }.mapping().len()
}

/// Keeps a span if it `is_worth_it`, and unmaps those that have been spare longest.
///
/// # Safety
/// All its slots are free, and no arena has it.
pub unsafe fn retire(busy: &Busy, span: SpanId, class: usize, is_worth_it: bool) {
    let mut spare = SPARE.lock();
    if is_worth_it
        && length(span) <= memory_to_spare()
        && spare.spans.push((class as u16, span as u16)).is_ok()
    {
        spare.bytes += length(span);
        return spare.shrink_to(busy, memory_to_spare());
    }
    drop(spare);
    // SAFETY: the caller gives it up.
    unsafe { TABLE.spans.unmap(busy, span) };
}

pub fn take(_: &Busy, class: usize) -> Option<SpanId> {
    let mut spare = SPARE.lock();
    let (spans, mut at) = (&*spare.spans, 0);
    // An iterator would take several calls a step in a debug build.
    while at < spans.len() && spans[at].0 as usize != class {
        at += 1;
    }
    let span = (at < spans.len()).then(|| spare.spans.remove(at).1.into())?;
    spare.bytes -= length(span);
    Some(span)
}

/// Gives all spare spans back to the OS, and returns whether there were any.
pub fn trim(busy: &Busy) -> bool {
    thread::on_side_stack_in_debug(|| {
        let mut spare = SPARE.lock();
        (spare.bytes != 0, spare.shrink_to(busy, 0)).0
    })
}

impl Spare {
    fn shrink_to(&mut self, busy: &Busy, bytes: usize) {
        while self.bytes > bytes {
            let oldest = self.spans.remove(0).1.into();
            self.bytes -= length(oldest);
            // SAFETY: a spare span has no block.
            unsafe { TABLE.spans.unmap(busy, oldest) };
        }
    }
}
