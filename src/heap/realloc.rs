//! Changes a block's size.

use std::alloc::Layout;
use std::ptr::null_mut;

use super::block::{self, Block};
use super::lock_all::ReallocGuard;
use super::sweep;
use super::{
    ALWAYS_MOVED, Call, Heap, Policy, audit, fresh, fresh_block, insert, remove, scrub, watch,
};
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
        let mut flags = Flags::NONE;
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
                && !enters_a_check(call, &old)
            {
                // SAFETY: the record shows that the block is ours.
                let resize = || unsafe { self.resize(call, start, old, new_layout) };
                if let Some(resized) = thread::on_side_stack_in_debug(resize) {
                    return resized;
                }
            }
        } else if !TABLE.has_untracked_blocks() {
            // The block has been freed, so there is nothing to copy, and the call fails.
            audit::unknown_pointer(address, layout);
            return null_mut();
        }

        // SAFETY: the block is the caller's, and both it and the new layout have `kept` bytes.
        unsafe {
            let moved = self.copy(call, start, kept, new_layout, flags);
            if !moved.is_null() {
                self.free(local, start, layout);
            }
            moved
        }
    }

    /// Allocates and records a copy of the `kept` bytes at `start`. So one of the two copies has a
    /// record at every moment, and a scan finds what the block owns.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn copy(
        self,
        call: Call<'_>,
        start: *mut u8,
        kept: usize,
        layout: Layout,
        flags: Flags,
    ) -> *mut u8 {
        let Some(copy) = self.obtain(call, layout, flags, false) else { return null_mut() };
        // SAFETY: the blocks are distinct, and at least `kept` bytes long.
        unsafe {
            copy.copy_from(start, kept);
            copy.prepare(kept, call.fills());
            self.track(call, copy)
        }
    }

    /// Uses the `realloc` of the block's own allocator. `None` if the block has to move instead.
    #[inline(never)]
    unsafe fn resize(
        self,
        call: Call<'_>,
        start: *mut u8,
        old: Record,
        layout: Layout,
    ) -> Option<*mut u8> {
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
            return None;
        }
        let guard = ReallocGuard::new()?;
        remove(local, start)?;
        // SAFETY: the block is ours, and is not paged.
        let Some(resized) = (unsafe { block.resize(self.0, layout, call.policy) }) else {
            // SAFETY: a resize that fails leaves the block as it was.
            unsafe { restore(local, old) };
            // Our own blocks go on to a move, which is tried many times.
            return (call.mode == Mode::User).then(null_mut);
        };
        if layout.size() > old.size() {
            // SAFETY: these bytes are the new end of the block.
            unsafe { resized.prepare(old.size(), call.fills()) };
        }
        // SAFETY: the block goes to the program, which frees it through us.
        match unsafe { call.record(resized) } {
            Some((record, number)) => {
                drop(guard);
                if watch::may_concern(number, call.policy) {
                    watch::break_if_chosen(&record, number, options);
                }
            }
            None => TABLE.note_untracked_block(),
        }
        Some(resized.start)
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
