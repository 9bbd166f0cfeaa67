//! Blocks at fresh addresses.
//!
//! An allocator that the user has wrapped may count, limit or refuse allocations. So for each fresh
//! block it is asked for the usual chunk too, which is held as a token until the block is freed. If
//! no fresh address can be had, that chunk is the block.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::block::{Block, padded};
use super::fresh::{self, Growth};
use super::{Policy, scrub};
use crate::sys;
use crate::table::Flags;
use crate::thread::{self, Local};

/// The token's address is kept this far before the block, in front of the redzone.
const TOKEN_OFFSET: usize = 32;
/// A token takes address space, and on Windows memory, so a larger block is not held twice.
const MAX_WITH_TOKEN: usize = 1 << 30;
/// No block costs more credit than this, so that a thread's first large ones are fresh too.
const MAX_COST: usize = 16 << 10;

static HOLDS_TOKENS: AtomicBool = AtomicBool::new(false);
static LARGEST_RECYCLED: AtomicUsize = AtomicUsize::new(usize::MAX);

pub fn configure(is_wrapping: bool, will_scan: bool) {
    HOLDS_TOKENS.store(is_wrapping, Relaxed);
    if will_scan {
        LARGEST_RECYCLED.store(if is_wrapping { usize::MAX } else { fresh::MAX_SMALL }, Relaxed);
        fresh::configure();
    }
}

#[inline(always)]
pub fn holds_tokens() -> bool {
    HOLDS_TOKENS.load(Relaxed)
}

/// Whether the thread's next block should be fresh, whatever its size.
#[inline(always)]
pub fn is_wanted(local: &Local) -> bool {
    sys::HAS_SCAN && (local.heap.fresh_credit.get() != 0 || local.is_checked())
}

/// The system's allocator would map such a block by itself, so a fresh address costs nothing. It
/// also spares us from reading every page, to see whether it has to be cleared.
#[inline(always)]
pub fn is_free_of_cost(size: usize) -> bool {
    sys::HAS_SCAN && size > LARGEST_RECYCLED.load(Relaxed)
}

/// New pages are slow to fill. So once the program has filled a large block and freed it, blocks up
/// to its size are left to the inner allocator, which recycles them. glibc does the same.
///
/// # Safety
/// The block is live.
unsafe fn learn_from(block: Block) {
    let size = block.layout.size();
    // SAFETY: the samples lie in the block, which is large.
    let is_written = |eighths| unsafe { scrub::is_written(block.start.add(size / 8 * eighths)) };
    if is_free_of_cost(size) && size < scrub::HUGE && [3, 5, 7].into_iter().any(is_written) {
        LARGEST_RECYCLED.fetch_max(size, Relaxed);
    }
}

/// A heap below 4 GiB, as in an executable that is not position-independent, has addresses that
/// look like everyday numbers. A thread that is given one uses fresh addresses from then on.
#[inline(always)]
pub fn avoid_if_low(local: &Local, address: usize) {
    if sys::HAS_SCAN && address <= u32::MAX as usize {
        local.heap.fresh_credit.set(usize::MAX);
    }
}

fn padded_fresh(layout: Layout) -> Option<(usize, Layout)> {
    // `fresh` wants a block that is aligned to more than a page to be as long as its alignment. Any
    // front padding makes it so.
    padded(layout, if holds_tokens() || layout.align() > 4096 { TOKEN_OFFSET / 2 } else { 0 })
}

impl Block {
    /// A zeroed block at a fresh address, or else an ordinary one.
    #[inline(never)]
    pub fn obtain_fresh(
        inner: &dyn GlobalAlloc,
        layout: Layout,
        flags: Flags,
        zeroed: bool,
        policy: &Policy,
    ) -> Option<Self> {
        let ordinary = || Self::obtain_out_of_line(inner, layout, flags, zeroed, policy);
        let token = if holds_tokens() { Some(ordinary()?) } else { None };
        let Some(block) = Self::place(layout, flags, policy, Growth::New) else {
            return token.or_else(ordinary);
        };
        if let Some(token) = token {
            // SAFETY: both are new.
            unsafe {
                // A chunk that holds no block is a root. Reading a large one would map its pages.
                if !fresh::is_large(layout.size()) {
                    token.clear();
                }
                block.hold(token);
            }
        }
        Some(block)
    }

