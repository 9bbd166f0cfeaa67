//! Changes a block's size.

use super::allocate::{self, Heap, count_removal, fills};
use super::block::{self, Block};
use super::cache::Cache;
use super::free::Stated;
use super::policy::{DEBUG_HEAP, GUARDS, HAS_LISTS, POLICY};
use super::turns::ReallocGuard;
use super::{audit, sweep};
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, Local, Mode};
use crate::{config, sys};

/// Past so many bytes, it is quicker to give pages back than to read them.
const LONG_GAIN: usize = 64 << 10;

/// What came of trying to change a block's size with no new allocation.
enum Resize {
    /// Outside a span, the block has no record yet, and comes with a guard.
    Done(Block, Option<ReallocGuard>),
    /// The block has to be copied, to this one if it has a home.
    Moves(Block),
    OutOfMemory,
}

/// Whether a chunk is left to its allocator's own `realloc`. That leaves the old copy uncleared, where it
/// may be a root. So a chunk of up to 1 MiB moves unless it changes little, which keeps growth linear.
fn suits_its_allocator(old: usize, new: usize) -> bool {
    let kept = old.min(new);
    kept > 1024 && (kept > 1 << 20 || old.abs_diff(new) < kept / 4)
}

impl Heap<'_> {
    /// Returns 0 if there is no memory.
    ///
    /// # Safety
    /// As for [`std::alloc::GlobalAlloc::realloc`] or C's `realloc`, though most breaches are reported and
    /// survived. `size` and `align` make a layout.
    #[inline(never)]
    pub unsafe fn reallocate(
        &self,
        local: &Local,
        start: usize,
        stated: Stated,
        size: usize,
        align: usize,
    ) -> usize {
        let (stack, address) = (allocate::capture(local, size), sys::untagged(start));
        let (slot, busy) = (TABLE.spans.slot_at(address), local.enter_busy());
        let may_look = slot.exists() || !matches!(busy.before, Mode::Busy);
        // SAFETY: the block keeps its span mapped. Its record shows that it is ours, and how it is laid out.
        unsafe {
            let old = if may_look { TABLE.get(&busy, slot, address) } else { None };
            local.leave_busy(busy);
            let mut block = Block::homeless(size, align, self.language);
            let (mut had, mut is_resized, mut guard) = (stated.size, false, None);
            match &old {
                Some(old) => {
                    had = old.size();
                    block.flags = block.flags | old.flags().only(Flags::IGNORED);
                    match self.resize(local, &Block::in_slot(start, slot, old), old, stated, block)
                    {
                        Resize::Done(resized, held) => {
                            (block, is_resized, guard) = (resized, true, held)
                        }
                        Resize::Moves(to) => block = to,
                        Resize::OutOfMemory => return 0,
                    }
                }
                None if may_look && self.is_foreign(start) => {
                    return sys::malloc::reallocate(start as *mut u8, size) as usize;
                }
                None if may_look && !TABLE.has_untracked_blocks() => {
                    // The block has been freed, so there is nothing to copy, and the call fails.
                    audit::unknown_pointer(address, (stated.align != 0).then_some(stated.size));
                    return 0;
                }
                None if stated.align == 0 => had = readable_bytes(address, size),
                None => {}
            }
            let kept = if had < size { had } else { size };
            if !is_resized {
                if block.start == 0 && !self.obtain(local, &mut block, false) {
                    return 0;
                }
                block.copy_from(start, kept);
            }
            let number = allocate::record(local, &block, stack);
            drop(guard);
            // Only now may the old redzone be overwritten.
            prepare_rest(local, &block, kept, is_resized);
            if is_resized && number.is_none() {
                // The original is gone, so the call must not fail any more.
                TABLE.note_untracked_block();
                local.busy(|busy| TABLE.remove(busy, block.slot, sys::untagged(block.start)));
                return block.start;
            }
            let result = self.hand_over(local, &block, number);
            // The original goes last. So one of the two has a record at every moment, and a scan finds
            // what the block owns.
            if !is_resized && result != 0 {
                self.free(local, start, stated);
            }
            result
        }
    }

    /// # Safety
    /// `old` is live, and `record` is its own.
    #[inline(always)]
    unsafe fn resize(
        &self,
        local: &Local,
        old: &Block,
        record: &Record,
        stated: Stated,
        wanted: Block,
    ) -> Resize {
        // A check is about to answer for an older block, which should therefore get a fresh address.
        let enters_a_check = local.is_checked() && !old.flags.any(Flags::CHECKED);
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if !matches!(local.mode.get(), Mode::User) || !stated.fits(old) {
                Resize::Moves(wanted)
            } else if !old.slot.exists()
                || old.flags.any(Flags::TOKEN)
                || POLICY.any(const { DEBUG_HEAP | GUARDS | HAS_LISTS })
            {
                thread::on_side_stack_in_debug(|| {
                    self.resize_otherwise(local, *old, *record, wanted)
                })
            } else if enters_a_check || !old.has_intact_tail() {
                Resize::Moves(wanted)
            } else {
                resize_in_slot(local, old, record, wanted)
            }
        }
    }

    #[inline(never)]
    unsafe fn resize_otherwise(
        &self,
        local: &Local,
        old: Block,
        record: Record,
        wanted: Block,
    ) -> Resize {
        // SAFETY: the block is live, so its padding can be read. It has no record while it changes.
        unsafe {
            // `fail_alloc` could not undo a resize, and only `free` reports a damaged redzone. The debug
            // heap catches more where blocks move.
            let is_plain = !old.flags.any(Flags::GUARDED | Flags::INTERNAL)
                && config::options().fail_alloc.is_empty()
                && block::damage_now(&record).is_none();
            let chunk = if is_plain { old.chunk() } else { None };
            let is_suited = suits_its_allocator(old.size, wanted.size)
                || (chunk.is_none() && !POLICY.any(DEBUG_HEAP));
            if !is_plain || !is_suited {
                return Resize::Moves(wanted);
            }
            let guard = if old.slot.exists() { None } else { ReallocGuard::new() };
            if guard.is_some() {
                local.busy(|busy| {
                    TABLE
                        .remove(busy, old.slot, record.address())
                        .map(|it| count_removal(local, &it))
                });
            } else if !old.slot.exists() {
                return Resize::Moves(wanted);
            }
            let old = Block { flags: old.flags.without(Flags::CHECKED | Flags::REPORTED), ..old };
            let outcome = match chunk.map(|chunk| chunk.resize_chunk(self.inner, wanted.size)) {
                Some(None) => Resize::OutOfMemory,
                Some(Some(chunk)) if !old.flags.any(Flags::TOKEN) => Resize::Done(chunk, None),
                Some(Some(token)) => resize_beside(local, &old, &record, wanted, token),
                // It has lost its token, in a move that then failed.
                None if old.flags.any(Flags::TOKEN) => Resize::Moves(wanted),
                None => resize_in_own_memory(local, &old, &record, wanted),
            };
            match outcome {
                Resize::Done(block, _) => return Resize::Done(block, guard),
                _ if guard.is_some() => restore(local, &old, record),
                _ => {}
            }
            outcome
        }
    }
}

