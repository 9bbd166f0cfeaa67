//! Changes a block's size.

use std::alloc::Layout;
use std::ptr::null_mut;

use super::block::{self, Block};
use super::lock_all::ReallocGuard;
use super::sweep;
use super::{ALWAYS_MOVED, Call, Heap, Policy, audit, fresh, fresh_block, insert, remove, scrub};
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, Local, Mode};
use crate::{config, sys};

/// Where an allocator's free memory is a root, a block of up to this size moves if its size changes by
/// a quarter, so that the old copy can be cleared. That keeps growth linear.
const OFTEN_MOVED: usize = 1 << 20;

/// Whether a block, of which so many bytes are `kept`, can be left to its allocator's own `realloc`.
fn may_stay(old: &Record, kept: usize, new_size: usize) -> bool {
    let is_small_step = old.size().abs_diff(new_size) < kept / 4;
    let leaves_no_root = sys::KNOWS_FREE_CHUNKS && !fresh_block::holds_tokens();
    // What a recycled block gains has to be cleared each time, and what a fresh one gains does not.
    let is_better_fresh = fresh_block::is_free_of_cost(kept);
    (old.flags().any(Flags::FRESH) && fresh::is_large(kept) && !fresh_block::holds_tokens())
        || kept > OFTEN_MOVED
        || is_small_step
        || (leaves_no_root && !is_better_fresh && !old.flags().any(Flags::FRESH))
}

/// What came of leaving a block to its allocator's own `realloc`.
enum Resize {
    /// The block has no record yet.
    Done(Block, ReallocGuard),
    OutOfMemory,
    HasToMove,
}

impl Heap<'_> {
    /// # Safety
    /// As for [`std::alloc::GlobalAlloc::realloc`], though most breaches are reported and survived.
    #[inline(never)]
    pub unsafe fn reallocate(
        self,
        local: &Local,
        start: *mut u8,
        layout: Layout,
        new_size: usize,
    ) -> *mut u8 {
        let Ok(new_layout) = Layout::from_size_align(new_size, layout.align()) else {
            return null_mut();
        };
        let policy = Policy::current();
        let call = Call::new(local, &policy, new_size);
        let address = sys::untagged(start.addr());
        let mut kept = if layout.size() < new_size { layout.size() } else { new_size };
        let (mut flags, mut resize) = (Flags::NONE, Resize::HasToMove);
        if call.mode == Mode::Busy {
            TABLE.note_untracked_block();
        } else if let Some(old) = local.busy(|| TABLE.get(address)) {
            flags = old.flags().only(Flags::IGNORED);
            if kept > old.size() {
                kept = old.size();
            }
            if kept > ALWAYS_MOVED
                && may_stay(&old, kept, new_size)
                && old.has_layout(layout)
                && call.mode == Mode::User
                && !old.flags().any(Flags::INTERNAL)
                && !enters_a_check(call, &old)
            {
                // SAFETY: the record shows that the block is ours.
                let work = || unsafe { self.resize(call, start, old, new_layout) };
                resize = thread::on_side_stack_in_debug(work);
            }
        } else if !TABLE.has_untracked_blocks() {
            // The block has been freed, so there is nothing to copy, and the call fails.
            audit::unknown_pointer(address, layout);
            return null_mut();
        }

        let (block, guard) = match resize {
            Resize::Done(block, guard) => (block, Some(guard)),
            Resize::OutOfMemory => return null_mut(),
            // SAFETY: the block is the caller's, and both it and the new layout have `kept` bytes.
            Resize::HasToMove => match unsafe { self.copy(call, start, kept, new_layout, flags) } {
                Some(copy) => (copy, None),
                None => return null_mut(),
            },
        };
        let is_copy = guard.is_none();
        // SAFETY: the block is new, and the old one is the caller's to give up.
        unsafe {
            // Both ways come to this one capture, so that one call in the program has one stack.
            let result = self.track_reallocated(call, block, guard);
            // The original goes last. So one of the two has a record at every moment, and a scan
            // finds what the block owns.
            if is_copy && !result.is_null() {
                self.free(local, start, layout);
            }
            result
        }
    }

    /// A new block that begins with the `kept` bytes at `start`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn copy(
        self,
        call: Call<'_>,
        start: *mut u8,
        kept: usize,
        layout: Layout,
        flags: Flags,
    ) -> Option<Block> {
        let copy = self.obtain(call, layout, flags, false)?;
        // SAFETY: the blocks are distinct, and at least `kept` bytes long.
        unsafe {
            copy.copy_from(start, kept);
            copy.prepare(kept, call.fills());
        }
        Some(copy)
    }

    /// # Safety
    /// The block is new, and only the result is used afterwards. One that was resized comes with its
    /// guard.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn track_reallocated(
        self,
        call: Call<'_>,
        block: Block,
        guard: Option<ReallocGuard>,
    ) -> *mut u8 {
        let is_resized = guard.is_some();
        // SAFETY: the caller's promise is passed on.
        let recorded = unsafe { call.record(block) };
        if recorded.is_none() && is_resized {
            // The original is gone, so the call must not fail any more.
            TABLE.note_untracked_block();
            return block.start;
        }
        drop(guard);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.hand_over(call, block, recorded) }
    }

    /// Uses the `realloc` of the block's own allocator.
    #[inline(never)]
    unsafe fn resize(self, call: Call<'_>, start: *mut u8, old: Record, layout: Layout) -> Resize {
        let (local, options) = (call.local, config::options());
        let block = Block {
            start,
            layout: old.layout(),
            flags: old.flags().only(Flags::IGNORED | Flags::FRESH),
        };
        // `fail_alloc` could not undo a resize, and only `free` reports a damaged redzone.
        let is_plain =
            !old.flags().any(Flags::PAGED | Flags::FROM_C) && options.fail_alloc.is_empty();
        // SAFETY: the block is live, so its redzones can be read.
        if !is_plain || unsafe { block::damage_now(&old) }.is_some() {
            return Resize::HasToMove;
        }
        let Some(guard) = ReallocGuard::new().filter(|_| remove(local, start).is_some()) else {
            return Resize::HasToMove;
        };
        // SAFETY: the block is ours, and is not paged.
        let Some(resized) = (unsafe { block.resize(self.0, layout, call.policy) }) else {
            // SAFETY: a resize that fails leaves the block as it was.
            unsafe { restore(local, old) };
            // Our own blocks go on to a move, which is tried many times.
            return if call.mode == Mode::User { Resize::OutOfMemory } else { Resize::HasToMove };
        };
        if layout.size() > old.size() {
            // SAFETY: these bytes are the new end of the block.
            unsafe { resized.prepare(old.size(), call.fills()) };
        }
        Resize::Done(resized, guard)
    }
}

/// Puts back the record of a block that could not be resized.
///
/// # Safety
/// The block is still allocated, and has no record.
pub unsafe fn restore(local: &Local, old: Record) {
    if old.flags().any(Flags::CHECKED) {
        thread::count_allocation(old.id);
    }
    // SAFETY: the caller's promise is passed on.
    if !local.busy(|| unsafe { insert(local, old) }) {
        TABLE.note_untracked_block();
    }
    sweep::invalidate();
}

/// A check is about to answer for an older block, which should therefore move to a fresh address. A
/// wrapped allocator would notice that, and a huge block would take its memory twice.
fn enters_a_check(call: Call<'_>, old: &Record) -> bool {
    call.wants_fresh
        && call.local.is_checked()
        && !old.flags().any(Flags::CHECKED | Flags::FRESH)
        && !fresh_block::holds_tokens()
        && old.size() < scrub::HUGE
}
