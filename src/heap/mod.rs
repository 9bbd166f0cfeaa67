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
mod paged;
mod policy;
mod quarantine;
mod realloc;
mod recent;
mod scrub;
mod watch;

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::null_mut;

#[allow(unused_imports, reason = "the portable layer catches no faults")]
pub use audit::{
    REMEMBERED_PARTS, check_all, check_freed_under, end_on_fault, explain_fault, visit_remembered,
};
use block::Block;
pub use errors::{HeapError, Misuse, conclude as conclude_errors, forget as forget_errors};
pub use fresh::leave_a_gap;
use policy::Policy;

use crate::lock::RawLock;
use crate::options::{self, Options};
use crate::stack::{self, StackId};
use crate::sys;
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, Local, Mode, Stamp};

/// Up to this size `realloc` always moves a block, so that the old copy can be cleared.
const ALWAYS_MOVED: usize = 1024;

pub fn locks() -> impl Iterator<Item = &'static RawLock> {
    let quarantines = [&quarantine::QUARANTINE, &quarantine::PAGED_QUARANTINE].map(RawLock::of);
    quarantines.into_iter().chain([RawLock::of(&errors::PRINTED)]).chain(fresh::locks())
}

/// Called once, before the first allocation.
pub fn configure(options: &Options, is_wrapping: bool) {
    block::configure(options, is_wrapping || sys::MALLOC_POINTS_AT_BLOCKS);
    if options.enabled && options.detect_leaks {
        fresh_block::configure(is_wrapping);
    }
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
    pub fn allocate(self, local: &Local, layout: Layout) -> *mut u8 {
        match Call::usual(local, layout) {
            Some(call) => self.allocate_for(call, layout, false),
            None => self.allocate_any(local, layout, false),
        }
    }

    #[inline(never)]
    pub fn allocate_any(self, local: &Local, layout: Layout, zeroed: bool) -> *mut u8 {
        self.allocate_for(Call::new(local, &Policy::current(), layout.size()), layout, zeroed)
    }

    #[cfg_attr(debug_assertions, inline)]
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn allocate_for(self, call: Call<'_>, layout: Layout, zeroed: bool) -> *mut u8 {
        let Some(block) = self.obtain(call, layout, Flags::NONE, zeroed) else {
            return null_mut();
        };
        if !zeroed {
            // SAFETY: the block is new.
            unsafe { block.prepare(0, call.fills()) };
        }
        self.track(call, block)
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
        match Block::obtain(self.0, layout, flags, zeroed, policy) {
            Some(block) => {
                fresh_block::avoid_if_low(local, block);
                Some(block)
            }
            None if mode == Mode::Internal => self.obtain_stubbornly(layout, flags, zeroed),
            None => None,
        }
    }

    /// Our reports cannot survive a failed allocation, and an allocator under test fails at random.
    #[cold]
    fn obtain_stubbornly(self, layout: Layout, flags: Flags, zeroed: bool) -> Option<Block> {
        (0..100).find_map(|_| Block::obtain(self.0, layout, flags, zeroed, &Policy::current()))
    }

    /// Records a new block, and returns it, a copy of it, or null.
    #[inline(always)]
    fn track(self, call: Call<'_>, block: Block) -> *mut u8 {
        match call.record(block) {
            Some((record, number)) if watch::may_concern(number, call.policy) => {
                self.track_watched(block.start, record, number)
            }
            Some(_) => block.start,
            None => self.leave_untracked(block.start, block.layout, block.flags),
        }
    }

    #[cold]
    fn track_watched(self, start: *mut u8, record: Record, number: u64) -> *mut u8 {
        let (block, options) = (Block::of(start, &record), options::get());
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

    /// A block with no record must have the usual padding, which `free` can undo from its layout.
    #[cold]
    fn leave_untracked(self, start: *mut u8, layout: Layout, flags: Flags) -> *mut u8 {
        let block = Block { start, layout, flags };
        TABLE.note_gap();
        if !block.flags.any(Flags::FRESH | Flags::PAGED) {
            return block.start;
        }
        let plain = Block::obtain(self.0, block.layout, Flags::NONE, false, &Policy::current());
        // SAFETY: both blocks are ours, distinct, and of this size.
        unsafe {
            plain.inspect(|plain| {
                plain.start.copy_from_nonoverlapping(block.start, block.layout.size())
            });
            block.release(self.0);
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

    /// Most calls are like this one, of which the compiler knows nearly everything.
    #[inline(always)]
    fn usual(local: &'a Local, layout: Layout) -> Option<Self> {
        let is_small = layout.size() <= ALWAYS_MOVED && layout.align() <= 16;
        let is_users = matches!(local.mode.get(), Mode::User);
        if is_small && is_users && Policy::is_usual() && !fresh_block::is_wanted(local) {
            return Some(Self {
                local,
                mode: Mode::User,
                wants_fresh: false,
                policy: &Policy::USUAL,
            });
        }
        None
    }

    /// Our own blocks are not filled: some are only a trial of whether there is memory.
    #[inline(always)]
    fn fills(self) -> bool {
        self.policy.fill && self.mode != Mode::Internal
    }

    /// Enters a new block in the table. Returns its record and its number, which is 0 for our own.
    #[inline(always)]
    fn record(self, block: Block) -> Option<(Record, u64)> {
        self.local.mode.set(Mode::Busy);
        let described = self.describe(block);
        let recorded = match described {
            Some((record, _)) if insert(self.local, record) => described,
            _ => None,
        };
        self.local.mode.set(self.mode);
        recorded
    }

    #[inline(always)]
    fn describe(self, block: Block) -> Option<(Record, u64)> {
        let Self { local, mode, policy, .. } = self;
        let (flags, stack, (stamp, number)) = match mode {
            Mode::User => {
                let (stamp, number) = local.stamp()?;
                let size = block.layout.size();
                let wants_stack = policy::takes_every_stack()
                    || local.sampler.wants_stack(options::get(), size, number);
                let stack = match wants_stack {
                    true => stack::capture(local, policy.context_size),
                    false => StackId::NONE,
                };
                (
                    block.flags | local.flags.get().only(Flags::CHECKED | Flags::IGNORED),
                    stack,
                    (stamp, number),
                )
            }
            Mode::Internal => {
                local.saw_internal.set(true);
                (Flags::INTERNAL, StackId::NONE, (Stamp::NONE, 0))
            }
            // A signal handler has interrupted us, perhaps under the shard's lock.
            Mode::Busy => return None,
        };
        Some((Record::new(block.address(), block.layout, flags, stack, stamp)?, number))
    }
}

/// The mode is `Busy`.
#[cfg_attr(debug_assertions, inline)]
#[cfg_attr(not(debug_assertions), inline(always))]
fn insert(local: &Local, record: Record) -> bool {
    let inserted = TABLE.insert(record).is_ok();
    if inserted && !record.flags().any(Flags::INTERNAL) {
        local.balance.add(record.size());
    }
    inserted
}

#[cfg_attr(debug_assertions, inline)]
#[cfg_attr(not(debug_assertions), inline(always))]
fn remove(local: &Local, start: *mut u8) -> Option<Record> {
    let mode = local.mode.get();
    local.mode.set(Mode::Busy);
    let record = TABLE.remove(sys::untagged(start.addr()));
    local.mode.set(mode);
    if let Some(record) = record {
        if !record.flags().any(Flags::INTERNAL) {
            local.balance.subtract(record.size());
        }
        if record.flags().any(Flags::CHECKED) {
            thread::count_free(record.stamp);
        }
    }
    record
}
