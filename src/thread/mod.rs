//! Each thread's own state: its mode, its stacks, its name, its allocation numbers and its check.

mod ending;
mod id_ranges;
mod identity;
mod label;
mod lifecycle;
mod local;
mod mode;
mod numbering;
mod registry;
mod sampler;
mod side_stack;
mod stack_state;

use std::ops::Range;
use std::sync::OnceLock;

pub use ending::wait_for_ending_threads;
pub use id_ranges::{
    AllocId, CheckId, ID_RANGES, IdRangesCopy, MAX_WATCHES, Origin, advance_epoch, check_threads,
    count_allocation, count_free, disown_earlier_blocks, first_own_epoch, has_heap_errors,
    is_any_watched, watches_of,
};
pub use label::{ThreadLabel, is_known_name};
pub use lifecycle::{end_thread, spawn_helper};
pub use local::{Local, MayAllocate, internally, local};
pub use mode::{Busy, Mode};
pub use registry::{
    ThreadEntry, forget_other_threads, has_had_others, has_user_threads, is_running, known_threads,
    running_threads,
};
pub use side_stack::{on_new_stack, on_side_stack, on_side_stack_in_debug, with_room};
pub use stack_state::StackState;

use crate::base::RawLock;
use crate::sys::{HoldBlock, Position};

/// What this layer needs from later ones. Each is called in the mode `Busy`, on a side stack.
pub struct Hooks {
    /// The stack pointer of the first frame of the current thread, which has left its stack at this
    /// position.
    pub outermost_frame: unsafe fn(Position, Range<usize>) -> Option<usize>,
    /// It is for reading the thread's name, which std keeps in a block.
    pub hold_block: HoldBlock,
    /// It is called now and then from an allocation, and at the first one after a fork.
    pub before_new_ids: fn(),
    /// Takes one step towards freeing the id ranges that no block refers to.
    pub sweep: fn(&Busy),
}

static HOOKS: OnceLock<&Hooks> = OnceLock::new();

pub fn install_hooks(hooks: &'static Hooks) {
    let _ = HOOKS.set(hooks);
}

pub fn locks() -> impl Iterator<Item = &'static RawLock> {
    [RawLock::of(&ID_RANGES), RawLock::of(&registry::THREADS), RawLock::of(&label::NAMES)]
        .into_iter()
}
