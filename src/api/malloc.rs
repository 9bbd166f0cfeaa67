//! C's allocation functions, as [`track_malloc!`](crate::track_malloc) defines them.
//!
//! Each is inlined into the function of that name, so that it can see who has called that.
#![allow(
    missing_docs,
    clippy::missing_safety_doc,
    reason = "each has the contract of C's function"
)]

use std::ffi::c_void;

use crate::base::notice;
use crate::heap::malloc;
use crate::runtime::{self, coverage};
pub use crate::sys::malloc::Usage;
use crate::sys::malloc::{self as system, IS_PRELOAD};
use crate::{stack, sys};

pub extern "C" fn start() {
    if runtime::is_active() && runtime::why_not_exact().is_none() {
        match system::prepare() {
            Ok(()) => malloc::set_tracking(true),
            Err(obstacle) => coverage::note_obstacle(obstacle),
        }
    } else if !IS_PRELOAD && !runtime::is_global_allocator() {
        notice(format_args!(
            "track_malloc! does nothing, since Tracker is not the global allocator"
        ));
    }
}

/// For the preloaded library, in a program that has a tracker of its own. Returns whether the calls
/// that it passes on reach glibc.
pub fn stand_down() -> bool {
    malloc::set_tracking(false);
    runtime::cancel_reports();
    system::next_is_glibc()
}

#[inline(always)]
fn allocate(size: usize, align: usize, zeroed: bool) -> *mut u8 {
    let caller = caller();
    coverage::note_malloc(size, caller);
    malloc::allocate(size, align, zeroed, caller)
}

#[inline(always)]
fn caller() -> usize {
    if malloc::tracked_thread().is_some() { stack::caller() } else { 0 }
}

#[inline(always)]
pub fn malloc(size: usize) -> *mut u8 {
    allocate(size, 1, false)
}

#[inline(always)]
pub fn calloc(count: usize, size: usize) -> *mut u8 {
    allocate(count.saturating_mul(size), 1, true)
}

/// glibc rounds the alignment up to a power of two.
#[inline(always)]
pub fn memalign(align: usize, size: usize) -> *mut u8 {
    match align.checked_next_power_of_two() {
        Some(align) => allocate(size, align, false),
        None => system::allocate(size, align, false),
    }
}

/// What an alignment that is no power of two gives depends on glibc's version.
#[inline(always)]
pub fn aligned_alloc(align: usize, size: usize) -> *mut u8 {
    if align.is_power_of_two() {
        allocate(size, align, false)
    } else {
        system::aligned_alloc(align, size)
    }
}

#[inline(always)]
pub unsafe fn posix_memalign(result: *mut *mut u8, align: usize, size: usize) -> i32 {
    const ENOMEM: i32 = 12;
    const EINVAL: i32 = 22;
    if !align.is_power_of_two() || align < size_of::<usize>() {
        return EINVAL;
    }
    let error = system::error();
    let block = memalign(align, size);
    system::set_error(error);
    if block.is_null() {
        return ENOMEM;
    }
    // SAFETY: the caller has passed a place for the pointer.
    unsafe { result.write(block) };
    0
}

#[inline(always)]
pub fn valloc(size: usize) -> *mut u8 {
    memalign(sys::page_size(), size)
}

#[inline(always)]
pub fn pvalloc(size: usize) -> *mut u8 {
    valloc(size.checked_next_multiple_of(sys::page_size()).unwrap_or(usize::MAX))
}

#[inline(always)]
pub unsafe fn realloc(block: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: the caller's contract is passed on.
    unsafe { malloc::reallocate(block, size, caller()) }
}

#[inline(always)]
pub unsafe fn free(block: *mut u8) {
    // SAFETY: the caller's contract is passed on.
    unsafe { malloc::free(block, if malloc::is_interrupting() { stack::caller() } else { 0 }) }
}

pub unsafe fn malloc_usable_size(block: *mut u8) -> usize {
    // SAFETY: the caller's contract is passed on.
    unsafe { malloc::usable_size(block) }
}

/// It allocates under the thread's own lock. To record that, we would call it again, and deadlock.
pub unsafe fn pthread_getattr_np(thread: usize, attributes: *mut c_void) -> i32 {
    coverage::note_stack_query();
    // SAFETY: the caller's contract is passed on.
    malloc::untracked(|| unsafe { system::thread_attributes(thread, attributes) })
}

pub fn malloc_trim(pad: usize) -> i32 {
    i32::from(malloc::trim()) | system::trim(pad)
}

/// The sums are over both glibc's heap and ours, which counts as one more arena.
pub fn mallinfo2() -> Usage<usize> {
    let (Usage(mut fields), (held, in_use)) = (system::usage(), malloc::bytes_held_and_in_use());
    for (field, bytes) in
        [(Usage::ARENA, held), (Usage::IN_USE, in_use), (Usage::FREE, held - in_use)]
    {
        fields[field] += bytes;
    }
    Usage(fields)
}

/// As in glibc, a sum that is too large wraps around.
pub fn mallinfo() -> Usage<i32> {
    Usage(mallinfo2().0.map(|field| field as i32))
}
