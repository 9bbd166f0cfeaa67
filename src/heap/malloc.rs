//! Tracks the blocks of C's `malloc`.
//!
//! Each is a plain chunk of glibc's, with no front and never at a fresh address. So any call can be
//! passed straight on, and code that calls glibc behind our back does no damage. A chunk that has no
//! record is a root.

use std::alloc::{Layout, System};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::block::{Block, TAIL_PADDING};
use super::errors::{ErrorKind, HeapError};
use super::{Call, Policy, audit, fresh_block, recent, remove, scrub, watch};
use crate::base::LazyWords;
use crate::config;
use crate::sys::malloc::{self as system, Client};
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, Local, Mode};

/// glibc mostly maps a larger block afresh, and unmaps it again. Clearing it would touch each page.
const MAX_CLEARED: usize = 128 << 10;

static IS_ON: AtomicBool = AtomicBool::new(false);
/// Whether a library has been opened. Only such a one can be bound to glibc's own `free`.
static HAS_OPENED_LIBRARY: AtomicBool = AtomicBool::new(false);
static IS_BYPASSED: AtomicBool = AtomicBool::new(false);
/// Addresses, inverted, that C has freed and that no one has been given since.
static FREED: LazyWords<FREED_SLOTS> = LazyWords::new();
const FREED_SLOTS: usize = 4096;

pub fn set_tracking(is_on: bool) {
    IS_ON.store(is_on && FREED.get().is_some(), Release);
}

/// Whether a block may have been freed, and even unmapped, though it has a record.
#[inline]
pub fn may_have_stale_records() -> bool {
    HAS_OPENED_LIBRARY.load(Relaxed)
}

/// Whether some library allocates or frees without us. This may take the loader's lock.
pub fn is_bypassed() -> bool {
    if may_have_stale_records() && !IS_BYPASSED.load(Relaxed) && system::has_deep_binding() {
        IS_BYPASSED.store(true, Relaxed);
    }
    IS_BYPASSED.load(Relaxed)
}

#[inline(always)]
fn freed_slot(block: *mut u8) -> Option<&'static std::sync::atomic::AtomicU64> {
    Some(&FREED.get()?[block.addr() / 16 % FREED_SLOTS])
}

#[inline(always)]
fn freed_mark(block: *mut u8) -> u64 {
    !(block.addr() as u64)
}

/// The calling thread, unless its call is to be passed straight on.
#[inline(always)]
fn tracked_thread() -> Option<&'static Local> {
    if !IS_ON.load(Acquire) {
        return None;
    }
    let local = thread::local();
    if local.is_in_inner() { None } else { Some(local) }
}

#[inline(always)]
pub fn is_tracking() -> bool {
    tracked_thread().is_some()
}

/// Whether the call comes while the thread is inside the tracker.
#[inline(always)]
pub fn is_interrupting() -> bool {
    matches!(tracked_thread(), Some(local) if matches!(local.mode.get(), Mode::Busy))
}

/// Notes that glibc has handed out this address again, and returns it.
#[inline(always)]
fn reissue(block: *mut u8) -> *mut u8 {
    if IS_ON.load(Acquire) && !block.is_null() {
        if let Some(slot) = freed_slot(block) {
            if slot.load(Relaxed) == freed_mark(block) {
                slot.store(0, Relaxed);
            }
        }
        if may_have_stale_records() {
            drop_stale_record(block);
        }
    }
    block
}

#[inline(never)]
fn drop_stale_record(block: *mut u8) {
    let local = thread::local();
    if local.mode.get() != Mode::Busy && remove(local, block).is_some() {
        IS_BYPASSED.store(true, Relaxed);
    }
}

