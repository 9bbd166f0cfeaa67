//! The options that the allocation path reads.

use crate::config::{self, Options};
use crate::sys::Word;

static IS_USUAL: Word = Word::new(0);
/// This is kept out of [`Policy`], so that a program that samples stacks still has the usual
/// policy.
static TAKES_EVERY_STACK: Word = Word::new(0);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Policy {
    pub guard_pages: u64,
    pub debug_heap: bool,
    pub fill: bool,
    /// Whether `break_alloc` or `fail_alloc` lists any number.
    pub has_lists: bool,
    pub context_size: usize,
}

impl Policy {
    pub const USUAL: Self = Self::of(&Options::new());

    #[inline(always)]
    const fn of(options: &Options) -> Self {
        Self {
            guard_pages: options.guard_pages,
            debug_heap: options.debug_heap,
            fill: matches!(options.fill, Some(true)),
            has_lists: !options.break_alloc.is_empty() || !options.fail_alloc.is_empty(),
            context_size: options.malloc_context_size,
        }
    }

    #[inline(always)]
    pub fn current() -> Self {
        if Self::is_usual() { Self::USUAL } else { Self::of(config::options()) }
    }

    #[inline(always)]
    pub fn is_usual() -> bool {
        IS_USUAL.get() != 0
    }
}

#[inline(always)]
pub fn takes_every_stack() -> bool {
    TAKES_EVERY_STACK.get() != 0
}

pub fn configure(options: &Options) {
    TAKES_EVERY_STACK.set((options.stacks && (!options.samples() || !options.record_all)).into());
    IS_USUAL.set((Policy::of(options) == Policy::USUAL).into());
}