    /// It is out of line, to keep its callers' frames small.
    #[inline(never)]
    fn obtain_out_of_line(
        inner: &dyn GlobalAlloc,
        layout: Layout,
        flags: Flags,
        zeroed: bool,
        policy: &Policy,
    ) -> Option<Self> {
        Self::obtain(inner, layout, flags, zeroed, policy)
    }

    fn place(layout: Layout, flags: Flags, policy: &Policy, growth: Growth) -> Option<Self> {
        let (local, (front, outer)) = (thread::local(), padded_fresh(layout)?);
        let is_too_large = holds_tokens() && layout.size() > MAX_WITH_TOKEN;
        let base = if is_too_large { None } else { fresh::allocate(local, outer, growth) };
        local
            .heap
            .fresh_credit
            .set(local.heap.fresh_credit.get().saturating_sub(outer.size().min(MAX_COST)));
        // SAFETY: `base` has the padded layout.
        unsafe { Self::within(base?, front, layout, flags | Flags::FRESH, policy) }
    }

    /// Stores the token's address. That word outlasts the token, and would then hide a leak at the
    /// same address, so it is inverted.
    ///
    /// # Safety
    /// The block is fresh and live, and tokens are held.
    unsafe fn hold(self, token: Self) {
        let inverted = !token.start.expose_provenance();
        // SAFETY: this word lies in the front padding.
        unsafe { self.start.sub(TOKEN_OFFSET).cast::<usize>().write_unaligned(inverted) };
    }

    /// # Safety
    /// The block is fresh and live.
    unsafe fn token(self) -> Option<Self> {
        holds_tokens().then(|| {
            // SAFETY: `hold` wrote this word.
            let inverted = unsafe { self.start.sub(TOKEN_OFFSET).cast::<usize>().read_unaligned() };
            let start = std::ptr::with_exposed_provenance_mut(!inverted);
            Self { start, layout: self.layout, flags: self.flags.only(Flags::IGNORED) }
        })
    }

    /// # Safety
    /// The block is fresh and live. If this succeeds, it is not used again.
    #[inline(never)]
    pub unsafe fn resize_fresh(
        self,
        inner: &dyn GlobalAlloc,
        layout: Layout,
        policy: &Policy,
    ) -> Option<Self> {
        let ((front, from), (_, to)) = (padded_fresh(self.layout)?, padded_fresh(layout)?);
        let (base, flags) = (self.start.wrapping_sub(front), self.flags.only(Flags::IGNORED));
        // SAFETY: the block and its token are ours. Once the token has changed nothing can fail,
        // since it can serve as the block.
        unsafe {
            let token = match self.token() {
                Some(token) => Some(token.resize(inner, layout, policy)?),
                None => None,
            };
            let resized = if fresh::resize(base, from.size(), to.size()) {
                Self::within(base, front, layout, self.flags, policy)?
            } else {
                let ordinary = || Self::obtain_out_of_line(inner, layout, flags, false, policy);
                let moved = Self::place(layout, flags, policy, Growth::Outgrown)
                    .or(token)
                    .or_else(ordinary)?;
                moved.copy_from(self.start, layout.size().min(self.layout.size()));
                self.clear();
                fresh::free(thread::local(), base, from.size());
                moved
            };
            if let Some(token) = token.filter(|_| resized.flags.any(Flags::FRESH)) {
                resized.hold(token);
            }
            Some(resized)
        }
    }

    /// # Safety
    /// The block is fresh, and is not used again.
    #[inline(never)]
    pub unsafe fn release_fresh(self, inner: &dyn GlobalAlloc) {
        // SAFETY: this undoes `obtain_fresh`.
        unsafe {
            learn_from(self);
            if let Some(token) = self.token() {
                token.release(inner);
            }
            if let Some((front, outer)) = padded_fresh(self.layout) {
                fresh::free(thread::local(), self.start.wrapping_sub(front), outer.size());
            }
        }
    }
}
