//! Blocks that end against an inaccessible page, and become inaccessible when they are freed.

use std::alloc::Layout;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::block::{Block, REDZONE};
use super::quarantine::{Freed, PAGED_QUARANTINE};
use crate::base::notice;
use crate::sys;
use crate::table::{Flags, Record};
use crate::thread::{self, Local};

/// Each paged block takes a page of memory at least, so their number is bounded.
const MAX_MAPPED: usize = 1 << 16;
const MAX_FREED: usize = 2048;

/// Live and freed blocks that are mapped.
static MAPPED: AtomicUsize = AtomicUsize::new(0);

/// A block's pages, with the inaccessible one at their end.
pub fn pages(block: Range<usize>) -> Range<usize> {
    let page = sys::page_size();
    block.start & !(page - 1)..block.end.next_multiple_of(page) + page
}

/// Gives every `one_in`th block pages of its own, which are zeroed.
#[cold]
pub fn obtain(local: &Local, one_in: u64, layout: Layout, flags: Flags) -> Option<Block> {
    let turn = local.heap.unpaged_run.replace((local.heap.unpaged_run.get() + 1) % one_in);
    if turn == 0 { map(layout, flags) } else { None }
}

fn map(layout: Layout, flags: Flags) -> Option<Block> {
    let page = sys::page_size();
    if layout.align() > page || !Record::can_hold(0, layout.size()) {
        return None;
    }
    let size = layout.pad_to_align().size();
    let usable = size.checked_next_multiple_of(page)?;
    // Each takes two mappings, and half of all are left to the program.
    let has_room = MAPPED.load(Relaxed) < (sys::max_mappings() / 4).min(MAX_MAPPED);
    let Some(base) = has_room.then(|| sys::map(usable + page)).flatten() else { return give_up() };
    MAPPED.fetch_add(1, Relaxed);
    // SAFETY: all of this lies in the new mapping.
    unsafe {
        let block = Block {
            start: base.add(usable - size).as_ptr(),
            layout,
            flags: flags.only(Flags::IGNORED) | Flags::PAGED,
        };
        if !sys::make_inaccessible(base.add(usable), page) {
            unmap(block);
            return give_up();
        }
        // What alignment leaves between the block and the page is checked when it is freed.
        block.start.add(layout.size()).write_bytes(REDZONE, size - layout.size());
        sys::catch_faults();
        Some(block)
    }
}

fn give_up() -> Option<Block> {
    static HAS_SAID: AtomicBool = AtomicBool::new(false);
    if !HAS_SAID.swap(true, Relaxed) {
        notice(format_args!(
            "guard_pages is near the limit on mappings; blocks beyond it get no guard page"
        ));
    }
    None
}

fn mapping(block: Block) -> Option<(NonNull<u8>, usize)> {
    let pages = pages(block.start.addr()..block.start.addr() + block.layout.size());
    Some((NonNull::new(block.start.with_addr(pages.start))?, pages.len()))
}

/// # Safety
/// The block came from [`obtain`], and is not used again.
#[cold]
pub unsafe fn unmap(block: Block) {
    if let Some((start, length)) = mapping(block) {
        // SAFETY: this is the block's whole mapping.
        unsafe { sys::unmap(start, length) };
        MAPPED.fetch_sub(1, Relaxed);
    }
}

/// Keeps a freed block's addresses from being reused for a while, so that a use of it faults.
///
/// # Safety
/// As for [`unmap`].
#[cold]
pub unsafe fn retire(freed: Freed) {
    // SAFETY: each block is ours, and is unmapped once.
    unsafe {
        mapping(freed.block()).map(|(start, length)| sys::make_inaccessible(start, length));
        let (leaving, _) =
            thread::local().busy(|| PAGED_QUARANTINE.lock().exchange(Some(freed), MAX_FREED));
        if let Some(old) = leaving {
            unmap(old.block());
        }
    }
}
