//! Windows on x86-64, with either toolchain.

mod exit;
mod faults;
mod memory;
mod modules;
pub mod placed;
mod process;
mod switch;
mod thread;
mod unwind;
mod world;

pub use faults::{catch_faults, make_inaccessible, max_mappings};
pub use memory::{MemoryMap, Reader, is_readable, map, page_size, prefer_huge_pages, unmap};
pub use modules::{module_of, std_is_shared, visit_nearby_roots};
pub use process::{
    exit_at_once, stdout_is_terminal, trap_if_debugged, trusted_variable, write_stderr,
    write_stdout,
};
pub use switch::call_on_stack;
pub use thread::{
    ThreadId, dead_stack, full_thread_name, is_awake, is_main_thread, notify_at_thread_end,
    short_thread_name, spawn, stack_bounds, std_is_starting_thread, thread_id,
};
pub use unwind::visit_frames;
pub use world::{HeldHeap, World};

pub use super::no_rules::{HAS_RULES, code_version, is_permanent_code, may_unwind, read_rule};

pub const HAS_SCAN: bool = true;
/// The heap's lists of free blocks point at where the next block will start.
pub const MALLOC_POINTS_AT_BLOCKS: bool = true;
/// A console takes colour only once a program has asked it to.
pub const TERMINALS_TAKE_COLOR: bool = false;

pub fn install_hooks() {
    thread::note_main_thread();
    exit::intercept();
}

#[used]
#[unsafe(link_section = ".CRT$XCU")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn before_main() {
        crate::start::is_global_allocator();
    }
    before_main
};

pub fn stack_holds_thread_locals() -> bool {
    false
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
