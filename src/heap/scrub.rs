//! Keeps stale pointers out of recycled memory, where they would hide leaks.

use std::ffi::{c_int, c_void};
use std::hint::black_box;

/// Allocators map larger blocks afresh and unmap them again, and reading one would take long.
const HUGE: usize = 32 << 20;
/// No platform has smaller pages.
const PAGE: usize = 4096;

/// Writes only to pages that hold something, so that untouched ones stay untouched.
///
/// # Safety
/// `block` is valid for writing `size` bytes.
#[inline(always)]
pub unsafe fn clear(block: *mut u8, size: usize) {
    // SAFETY: both stay within `size` bytes.
    unsafe {
        if size <= PAGE {
            fill(block as usize, 0, size);
        } else if size < HUGE {
            visit_written(block, size, |at, length| block.add(at).write_bytes(0, length));
        }
    }
}

/// # Safety
/// `start` is valid for writing `length` bytes.
#[inline(always)]
pub unsafe fn fill(start: usize, byte: u8, length: usize) {
    // SAFETY: the caller's promise is passed on. std's function takes several calls in a debug build.
    unsafe { memset(start as *mut c_void, byte as c_int, length) };
}

/// Where `to` `is_zeroed`, it leaves pages untouched that would stay zero.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub unsafe fn copy(from: *const u8, to: *mut u8, size: usize, is_zeroed: bool) {
    // SAFETY: each piece lies within `size` bytes.
    unsafe {
        if size <= PAGE || !is_zeroed {
            memcpy(to.cast(), from.cast(), size);
            return;
        }
        visit_written(from, size, |at, length| {
            to.add(at).copy_from_nonoverlapping(from.add(at), length)
        });
    }
}

unsafe extern "C" {
    /// It reads uninitialised bytes as they are, which Rust code may not.
    fn memcmp(first: *const c_void, second: *const c_void, length: usize) -> c_int;
    fn memcpy(to: *mut c_void, from: *const c_void, length: usize) -> *mut c_void;
    fn memset(start: *mut c_void, byte: c_int, length: usize) -> *mut c_void;
}

/// # Safety
/// `start` is valid for reading `length` bytes, which are a page at most.
unsafe fn is_zeroed(start: *const u8, length: usize) -> bool {
    static ZEROS: [u8; PAGE] = [0; PAGE];
    // SAFETY: both have that many bytes.
    unsafe { memcmp(black_box(start).cast(), ZEROS.as_ptr().cast(), length) == 0 }
}

/// # Safety
/// `start` is valid for reading `length` bytes.
pub unsafe fn is_filled(start: *const u8, length: usize, fill: u8) -> bool {
    let start = black_box(start);
    // SAFETY: the first byte is compared with the fill, and each other one with the byte before it.
    length == 0
        || unsafe {
            start.read_volatile() == fill
                && memcmp(start.cast(), start.add(1).cast(), length - 1) == 0
        }
}

/// Passes on the offset and the length of each run of pages that are not all zeros.
///
/// # Safety
/// `block` is valid for reading `size` bytes.
#[inline(never)]
unsafe fn visit_written(block: *const u8, size: usize, mut visit: impl FnMut(usize, usize)) {
    let (mut run_start, mut at) = (0, 0);
    while at < size {
        let length = (PAGE - (block.addr() + at) % PAGE).min(size - at);
        // SAFETY: these bytes lie in the block.
        if unsafe { is_zeroed(block.add(at), length) } {
            if run_start < at {
                visit(run_start, at - run_start);
            }
            run_start = at + length;
        }
        at += length;
    }
    visit(run_start, size - run_start);
}

#[test]
fn a_few_bytes_anywhere_are_copied_and_cleared() {
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..300 {
        let size = random.usize(1..20 * PAGE);
        let (mut block, mut copy) = (vec![0_u8; size + 2], vec![0_u8; size + 2]);
        (0..random.usize(..6)).for_each(|_| block[random.usize(1..=size)] = 7);
        let expected = block.clone();
        (block[0], block[size + 1]) = (9, 9);
        // SAFETY: both have `size` bytes after their first.
        unsafe {
            self::copy(block.as_ptr().add(1), copy.as_mut_ptr().add(1), size, true);
            clear(block.as_mut_ptr().add(1), size);
        }
        assert!(copy == expected && block == [vec![9], vec![0; size], vec![9]].concat());
    }
}
