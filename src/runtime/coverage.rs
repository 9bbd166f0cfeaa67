//! Whether the program's blocks reach the tracker at all.
//!
//! The preloaded tracker sees only `malloc`, and a Rust program may have an allocator of its own. It
//! can tell from std's start: between giving the main thread a signal stack and handling `SIGSEGV`,
//! std allocates a little, through the global allocator. That holds under LTO and with no symbols.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use crate::scan::ScanError;
use crate::sys;
use crate::sys::malloc::{Client, Obstacle};
use crate::thread::{self, MayAllocate};

/// How many more calls of `malloc` may be part of std's start.
static WATCHED_CALLS: AtomicU8 = AtomicU8::new(0);
static HAS_SEEN_RUST: AtomicBool = AtomicBool::new(false);
static OBSTACLE: OnceLock<ScanError> = OnceLock::new();

pub fn note_obstacle(obstacle: Obstacle) {
    let _ = OBSTACLE.set(match obstacle {
        Obstacle::OtherMalloc => ScanError::OwnMalloc,
        Obstacle::Bypass => ScanError::MallocBypassed,
    });
}

/// std asks for the bounds of the main thread's stack just before it allocates.
pub fn note_stack_query() {
    static HAS_BEEN_ASKED: AtomicBool = AtomicBool::new(false);
    if sys::malloc::IS_PRELOAD
        && thread::local().mode.get() == thread::Mode::User
        && !HAS_BEEN_ASKED.swap(true, Relaxed)
    {
        WATCHED_CALLS.store(8, Relaxed);
    }
}

#[inline(always)]
pub fn note_malloc(size: usize, caller: usize) {
    if sys::malloc::IS_PRELOAD && WATCHED_CALLS.load(Relaxed) != 0 {
        watch(size, caller);
    }
}

#[cold]
fn watch(size: usize, caller: usize) {
    /// An arena that comes from `malloc` is larger, and its blocks cannot be told apart.
    const MAX_SIZE: usize = 128;
    if caller != 0 && sys::malloc::client_at(caller) == Client::Program {
        let is_rusts = size <= MAX_SIZE && sys::malloc::std_is_starting_main();
        HAS_SEEN_RUST.fetch_or(is_rusts, Relaxed);
        WATCHED_CALLS.store(
            if is_rusts { 0 } else { WATCHED_CALLS.load(Relaxed).saturating_sub(1) },
            Relaxed,
        );
    }
}

/// Why some of the program's blocks cannot have a record, if that is so.
pub fn why_partly_unseen(_: &MayAllocate) -> Option<ScanError> {
    let is_seen =
        !sys::malloc::IS_PRELOAD || HAS_SEEN_RUST.load(Relaxed) || !may_have_own_allocator();
    OBSTACLE.get().copied().or((!is_seen).then_some(ScanError::OwnAllocator))
}

/// An older std allocates nothing at its start, and a program need not be Rust. Then its file has to tell.
fn may_have_own_allocator() -> bool {
    let Some(image) = sys::Image::open("/proc/self/exe") else { return true };
    let has = |section, text: &str| {
        memchr::memmem::find(image.section(section), text.as_bytes()).is_some()
    };
    // This function is std's own allocator.
    has(".comment", "rustc version") && !has(".strtab", "__rdl_alloc\0")
}
