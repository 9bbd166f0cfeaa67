//! Captures the stack of an allocation, and stores each distinct stack once.

mod depot;
mod memo;
mod outermost;
mod rules;
mod shape;
mod unwind;

pub use depot::{StackId, count, frames_of, intern, locks};
use memo::Memo;
pub use outermost::{caller, outermost, outermost_of, walk_up};
use shape::ShapeRef;
use unwind::{Notes, Stack, Walk};

use crate::base::List;
use crate::config::{self, MAX_CONTEXT};
use crate::sys;
use crate::thread::{self, Busy, StackState};

/// Recorded on top of what the user asks for, since reports hide the tracker's own frames.
const OWN_FRAMES: usize = if cfg!(leakhound_unoptimised) { 5 } else { 3 };

/// How many more of the tracker's frames there can be when it has switched stacks.
const SWITCH_FRAMES: usize = 6;

/// The id of the stack that has each fingerprint.
static IDS: Memo<{ 1 << 18 }> = Memo::new();

fn max_frames(context_size: usize) -> usize {
    OWN_FRAMES + if context_size < MAX_CONTEXT { context_size } else { MAX_CONTEXT }
}

/// Return addresses, innermost first. They are kept off the stack, which may have little room.
struct Frames(List<usize>);

impl Frames {
    fn new(context_size: usize) -> Option<Self> {
        List::with_capacity(max_frames(context_size)).ok().map(Self)
    }

    /// Returns whether there is room for another.
    fn push(&mut self, address: usize) -> bool {
        self.0.push_reserved(address).is_ok() && !self.0.is_full()
    }
}

/// The stack of the function into which this is inlined. `context_size` never changes for a caller.
#[inline(always)]
pub fn capture(busy: &Busy, stacks: &StackState, context_size: usize) -> StackId {
    let mut saved_frame_pointer = 0;
    let Some(start) = sys::Position::here(&mut saved_frame_pointer) else {
        return capture_slowly(busy, context_size);
    };
    // SAFETY: this frame outlasts the capture, and the bounds are this thread's own.
    unsafe {
        match Stack::above(start, stacks.bounds()) {
            Some(stack) => recognise(busy, stacks, &stack, context_size),
            None => capture_elsewhere(busy, stacks, start, context_size),
        }
    }
}

/// On a side stack, it starts where the thread has left its own.
///
/// A coroutine's stack ends where that began, as a thread's does. A plain rule may name a frame of the
/// code that resumed it, so with such a rule the platform's unwinder goes on to that.
///
/// # Safety
/// The frame at `here` is live.
#[inline(never)]
unsafe fn capture_elsewhere(
    busy: &Busy,
    stacks: &StackState,
    here: sys::Position,
    context_size: usize,
) -> StackId {
    let ends_here = || config::rules().iter().all(|rule| rule.site().is_some());
    // SAFETY: so is the frame that has switched stacks, and the bounds are this thread's own.
    let (stack, more) = unsafe {
        match stacks.switch().and_then(|switch| switch.position) {
            Some(start) => (Stack::above(start, stacks.bounds()), SWITCH_FRAMES),
            None => {
                ((stacks.has_room_elsewhere() && ends_here()).then(|| Stack::unbounded(here)), 0)
            }
        }
    };
    match stack {
        Some(stack) => recognise(busy, stacks, &stack, context_size + more),
        None => capture_slowly(busy, context_size),
    }
}

/// The stack's id if it has this shape and has been seen before, and else 0.
#[inline(always)]
fn id_by_shape(stack: &Stack, shape: ShapeRef) -> usize {
    match stack.fingerprint(shape) {
        Some(fingerprint) => IDS.get(fingerprint),
        None => 0,
    }
}

#[inline(always)]
fn recognise(busy: &Busy, stacks: &StackState, stack: &Stack, context_size: usize) -> StackId {
    let guess = shape::guess(stacks.last_shape.get(), stack.depth());
    let shape = guess.get();
    match id_by_shape(stack, shape) {
        0 => {
            let (id, shape) = guess_again(busy, *stack, shape, context_size);
            guess.set(shape);
            stacks.last_shape.set(shape.id());
            id
        }
        id => {
            stacks.last_shape.set(shape.id());
            StackId::from_low_bits(id as u64)
        }
    }
}

/// Tries the last shape that had this depth, and else unwinds. Returns the stack's shape too.
#[inline(never)]
fn guess_again(
    busy: &Busy,
    stack: Stack,
    wrong: ShapeRef,
    context_size: usize,
) -> (StackId, ShapeRef) {
    let (guess, stack) = (shape::guess(1, stack.depth()), &stack);
    let shape = guess.get();
    if let id @ 1.. = if shape.id() == wrong.id() { 0 } else { id_by_shape(stack, shape) } {
        return (StackId::from_low_bits(id as u64), shape);
    }
    let Walk { fingerprint, outline, .. } = stack.walk(max_frames(context_size), None);
    let found = match (IDS.get(fingerprint), outline.known_shape()) {
        (id @ 1.., shape) if shape.id() != 0 || !outline.can_have_shape() => {
            (StackId::from_low_bits(id as u64), shape)
        }
        _ if stack.is_unbounded() => thread::on_side_stack(|| learn(busy, stack, context_size)),
        _ => thread::on_side_stack_in_debug(|| learn(busy, stack, context_size)),
    };
    guess.set(found.1);
    found
}

#[inline(never)]
fn learn(busy: &Busy, stack: &Stack, context_size: usize) -> (StackId, ShapeRef) {
    let Some(mut notes) = Notes::new(max_frames(context_size)) else {
        return (StackId::NONE, ShapeRef::NONE);
    };
    let Walk { fingerprint, outline, is_whole } =
        stack.walk(max_frames(context_size), Some(&mut notes));
    // A signal's frame, which no simple rule describes either, is not where a stack begins.
    let is_in_program =
        |&address: &usize| sys::is_permanent_code(address) && !sys::is_signal_return(address);
    if !(is_whole || (stack.is_unbounded() && notes.frames.last().is_some_and(is_in_program))) {
        return (capture_slowly(busy, context_size), ShapeRef::NONE);
    }
    let id = intern(busy, &notes.frames);
    IDS.put(fingerprint, id.bits() as usize);
    match outline.known_shape() {
        known if known.id() == 0 && outline.can_have_shape() => {
            notes.pad_shape();
            // SAFETY: these are the notes of the walk that gave the outline.
            (id, unsafe { outline.add_shape(&notes.shape) })
        }
        shape => (id, shape),
    }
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
pub fn capture_slowly(busy: &Busy, context_size: usize) -> StackId {
    let Some(mut frames) = Frames::new(context_size + 2 * SWITCH_FRAMES) else {
        return StackId::NONE;
    };
    trace(&mut |address| address != 0 && frames.push(address));
    intern(busy, &frames.0)
}

/// The stack of the `instruction` whose fault is being handled.
pub fn capture_from_fault(busy: &Busy, instruction: usize, context_size: usize) -> StackId {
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
    intern(busy, &frames.0)
}

#[cfg(test)]
pub mod tests;
