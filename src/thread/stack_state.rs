//! What a thread knows of the stack that it is running on.

use std::ops::Range;

use crate::base::Cell;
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
    pub(super) side: (usize, usize),
}

impl Switch {
    pub fn side_stack(&self) -> Range<usize> {
        self.side.0..self.side.1
    }
}

pub struct StackState {
    /// The thread's own stack. It is empty until that is known.
    bounds: Cell<(usize, usize)>,
    /// The lowest stack pointer that leaves [`RESERVE`], and how far above it the stack ends.
    roomy: Cell<(usize, usize)>,
    /// Pages of other stacks, such as coroutines', below which there was memory. They are inverted,
    /// since such a stack may be a block.
    roomy_pages: [Cell<usize>; 16],
    pub(super) switch: Cell<Option<Switch>>,
    /// While it is on a side stack: the address of the three words of its [`Position`] on its own. Else 0.
    pub(super) departure: Cell<usize>,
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
            departure: Cell::new(0),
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
        let is_worth_it = sys::HAS_RULES
            && !cfg!(leakhound_unoptimised)
            && is_elsewhere
            && self.switch().is_none();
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
