//! A vector in private memory, whose growth can fail but never aborts.

use std::ops::{Deref, DerefMut};

use allocator_api2::vec::Vec;

use super::{OutOfMemory, Private};

pub struct List<T>(Vec<T, Private>);

impl<T> List<T> {
    pub const fn new() -> Self {
        Self(Vec::new_in(Private))
    }

    pub fn with_capacity(capacity: usize) -> Result<Self, OutOfMemory> {
        let mut list = Self::new();
        list.0.try_reserve_exact(capacity).map_err(|_| OutOfMemory)?;
        Ok(list)
    }

    #[inline]
    pub fn push(&mut self, item: T) -> Result<(), OutOfMemory> {
        self.0.try_reserve(1).map_err(|_| OutOfMemory)?;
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

    #[inline]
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

    pub fn truncate(&mut self, length: usize) {
        self.0.truncate(length);
    }

    /// Keeps the items for the life of the process.
    pub fn leak(self) -> &'static mut [T] {
        self.0.leak()
    }
}

impl<T: Clone> List<T> {
    pub fn filled(item: T, length: usize) -> Result<Self, OutOfMemory> {
        let mut list = Self::with_capacity(length)?;
        list.0.resize(length, item);
        Ok(list)
    }

    pub fn copy_of(items: &[T]) -> Result<Self, OutOfMemory> {
        let mut list = Self::with_capacity(items.len())?;
        list.0.extend_from_slice(items);
        Ok(list)
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for List<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

#[test]
fn a_list_that_is_full_says_so() {
    let mut list = List::with_capacity(1).unwrap();
    assert_eq!([1, 2].map(|item| list.push_reserved(item)), [Ok(()), Err(OutOfMemory)]);
}
