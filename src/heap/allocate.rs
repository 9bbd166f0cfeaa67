//! Makes a block, and enters it in the table.

use std::alloc::GlobalAlloc;

use super::block::Block;
use super::cache::{self, Cache};
use super::policy::{FILLS, GUARDS, LACKS_SPANS, POLICY, SKIPS_STACKS, WRAPS};
use super::{ledger, watch};
use crate::slots::class_of;
use crate::stack::{self, StackId};
use crate::table::{Flags, MAX_SLOT, Record, TABLE};
use crate::thread::{self, AllocId, Busy, Local, Mode};
use crate::{config, sys};

/// One language's way into the heap. It is not generic, so that it is compiled once, here, and a debug
/// build can optimise this crate alone.
///
/// # Safety
/// Its methods are called inside [`enter`].
pub struct Heap<'a> {
    /// Where chunks come from.
    pub inner: &'a dyn GlobalAlloc,
    /// `FROM_C`, or none.
    pub language: Flags,
}

/// Runs a call of [`Heap`], on a side stack if the program's own may be too small for it. Unless the
/// mode is `Busy` in it, the thread has a cache.
#[inline(always)]
pub fn enter<T>(local: &Local, call: impl FnOnce() -> T) -> T {
    if local.heap.cache.get() != 0 && (local.stack.has_room() || local.stack.has_room_elsewhere()) {
        return call();
    }
    enter_slowly(local, call)
}

/// A new thread has no cache and no known stack yet, so its first call comes here.
#[cold]
#[inline(never)]
fn enter_slowly<T>(local: &Local, call: impl FnOnce() -> T) -> T {
    local.stack.look_for_room();
    // A signal handler that has interrupted the tracker cannot wait for a stack to be mapped.
    if local.mode.get() == Mode::Busy || super::turns::is_torn() {
        return cache::with(local, |_| call());
    }
    thread::on_side_stack(|| {
        cache::with(local, |it| if it.is_some() { call() } else { local.busy(|_| call()) })
    })
}

impl Heap<'_> {
    /// Returns 0 if there is no memory.
    ///
    /// # Safety
    /// `size` and `align` make a layout.
    #[inline(never)]
    pub unsafe fn allocate(&self, local: &Local, size: usize, align: usize, zeroed: bool) -> usize {
        let (stack, mut block) =
            (capture(local, size), Block::homeless(size, align, self.language));
        // SAFETY: the block is new.
        unsafe {
            if !self.obtain(local, &mut block, zeroed) {
                return 0;
            }
            block.prepare(0, !zeroed && fills(local));
            self.hand_over(local, &block, record(local, &block, stack))
        }
    }

    /// Finds a home for a block. If it is to be `zeroed`, [`Block::prepare`] has to follow.
    #[inline(always)]
    pub(super) unsafe fn obtain(&self, local: &Local, block: &mut Block, zeroed: bool) -> bool {
        let flags = block.flags;
        if matches!(local.mode.get(), Mode::User)
            && !POLICY.any(const { LACKS_SPANS | WRAPS | GUARDS })
        {
            block.flags = flags | POLICY.slot_flags();
            // SAFETY: in this mode the thread has a cache.
            if block.place(local, unsafe { Cache::of(local) }) {
                return true;
            }
        }
        // SAFETY: the caller's promise is passed on.
        *block = unsafe {
            self.obtain_otherwise(local, Block::homeless(block.size, block.align, flags), zeroed)
        };
        block.start != 0
    }

    #[inline(never)]
    unsafe fn obtain_otherwise(&self, local: &Local, wanted: Block, zeroed: bool) -> Block {
        let (mut block, mode) = (wanted, local.mode.get());
        if matches!(mode, Mode::User) && POLICY.any(GUARDS) && is_guarded(local, &mut block) {
            return block;
        }
        // SAFETY: in the mode `User` the thread has a cache.
        let cache = (matches!(mode, Mode::User) && !POLICY.any(LACKS_SPANS))
            .then(|| unsafe { Cache::of(local) });
        let is_wrapped = POLICY.any(WRAPS) && !block.flags.any(Flags::FROM_C);
        if let (Some(cache), false) = (cache, is_wrapped) {
            block.flags = wanted.flags | POLICY.slot_flags();
            if block.place(local, cache) {
                return block;
            }
        }
        block.flags = wanted.flags | Flags::INTERNAL.when(matches!(mode, Mode::Internal));
        match (block.take_chunk(self.inner, zeroed), cache) {
            (true, Some(cache)) if is_wrapped && prefers_slot(local, cache, &wanted) => {
                // SAFETY: the chunk is new.
                unsafe { wanted.beside(local, cache, block) }
            }
            _ => block,
        }
    }

    /// Returns what the program gets for a block: the block, a copy of it, or 0.
    ///
    /// # Safety
    /// The block is new, and `number` is what [`record`] gave for it. Only the result is used afterwards.
    #[inline(always)]
    pub(super) unsafe fn hand_over(
        &self,
        local: &Local,
        block: &Block,
        number: Option<u64>,
    ) -> usize {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match number {
                Some(number) if watch::may_concern(number) => {
                    self.hand_over_watched(local, *block, number)
                }
                Some(_) => block.start,
                None => self.leave_untracked(local, *block),
            }
        }
    }

    #[cold]
    unsafe fn hand_over_watched(&self, local: &Local, block: Block, number: u64) -> usize {
        let (address, options) = (sys::untagged(block.start), config::options());
        // SAFETY: the block is ours, and if it fails the program never sees it.
        unsafe {
            let Some(record) = local.busy(|busy| TABLE.get(busy, block.slot, address)) else {
                return block.start;
            };
            watch::break_if_chosen(&record, number, options);
            if !watch::is_listed(&options.fail_alloc, &record, number) {
                return block.start;
            }
            local.busy(|busy| {
                TABLE.remove(busy, block.slot, address).map(|it| count_removal(local, &it))
            });
            block.release(local, self.inner);
        }
        0
    }

    /// `free` can release a block with no record only if it is a plain chunk. So any other block is
    /// replaced by one.
    #[cold]
    unsafe fn leave_untracked(&self, local: &Local, block: Block) -> usize {
        TABLE.note_untracked_block();
        if !block.slot.exists() && !block.flags.any(Flags::MAPPED | Flags::INTERNAL) {
            return block.start;
        }
        let mut plain = Block::homeless(block.size, block.align, self.language);
        // SAFETY: both blocks are ours, distinct, and of this size.
        unsafe {
            if plain.take_chunk(self.inner, false) {
                plain.copy_from(block.start, block.size);
            }
            block.release(local, self.inner);
        }
        plain.start
    }
}

