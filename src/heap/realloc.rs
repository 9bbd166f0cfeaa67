//! Changes a block's size.

use std::alloc::Layout;
use std::ptr::null_mut;

use super::block::{self, Block};
use super::{ALWAYS_MOVED, Call, Heap, Policy, audit, insert, remove, scrub, watch};
use crate::freeze::InFlight;
use crate::options;
use crate::sys;
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, Local, Mode};

/// Up to this size a block moves if its size changes by a quarter, which keeps growth linear.
const OFTEN_MOVED: usize = 1 << 20;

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
        let call = Call::new(local, &policy);
        let address = sys::untagged(start.addr());
        let mut kept = if layout.size() < new_size { layout.size() } else { new_size };
        let mut flags = Flags::NONE;
        if call.mode == Mode::Busy {
            TABLE.note_gap();
        } else if let Some(old) = local.busy(|| TABLE.get(address)) {
            flags = old.flags().only(Flags::IGNORED);
            if kept > old.size() {
                kept = old.size();
            }
            let is_big_step = layout.size().abs_diff(new_size) >= kept / 4;
            if kept > ALWAYS_MOVED && (kept > OFTEN_MOVED || !is_big_step) && old.has_layout(layout)
            {
                // SAFETY: the record shows that the block is ours.
                let resized = unsafe { self.resize(call, start, old, new_layout) };
                if let Some(resized) = resized {
                    return resized;
                }
            }
        } else if !TABLE.has_gaps() {
            // Its contents are gone, so the call can only fail.
            audit::unknown_pointer(address, layout);
            return null_mut();
        }

        // One of the two copies is recorded at every moment, so a scan finds what the block owns.
        let Some(moved) = self.obtain(call, new_layout, flags, false) else {
            return null_mut();
        };
        // SAFETY: the blocks are distinct and at least `kept` bytes long; the old one is given up.
        unsafe {
            moved.start.copy_from_nonoverlapping(start, kept);
            scrub::prepare(moved.start.add(kept), new_size - kept, call.fills());
            let moved = self.track(call, moved);
            if !moved.is_null() {
                self.free(local, start, layout);
            }
            moved
        }
    }

    /// Uses the inner allocator's `realloc`. `None` if the block has to move instead.
    #[inline(never)]
    unsafe fn resize(
        self,
        call: Call<'_>,
        start: *mut u8,
        old: Record,
        layout: Layout,
    ) -> Option<*mut u8> {
        let (local, options) = (call.local, options::get());
        let block = Block { start, layout: old.layout(), flags: old.flags().only(Flags::IGNORED) };
        // A refusal cannot be undone afterwards, and `free` is what reports damage.
        let is_plain =
            !old.flags().any(Flags::PAGED | Flags::SHIFTED) && options.fail_alloc.is_empty();
        // SAFETY: the block is live, so its guards can be read.
        if !is_plain || unsafe { block::damage_now(&old) }.is_some() {
            return None;
        }
        let permit = InFlight::new()?;
        remove(local, start)?;
        // SAFETY: the block is ours, and has the usual padding.
        let Some(resized) = (unsafe { block.resize(self.0, layout, call.policy) }) else {
            if old.flags().any(Flags::CHECKED) {
                thread::count_allocation(old.stamp);
            }
            if !local.busy(|| insert(local, old)) {
                TABLE.note_gap();
            }
            thread::sweep::spoil();
            // A move is tried again and again for our own blocks.
            return (call.mode == Mode::User).then(null_mut);
        };
        if let Some(added) = layout.size().checked_sub(old.size()) {
            // SAFETY: these bytes are the new end of the block.
            unsafe { scrub::prepare(resized.start.add(old.size()), added, call.fills()) };
        }
        match call.record(resized) {
            Some((record, number)) => {
                drop(permit);
                if watch::may_concern(number, call.policy) {
                    watch::break_if_chosen(&record, number, options);
                }
            }
            None => TABLE.note_gap(),
        }
        Some(resized.start)
    }
}
