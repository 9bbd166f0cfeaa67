//! The allocation path: pads, numbers and records each block on its way from the inner allocator.
//!
//! Nothing here may panic, park, or allocate from the global allocator while it holds a lock.
//!
//! Frames have to stay small, since a coroutine's stack may be a few kibibytes. A debug build gives
//! every inlined variable a slot of its own, so there the larger steps are not forced inline.

mod audit;
mod block;
mod errors;
mod free;
mod fresh;
mod fresh_block;
mod lock_all;
pub mod malloc;
mod paged;
mod policy;
mod quarantine;
mod realloc;
mod recent;
pub mod sampled;
mod scrub;
mod sweep;
mod usual;
mod watch;

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;

pub use audit::{check_all, check_freed_under, fault_error, is_guard_page};
use block::Block;
pub use errors::{ErrorKind, HeapError, Sink};
pub use fresh::leave_a_gap;
pub use lock_all::{AllLocked, LockError, is_torn, lock_all, lock_all_for_fork};
use policy::Policy;
pub use sweep::{keep_id_ranges, sweep_step};

use crate::base::RawLock;
use crate::config::{self, Options};
use crate::stack::{self, StackId};
use crate::sys;
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, AllocId, Local, Mode};

/// Up to this size `realloc` always moves a block, so that the old copy can be cleared.
const ALWAYS_MOVED: usize = 1024;

fn locks() -> impl Iterator<Item = &'static RawLock> {
    let quarantines = quarantine::all().map(RawLock::of);
    [RawLock::of(&sweep::SWEEP)].into_iter().chain(quarantines).chain(fresh::locks())
}

/// Called once, before the first allocation.
pub fn configure(options: &Options, is_wrapping: bool, sink: &'static Sink) {
    errors::set_sink(sink);
    block::configure(options, is_wrapping || sys::MALLOC_POINTS_AT_BLOCKS);
    fresh_block::configure(
        is_wrapping,
        options.enabled && options.detect_leaks && options.record_all,
    );
    policy::configure(options);
}

/// The thread that is calling the allocator, and how its blocks are to be treated.
#[derive(Clone, Copy)]
struct Call<'a> {
    local: &'a Local,
    /// The thread's mode when the call began.
    mode: Mode,
    wants_fresh: bool,
    policy: &'a Policy,
}

/// The inner allocator, with tracking. It is not generic, so that it is compiled once, here, and
/// a debug build can optimise this crate alone.
#[derive(Clone, Copy)]
pub struct Heap<'a>(pub &'a dyn GlobalAlloc);

impl Heap<'_> {
    #[inline(never)]
    pub fn allocate_any(self, local: &Local, layout: Layout, zeroed: bool) -> *mut u8 {
        let policy = Policy::current();
        let call = Call::new(local, &policy, layout.size());
        let Some(block) = self.obtain(call, layout, Flags::NONE, zeroed) else {
            return null_mut();
        };
        // SAFETY: the block is new.
        unsafe {
            if !zeroed {
                block.prepare(0, call.fills());
            }
            self.hand_over(call, block, call.record(block))
        }
    }

    #[cfg_attr(debug_assertions, inline)]
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn obtain(self, call: Call<'_>, layout: Layout, flags: Flags, zeroed: bool) -> Option<Block> {
        let Call { local, mode, wants_fresh, policy } = call;
        if policy.guard_pages != 0 && matches!(mode, Mode::User) {
            if let Some(block) = paged::obtain(local, policy.guard_pages, layout, flags) {
                return Some(block);
            }
        }
        if wants_fresh {
            return Block::obtain_fresh(self.0, layout, flags, zeroed, policy);
        }
        // Our own work must not depend on the limits of an allocator that the user has wrapped.
        let (inner, flags): (&dyn GlobalAlloc, _) = match mode {
            Mode::Internal => (&System, flags | Flags::INTERNAL),
            _ => (self.0, flags),
        };
        Block::obtain(inner, layout, flags, zeroed, policy)
            .inspect(|block| fresh_block::avoid_if_low(local, block.address()))
    }

    /// Returns what the program gets for a block: the block, a copy of it, or null.
    ///
    /// # Safety
    /// The block is new, and `recorded` is what [`Call::record`] gave for it. Only the result is used
    /// afterwards.
    #[inline(always)]
    unsafe fn hand_over(
        self,
        call: Call<'_>,
        block: Block,
        recorded: Option<(Record, u64)>,
    ) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match recorded {
                Some((record, number)) if watch::may_concern(number, call.policy) => {
                    self.track_watched(block.start, record, number)
                }
                Some(_) => block.start,
                None => self.leave_untracked(block.start, block.layout, block.flags),
            }
        }
    }

    /// # Safety
    /// As for [`Self::hand_over`]. `record` is the block's.
    #[cold]
    unsafe fn track_watched(self, start: *mut u8, record: Record, number: u64) -> *mut u8 {
        let (block, options) = (Block::of(start, &record), config::options());
        watch::break_if_chosen(&record, number, options);
        if !watch::is_listed(&options.fail_alloc, &record, number) {
            return block.start;
        }
        remove(thread::local(), block.start);
        // SAFETY: the block is ours, and the program never sees it.
        unsafe {
            block.clear();
            block.release(self.0);
        }
        null_mut()
    }

    /// `free` can release a block with no record only if it has the usual padding. So any other
    /// block is replaced by such a one.
    ///
    /// # Safety
    /// As for [`Self::hand_over`].
    #[cold]
    unsafe fn leave_untracked(self, start: *mut u8, layout: Layout, flags: Flags) -> *mut u8 {
        TABLE.note_untracked_block();
        if !flags.any(Flags::FRESH | Flags::PAGED | Flags::INTERNAL) {
            return start;
        }
        let plain = Block::obtain(self.0, layout, Flags::NONE, false, &Policy::current());
        // SAFETY: both blocks are ours, distinct, and of this size.
        unsafe {
            plain.inspect(|plain| plain.copy_from(start, layout.size()));
            Block { start, layout, flags }.release(self.0);
        }
        plain.map_or(null_mut(), |plain| plain.start)
    }
}

