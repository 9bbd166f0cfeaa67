//! Linux, with glibc or musl.

mod exit;
mod faults;
pub(super) mod libraries;
pub mod modules;
pub mod placed;
pub mod procfs;
mod reader;
pub mod registers;
pub mod resources;
pub mod sandbox;
#[macro_use]
pub(super) mod static_local;
mod switch;
#[cfg(test)]
pub mod test_stacks;
mod thread;
mod unwind;

pub use faults::{catch_faults, make_inaccessible, max_mappings};
pub use modules::{
    has_sanitizer, is_permanent_code, module_of, pin_own, program_thread_locals, visit_nearby_roots,
};
pub use procfs::{is_traced, progress_of};
pub use reader::{Reader, is_readable};
pub use sandbox::is_sandboxed;
pub use switch::call_on_stack;
pub use thread::{
    ThreadId, dead_stack, first_frame_of_main, full_thread_name, is_main_thread, short_thread_name,
    stack_bounds, stack_holds_thread_locals, thread_id,
};
pub use unwind::{
    HAS_RULES, code_version, is_signal_return, lacks_unwind_table, may_unwind, read_rule,
    visit_frames,
};

pub use super::image::Image;
pub use super::unix::{
    catch_interrupts, die_of_interrupt, exit_at_once, has_signal_stack, is_interrupted, map,
    notify_at_thread_end, page_size, spawn, std_is_shared, std_is_starting_thread, thread_handle,
    trap_if_debugged, trusted_variable, unmap,
};

pub const HAS_SCAN: bool = true;
/// glibc's bookkeeping points at chunk headers, which lie outside the blocks.
pub const MALLOC_POINTS_AT_BLOCKS: bool = !cfg!(target_env = "gnu");

pub fn watch_process() {
    super::unix::watch_threads_and_forks();
    modules::learn();
    is_main_thread();
    sandbox::note_inherited_filters();
}

/// Calls a function before `main`, or when our library is loaded. If it returns true, the library
/// stays loaded.
macro_rules! run_before_main {
    ($function:path) => {
        #[used]
        #[unsafe(link_section = ".init_array")]
        static BEFORE_MAIN: extern "C" fn() = {
            extern "C" fn before_main() {
                if $function() {
                    crate::sys::pin_own();
                }
            }
            before_main
        };
    };
}

/// Saves page faults in memory that will be used from end to end.
pub fn prefer_huge_pages(start: std::ptr::NonNull<u8>, length: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    if length < 2 * HUGE_PAGE || sandbox::Filter::current() != sandbox::Filter::None {
        return;
    }
    let page = start.as_ptr().map_addr(|address| address & !(page_size() - 1));
    // SAFETY: the advice changes no contents.
    unsafe { libc::madvise(page.cast(), length, libc::MADV_HUGEPAGE) };
}

/// Whether the C library is glibc, and not musl.
pub const IS_GLIBC: bool = cfg!(target_env = "gnu");