/// Our own blocks are not filled: some are only a trial of whether there is memory.
#[inline(always)]
pub fn fills(local: &Local) -> bool {
    POLICY.any(FILLS) && local.mode.get() != Mode::Internal
}

fn prefers_slot(local: &Local, cache: &Cache, wanted: &Block) -> bool {
    let size = Block { flags: Flags::TOKEN, ..*wanted }.padded_size();
    cache.prefers_slot(local, class_of(if size != 0 && size < MAX_SLOT { size } else { MAX_SLOT }))
}

/// Gives the block a guard page, if it is its turn.
#[cold]
fn is_guarded(local: &Local, block: &mut Block) -> bool {
    let turn = local.heap.unguarded_run.get();
    local.heap.unguarded_run.set((turn + 1) % config::options().guard_pages);
    if turn != 0 || block.align > sys::page_size() || !Record::can_hold(0, block.size) {
        return false;
    }
    let is_guarded = block.guard();
    if !is_guarded {
        super::home::notice_unguarded();
    }
    is_guarded
}

/// The stack for a new block, if it is to have one. It comes first since it only reads: on some CPUs a
/// load has to wait until the addresses of all earlier stores are known.
#[inline(always)]
pub fn capture(local: &Local, size: usize) -> StackId {
    let (busy, mut stack) = (local.enter_busy(), StackId::NONE);
    if matches!(busy.before, Mode::User) {
        local.register();
        if !POLICY.any(SKIPS_STACKS) || local.wants_stack(config::options(), size) {
            stack = stack::capture(&busy, &local.stack, POLICY.context_size());
        }
    }
    local.leave_busy(busy);
    stack
}

/// Enters a block in the table. Returns its number, which is 0 for our own.
///
/// # Safety
/// The block stays allocated until its record is removed.
#[inline(always)]
pub unsafe fn record(local: &Local, block: &Block, stack: StackId) -> Option<u64> {
    let busy = local.enter_busy();
    let (mut flags, mut id, mut number) = (block.flags, AllocId::NONE, 0);
    let has_id = match busy.before {
        Mode::User => {
            (id, number) = local.next_id(&busy);
            flags = flags
                | Flags::CHECKED.when(local.is_checked())
                | Flags::IGNORED.when(local.heap.is_ignoring.get());
            number != 0
        }
        Mode::Internal => {
            local.start.saw_internal.set(true);
            true
        }
        // A signal handler has interrupted us, perhaps under the shard's lock.
        Mode::Busy => false,
    };
    let address = sys::untagged(block.start);
    let record = Record::pack(address, block.size, block.align, flags, stack, id);
    // SAFETY: the caller's promise is passed on.
    let is_recorded = has_id && unsafe { insert(local, &busy, block, &record) };
    local.leave_busy(busy);
    if is_recorded { Some(number) } else { None }
}

/// # Safety
/// As for [`record`].
#[inline(always)]
pub unsafe fn insert(local: &Local, busy: &Busy, block: &Block, record: &Record) -> bool {
    // SAFETY: the caller's promise is passed on, and a cache that is there can be used.
    unsafe {
        let can_hold =
            block.slot.exists() || Record::can_hold(sys::untagged(block.start), block.size);
        let is_inserted = can_hold && TABLE.insert(busy, block.slot, record);
        if is_inserted && !block.flags.any(Flags::INTERNAL) && local.heap.cache.get() != 0 {
            Cache::of(local).counter.add(block.size);
            if thread::is_any_watched() {
                ledger::enter(local, record, 1);
            }
        }
        is_inserted
    }
}

/// Counts a block whose record has gone. Returns how many of the program's this thread has now freed, or 0.
#[inline(always)]
pub fn count_removal(local: &Local, record: &Record) -> u64 {
    if record.flags().any(Flags::CHECKED) {
        thread::count_free(record.id);
    }
    if record.flags().any(Flags::INTERNAL) || local.heap.cache.get() == 0 {
        return 0;
    }
    if thread::is_any_watched() {
        ledger::enter(local, record, -1);
    }
    // SAFETY: it is there.
    unsafe { Cache::of(local) }.counter.subtract(record.size())
}