/// `caller` is the return address of the call.
#[inline(never)]
pub fn allocate(size: usize, align: usize, zeroed: bool, caller: usize) -> *mut u8 {
    let untracked = || reissue(system::allocate(size, align, zeroed));
    let Some(local) = tracked_thread().filter(|it| matches!(it.mode.get(), Mode::User)) else {
        return untracked();
    };
    match system::client_at(caller) {
        // For a new thread, the loader calls only `calloc`.
        Client::Loader if !zeroed => HAS_OPENED_LIBRARY.store(true, Relaxed),
        Client::Loader | Client::Unwinder => {}
        Client::Program | Client::CLibrary => {
            let (padded, is_large) = (size.saturating_add(TAIL_PADDING), size > MAX_CLEARED);
            let block = reissue(system::allocate(padded, align, zeroed || is_large));
            if block.is_null() {
                return block;
            }
            // SAFETY: the block is new, and has this size.
            unsafe {
                if !zeroed && !is_large {
                    scrub::clear(block, size);
                }
                if thread::with_room(|| track(local, block, size, Flags::NONE, true)) {
                    return block;
                }
                system::free(block);
            }
            return system::fail();
        }
    }
    untracked()
}

/// Returns false if `fail_alloc` lists it and it `may_fail`. Then it has no record.
///
/// # Safety
/// The block is a chunk of glibc's with at least `size` bytes, and has no record.
#[inline(always)]
unsafe fn track(local: &Local, start: *mut u8, size: usize, flags: Flags, may_fail: bool) -> bool {
    let Ok(layout) = Layout::from_size_align(size, 1) else { return true };
    let policy = Policy::current();
    let call = Call { local, mode: local.mode.get(), wants_fresh: false, policy: &policy };
    // SAFETY: its record is removed before it is freed.
    match unsafe { call.record(Block { start, layout, flags: flags | Flags::FROM_C }) } {
        Some((record, number)) if watch::may_concern(number, &policy) => {
            watch::break_if_chosen(&record, number, config::options());
            let fails =
                may_fail && watch::is_listed(&config::options().fail_alloc, &record, number);
            !fails || remove(local, start).is_none()
        }
        _ => true,
    }
}

/// `caller` is needed only if the call [is interrupting](is_interrupting).
///
/// # Safety
/// As for C's `free`, though a double free and a block of Rust's are reported and survived.
#[inline(never)]
pub unsafe fn free(block: *mut u8, caller: usize) {
    // SAFETY: the caller's contract is passed on.
    unsafe {
        match tracked_thread() {
            _ if block.is_null() => {}
            Some(local) if !matches!(local.mode.get(), Mode::Busy) => {
                thread::with_room(|| free_tracked(local, block));
            }
            // A signal handler has interrupted us, so the block's record cannot be removed.
            Some(_) if system::client_at(caller) == Client::Program => {
                TABLE.note_untracked_block();
            }
            _ => system::free(block),
        }
    }
}

/// # Safety
/// As for [`free`].
#[inline(always)]
unsafe fn free_tracked(local: &Local, block: *mut u8) {
    // SAFETY: the caller gives the block up, and its record tells where it came from.
    unsafe {
        match remove(local, block) {
            Some(record) if record.flags().any(Flags::FROM_C) => {
                if super::free::note_free(local, record) {
                    super::free::inherit(local, &record);
                }
                release(block, &record);
            }
            Some(record) => free_rusts(block, record),
            None if is_freed(block) => {}
            None => system::free(block),
        }
    }
}

/// # Safety
/// `record` was this block's, which came from C and is not used again.
#[inline(always)]
pub unsafe fn release(block: *mut u8, record: &Record) {
    // SAFETY: no more is cleared than the chunk has, even if the record is an earlier block's.
    unsafe {
        let size = if may_have_stale_records() {
            record.size().min(system::usable_size(block))
        } else {
            record.size()
        };
        if size <= MAX_CLEARED {
            scrub::clear(std::hint::black_box(block), size);
        }
        freed_slot(block).inspect(|slot| slot.store(freed_mark(block), Relaxed));
        system::free(block);
    }
}

/// Reports the block if it has certainly been freed already.
#[cold]
fn is_freed(block: *mut u8) -> bool {
    let is_freed =
        freed_slot(block).is_some_and(|it| it.load(Relaxed) == freed_mark(block)) && !is_bypassed();
    if is_freed {
        thread::on_side_stack(|| {
            let is_it = |record: &Record| record.address() == block.addr();
            HeapError::new(ErrorKind::DoubleFree, block.addr(), audit::last_freed(is_it)).raise();
        });
    }
    is_freed
}

