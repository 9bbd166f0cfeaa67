//! The library that `cargo leakhound` loads into each program. `build.rs` builds it.
//!
//! Children inherit it, and a shell or a compiler leaks on purpose. So the tracker starts only in the
//! programs that `LEAKHOUND_PROGRAMS` lists. Anywhere else, each call is passed straight on.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

static TRACKER: leakhound::Tracker = leakhound::Tracker::new();
leakhound::track_malloc!();

#[global_allocator]
static ALLOCATOR: TrackerIfListed = TrackerIfListed;

struct TrackerIfListed;

unsafe extern "C" {
    fn getenv(name: *const c_char) -> *const c_char;
    fn readlink(path: *const c_char, target: *mut u8, length: usize) -> isize;
}

/// The variable has a path on each line. One that ends in `/` stands for all the programs under it,
/// but for build scripts. This does not allocate.
fn is_listed() -> bool {
    let mut path = [0; 4096];
    // SAFETY: the names are C strings, the buffer has this length, and the value is read at once.
    let (list, length) = unsafe {
        let list = getenv(c"LEAKHOUND_PROGRAMS".as_ptr());
        let list = if list.is_null() { c"" } else { CStr::from_ptr(list) };
        (list, readlink(c"/proc/self/exe".as_ptr(), path.as_mut_ptr(), path.len()))
    };
    let path = &path[..length.max(0) as usize];
    let is_built = |rest: &[u8]| {
        !rest.split(|&byte| byte == b'/').any(|name| name.starts_with(b"build-script-"))
    };
    list.to_bytes().split(|&byte| byte == b'\n').filter(|listed| !listed.is_empty()).any(|listed| {
        path == listed
            || (listed.ends_with(b"/") && path.strip_prefix(listed).is_some_and(is_built))
    })
}

fn allocator() -> &'static dyn GlobalAlloc {
    static IS_LISTED: OnceLock<bool> = OnceLock::new();
    if *IS_LISTED.get_or_init(is_listed) { &TRACKER } else { &System }
}

// SAFETY: every call goes to the same allocator.
unsafe impl GlobalAlloc for TrackerIfListed {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is passed on.
        unsafe { allocator().alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is passed on.
        unsafe { allocator().alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is passed on.
        unsafe { allocator().dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract is passed on.
        unsafe { allocator().realloc(block, layout, size) }
    }
}

/// The tracker of a program that has the allocator line calls this when it starts.
#[unsafe(no_mangle)]
pub extern "C" fn leakhound_stand_down() {
    leakhound::__private::malloc::stand_down();
}
