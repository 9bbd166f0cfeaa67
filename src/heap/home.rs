//! Where a block lives: in a slot, in a mapping of its own, or in a chunk of another allocator.
//!
//! An allocator that the user has wrapped may count, limit or refuse allocations. So it is asked for a
//! chunk even where the block is better off in our own memory. That chunk is then held as a *token*.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::block::{Block, REDZONE, TAIL};
use super::cache::Cache;
use super::policy::{HAS_LOW_CHUNKS, POLICY};
use super::{pages, scrub};
use crate::base::notice;
use crate::slots::{self, class_of};
use crate::sys;
use crate::table::{Flags, GRANULE, MAX_SLOT, Record, Slot, TABLE};
use crate::thread::{self, Local};

/// glibc's header of the next chunk overlaps the last eight bytes of this one, and glibc points at
/// it. One more byte keeps that address past the block's end, which would own the block.
const CHUNK_TAIL: usize = TAIL + 1;
/// The token's address is kept this far before the block, in front of the redzone.
const TOKEN_OFFSET: usize = 32;

/// Evaluates a call of another allocator.
macro_rules! inside {
    ($call:expr) => {{
        let local = thread::local();
        local.enter_inner();
        let result = $call;
        local.leave_inner();
        result
    }};
}

/// The pages of a block that has a guard page, with that one at their end.
pub fn guarded_pages(block: Range<usize>) -> Range<usize> {
    let page = sys::page_size();
    block.start & !(page - 1)..block.end.next_multiple_of(page) + page
}

/// Says once that the OS would not map or protect some block's pages.
pub fn notice_unguarded() {
    static HAS_SAID: AtomicBool = AtomicBool::new(false);
    if !HAS_SAID.swap(true, Relaxed) {
        notice(format_args!(
            "guard_pages is near the limit on mappings; blocks beyond it get no guard page"
        ));
    }
}

/// Each method that finds a home fails if there is no memory, and then leaves the block homeless.
impl Block {
    /// How large a slot it needs. It may wrap around for an alignment that no slot has.
    #[inline(always)]
    pub fn padded_size(&self) -> usize {
        self.front()
            .wrapping_add(self.size)
            .wrapping_add(self.align)
            .wrapping_add(const { TAIL - 1 })
            & self.align.wrapping_neg()
    }

    /// Finds it a home in our own memory.
    #[inline(always)]
    pub fn place(&mut self, local: &Local, cache: &Cache) -> bool {
        let size = self.padded_size();
        if size > MAX_SLOT || self.align > GRANULE {
            *self = self.mapped(cache);
            return self.start != 0;
        }
        let busy = local.enter_busy();
        (self.slot, self.is_zeroed) = cache.take(local, &busy, class_of(size));
        local.leave_busy(busy);
        if self.slot.exists() {
            // SAFETY: the slot is ours, and large enough.
            unsafe { self.settle(self.slot.start) };
        }
        self.slot.exists()
    }

    /// The pages of a mapped block with no guard page.
    fn mapping_length(&self) -> Option<usize> {
        Record::can_hold(0, self.size | self.align)
            .then(|| self.padded_size().next_multiple_of(sys::page_size()))
    }

    fn mapping(&self) -> Range<usize> {
        let base = self.start - self.front();
        match self.flags.any(Flags::GUARDED) {
            true => guarded_pages(self.start..self.start + self.size),
            false => base..base + self.mapping_length().unwrap_or(0),
        }
    }

    #[inline(never)]
    fn mapped(mut self, cache: &Cache) -> Self {
        let length = self.mapping_length();
        let map = || length.and_then(|length| pages::map(length, true));
        let base = thread::on_side_stack_in_debug(|| {
            map().or_else(|| thread::local().busy(slots::trim).then(map)?)
        });
        if let Some(base) = base {
            cache.spend_on_huge();
            (self.flags, self.is_zeroed) = (self.flags | Flags::MAPPED, true);
            // SAFETY: the mapping is new, and large enough.
            unsafe { self.settle(base) };
        }
        self
    }

