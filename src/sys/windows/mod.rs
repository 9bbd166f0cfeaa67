//! Windows on x86-64, with either toolchain.

mod exit;
mod faults;
mod interrupts;
pub mod memory;
mod modules;
pub mod placed;
mod process;
mod switch;
mod thread;
mod trap;
pub mod unwind;

pub use faults::{catch_faults, make_inaccessible, max_mappings};
pub use interrupts::{catch_interrupts, die_of_interrupt, is_interrupted};
pub use memory::{Reader, is_readable, map, page_size, prefer_huge_pages, unmap};
pub use modules::{module_of, std_is_shared, visit_nearby_roots};
pub use process::{exit_at_once, trusted_variable};
pub use switch::call_on_stack;
pub use thread::{
    ThreadId, dead_stack, full_thread_name, is_main_thread, notify_at_thread_end, progress_of,
    short_thread_name, spawn, stack_bounds, std_is_starting_thread, thread_handle, thread_id,
};
pub use trap::trap_if_debugged;
pub use unwind::visit_frames;

pub use super::image::Image;
pub use super::no_resources as resources;
#[cfg(test)]
pub use super::no_rules::test_stacks;
pub use super::no_rules::{
    HAS_RULES, code_version, is_permanent_code, is_signal_return, lacks_unwind_table, may_unwind,
    read_rule,
};

pub const HAS_SCAN: bool = true;
/// The heap's lists of free blocks point at where the next block will start.
pub const MALLOC_POINTS_AT_BLOCKS: bool = true;

pub fn watch_process() {
    thread::note_main_thread();
    exit::intercept();
}

/// Calls a function before `main`, or when our library is loaded.
macro_rules! run_before_main {
    ($function:path) => {
        #[used]
        #[unsafe(link_section = ".CRT$XCU")]
        static BEFORE_MAIN: extern "C" fn() = {
            extern "C" fn before_main() {
                $function();
            }
            before_main
        };
    };
}

pub fn first_frame_of_main() -> Option<usize> {
    None
}

pub fn stack_holds_thread_locals() -> bool {
    false
}

pub fn program_thread_locals() -> (std::ops::Range<usize>, usize) {
    (0..0, 0)
}

pub fn has_signal_stack() -> bool {
    false
}

pub fn is_sandboxed() -> bool {
    false
}

pub fn has_sanitizer() -> bool {
    let runtime = c"clang_rt.asan_dynamic-x86_64.dll";
    // SAFETY: the name is a C string.
    !unsafe { windows_sys::Win32::System::LibraryLoader::GetModuleHandleA(runtime.as_ptr().cast()) }
        .is_null()
}