/// Once the token has changed nothing can fail, since it can serve as the block.
unsafe fn resize_beside(
    local: &Local,
    old: &Block,
    record: &Record,
    wanted: Block,
    token: Block,
) -> Resize {
    // SAFETY: the old block is ours and has a token, and in the mode `User` the thread has a cache.
    unsafe {
        let outcome = resize_in_own_memory(local, old, record, wanted);
        let is_done = matches!(outcome, Resize::Done(..));
        old.hold(if is_done { token.start } else { 0 });
        if is_done { outcome } else { Resize::Moves(wanted.beside(local, Cache::of(local), token)) }
    }
}

unsafe fn resize_in_own_memory(
    local: &Local,
    old: &Block,
    record: &Record,
    wanted: Block,
) -> Resize {
    // SAFETY: the caller has removed the record of a mapped block.
    unsafe {
        match old.slot.exists() {
            true if local.is_checked() && !record.flags().any(Flags::CHECKED) => {
                Resize::Moves(wanted)
            }
            true => resize_in_slot(local, old, record, wanted),
            false => old
                .resize_in_place(wanted.size)
                .map_or(Resize::Moves(wanted), |it| Resize::Done(it, None)),
        }
    }
}

/// The new record will replace the old one, so the block has one at every moment.
#[inline(always)]
unsafe fn resize_in_slot(local: &Local, old: &Block, record: &Record, wanted: Block) -> Resize {
    // SAFETY: the block is live, and in a span.
    let Some(mut resized) = (unsafe { old.resize_in_place(wanted.size) }) else {
        return Resize::Moves(wanted);
    };
    resized.flags = old.flags.without(Flags::CHECKED | Flags::REPORTED);
    let busy = local.enter_busy();
    count_removal(local, record);
    local.leave_busy(busy);
    Resize::Done(resized, None)
}

/// # Safety
/// The block is live, and only its first `kept` bytes are in use.
#[inline(always)]
unsafe fn prepare_rest(local: &Local, block: &Block, kept: usize, is_resized: bool) {
    // The pages that a mapping gains are zeroed already.
    let is_new_pages = is_resized && block.flags.any(Flags::MAPPED) && !fills(local);
    let size = if is_new_pages { block.size.min(kept + 2 * sys::page_size()) } else { block.size };
    // SAFETY: the caller's promise is passed on.
    unsafe {
        let is_regrown =
            is_resized && size > kept + LONG_GAIN && block.slot.exists() && !fills(local);
        let rest = if is_regrown { discard_rest(block, kept) } else { kept };
        Block { size, ..*block }.prepare(rest, fills(local));
    }
}

/// Reading all that a block gains would take quadratic time where it grows and shrinks by turns. Returns the
/// offset from which it has still to be cleared.
///
/// # Safety
/// As for [`prepare_rest`], and the block lies in a span.
#[cold]
unsafe fn discard_rest(block: &Block, kept: usize) -> usize {
    let (page, end) = (sys::page_size(), block.start + block.size);
    let pages = (block.start + kept).next_multiple_of(page)..end - end % page;
    // SAFETY: all these bytes are the block's, and not in use.
    unsafe {
        if pages.is_empty() || !sys::placed::discard(pages.clone()) {
            return kept;
        }
        Block { size: pages.start - block.start, ..*block }.prepare(kept, false);
    }
    pages.end - block.start
}

/// For a block of C's in our own memory whose record cannot be had: how much of it can be read.
#[cold]
fn readable_bytes(address: usize, most: usize) -> usize {
    let pages =
        (address.next_multiple_of(sys::page_size())..address + most).step_by(sys::page_size());
    { pages }.find(|&page| !sys::is_readable(page)).map_or(most, |end| end - address)
}

/// Puts back the record of a block that could not be resized.
///
/// # Safety
/// The block is still allocated, and has no record.
pub unsafe fn restore(local: &Local, block: &Block, record: Record) {
    if record.flags().any(Flags::CHECKED) {
        thread::count_allocation(record.id);
    }
    // SAFETY: the caller's promise is passed on.
    if !local.busy(|busy| unsafe { allocate::insert(local, busy, block, &record) }) {
        TABLE.note_untracked_block();
    }
    sweep::invalidate();
}
