//! A vector whose growth can fail but never aborts, and that does not use the global allocator.

use std::alloc::Layout;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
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

/// It keeps a vector's parts, since a debug build takes several calls to get at each.
pub struct List<T, A: ListAllocator = Lent> {
    start: *mut T,
    length: usize,
    capacity: usize,
    owns: PhantomData<Vec<T, A>>,
}

// SAFETY: it owns its items, as a vector does.
unsafe impl<T: Send, A: ListAllocator> Send for List<T, A> {}
// SAFETY: as above.
unsafe impl<T: Sync, A: ListAllocator> Sync for List<T, A> {}

impl<T, A: ListAllocator> List<T, A> {
    pub const fn new() -> Self {
        const { assert!(size_of::<T>() != 0) };
        Self { start: NonNull::dangling().as_ptr(), length: 0, capacity: 0, owns: PhantomData }
    }

    pub fn with_capacity(capacity: usize) -> Result<Self, OutOfMemory> {
        if capacity == 0 {
            return Ok(Self::new());
        }
        let Ok(layout) = Layout::array::<T>(capacity) else { return Err(OutOfMemory) };
        let Ok(memory) = A::INSTANCE.allocate(layout) else { return Err(OutOfMemory) };
        Ok(Self { start: memory.as_ptr() as *mut T, length: 0, capacity, owns: PhantomData })
    }

    /// If `work` panics, the items are lost.
    fn as_vector<R>(&mut self, work: impl FnOnce(&mut Vec<T, A>) -> R) -> R {
        let Self { start, length, capacity, .. } = *ManuallyDrop::new(std::mem::take(self));
        // SAFETY: these are a vector's parts, which `self` no longer has.
        let mut vector = ManuallyDrop::new(unsafe {
            Vec::from_raw_parts_in(start, length, capacity, A::INSTANCE)
        });
        let result = work(&mut vector);
        (self.start, self.length, self.capacity) =
            (vector.as_mut_ptr(), vector.len(), vector.capacity());
        result
    }

    pub fn reserve_one(&mut self) -> Result<(), OutOfMemory> {
        self.as_vector(|vector| vector.try_reserve(1)).map_err(|_| OutOfMemory)
    }

    #[inline(always)]
    pub fn push(&mut self, item: T) -> Result<(), OutOfMemory> {
        if self.is_full() {
            self.reserve_one()?;
        }
        self.push_reserved(item)
    }

    /// Adds to a list that must not grow. Fails if it was made with too little room.
    #[inline(always)]
    pub fn push_reserved(&mut self, item: T) -> Result<(), OutOfMemory> {
        if self.is_full() {
            return Err(OutOfMemory);
        }
        // SAFETY: there is room for it. No old value is dropped.
        unsafe {
            *(self.start.wrapping_add(self.length) as *mut ManuallyDrop<T>) =
                ManuallyDrop::new(item)
        };
        self.length += 1;
        Ok(())
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.length == self.capacity
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        if self.length == 0 {
            return None;
        }
        self.length -= 1;
        // SAFETY: it was an item, and no longer counts as one.
        Some(unsafe { self.start.wrapping_add(self.length).read() })
    }

    pub fn remove(&mut self, index: usize) -> T {
        self.as_vector(|vector| vector.remove(index))
    }

    pub fn retain(&mut self, keep: impl FnMut(&T) -> bool) {
        self.as_vector(|vector| vector.retain(keep));
    }

    pub fn retain_mut(&mut self, keep: impl FnMut(&mut T) -> bool) {
        self.as_vector(|vector| vector.retain_mut(keep));
    }

    pub fn truncate(&mut self, length: usize) {
        self.as_vector(|vector| vector.truncate(length));
    }

    /// Keeps the items for the life of the process.
    pub fn leak(self) -> &'static mut [T] {
        let list = ManuallyDrop::new(self);
        // SAFETY: they are never freed, and nothing else refers to them.
        unsafe { &mut *std::ptr::slice_from_raw_parts_mut(list.start, list.length) }
    }
}

impl<T: Copy, A: ListAllocator> List<T, A> {
    pub fn filled(item: T, length: usize) -> Result<Self, OutOfMemory> {
        let mut list = Self::with_capacity(length)?;
        while list.push_reserved(item).is_ok() {}
        Ok(list)
    }

    pub fn copy_of(items: &[T]) -> Result<Self, OutOfMemory> {
        let mut list = Self::with_capacity(items.len())?;
        // SAFETY: the new list has room for them, and a copy of their bytes is a copy of the items.
        unsafe { std::ptr::copy_nonoverlapping(items.as_ptr(), list.start, items.len()) };
        list.length = items.len();
        Ok(list)
    }
}

impl<A: ListAllocator> List<usize, A> {
    pub fn extend_zeroed(&mut self, count: usize) -> Result<(), OutOfMemory> {
        if self.capacity - self.length < count {
            self.as_vector(|vector| vector.try_reserve(count)).map_err(|_| OutOfMemory)?;
        }
        // SAFETY: there is room for them, and zeros make numbers.
        unsafe { self.start.add(self.length).write_bytes(0, count) };
        self.length += count;
        Ok(())
    }
}

impl<T, A: ListAllocator> Drop for List<T, A> {
    fn drop(&mut self) {
        // SAFETY: these are a vector's parts, and are not used again.
        drop(unsafe {
            Vec::from_raw_parts_in(self.start, self.length, self.capacity, A::INSTANCE)
        });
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
        // SAFETY: these are the items.
        unsafe { &*std::ptr::slice_from_raw_parts(self.start, self.length) }
    }
}

impl<T, A: ListAllocator> DerefMut for List<T, A> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: these are the items.
        unsafe { &mut *std::ptr::slice_from_raw_parts_mut(self.start, self.length) }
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
