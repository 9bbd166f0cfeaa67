//! C's way into the heap.
//!
//! Some calls are passed on to glibc: those from before our start, from the loader and the unwinder, and
//! from inside the tracker. Such a chunk has no record, and so is a root.

use std::alloc::System;

use super::allocate::{Heap, enter};
use super::cache;
use super::free::{Stated, may_be_ours};
use crate::slots;
use crate::sys::Word;
use crate::sys::malloc::{self as system, Client};
use crate::table::{Flags, TABLE};
use crate::thread::{self, Local, Mode};

const HEAP: Heap<'static> = Heap { inner: &System, language: Flags::FROM_C };
/// What glibc gives every block.
const ALIGN: usize = 16;

static IS_ON: Word = Word::new(0);

pub fn set_tracking(is_on: bool) {
    IS_ON.set(is_on.into());
}

/// The calling thread, unless its new blocks are to come straight from glibc.
#[inline(always)]
pub fn tracked_thread() -> Option<&'static Local> {
    if IS_ON.get() == 0 {
        return None;
    }
    let local = thread::local();
    if local.is_in_inner() { None } else { Some(local) }
}

#[inline(always)]
fn fits_a_layout(size: usize, align: usize) -> bool {
    size <= (isize::MAX as usize).wrapping_sub(align) && align <= isize::MAX as usize
}

#[inline(always)]
fn or_fail(block: usize) -> *mut u8 {
    if block == 0 { system::fail() } else { block as *mut u8 }
}

/// `align` is a power of two, and `caller` is the return address of the call.
#[inline(always)]
pub fn allocate(size: usize, align: usize, zeroed: bool, caller: usize) -> *mut u8 {
    let align = if align < ALIGN { ALIGN } else { align };
    match tracked_thread() {
        Some(local)
            if matches!(local.mode.get(), Mode::User)
                && fits_a_layout(size, align)
                && matches!(system::client_at(caller), Client::Program | Client::CLibrary) =>
        {
            // SAFETY: they make a layout.
            or_fail(enter(local, move || unsafe { HEAP.allocate(local, size, align, zeroed) }))
        }
        _ => system::allocate(size, align, zeroed),
    }
}

/// The calling thread, if the block may have a record.
#[inline(always)]
fn thread_for(block: *mut u8, caller: usize) -> Option<&'static Local> {
    match tracked_thread() {
        _ if may_be_ours(block as usize) => Some(thread::local()),
        Some(local) if !matches!(local.mode.get(), Mode::Busy) && !super::turns::is_torn() => {
            Some(local)
        }
        // A signal handler has interrupted us, so a chunk's record cannot be removed.
        Some(_) if system::client_at(caller) == Client::Program => {
            TABLE.note_untracked_block();
            None
        }
        _ => None,
    }
}

/// Whether the call comes while the thread is inside the tracker.
#[inline(always)]
pub fn is_interrupting() -> bool {
    matches!(tracked_thread(), Some(local) if matches!(local.mode.get(), Mode::Busy))
}

/// `caller` is needed only if the call [is interrupting](is_interrupting).
///
/// # Safety
/// As for C's `free`, though a double free and a block of Rust's are reported and survived.
#[inline(always)]
pub unsafe fn free(block: *mut u8, caller: usize) {
    if block as usize == 0 {
        return;
    }
    // SAFETY: the caller's contract is passed on.
    unsafe {
        match thread_for(block, caller) {
            Some(local) => enter(local, move || HEAP.free(local, block as usize, Stated::BY_C)),
            None => system::free(block),
        }
    }
}

/// # Safety
/// As for C's `realloc`, with the exceptions of [`free`].
#[inline(always)]
pub unsafe fn reallocate(block: *mut u8, size: usize, caller: usize) -> *mut u8 {
    // SAFETY: the caller's contract is passed on.
    unsafe {
        if block.is_null() {
            return allocate(size, ALIGN, false, caller);
        } else if size == 0 {
            free(block, caller);
            return std::ptr::null_mut();
        }
        match thread_for(block, caller) {
            Some(_) if !fits_a_layout(size, ALIGN) => system::fail(),
            Some(local) => or_fail(enter(local, move || {
                HEAP.reallocate(local, block as usize, Stated::BY_C, size, ALIGN)
            })),
            None => system::reallocate(block, size),
        }
    }
}

/// The program may use all of this. So it is no more than was asked for, which is what a scan reads.
///
/// # Safety
/// As for `malloc_usable_size`.
pub unsafe fn usable_size(block: *mut u8) -> usize {
    let (address, local) = (block as usize, thread_for(block, 0).filter(|_| !block.is_null()));
    let slot = TABLE.spans.slot_at(address);
    let may_look = |local: &&Local| slot.exists() || local.mode.get() != Mode::Busy;
    // SAFETY: the block keeps its span mapped. One that has no record, and can be read, is glibc's.
    unsafe {
        match local.filter(may_look).map(|local| local.busy(|busy| TABLE.get(busy, slot, address)))
        {
            Some(Some(record)) => record.size(),
            Some(None) if !HEAP.is_foreign(address) => 0,
            None if may_be_ours(address) => 0,
            _ => system::usable_size(block),
        }
    }
}

/// Gives free memory back to the OS, and returns whether there was any.
pub fn trim() -> bool {
    let Some(local) = tracked_thread() else { return false };
    let before = TABLE.spans.bytes();
    cache::with(local, |cache| {
        cache.map(|cache| local.busy(|busy| (cache.empty(busy), slots::trim(busy))))
    });
    TABLE.spans.bytes() < before
}

/// How many bytes we have mapped for blocks, and how many of those the blocks have.
pub fn bytes_held_and_in_use() -> (usize, usize) {
    let Some(local) = tracked_thread().filter(|local| local.mode.get() != Mode::Busy) else {
        return (0, 0);
    };
    let in_use = local.busy(cache::totals).live_bytes as usize;
    ((TABLE.spans.bytes() + super::pages::bytes()).max(in_use), in_use)
}

/// Runs `work`, and passes its calls of `malloc` straight on.
pub fn untracked<T>(work: impl FnOnce() -> T) -> T {
    let local = tracked_thread().inspect(|local| local.enter_inner());
    let result = work();
    local.inspect(|local| local.leave_inner());
    result
}
