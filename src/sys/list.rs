//! A vector whose growth can fail but never aborts, and that does not use the global allocator.

use std::alloc::Layout;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::OnceLock;

use allocator_api2::alloc::{AllocError, Allocator};
use allocator_api2::vec::Vec;

/// The OS refused to map more memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OutOfMemory;

/// An allocator that has no state of its own.
pub trait ListAllocator: Allocator {
    const INSTANCE: Self;
}

static LENT: OnceLock<&(dyn Allocator + Sync)> = OnceLock::new();

/// Gives this layer the memory for its own lists. Until then, they cannot grow.
pub fn lend_memory(memory: &'static (dyn Allocator + Sync)) {
    let _ = LENT.set(memory);
}

/// Allocates from what [`lend_memory`] was given.
pub struct Lent;

impl ListAllocator for Lent {
    const INSTANCE: Self = Self;
}

// SAFETY: every call goes to the same allocator, since that is set only once.
unsafe impl Allocator for Lent {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        LENT.get().ok_or(AllocError)?.allocate(layout)
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        if let Some(memory) = LENT.get() {
            // SAFETY: the caller's contract is passed on.
            unsafe { memory.deallocate(block, layout) };
        }
    }
}

pub struct List<T, A: ListAllocator = Lent>(Vec<T, A>);

impl<T, A: ListAllocator> List<T, A> {
    pub const fn new() -> Self {
        Self(Vec::new_in(A::INSTANCE))
    }

    pub fn with_capacity(capacity: usize) -> Result<Self, OutOfMemory> {
        let mut list = Self::new();
        list.0.try_reserve_exact(capacity).map_err(|_| OutOfMemory)?;
        Ok(list)
    }

    pub fn reserve_one(&mut self) -> Result<(), OutOfMemory> {
        self.0.try_reserve(1).map_err(|_| OutOfMemory)
    }

    #[inline]
    pub fn push(&mut self, item: T) -> Result<(), OutOfMemory> {
        if self.is_full() {
            self.reserve_one()?;
        }
        self.0.push(item);
        Ok(())
    }

    /// Adds to a list that must not grow. Fails if it was made with too little room.
    #[inline]
    pub fn push_reserved(&mut self, item: T) -> Result<(), OutOfMemory> {
        if self.is_full() {
            return Err(OutOfMemory);
        }
        self.0.push(item);
        Ok(())
    }

    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.0.len() == self.0.capacity()
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.0.pop()
    }

    pub fn remove(&mut self, index: usize) -> T {
        self.0.remove(index)
    }

    pub fn retain(&mut self, keep: impl FnMut(&T) -> bool) {
        self.0.retain(keep);
    }

    pub fn retain_mut(&mut self, keep: impl FnMut(&mut T) -> bool) {
        self.0.retain_mut(keep);
    }

    pub fn truncate(&mut self, length: usize) {
        self.0.truncate(length);
    }

    /// Keeps the items for the life of the process.
    pub fn leak(self) -> &'static mut [T]
    where
        A: 'static,
    {
        self.0.leak()
    }
}

impl<T: Clone, A: ListAllocator> List<T, A> {
    pub fn filled(item: T, length: usize) -> Result<Self, OutOfMemory> {
        let mut list = Self::with_capacity(length)?;
        list.0.resize(length, item);
        Ok(list)
    }

    /// It is one `memcpy`, where `extend_from_slice` takes several calls an item in a debug build.
    pub fn copy_of(items: &[T]) -> Result<Self, OutOfMemory>
    where
        T: Copy,
    {
        let mut list = Self::with_capacity(items.len())?;
        // SAFETY: the new list has room for them, and a copy of their bytes is a copy of the items.
        unsafe {
            std::ptr::copy_nonoverlapping(items.as_ptr(), list.0.as_mut_ptr(), items.len());
            list.0.set_len(items.len());
        }
        Ok(list)
    }
}

impl<T, A: ListAllocator> Default for List<T, A> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T, A: ListAllocator> Deref for List<T, A> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T, A: ListAllocator> DerefMut for List<T, A> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

/// For tests in this layer, which cannot reach the private memory of the next.
#[cfg(test)]
pub fn lend_the_global_allocator() {
    lend_memory(&allocator_api2::alloc::Global);
}

#[test]
fn a_list_that_is_full_says_so() {
    lend_the_global_allocator();
    let mut list = List::<_>::with_capacity(1).unwrap();
    assert_eq!([1, 2].map(|item| list.push_reserved(item)), [Ok(()), Err(OutOfMemory)]);
}
