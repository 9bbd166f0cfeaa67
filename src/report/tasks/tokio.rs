//! What tokio 1.x keeps in a task. The layout comes from the debug information, and the meaning of the state's
//! bits from `runtime/task/state.rs`.

use std::ops::Range;

use super::{Layout, Runtime, State};
use crate::symbols::{Types, Value};

pub const RUNTIME: Runtime = Runtime {
    poll_function: "5tokio7runtime4task3raw4poll",
    waker_function: "5tokio7runtime4task5waker",
    crate_name: "tokio",
    layout,
    state,
};

const RUNNING: u64 = 1;
const COMPLETE: u64 = 2;
const NOTIFIED: u64 = 4;
const JOIN_INTEREST: u64 = 8;
const CANCELLED: u64 = 32;
const REFERENCES_SHIFT: u32 = 6;

fn layout(types: &mut Types, cell: Value) -> Option<Layout> {
    types.name_of(cell).starts_with("tokio::runtime::task::core::Cell<").then_some(())?;
    let mut find =
        |path: [&str; 2]| path.iter().try_fold(cell, |value, name| types.member(value, name));
    let (state, stage) = (find(["header", "state"])?, find(["core", "stage"])?);
    // Older versions have the links in the header.
    let links = find(["trailer", "owned"]).or_else(|| find(["header", "owned"]))?;
    let stage = types.enum_in(stage)?;
    let (running, variant) = types.variant(stage, "Running")?;
    let future = types.member(variant, "__0")?;
    let links: Range<usize> = links.offset..links.offset + types.size_of(links);
    let is_blocking = types.name_of(future).contains("::BlockingTask<");
    Some(Layout { state: state.offset, links, stage: (stage, running), future, is_blocking })
}

fn state(word: u64) -> Option<State> {
    // A new block is all zeros until the task is moved into it.
    if word & COMPLETE != 0 || word == 0 {
        return Some(State::Done);
    } else if word & (RUNNING | NOTIFIED | CANCELLED) != 0 {
        return Some(State::Active);
    }
    // The runtime's list has one reference, and a `JoinHandle` another. An `AbortHandle` counts as a waker.
    let others = 1 + u64::from(word & JOIN_INTEREST != 0);
    Some(State::Idle { wakers: (word >> REFERENCES_SHIFT).checked_sub(others)? as usize })
}
