//! A wrapped allocator sees the same calls whether or not blocks get fresh addresses.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;

thread_local! {
    /// Calls of `alloc`, `dealloc` and `realloc`, and the live bytes.
    static BOOKS: Cell<[isize; 4]> = const { Cell::new([0; 4]) };
    static LIMIT: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct Counting;

fn enter(call: usize, bytes: isize) {
    let mut books = BOOKS.get();
    (books[call], books[3]) = (books[call] + 1, books[3] + bytes);
    BOOKS.set(books);
}

// SAFETY: every call that is not refused goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > LIMIT.get() {
            return std::ptr::null_mut();
        }
        enter(0, layout.size() as isize);
        // SAFETY: the caller's contract is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        enter(1, -(layout.size() as isize));
        // SAFETY: the caller's contract is passed on.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        if size > LIMIT.get() {
            return std::ptr::null_mut();
        }
        enter(2, size as isize - layout.size() as isize);
        // SAFETY: the caller's contract is passed on.
        unsafe { System.realloc(block, layout, size) }
    }
}

#[global_allocator]
static ALLOC: leakhound::Tracker<Counting> = leakhound::Tracker::wrapping(Counting);

/// The books after each step.
fn work() -> [[isize; 4]; 10] {
    BOOKS.set([0; 4]);
    LIMIT.set(100 << 20);
    let mut buffer = black_box(vec![7_u8; 5]);
    let books = [10, 2000, 2001, 2400, 130_000, 140_000, 2 << 20, 3 << 20, 90 << 20, 200 << 20]
        .map(|size| {
            assert_eq!(black_box(&mut buffer).try_reserve_exact(size).is_ok(), size < 100 << 20);
            assert_eq!(buffer, [7; 5]);
            BOOKS.get()
        });
    drop(buffer);
    assert_eq!(BOOKS.get()[3], 0);
    books
}

#[test]
fn its_books_and_its_limit_are_the_same_in_a_check() {
    // A thread's first blocks are fresh outside checks too.
    (0..3000).for_each(|_| drop(black_box(vec![1_u8; 1000])));
    let outside = work();
    assert!(outside[9][2] > 0 && outside[9][3] > 90 << 20, "{outside:?}");
    assert_eq!(leakhound::check(work), outside);
}
