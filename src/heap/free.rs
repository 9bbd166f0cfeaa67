//! Frees a block, and notices a free that is wrong.

use std::alloc::Layout;
use std::sync::atomic::Ordering::Relaxed;

use super::block::{self, Block};
use super::errors::{ErrorKind, HeapError};
use super::quarantine::{DEAD, Freed, IN_USE, QUARANTINES};
use super::{Heap, Policy, audit, fresh, paged, recent, scrub};
use crate::base::RawLock;
use crate::stack::{self, StackId};
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, Local, Mode};
use crate::{config, sys};

/// A new thread learns who spawned it from a block of the spawner's, among its first frees.
pub const EARLY_FREES: u64 = 8;

impl Heap<'_> {
    /// # Safety
    /// As for [`Self::free`]. The block's record has been removed.
    #[inline(never)]
    pub(super) unsafe fn free_any(
        self,
        local: &Local,
        start: *mut u8,
        layout: Layout,
        record: Record,
    ) {
        let is_early = note_free(local, record);
        let block = Block { start, layout, flags: record.flags() };
        let is_plain = !is_early
            && (Policy::is_usual() || !config::options().debug_heap)
            && !block.flags.any(Flags::PAGED | Flags::FROM_C);
        // SAFETY: the record shows that the block is ours, and here that this is its layout.
        unsafe {
            if !is_plain || !record.has_layout(layout) || !block.has_intact_tail() {
                self.free_slowly(start, layout, record, is_early);
            } else {
                block.clear();
                block.release(self.0);
            }
        }
    }

    /// A signal handler has interrupted us, perhaps under the shard's lock. Waiting would deadlock, so
    /// the block keeps its record and is never freed. In a torn tracker, records no longer matter.
    #[cold]
    pub(super) unsafe fn free_without_locks(self, start: *mut u8, layout: Layout) {
        TABLE.note_untracked_block();
        if super::is_torn() && config::options().guard_pages == 0 {
            // SAFETY: the caller's contract is passed on, and no block is paged.
            unsafe { self.free_unknown(start, layout) };
        }
    }

    #[cold]
    pub(super) unsafe fn free_unknown(self, start: *mut u8, layout: Layout) {
        let address = sys::untagged(start.addr());
        if !TABLE.has_untracked_blocks() {
            audit::unknown_pointer(address, layout);
        } else if !fresh::contains(address) {
            // SAFETY: a block that got no record is fresh, or has the usual padding.
            unsafe { Block { start, layout, flags: Flags::NONE }.release(self.0) };
        }
    }

    #[inline(never)]
    unsafe fn free_slowly(self, start: *mut u8, stated: Layout, record: Record, is_early: bool) {
        let (local, options) = (thread::local(), config::options());
        let is_users = local.mode.get() == Mode::User;
        if is_early {
            inherit(local, &record);
        }
        if record.flags().any(Flags::FROM_C) {
            HeapError::new(ErrorKind::Mismatch, record.address(), Some(record)).raise();
            // SAFETY: the caller gives the block up.
            return unsafe { super::malloc::release(start, &record) };
        }
        let mut freed = Freed { start, record, stack: StackId::NONE, thread: local.serial() };
        let is_paged = record.flags().any(Flags::PAGED);
        if (options.debug_heap || is_paged) && options.stacks && is_users {
            local.mode.set(Mode::Busy);
            freed.stack = stack::capture(&local.stack, options.malloc_context_size);
            local.mode.set(Mode::User);
        }
        let size = record.size();
        // A report's memory would push the program's out of the quarantine.
        let is_quarantined = options.debug_heap && !record.flags().any(Flags::INTERNAL);
        let bound =
            if is_quarantined { options.quarantine_size_mb.saturating_mul(1 << 20) } else { 0 };
        let is_held = size < bound;
        // SAFETY: the block is ours, with the record's layout, and leaves by one of these ways.
        unsafe {
            let is_intact = verify(record, stated);
            if is_paged {
                return paged::retire(freed);
            }
            if is_intact && is_held {
                start.write_bytes(DEAD, size);
            } else if is_intact {
                freed.block().clear();
            } else {
                scrub::clear(start, size);
            }
            match (is_intact, is_held) {
                (true, true) => self.quarantine(freed, bound),
                (true, false) => freed.block().release(self.0),
                // The inner allocator's own data may be damaged too, so it never gets this back.
                (false, _) => {}
            }
        }
    }

    /// Holds `freed` back, and releases older blocks until at most `bound` bytes are held.
    ///
    /// # Safety
    /// The block is not used again. It is filled with [`DEAD`].
    unsafe fn quarantine(self, freed: Freed, bound: usize) {
        let own = &thread::local().heap.quarantine;
        if RawLock::of(&QUARANTINES[own.get()].0).is_held() {
            own.set((own.get() + 1) % QUARANTINES.len());
            if IN_USE.fetch_max(own.get() + 1, Relaxed) <= own.get() {
                // SAFETY: no block is given up.
                (0..own.get())
                    .for_each(|at| unsafe { self.exchange(at, None, bound / (own.get() + 1)) });
            }
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.exchange(own.get(), Some(freed), bound / IN_USE.load(Relaxed)) };
    }

    /// # Safety
    /// As for [`Self::quarantine`].
    unsafe fn exchange(self, quarantine: usize, mut newcomer: Option<Freed>, bound: usize) {
        let (local, mut is_over) = (thread::local(), true);
        while is_over {
            let leaving;
            // SAFETY: the caller gives the block up, filled.
            let exchange =
                || unsafe { QUARANTINES[quarantine].0.lock().exchange(newcomer.take(), bound) };
            (leaving, is_over) = local.busy(exchange);
            let Some(old) = leaving else { return };
            // SAFETY: a block is ours until it is released, which happens once.
            unsafe {
                match old.damage() {
                    Some(bytes) => {
                        HeapError::overwritten(bytes, old.record).after(&old).raise_for_the_run()
                    }
                    None => old.block().release(self.0),
                }
            }
        }
    }
}

/// Returns whether it is one of the thread's first frees, for which [`inherit`] is to be called.
#[inline(always)]
pub fn note_free(local: &Local, record: Record) -> bool {
    recent::remember(local, &record);
    let frees = local.heap.frees.get();
    local.heap.frees.set(frees + 1);
    frees < EARLY_FREES
}

#[cold]
pub fn inherit(local: &Local, freed: &Record) {
    if local.mode.get() == Mode::User {
        local.busy(|| local.inherit(freed.id));
    }
}

/// Reports a wrong layout and damaged redzones. Returns whether the redzones are intact.
///
/// # Safety
/// The block is still allocated.
pub unsafe fn verify(record: Record, stated: Layout) -> bool {
    if !record.has_layout(stated) {
        HeapError::new(ErrorKind::WrongLayout(stated), record.address(), Some(record)).raise();
    }
    // SAFETY: its redzones can be read.
    let damage = unsafe { block::damage_now(&record) };
    damage.map(|bytes| HeapError::overwritten(bytes, record).raise()).is_none()
}
