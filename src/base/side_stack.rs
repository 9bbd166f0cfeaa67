//! Stacks of our own, for work that may not fit on the program's.

use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::mappings::{self, Purpose};
use crate::sys;

/// Enough for a scan and a report in unoptimised code. Only the pages in use take memory.
const BYTES: usize = 512 << 10;
/// How deep the allocator's frames that hold the address of a block can lie.
const USED_BYTES: usize = if cfg!(leakhound_unoptimised) { 12 << 10 } else { 2 << 10 };

/// The allocator's stacks that no thread is using. Any beyond these are unmapped.
static SPARE: [AtomicPtr<u8>; 32] = [const { AtomicPtr::new(null_mut()) }; 32];

pub struct SideStack {
    start: NonNull<u8>,
    purpose: Purpose,
}

impl SideStack {
    /// One that holds no word from earlier work, and leaves none behind.
    pub fn new() -> Option<Self> {
        Self::map(Purpose::Data)
    }

    /// One that is quick to get. Plain loops, since the caller's own stack may be nearly full.
    pub fn for_allocator() -> Option<Self> {
        let mut at = 0;
        while at < SPARE.len() {
            if let Some(start) = NonNull::new(SPARE[at].swap(null_mut(), Acquire)) {
                return Some(Self { start, purpose: Purpose::AllocatorStack });
            }
            at += 1;
        }
        Self::map(Purpose::AllocatorStack)
    }

    #[cold]
    fn map(purpose: Purpose) -> Option<Self> {
        let start = sys::HAS_SCAN.then(|| mappings::map(BYTES, purpose))??;
        let guard =
            start.map_addr(|address| address.saturating_add(sys::page_size() - mappings::ALIGN));
        // SAFETY: this is the mapping's second page, which nothing uses.
        // With no guard, an overflow would write to other memory, so the stack is given up.
        unsafe {
            if !sys::make_inaccessible(guard, sys::page_size()) {
                mappings::unmap(start);
                return None;
            }
        }
        Some(Self { start, purpose })
    }

    pub fn range(&self) -> Range<usize> {
        let mapping = self.start.as_ptr().expose_provenance() - mappings::ALIGN;
        mapping + 2 * sys::page_size()..mapping + BYTES
    }

    /// Runs `work` on this stack. A panic in it aborts.
    ///
    /// A scan takes the frames of the next thread on it for roots, unused slots included. An
    /// address left there would hide a leak, so the top is cleared afterwards.
    pub fn run(&mut self, work: &mut dyn FnMut()) {
        let range = self.range();
        let used = std::ptr::with_exposed_provenance_mut::<u8>(range.end - USED_BYTES);
        // SAFETY: the stack is ours alone, has a guard page, and is larger than what is cleared.
        unsafe {
            sys::call_on_stack(range, work);
            used.write_bytes(0, USED_BYTES);
        }
    }
}

impl Drop for SideStack {
    fn drop(&mut self) {
        let mut at = 0;
        while at < SPARE.len() && matches!(self.purpose, Purpose::AllocatorStack) {
            if SPARE[at].compare_exchange(null_mut(), self.start.as_ptr(), Release, Relaxed).is_ok()
            {
                return;
            }
            at += 1;
        }
        // SAFETY: `map` made it, and no one runs on it.
        unsafe { mappings::unmap(self.start) };
    }
}

#[test]
fn work_leaves_no_word_on_a_stack() {
    const WORD: usize = 0x1234_5678;
    let stack = SideStack::for_allocator();
    assert_eq!(stack.is_some(), sys::HAS_SCAN);
    let Some(mut stack) = stack else { return };
    let mut place = 0;
    stack.run(&mut || place = std::ptr::from_ref(std::hint::black_box(&[WORD, place])).addr());
    assert!(stack.range().contains(&place));
    // SAFETY: it is an aligned word of the stack, which is still ours.
    assert_eq!(unsafe { sys::load_word(place) }, 0);
}
