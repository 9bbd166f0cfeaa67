//! The options that the allocation path reads.
//!
//! That path is compiled twice: once for any policy, and once for [`Policy::USUAL`] and a small
//! block, where most of its tests fold away.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::config::{self, Options};

static IS_USUAL: AtomicBool = AtomicBool::new(false);
/// This is kept out of [`Policy`], so that a program that samples stacks still has the usual
/// policy.
static TAKES_EVERY_STACK: AtomicBool = AtomicBool::new(false);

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
        Self::of(config::options())
    }

    #[inline(always)]
    pub fn is_usual() -> bool {
        IS_USUAL.load(Relaxed)
    }
}

#[inline(always)]
pub fn takes_every_stack() -> bool {
    TAKES_EVERY_STACK.load(Relaxed)
}

pub fn configure(options: &Options) {
    TAKES_EVERY_STACK.store(options.stacks && !options.samples(), Relaxed);
    IS_USUAL.store(Policy::of(options) == Policy::USUAL, Relaxed);
}
