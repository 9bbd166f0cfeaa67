//! Moves work off the program's stack.
//!
//! That stack may be nearly full. It may also be a coroutine's, cut from a local array, so that
//! what seems to be room below it is live frames. So only small frames are ever pushed there.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::Mode;
use crate::base::{Cell, SideStack};
use crate::sys::{self, Position};

/// With less than this left of a thread's stack, even the allocator's usual path moves off it.
const RESERVE: usize = 32 << 10;
/// No platform has smaller pages.
const PAGE: usize = 4096;

/// Where a thread has left the program's stack, and for which.
#[derive(Clone, Copy)]
pub struct Switch {
    pub stack_pointer: usize,
    pub position: Option<Position>,
    side: (usize, usize),
}

impl Switch {
    pub fn side_stack(&self) -> Range<usize> {
        self.side.0..self.side.1
    }
}

/// What a thread knows of the stack that it is running on.
pub struct StackState {
    /// The thread's own stack. It is empty until that is known.
    bounds: Cell<(usize, usize)>,
    /// The lowest stack pointer that leaves [`RESERVE`], and how far above it the stack ends.
    roomy: Cell<(usize, usize)>,
    /// Pages of other stacks, such as coroutines', below which there was memory. They are inverted,
    /// since such a stack may be a block.
    roomy_pages: [Cell<usize>; 16],
    switch: Cell<Option<Switch>>,
    /// The shape of the last stack that was captured, from which the next one's is guessed.
    pub last_shape: Cell<usize>,
}

impl StackState {
    pub const fn new() -> Self {
        Self {
            bounds: Cell::new((0, 0)),
            roomy: Cell::new((0, 0)),
            roomy_pages: [const { Cell::new(0) }; 16],
            switch: Cell::new(None),
            last_shape: Cell::new(0),
        }
    }

    #[inline(always)]
    pub fn bounds(&self) -> Range<usize> {
        let (start, end) = self.bounds.get();
        start..end
    }

    /// # Safety
    /// This is the thread's own stack, which the unwinder will read.
    pub(super) unsafe fn set_bounds(&self, stack: Range<usize>) {
        self.bounds.set((stack.start, stack.end));
        let start = stack.start + RESERVE;
        self.roomy.set((start, stack.end.saturating_sub(start)));
    }

    /// False on any stack but the thread's own, and until that is known.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        let (start, length) = self.roomy.get();
        sys::stack_pointer().wrapping_sub(start) < length
    }

    /// Whether the allocator's usual path may run here, on a stack that is not the thread's own.
    /// Optimised, that path needs little more of it than a switch of stacks does.
    #[inline(always)]
    pub fn has_room_elsewhere(&self) -> bool {
        let page = sys::stack_pointer() / PAGE;
        self.roomy_pages[page % self.roomy_pages.len()].get() == !page
    }

    /// Finds out whether [`Self::has_room_elsewhere`] holds here.
    #[inline(always)]
    pub fn look_for_room(&self) {
        let (here, own) = (sys::stack_pointer(), self.bounds());
        let is_elsewhere =
            own.start != own.end && (here < own.start.saturating_sub(RESERVE) || here >= own.end);
        let is_worth_it =
            sys::HAS_RULES && !cfg!(debug_assertions) && is_elsewhere && self.switch().is_none();
        if is_worth_it && (1..=2).all(|pages| sys::is_readable((here - pages * PAGE) & !7)) {
            // The caller's frame may lie on the next page.
            for page in [here / PAGE, here / PAGE + 1] {
                self.roomy_pages[page % self.roomy_pages.len()].set(!page);
            }
        }
    }

    /// `None` unless the thread is on a side stack.
    pub fn switch(&self) -> Option<Switch> {
        self.switch.get()
    }
}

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
    stack.run(work);
    local.stack.switch.set(outer);
    std::hint::black_box(&frame_pointer);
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
    if cfg!(debug_assertions) { on_side_stack(work) } else { work() }
}
