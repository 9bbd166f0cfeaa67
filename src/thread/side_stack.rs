//! Moves work off the program's stack.
//!
//! That stack may be nearly full. It may also be a coroutine's, cut from a local array, so that
//! what seems to be room below it is live frames. So only small frames are ever pushed there.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::Mode;
use super::stack_state::Switch;
use crate::base::SideStack;
use crate::sys::{self, Position};

/// Returns false if `make` gives no stack. Making and dropping one may take a lock, for which a
/// signal handler that allocates must not wait. So the mode is `Busy` meanwhile.
#[inline(never)]
fn run_on(make: fn() -> Option<SideStack>, work: &mut dyn FnMut()) -> bool {
    let (local, mut frame_pointer) = (super::local(), 0);
    let mode = local.mode.replace(Mode::Busy);
    let stack = make();
    local.mode.set(mode);
    let Some(mut stack) = stack else { return false };
    let (position, side) = (Position::here(&mut frame_pointer), stack.range());
    let switch =
        Switch { stack_pointer: sys::stack_pointer(), position, side: (side.start, side.end) };
    let outer = local.stack.switch.replace(Some(switch));
    let words = position.map(|it| [it.address, it.stack_pointer, it.frame_pointer_slot]);
    let departure = local.stack.departure.get();
    if let (Some(words), 0) = (&words, departure) {
        local.stack.departure.set(words.as_ptr().expose_provenance());
    }
    stack.run(work);
    local.stack.departure.set(departure);
    local.stack.switch.set(outer);
    std::hint::black_box((&frame_pointer, &words));
    let mode = local.mode.replace(Mode::Busy);
    drop(stack);
    local.mode.set(mode);
    true
}

/// Runs a part of the allocator that needs much stack. If no side stack can be had, it runs here.
/// The thread must not hold the lock of our mappings.
#[cold]
#[inline(never)]
pub fn on_side_stack<T>(work: impl FnOnce() -> T) -> T {
    let (mut work, mut result) = (Some(work), None);
    let mut run = || result = work.take().map(|work| work());
    if super::local().stack.switch().is_some() || !run_on(SideStack::for_allocator, &mut run) {
        run();
    }
    // `run` has been called, once.
    result.unwrap_or_else(|| std::process::abort())
}

/// Runs a scan or a report. The addresses that it handles would hide leaks from later scans, so it
/// gets a stack that is thrown away. Fails if there is no memory for one.
pub fn on_new_stack<T>(work: impl FnOnce() -> T) -> Option<T> {
    if !sys::HAS_SCAN {
        return Some(work());
    }
    let (mut work, mut result) = (Some(work), None);
    run_on(SideStack::new, &mut || {
        result = work.take().map(|work| catch_unwind(AssertUnwindSafe(work)));
        sys::clear_scratch_registers();
    });
    result.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic)))
}

/// Runs work that needs a few kibibytes of stack here if there is room, and else on the side.
#[inline(always)]
pub fn with_room<T>(work: impl FnOnce() -> T) -> T {
    if super::local().stack.has_room() { work() } else { on_side_stack(work) }
}

/// Runs a rare step of the allocator. Unoptimised, such a step needs more stack than a coroutine
/// may have, and a coroutine on a local array cannot be told from its thread.
#[inline(always)]
pub fn on_side_stack_in_debug<T>(work: impl FnOnce() -> T) -> T {
    if cfg!(leakhound_unoptimised) { on_side_stack(work) } else { work() }
}
