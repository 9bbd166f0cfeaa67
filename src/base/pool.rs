//! A small size-class allocator over our own mappings.

use std::alloc::Layout;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};

use super::mappings::{self, Purpose};
use super::{Mutex, Rank, mutex};
use crate::sys;

const MIN_SIZE: usize = 128;
/// Anything larger gets a mapping of its own, which goes back to the OS when it is freed.
const MAX_SIZE: usize = 256 << 10;
/// Eight classes for each doubling waste at most an eighth.
const STEPS: usize = 8;
const CLASSES: usize = (MAX_SIZE.ilog2() - MIN_SIZE.ilog2()) as usize * STEPS + 1;
const ALIGN: usize = MIN_SIZE / STEPS;
const MAX_CHUNK: usize = 32 << 20;

type Link = Option<NonNull<u8>>;

pub struct Pool {
    free: [Link; CLASSES],
    unused: NonNull<u8>,
    unused_size: usize,
    mapped: usize,
}

// SAFETY: the pool owns the memory that it points at.
unsafe impl Send for Pool {}

pub static POOL: Mutex<Pool> = mutex(
    Rank::Pool,
    Pool { free: [None; CLASSES], unused: NonNull::dangling(), unused_size: 0, mapped: 0 },
);

/// The class that holds `size`, and that class's own size.
fn class_of(size: usize) -> (usize, usize) {
    let size = size.max(MIN_SIZE);
    let step = (1 << size.ilog2()) / STEPS;
    let steps = size.div_ceil(step);
    ((size.ilog2() - MIN_SIZE.ilog2()) as usize * STEPS + steps - STEPS, steps * step)
}

impl Pool {
    fn take(&mut self, size: usize) -> Option<NonNull<u8>> {
        let (class, size) = class_of(size);
        if let Some(block) = self.free[class] {
            // SAFETY: `deallocate` wrote a link at the start of each free block.
            self.free[class] = unsafe { block.cast::<Link>().read() };
            return Some(block);
        }
        if self.unused_size < size {
            let chunk = (self.mapped / 2).clamp(2 * MAX_SIZE, MAX_CHUNK);
            self.unused = mappings::map(chunk, Purpose::Data)?;
            sys::prefer_huge_pages(self.unused, chunk);
            self.unused_size = chunk;
            self.mapped += chunk;
        }
        let block = self.unused;
        // SAFETY: at least `size` bytes of the chunk are unused.
        self.unused = unsafe { block.add(size) };
        self.unused_size -= size;
        Some(block)
    }
}

/// The allocator of everything that the tracker keeps inside `alloc` or during a scan.
#[derive(Clone, Copy, Default)]
pub struct Private;

impl sys::ListAllocator for Private {
    const INSTANCE: Self = Self;
}

// SAFETY: blocks are disjoint, aligned to `ALIGN` or better, and stay mapped until freed.
unsafe impl Allocator for Private {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        const { assert!(ALIGN <= mappings::ALIGN) };
        let block = match layout.size() {
            _ if layout.align() > ALIGN => None,
            size @ ..=MAX_SIZE => POOL.lock().take(size),
            size => mappings::map(size, Purpose::Data),
        };
        Ok(NonNull::slice_from_raw_parts(block.ok_or(AllocError)?, layout.size()))
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        if layout.size() > MAX_SIZE {
            // SAFETY: `allocate` mapped a block of this size by itself.
            return unsafe { mappings::unmap(block) };
        }
        let free = &mut POOL.lock().free[class_of(layout.size()).0];
        // SAFETY: the block is ours again, and large and aligned enough for a link.
        unsafe { block.cast::<Link>().write(free.replace(block)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_has_one_aligned_size_that_fits() {
        let mut sizes = [None; CLASSES];
        for size in 1..=MAX_SIZE {
            let (class, rounded) = class_of(size);
            assert!(rounded >= size && rounded % ALIGN == 0);
            assert_eq!(*sizes[class].get_or_insert(rounded), rounded);
        }
    }
}
