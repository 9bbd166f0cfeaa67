//! A `Cell` whose methods are inlined in a debug build too. There, each of std's is a call.

use std::cell::UnsafeCell;

#[repr(transparent)]
pub struct Cell<T>(UnsafeCell<T>);

impl<T: Copy> Cell<T> {
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    #[inline(always)]
    pub fn get(&self) -> T {
        // SAFETY: it is not `Sync`, and no reference to the value is ever handed out.
        unsafe { *(self as *const Self as *const T) }
    }

    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: as in `get`.
        unsafe { *self.0.get() = value };
    }

    #[inline(always)]
    pub fn replace(&self, value: T) -> T {
        let before = self.get();
        self.set(value);
        before
    }
}
