//! Tells whether a thread is running on its own chain of calls.
//!
//! Only then is its stack dead below the stack pointer. A coroutine or a signal handler may run on
//! a local array, with live frames below. Unwinding from there stops short, or turns back
//! downwards.

use std::ops::Range;

use super::rules::step_from;
use crate::sys::{self, Frame};

/// The stack pointer of the last frame that can be reached from `frame`, always upwards and within
/// `stack`. `may_look_up` says whose unwind rules can be read, and `word` reads the stack.
pub fn outermost(
    frame: Frame,
    stack: Range<usize>,
    may_look_up: fn(usize) -> bool,
    word: &mut dyn FnMut(usize) -> Option<usize>,
) -> Option<usize> {
    walk_up(frame, stack, may_look_up, word, &mut |_, _| ())
}

/// The same, which also passes on each frame's return address and the stack that it takes.
pub fn walk_up(
    frame: Frame,
    stack: Range<usize>,
    may_look_up: fn(usize) -> bool,
    word: &mut dyn FnMut(usize) -> Option<usize>,
    visit: &mut dyn FnMut(usize, Range<usize>),
) -> Option<usize> {
    let Frame { mut address, mut stack_pointer, mut frame_pointer, mut link } = frame;
    while stack.contains(&stack_pointer) {
        if address == 0 {
            return Some(stack_pointer);
        }
        let step = may_look_up(address).then(|| step_from(address))?;
        match std::mem::take(&mut link) {
            _ if step.has_caller() => {
                let anchor =
                    if step.is_from_frame_pointer() { frame_pointer } else { stack_pointer };
                let base = anchor.checked_add(step.base_offset())?;
                if base <= stack_pointer || base > stack.end {
                    return None;
                }
                visit(address, stack_pointer..base);
                if step.frame_pointer_below() != 0 {
                    frame_pointer = word(base - step.frame_pointer_below())?;
                }
                address = sys::code_address(word(base - step.return_address_below())?);
                stack_pointer = base;
            }
            0 => return step.is_outermost().then_some(stack_pointer),
            // A leaf function has no frame.
            link => address = link,
        }
    }
    None
}

/// The same for the current thread, which is on a side stack.
///
/// # Safety
/// The frame at `position` is still live, and `stack` is the thread's own.
pub unsafe fn outermost_of(position: sys::Position, stack: Range<usize>) -> Option<usize> {
    // SAFETY: the slot is in the frame that switched stacks, which is still live.
    let frame_pointer = unsafe { sys::load_word(position.frame_pointer_slot) };
    let sys::Position { address, stack_pointer, .. } = position;
    let live = stack_pointer..stack.end;
    // SAFETY: all of a thread's stack above its stack pointer is mapped.
    let mut word = |at| live.contains(&at).then(|| unsafe { sys::load_word(at) });
    outermost(Frame { address, stack_pointer, frame_pointer, link: 0 }, stack, |_| true, &mut word)
}

/// Where the function into which this is inlined will return to, or 0 if that cannot be told.
#[inline(always)]
pub fn caller() -> usize {
    let mut frame_pointer = 0;
    // SAFETY: the frame is this one.
    sys::Position::here(&mut frame_pointer).map_or(0, |here| unsafe { caller_of(here) })
}

/// # Safety
/// The frame at `position` is still live.
#[cfg_attr(not(leakhound_unoptimised), inline(always))]
unsafe fn caller_of(position: sys::Position) -> usize {
    let step = step_from(position.address);
    if !step.has_caller() {
        return 0;
    }
    // SAFETY: the function's own unwind rule leads to a word of its frame.
    unsafe {
        let anchor = match step.is_from_frame_pointer() {
            true => sys::load_word(position.frame_pointer_slot),
            false => position.stack_pointer,
        };
        sys::code_address(sys::load_word(anchor + step.base_offset() - step.return_address_below()))
    }
}