    /// Gives it pages of its own, and lays it against an inaccessible one.
    pub fn guard(&mut self) -> bool {
        let (page, size) = (sys::page_size(), self.size.next_multiple_of(self.align));
        let usable = size.next_multiple_of(page);
        let Some(base) = pages::map(usable + page, false) else { return false };
        // SAFETY: all of this lies in the new mapping.
        unsafe {
            if !pages::make_inaccessible(base + usable..base + usable + page) {
                pages::unmap(base..base + usable + page);
                return false;
            }
            self.start = sys::opaque(base + usable - size);
            // What alignment leaves between the block and the page is checked when it is freed.
            scrub::fill(self.start + self.size, REDZONE, size - self.size);
        }
        (self.flags, self.is_zeroed) = (self.flags | Flags::MAPPED | Flags::GUARDED, true);
        sys::catch_faults();
        true
    }

    fn chunk_layout(&self) -> Option<Layout> {
        Layout::from_size_align(self.front().saturating_add(self.size + CHUNK_TAIL), self.align)
            .ok()
    }

    /// Our own work must not depend on the limits of an allocator that the user has wrapped.
    fn allocator<'a>(&self, inner: &'a dyn GlobalAlloc) -> &'a dyn GlobalAlloc {
        if self.flags.any(Flags::INTERNAL | Flags::FROM_C) { &System } else { inner }
    }

    pub fn take_chunk(&mut self, inner: &dyn GlobalAlloc, zeroed: bool) -> bool {
        self.flags = self.flags | POLICY.chunk_flags(self.flags);
        let (Some(layout), inner) = (self.chunk_layout(), self.allocator(inner)) else {
            return false;
        };
        // SAFETY: the tail makes the size non-zero, and the chunk has that layout.
        unsafe {
            let base =
                inside!(if zeroed { inner.alloc_zeroed(layout) } else { inner.alloc(layout) })
                    as usize;
            if base == 0 {
                return false;
            } else if base <= u32::MAX as usize {
                POLICY.turn_on(HAS_LOW_CHUNKS);
            }
            self.settle(base);
        }
        self.is_zeroed = zeroed;
        true
    }

    /// Moves a homeless block's `token` into our own memory, or else gives the token itself.
    ///
    /// # Safety
    /// The token is a chunk with no record, and with this block's layout.
    pub unsafe fn beside(mut self, local: &Local, cache: &Cache, token: Self) -> Self {
        /// A token takes address space, and on Windows memory, so a larger block is not held twice.
        const MAX_SIZE: usize = 1 << 30;
        self.flags = self.flags | Flags::TOKEN;
        if self.size > MAX_SIZE || !self.place(local, cache) {
            return token;
        }
        // SAFETY: both are ours. A chunk that holds no block is a root, but reading a large one would
        // map its pages.
        unsafe {
            if self.size <= 128 << 10 {
                token.wipe();
            }
            self.hold(token.start);
        }
        self
    }

    /// Stores the token's address, or 0. It is inverted, so that it hides no later block there.
    ///
    /// # Safety
    /// The block is live, and has the flag `TOKEN`.
    pub unsafe fn hold(&self, token: usize) {
        // SAFETY: this word lies in the front padding.
        unsafe { ((self.start - TOKEN_OFFSET) as *mut usize).write_unaligned(!token) };
    }

    /// Its token, or the block itself if that is a chunk.
    ///
    /// # Safety
    /// The block is live.
    pub unsafe fn chunk(&self) -> Option<Self> {
        if !self.flags.any(Flags::TOKEN) {
            return (!self.slot.exists() && !self.flags.any(Flags::MAPPED)).then_some(*self);
        }
        // SAFETY: `hold` wrote this word.
        let start = !unsafe { ((self.start - TOKEN_OFFSET) as *const usize).read_unaligned() };
        let flags = self.flags.only(Flags::IGNORED) | POLICY.chunk_flags(self.flags);
        (start != 0).then_some(Self { start, flags, slot: Slot::NONE, ..*self })
    }

    /// # Safety
    /// It is a live chunk with no record. If this succeeds, only the result is used.
    pub unsafe fn resize_chunk(&self, inner: &dyn GlobalAlloc, size: usize) -> Option<Self> {
        let mut resized = Self { size, is_zeroed: false, ..*self };
        let (from, to) = (self.chunk_layout()?, resized.chunk_layout()?);
        // SAFETY: this is the pointer and the layout that the allocator gave.
        unsafe {
            let base = inside!(self.allocator(inner).realloc(
                (self.start - self.front()) as *mut u8,
                from,
                to.size()
            ));
            (!base.is_null()).then(|| resized.settle(base as usize)).map(|()| resized)
        }
    }

    /// Changes its size within its own slot or mapping, if that is no great waste.
    ///
    /// # Safety
    /// The block is live, and has no guard page. If it is mapped, it has no record.
    #[inline(always)]
    pub unsafe fn resize_in_place(&self, size: usize) -> Option<Self> {
        let mut resized = Self { size, is_zeroed: false, ..*self };
        let needed = resized.padded_size();
        // SAFETY: the block keeps its span mapped, and only its own pages are given up.
        unsafe {
            if self.slot.exists() {
                let room = TABLE.spans.get(TABLE.spans.id_of(self.slot.id())).slot_size();
                // A large buffer that doubles and shrinks back by turns must not be copied each time.
                let least = room / if room > 4096 { 3 } else { 2 };
                (needed <= room && needed >= least).then_some(())?;
            } else {
                (needed > MAX_SLOT / 2).then_some(())?;
                pages::resize(self.mapping(), resized.mapping_length()?).then_some(())?;
            }
            resized.settle(self.start - self.front());
        }
        Some(resized)
    }

    /// Makes a chunk own nothing: an allocator's free memory may be a root.
    ///
    /// # Safety
    /// The block is live, and its contents are no longer needed.
    pub unsafe fn wipe(&self) {
        // SAFETY: this is the block.
        unsafe { scrub::clear(self.start as *mut u8, self.size) };
        // The optimiser drops writes that come just before a free, unless the block seems used.
        sys::opaque(self.start);
    }

    /// # Safety
    /// The block has no record, and is not used again. If it is in a span, the thread has a cache.
    #[inline(always)]
    pub unsafe fn release(&self, local: &Local, inner: &dyn GlobalAlloc) {
        // SAFETY: the caller gives the block up.
        unsafe {
            if !self.slot.exists() || self.flags.any(Flags::TOKEN) {
                self.release_outside_spans(inner);
            }
            if self.slot.exists() {
                let busy = local.enter_busy();
                Cache::of(local).give_back(&busy, self.slot, self.size);
                local.leave_busy(busy);
            }
        }
    }

    /// # Safety
    /// As for [`Self::release`].
    #[inline(never)]
    unsafe fn release_outside_spans(self, inner: &dyn GlobalAlloc) {
        // SAFETY: the flags tell what has to be undone.
        unsafe {
            if let Some((chunk, Some(layout))) =
                self.chunk().map(|chunk| (chunk, chunk.chunk_layout()))
            {
                if !self.flags.any(Flags::TOKEN) {
                    chunk.wipe();
                }
                inside!(
                    self.allocator(inner).dealloc((chunk.start - chunk.front()) as *mut u8, layout)
                );
            }
            if self.flags.any(Flags::MAPPED) {
                pages::unmap(self.mapping());
            }
        }
    }

    /// Makes a use of the block fault.
    ///
    /// # Safety
    /// It has a guard page and no record, and is only released after this.
    pub unsafe fn make_inaccessible(&self) {
        // SAFETY: these are the block's own pages.
        unsafe {
            if !pages::make_inaccessible(self.mapping()) {
                notice_unguarded();
            }
        }
    }
}
