//! Frees a block, and notices a free that is wrong.

use std::alloc::Layout;

use super::allocate::{Heap, count_removal};
use super::block::{self, Block};
use super::errors::{ErrorKind, HeapError};
use super::policy::{DEBUG_HEAP, GUARDS, POLICY, WRAPS};
use super::quarantine::{self, DEAD, Freed};
use super::{audit, counter, pages, recent, scrub, turns};
use crate::stack::{self, StackId};
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, Local, Mode};
use crate::{config, sys};

/// A new thread learns who spawned it from a block of the spawner's, among its first frees.
const EARLY_FREES: u64 = 8;
/// A larger block's span may go as soon as it is freed, and its record with that.
const MAX_REMEMBERED_IN_SLOT: usize = 1024;

/// The layout that a caller says its block has.
#[derive(Clone, Copy)]
pub struct Stated {
    pub size: usize,
    /// C says nothing, and has 0 here.
    pub align: usize,
}

impl Stated {
    pub const BY_C: Self = Self { size: 0, align: 0 };

    #[inline(always)]
    pub(super) fn fits(self, block: &Block) -> bool {
        match block.flags.any(Flags::FROM_C) {
            true => self.align == 0,
            false => self.size == block.size && self.align == block.align,
        }
    }
}

/// Whether a block at this address would be in our own memory.
#[inline(always)]
pub fn may_be_ours(address: usize) -> bool {
    TABLE.spans.covers(address) || pages::covers(address)
}

impl Heap<'_> {
    /// # Safety
    /// As for [`std::alloc::GlobalAlloc::dealloc`] or C's `free`, though most breaches are reported and
    /// survived.
    #[inline(never)]
    pub unsafe fn free(&self, local: &Local, start: usize, stated: Stated) {
        let address = sys::untagged(start);
        let (slot, busy) = (TABLE.spans.slot_at(address), local.enter_busy());
        // SAFETY: the block keeps its span mapped. Its record shows that it is ours, and how it is laid out.
        unsafe {
            if matches!(busy.before, Mode::Busy) {
                return self.free_without_locks(local, start, stated);
            }
            // The record goes first: once the block is free, another thread can be given its address.
            let Some(record) = TABLE.remove(&busy, slot, address) else {
                local.leave_busy(busy);
                return self.free_unknown(local, start, stated);
            };
            let frees = count_removal(local, &record);
            if frees <= EARLY_FREES && matches!(busy.before, Mode::User) {
                local.inherit(&busy, record.id, record.stack().bits());
            }
            local.leave_busy(busy);
            let block = Block::in_slot(start, slot, &record);
            if !slot.exists() || block.size > MAX_REMEMBERED_IN_SLOT {
                recent::remember(local, record);
            }
            let is_plain = !POLICY.any(const { DEBUG_HEAP | GUARDS })
                && stated.fits(&block)
                && block.has_intact_tail();
            if is_plain || self.inspect(local, start, stated, record) {
                block.release(local, self.inner);
            }
        }
    }

    /// A signal handler has interrupted us, perhaps under a lock, or the tracker is torn. So the block's
    /// memory is never used again, unless it is certainly a chunk whose record no longer matters.
    #[cold]
    unsafe fn free_without_locks(&self, local: &Local, start: usize, stated: Stated) {
        let (address, slot) = (sys::untagged(start), TABLE.spans.slot_at(sys::untagged(start)));
        // SAFETY: the caller's contract is passed on. In a span, this takes no lock.
        unsafe {
            if slot.exists() {
                if let Some(record) = local.busy(|busy| TABLE.remove(busy, slot, address)) {
                    record.flags().any(Flags::CHECKED).then(|| thread::count_free(record.id));
                    counter::count_free_aside(record.size());
                }
                return;
            }
            TABLE.note_untracked_block();
            if turns::is_torn() {
                self.free_unknown(local, start, stated);
            }
        }
    }

    #[cold]
    unsafe fn free_unknown(&self, local: &Local, start: usize, stated: Stated) {
        let address = sys::untagged(start);
        // SAFETY: a block that has no record is a plain chunk, or is not ours at all.
        unsafe {
            if self.is_foreign(start) {
                sys::malloc::free(start as *mut u8);
            } else if !TABLE.has_untracked_blocks() {
                audit::unknown_pointer(address, (stated.align != 0).then_some(stated.size));
            } else if !may_be_ours(address) {
                let mut block =
                    Block::homeless(stated.size, stated.align, POLICY.chunk_flags(Flags::NONE));
                block.start = start;
                block.release(local, self.inner);
            }
        }
    }

    /// Whether a pointer that has no record may be one of C's from before our start, or from another heap.
    pub(super) fn is_foreign(&self, start: usize) -> bool {
        let is_unmapped = || may_be_ours(start) && !sys::is_readable(start & !7);
        self.language.any(Flags::FROM_C) && TABLE.spans.id_at(start) == 0 && !is_unmapped()
    }

    /// Reports what is wrong with a free, and holds the block back if it has to be. Returns whether it
    /// is to be released now.
    #[inline(never)]
    unsafe fn inspect(&self, local: &Local, start: usize, stated: Stated, record: Record) -> bool {
        let (options, block) = (config::options(), Block::of(start, &record));
        let is_mismatch = block.flags.any(Flags::FROM_C) != self.language.any(Flags::FROM_C);
        if !stated.fits(&block) {
            let layout =
                Layout::from_size_align(stated.size, stated.align).ok().filter(|_| !is_mismatch);
            HeapError::new(
                layout.map_or(ErrorKind::Mismatch, ErrorKind::WrongLayout),
                record.address(),
                Some(record),
            )
            .raise();
        }
        let mut freed = Freed { start, record, stack: StackId::NONE, thread: local.serial() };
        let is_guarded = block.flags.any(Flags::GUARDED);
        if (options.debug_heap || is_guarded) && options.stacks && local.mode.get() == Mode::User {
            freed.stack =
                local.busy(|busy| stack::capture(busy, &local.stack, options.malloc_context_size));
        }
        // A report's memory would push the program's out of the quarantine.
        let is_quarantined = options.debug_heap && !block.flags.any(Flags::INTERNAL);
        let bound =
            if is_quarantined { options.quarantine_size_mb.saturating_mul(1 << 20) } else { 0 };
        // SAFETY: the block is ours, with the record's layout, and leaves by one of these ways.
        unsafe {
            let damage = block::damage_now(&record)
                .map(|bytes| HeapError::overwritten(bytes, record).raise());
            if is_guarded {
                block.make_inaccessible();
                local
                    .busy(|busy| quarantine::hold_guarded(busy, freed))
                    .inspect(|old| old.block().release(local, self.inner));
            } else if damage.is_some()
                || (is_mismatch && POLICY.any(WRAPS) && !block.flags.any(Flags::FROM_C))
            {
                // Its allocator's own data may be damaged too, or that allocator cannot be reached from C.
                block.wipe();
            } else if block.size < bound {
                scrub::fill(start, DEAD, block.size);
                quarantine::hold(local, freed, bound, &mut |old| {
                    self.release_quarantined(local, old)
                });
            } else {
                return true;
            }
        }
        false
    }

    /// # Safety
    /// The block has just left the quarantine.
    unsafe fn release_quarantined(&self, local: &Local, old: Freed) {
        // SAFETY: a block is ours until it is released, which happens once.
        unsafe {
            match old.damage() {
                Some(bytes) => {
                    HeapError::overwritten(bytes, old.record).after(&old).raise_for_the_run()
                }
                None => old.block().release(local, self.inner),
            }
        }
    }
}
