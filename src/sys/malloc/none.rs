//! The stand-ins. `glibc.rs` describes them.

use std::ffi::c_void;

use super::{Client, Obstacle, Usage};

#[doc(hidden)]
#[macro_export]
macro_rules! __define_malloc {
    ($($functions:tt)*) => {};
}

pub fn prepare() -> Result<(), Obstacle> {
    Err(Obstacle::OtherMalloc)
}

pub fn next_is_glibc() -> bool {
    false
}

pub fn launch_record(_: usize) -> Option<(&'static [std::sync::atomic::AtomicU8], &'static [u8])> {
    None
}

pub fn std_is_starting_main() -> bool {
    false
}

pub fn allocate(_: usize, _: usize, _: bool) -> *mut u8 {
    std::ptr::null_mut()
}

pub unsafe fn reallocate(_: *mut u8, _: usize) -> *mut u8 {
    std::ptr::null_mut()
}

pub unsafe fn free(_: *mut u8) {}

pub unsafe fn usable_size(_: *mut u8) -> usize {
    0
}

pub fn aligned_alloc(_: usize, _: usize) -> *mut u8 {
    std::ptr::null_mut()
}

pub fn trim(_: usize) -> i32 {
    0
}

pub fn usage() -> Usage<usize> {
    Usage::default()
}

pub fn error() -> i32 {
    0
}

pub fn set_error(_: i32) {}

pub unsafe fn thread_attributes(_: usize, _: *mut c_void) -> i32 {
    0
}

pub fn fail() -> *mut u8 {
    std::ptr::null_mut()
}

pub fn client_at(_: usize) -> Client {
    Client::Program
}

pub fn dismiss_preload() {}

pub fn demangle(_: &str) -> Option<String> {
    None
}
