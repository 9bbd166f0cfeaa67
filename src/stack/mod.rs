//! Captures the stack of an allocation, and stores each distinct stack once.

mod cache;
mod depot;
mod outermost;
mod rules;
mod unwind;

pub use depot::{StackId, count, frames_of, intern};
pub use outermost::{caller, outermost, outermost_of, walk_up};
use unwind::Stack;

use crate::base::{List, RawLock};
use crate::config::{self, MAX_CONTEXT};
use crate::sys;
use crate::thread::{self, StackState};

/// Recorded on top of what the user asks for, since reports hide the tracker's own frames.
const OWN_FRAMES: usize = if cfg!(debug_assertions) { 5 } else { 3 };
const MAX_FRAMES: usize = MAX_CONTEXT + OWN_FRAMES;

/// How many more of the tracker's frames there can be when it has switched stacks.
const SWITCH_FRAMES: usize = 6;

pub fn locks() -> impl Iterator<Item = &'static RawLock> {
    depot::locks().chain([cache::lock()])
}

/// Return addresses, innermost first. They are kept off the stack, which may have little room.
struct Frames(List<usize>);

impl Frames {
    fn new(context_size: usize) -> Option<Self> {
        List::with_capacity(context_size.min(MAX_CONTEXT) + OWN_FRAMES).ok().map(Self)
    }

    /// Returns whether there is room for another.
    #[inline(always)]
    fn push(&mut self, address: usize) -> bool {
        self.0.push_reserved(address).is_ok() && !self.0.is_full()
    }
}

/// The stack of the function into which this is inlined. `context_size` never changes for a caller.
#[inline(always)]
pub fn capture(stacks: &StackState, context_size: usize) -> StackId {
    let mut saved_frame_pointer = 0;
    if let Some(start) = sys::Position::here(&mut saved_frame_pointer) {
        // SAFETY: this frame outlasts the capture, and the bounds are this thread's own.
        if let Some(stack) = unsafe { Stack::above(start, stacks.bounds()) } {
            return match cache::find(stack) {
                Ok(id) => id,
                Err(miss) => thread::on_side_stack_in_debug(|| unwind(stack, context_size, miss)),
            };
        } else if stacks.has_room_elsewhere() {
            // SAFETY: this frame outlasts the capture.
            return unsafe { capture_on_coroutine(start, context_size) };
        }
    }
    capture_elsewhere(stacks, context_size)
}

/// The stack ends where the coroutine began, as a thread's does. A plain rule may name a frame of the
/// code that resumed it, so with such a rule the platform's unwinder goes on to that.
///
/// # Safety
/// The frame at `start` is live.
#[inline(never)]
unsafe fn capture_on_coroutine(start: sys::Position, context_size: usize) -> StackId {
    if config::rules().iter().any(|rule| rule.site().is_none()) || !cache::stop_emptying() {
        return capture_slowly(context_size);
    }
    // SAFETY: the caller's promise is passed on, and the cache is never emptied again.
    let stack = unsafe { Stack::unbounded(start) };
    cache::find(stack)
        .unwrap_or_else(|miss| thread::on_side_stack(|| unwind(stack, context_size, miss)))
}

#[inline(never)]
fn capture_elsewhere(stacks: &StackState, context_size: usize) -> StackId {
    let start = stacks.switch().and_then(|switch| switch.position);
    // SAFETY: the frame that switched stacks is still live, and the bounds are this thread's own.
    match start.and_then(|start| unsafe { Stack::above(start, stacks.bounds()) }) {
        Some(stack) => cache::find(stack)
            .unwrap_or_else(|miss| unwind(stack, context_size + SWITCH_FRAMES, miss)),
        None => capture_slowly(context_size),
    }
}

#[inline(never)]
fn unwind(stack: Stack, context_size: usize, miss: Option<cache::Miss>) -> StackId {
    let (Some(mut frames), Some(mut probes)) = (Frames::new(context_size), cache::Probes::new())
    else {
        return StackId::NONE;
    };
    let is_whole = stack.walk(&mut frames, |read| probes.add(read)).is_some();
    // A signal's frame, which no simple rule describes either, is not where a stack begins.
    let is_in_program =
        |&address: &usize| sys::is_permanent_code(address) && !sys::is_signal_return(address);
    let has_ended =
        is_whole || (stack.is_unbounded() && frames.0.last().is_some_and(is_in_program));
    if !has_ended {
        return capture_slowly(context_size);
    }
    let id = intern(&frames.0);
    miss.and_then(|miss| miss.fill(&probes, id));
    id
}

/// Passes on the return addresses of the program's stack while `visit` returns true.
fn trace(visit: &mut dyn FnMut(usize) -> bool) {
    #[cfg(test)]
    tests::TRACES.set(tests::TRACES.get() + 1);
    thread::on_side_stack(|| {
        let side = thread::local().stack.switch().map_or(0..0, |switch| switch.side_stack());
        let is_ours = |stack_pointer| side.start < stack_pointer && stack_pointer <= side.end;
        sys::trace(&mut |address, stack_pointer| is_ours(stack_pointer) || visit(address));
    });
}

/// Works on any stack that the platform can unwind, such as a signal handler's or a coroutine's.
#[inline(never)]
pub fn capture_slowly(context_size: usize) -> StackId {
    let Some(mut frames) = Frames::new(context_size + 2 * SWITCH_FRAMES) else {
        return StackId::NONE;
    };
    trace(&mut |address| address != 0 && frames.push(address));
    intern(&frames.0)
}

/// The stack of the `instruction` whose fault is being handled.
pub fn capture_from_fault(instruction: usize, context_size: usize) -> StackId {
    let Some(mut frames) = Frames::new(context_size) else { return StackId::NONE };
    // Reports take each address as that of the next instruction.
    frames.push(instruction + 1);
    let mut is_past_handler = false;
    trace(&mut |address| {
        let wants_more = !is_past_handler || (address != 0 && frames.push(address));
        // Some unwinders have added the 1 already.
        is_past_handler |= address.wrapping_sub(instruction) <= 1;
        wants_more
    });
    intern(&frames.0)
}

#[cfg(test)]
pub mod tests;