/// # Safety
/// `record` was this block's, which came from Rust and is not used again.
#[cold]
unsafe fn free_rusts(start: *mut u8, record: Record) {
    recent::remember(thread::local(), &record);
    HeapError::new(ErrorKind::Mismatch, record.address(), Some(record)).raise();
    let block = Block::of(start, &record);
    // SAFETY: the block is ours. A wrapped allocator cannot be reached from here, so it is left.
    unsafe {
        block.clear();
        if !fresh_block::holds_tokens() {
            block.release(&System);
        }
    }
}

/// # Safety
/// As for C's `realloc`, with the exceptions of [`free`].
#[inline(never)]
pub unsafe fn reallocate(block: *mut u8, size: usize, caller: usize) -> *mut u8 {
    // SAFETY: the caller's contract is passed on.
    unsafe {
        match tracked_thread() {
            _ if block.is_null() => allocate(size, 1, false, caller),
            Some(_) if size == 0 => {
                free(block, caller);
                std::ptr::null_mut()
            }
            Some(local) if local.mode.get() != Mode::Busy => {
                let moved = thread::with_room(|| reallocate_tracked(local, block, size, caller));
                if moved.is_null() { system::fail() } else { moved }
            }
            Some(_) if system::client_at(caller) == Client::Program => {
                TABLE.note_untracked_block();
                reissue(system::reallocate(block, size))
            }
            _ => reissue(system::reallocate(block, size)),
        }
    }
}

/// While the chunk has no record it is a root, so a scan finds all that it owns.
///
/// # Safety
/// As for [`reallocate`].
unsafe fn reallocate_tracked(local: &Local, block: *mut u8, size: usize, caller: usize) -> *mut u8 {
    let old = local.busy(|| TABLE.get(block.addr()));
    let must_move =
        |old: &Record| !old.flags().any(Flags::FROM_C) || !config::options().fail_alloc.is_empty();
    // SAFETY: the block is the caller's, and no more is copied or cleared than the chunks have.
    unsafe {
        let kept = size.min(match old {
            None => size,
            // The record may be that of a smaller block, which had this chunk before.
            Some(old) if old.flags().any(Flags::FROM_C) && may_have_stale_records() => {
                system::usable_size(block)
            }
            Some(old) => old.size(),
        });
        if old.as_ref().is_some_and(must_move) {
            let moved = allocate(size, 1, false, caller);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, kept);
                free_tracked(local, block);
            }
            return moved;
        } else if old.is_none() && is_freed(block) {
            return std::ptr::null_mut();
        }
        let (_ids, old) = (super::keep_id_ranges(), remove(local, block));
        let moved = reissue(system::reallocate(block, size.saturating_add(TAIL_PADDING)));
        let is_runtimes = matches!(system::client_at(caller), Client::Loader | Client::Unwinder);
        match old {
            Some(old) if moved.is_null() => super::realloc::restore(local, old),
            _ if moved.is_null() || is_runtimes || local.mode.get() != Mode::User => {}
            _ => {
                if size - kept <= MAX_CLEARED {
                    scrub::clear(moved.add(kept), size - kept);
                }
                let flags = old.map_or(Flags::NONE, |old| old.flags().only(Flags::IGNORED));
                track(local, moved, size, flags, false);
            }
        }
        moved
    }
}

/// The program may use all of this. So it is no more than the record has, which is what a scan reads.
///
/// # Safety
/// As for `malloc_usable_size`.
pub unsafe fn usable_size(block: *mut u8) -> usize {
    let local = tracked_thread().filter(|local| local.mode.get() != Mode::Busy);
    // SAFETY: the caller's contract is passed on, for a block that is a chunk of glibc's.
    let real = || unsafe { system::usable_size(block) };
    match local.and_then(|local| local.busy(|| TABLE.get(block.addr()))) {
        Some(record) if record.flags().any(Flags::FROM_C) => record.size().min(real()),
        Some(record) => record.size(),
        None => real(),
    }
}

/// Runs `work`, and passes its calls of `malloc` straight on.
pub fn untracked<T>(work: impl FnOnce() -> T) -> T {
    let local = tracked_thread().inspect(|local| local.enter_inner());
    let result = work();
    local.inspect(|local| local.leave_inner());
    result
}
