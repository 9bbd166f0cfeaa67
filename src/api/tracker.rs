//! The allocator that users install.

use std::alloc::{GlobalAlloc, Layout, System};

use crate::base;
use crate::config::Options;
use crate::heap::{self, Heap, Stated, sampled};
use crate::runtime::{self, Role};
use crate::sys::Word;
use crate::table::Flags;
use crate::thread::{self, Mode};

const UNDECIDED: usize = 0;
const TRACKING: usize = 1;
const SAMPLING: usize = 2;
const PASSING: usize = 3;

/// A global allocator that records every live block, and reports leaks when the process exits.
///
/// ```
/// #[global_allocator]
/// static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {}
/// ```
///
/// One tracker is active in a process. Any other passes its calls straight on.
#[derive(Debug)]
pub struct Tracker<Inner = System> {
    inner: Inner,
    state: Word,
    options: Options,
    is_wrapping: bool,
}

impl Tracker {
    /// A tracker with a heap of its own.
    #[must_use]
    pub const fn new() -> Self {
        let mut tracker = Self::wrapping(System);
        tracker.is_wrapping = false;
        tracker
    }
}

impl Default for Tracker {
    fn default() -> Self {
        Self::new()
    }
}

impl<Inner> Tracker<Inner> {
    /// A tracker over another allocator, such as mimalloc or jemalloc.
    ///
    /// ```
    /// use leakhound::Tracker;
    /// use std::alloc::System as MyAllocator;
    ///
    /// #[global_allocator]
    /// static ALLOC: Tracker<MyAllocator> = Tracker::wrapping(MyAllocator);
    /// # fn main() {}
    /// ```
    #[must_use]
    pub const fn wrapping(inner: Inner) -> Self {
        let state = Word::new(UNDECIDED);
        Self { inner, state, options: Options::new(), is_wrapping: true }
    }

    /// Sets the defaults that `LSAN_OPTIONS` and `LEAKHOUND_OPTIONS` override. See [`Options`].
    #[must_use]
    pub const fn with_options(mut self, options: Options) -> Self {
        self.options = options;
        self
    }
}

impl<Inner: GlobalAlloc> Tracker<Inner> {
    /// It is out of line, so that the other calls save no register.
    #[cold]
    #[inline(never)]
    unsafe fn allocate_first(&self, layout: Layout, zeroed: bool) -> *mut u8 {
        let id = std::ptr::from_ref(&self.state).addr();
        let allocator: &dyn GlobalAlloc = match runtime::start(id, self.options, self.is_wrapping) {
            Role::Undecided => &self.inner,
            role => {
                self.state.set(match role {
                    Role::Tracks => TRACKING,
                    Role::Samples => SAMPLING,
                    _ => PASSING,
                });
                self
            }
        };
        // SAFETY: the caller's contract is passed on.
        unsafe { if zeroed { allocator.alloc_zeroed(layout) } else { allocator.alloc(layout) } }
    }
}

/// Aborts if it is dropped. An inner allocator that unwinds, which none may, would leave the
/// tracker's records wrong and its caller's behaviour undefined.
struct AbortOnUnwind;

impl AbortOnUnwind {
    #[inline(always)]
    fn disarm(self) {
        let _ = std::mem::ManuallyDrop::new(self);
    }
}

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// Evaluates a call of [`Heap`].
macro_rules! tracked {
    ($tracker:expr, $method:ident($($argument:expr),*)) => {{
        let (guard, local) = (AbortOnUnwind, thread::local());
        invariant!(
            local.mode.get() == Mode::Busy || !base::holds_a_lock(),
            "the global allocator is called under a lock"
        );
        let result = heap::enter(
            local,
            #[inline(always)]
            move || Heap { inner: &$tracker.inner, language: Flags::NONE }.$method(local, $($argument),*),
        );
        guard.disarm();
        result
    }};
}

#[inline(always)]
fn stated(layout: Layout) -> Stated {
    Stated { size: layout.size(), align: layout.align() }
}

// Inlined, these would bloat std's containers, which would then not be inlined themselves.
// SAFETY: `Heap` returns blocks in its own memory, or inside larger ones from `inner`, which it frees with
// the layout that it asked for. Whether calls go through `Heap` never changes once it is decided, and a block
// from before that is freed before that.
unsafe impl<Inner: GlobalAlloc> GlobalAlloc for Tracker<Inner> {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is passed on.
        unsafe {
            match self.state.get() {
                TRACKING => {
                    tracked!(self, allocate(layout.size(), layout.align(), false)) as *mut u8
                }
                SAMPLING if sampled::is_due(layout.size()) => {
                    sampled::allocate(&self.inner, layout, false)
                }
                SAMPLING | PASSING => self.inner.alloc(layout),
                _ => self.allocate_first(layout, false),
            }
        }
    }

    #[inline(never)]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is passed on.
        unsafe {
            match self.state.get() {
                TRACKING => {
                    tracked!(self, allocate(layout.size(), layout.align(), true)) as *mut u8
                }
                SAMPLING if sampled::is_due(layout.size()) => {
                    sampled::allocate(&self.inner, layout, true)
                }
                SAMPLING | PASSING => self.inner.alloc_zeroed(layout),
                _ => self.allocate_first(layout, true),
            }
        }
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is passed on.
        unsafe {
            match self.state.get() {
                TRACKING => tracked!(self, free(block as usize, stated(layout))),
                SAMPLING if sampled::may_have_record(block) => {
                    sampled::free(&self.inner, block, layout)
                }
                _ => self.inner.dealloc(block, layout),
            }
        }
    }

    #[inline(never)]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract is passed on.
        unsafe {
            match self.state.get() {
                TRACKING => {
                    tracked!(self, reallocate(block as usize, stated(layout), size, layout.align()))
                        as *mut u8
                }
                SAMPLING if sampled::is_due(size) || sampled::may_have_record(block) => {
                    sampled::reallocate(&self.inner, block, layout, size)
                }
                _ => self.inner.realloc(block, layout, size),
            }
        }
    }
}