impl<'a> Call<'a> {
    #[inline(always)]
    fn new(local: &'a Local, policy: &'a Policy, size: usize) -> Self {
        let mode = local.mode.get();
        let wants_fresh = matches!(mode, Mode::User)
            && (fresh_block::is_wanted(local) || fresh_block::is_free_of_cost(size));
        Self { local, mode, wants_fresh, policy }
    }

    /// Our own blocks are not filled: some are only a trial of whether there is memory.
    #[inline(always)]
    fn fills(self) -> bool {
        self.policy.fill && self.mode != Mode::Internal
    }

    /// Enters a new block in the table. Returns its record and its number, which is 0 for our own.
    ///
    /// # Safety
    /// The block stays allocated until its record is removed.
    #[inline(always)]
    unsafe fn record(self, block: Block) -> Option<(Record, u64)> {
        self.local.mode.set(Mode::Busy);
        let described = self.describe(block);
        let recorded = match described {
            // SAFETY: the caller's promise is passed on.
            Some((record, _)) if unsafe { insert(self.local, record) } => described,
            _ => None,
        };
        self.local.mode.set(self.mode);
        recorded
    }

    #[inline(always)]
    fn describe(self, block: Block) -> Option<(Record, u64)> {
        let Self { local, mode, policy, .. } = self;
        let (flags, stack, (id, number)) = match mode {
            Mode::User => {
                let (id, number @ 1..) = local.next_id() else { return None };
                let size = block.layout.size();
                let wants_stack = policy::takes_every_stack()
                    || local.sampler.wants_stack(config::options(), size, number);
                let stack = match wants_stack {
                    true => stack::capture(&local.stack, policy.context_size),
                    false => StackId::NONE,
                };
                (
                    block.flags
                        | Flags::CHECKED.when(local.is_checked())
                        | Flags::IGNORED.when(local.heap.is_ignoring.get()),
                    stack,
                    (id, number),
                )
            }
            Mode::Internal => {
                local.start.saw_internal.set(true);
                (
                    Flags::INTERNAL | block.flags.only(Flags::FRESH),
                    StackId::NONE,
                    (AllocId::NONE, 0),
                )
            }
            // A signal handler has interrupted us, perhaps under the shard's lock.
            Mode::Busy => return None,
        };
        Some((Record::new(block.address(), block.layout, flags, stack, id)?, number))
    }
}

/// # Safety
/// The block stays allocated until its record is removed.
#[cfg_attr(debug_assertions, inline)]
#[cfg_attr(not(debug_assertions), inline(always))]
unsafe fn insert(local: &Local, record: Record) -> bool {
    invariant!(local.mode.get() == Mode::Busy, "a record is added outside the mode Busy");
    // SAFETY: the caller's promise is passed on.
    let inserted = unsafe { TABLE.insert(record) };
    if inserted && !record.flags().any(Flags::INTERNAL) {
        local.bytes.add(record.size());
    }
    inserted
}

#[cfg_attr(debug_assertions, inline)]
#[cfg_attr(not(debug_assertions), inline(always))]
fn remove(local: &Local, start: *mut u8) -> Option<Record> {
    let mode = local.mode.get();
    local.mode.set(Mode::Busy);
    let record = TABLE.remove(sys::untagged(start.addr()));
    if let Some(record) = &record {
        count_removal(local, record);
    }
    local.mode.set(mode);
    record
}

#[inline]
fn count_removal(local: &Local, record: &Record) {
    if !record.flags().any(Flags::INTERNAL) {
        local.bytes.subtract(record.size());
    }
    if record.flags().any(Flags::CHECKED) {
        thread::count_free(record.id);
    }
}
