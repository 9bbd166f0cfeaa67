//! All that is specific to an operating system or a CPU.
//!
//! Each platform's module offers the same names, which are listed here. Unless its documentation
//! says otherwise, none of them allocates from the global allocator.

#[macro_use]
mod weak;

mod context;
mod cpu;
mod helper_task;
#[cfg(any(not(unix), miri))]
mod no_signals;
#[cfg(all(unix, not(miri)))]
mod unix;

cfg_if::cfg_if! {
    if #[cfg(all(
        not(any(leakhound_portable, miri)),
        target_os = "linux",
        any(target_env = "gnu", target_env = "musl"),
        any(target_arch = "x86_64", target_arch = "aarch64"),
        target_pointer_width = "64",
    ))] {
        mod linux;
        mod native_local;
        use {linux as platform, native_local as locals};
    } else if #[cfg(all(not(any(leakhound_portable, miri)), windows, target_arch = "x86_64"))] {
        #[cfg_attr(target_env = "msvc", path = "native_local.rs")]
        #[cfg_attr(not(target_env = "msvc"), path = "keyed_local.rs")]
        mod locals;
        mod no_rules;
        mod windows;
        use windows as platform;
    } else {
        #[cfg_attr(all(not(miri), any(unix, all(windows, target_env = "gnu"))), path = "keyed_local.rs")]
        #[cfg_attr(not(all(not(miri), any(unix, all(windows, target_env = "gnu")))), path = "native_local.rs")]
        mod locals;
        mod no_rules;
        mod portable;
        use portable as platform;
    }
}

pub use context::{Context, Frame, RootFrame, ThreadView};
pub use cpu::{
    Position, clear_scratch_registers, code_address, load_word, skip_matching_probes,
    stack_pointer, untagged,
};
#[allow(unused_imports)]
use helper_task::{HELPER_STACK, HelperTask};
pub use locals::local;
// Signals.
#[cfg(any(not(unix), miri))]
pub use no_signals::{accept_signal, defer_signals, knows_signal, reserve_signal};
// Unwinding.
pub use platform::{HAS_RULES, code_version, is_permanent_code, may_unwind, module_of, read_rule};
// Scanning.
pub use platform::{HAS_SCAN, HeldHeap, MemoryMap, Reader, World, is_readable, visit_nearby_roots};
// Memory.
pub use platform::{MALLOC_POINTS_AT_BLOCKS, map, page_size, prefer_huge_pages, unmap};
// Memory at addresses of our choice.
pub use platform::placed;
// Output.
pub use platform::{TERMINALS_TAKE_COLOR, stdout_is_terminal, write_stderr, write_stdout};
// Threads.
pub use platform::{ThreadId, is_awake, is_main_thread, notify_at_thread_end, spawn, thread_id};
// The current thread's start, name and stack.
pub use platform::{
    call_on_stack, dead_stack, full_thread_name, has_signal_stack, short_thread_name, stack_bounds,
    stack_holds_thread_locals, std_is_starting_thread,
};
// Guard pages.
pub use platform::{catch_faults, make_inaccessible, max_mappings};
// The process.
pub use platform::{
    exit_at_once, install_hooks, is_sandboxed, std_is_shared, trap_if_debugged, trusted_variable,
};
#[cfg(all(unix, not(miri)))]
pub use unix::{accept_signal, defer_signals, knows_signal, reserve_signal};
pub use weak::leakhound_break_alloc;

/// Whether Miri, Valgrind or a sanitizer is watching the program. Our padding would hide errors
/// from it, and our reads of freed and unused memory would seem to be errors.
pub fn is_under_another_checker() -> bool {
    cfg!(miri) || cpu::is_under_valgrind() || platform::has_sanitizer()
}

/// Fills `words` from the aligned `address` on, if all those pages can be read.
///
/// # Safety
/// No other thread unmaps or protects them meanwhile.
pub unsafe fn read_if_readable(address: usize, words: &mut [usize]) -> bool {
    let Some(end) = address.checked_add(size_of_val(words)) else { return false };
    let page_size = page_size();
    if !(address & !(page_size - 1)..end).step_by(page_size).all(is_readable) {
        return false;
    }
    let mut at = 0;
    while at < words.len() {
        // SAFETY: its page could be read just now, and the caller promises that it still can.
        words[at] = unsafe { load_word(address + at * size_of::<usize>()) };
        at += 1;
    }
    true
}

/// A thread's name as the kernel keeps it, padded with zeros.
pub type ShortName = [u8; 16];

/// An access to memory that the CPU refused.
#[derive(Clone, Copy)]
pub struct Fault {
    pub address: usize,
    pub is_write: bool,
    pub instruction: usize,
    pub frame_pointer: usize,
    pub stack_pointer: usize,
}

/// What the tracker has learned of a thread's stacks, for stopping it with a signal.
#[derive(Default)]
#[allow(dead_code, reason = "only Linux sends signals")]
pub struct KnownStacks {
    pub own: std::ops::Range<usize>,
    pub has_signal_stack: bool,
}

/// Is shown all of the process's memory that may hold pointers.
#[allow(dead_code, reason = "only Linux needs more than `area`")]
pub trait AreaVisitor {
    fn area(&mut self, range: std::ops::Range<usize>);
    /// Pages that are in memory, though perhaps not yet in this process's page tables.
    fn resident_pages(&mut self, range: std::ops::Range<usize>);
    /// The data of one chunk that `malloc` has handed out.
    fn chunk(&mut self, range: std::ops::Range<usize>);
    /// Reads for the map's own use. `None` if that fails, or if nothing more is wanted.
    fn word(&mut self, address: usize) -> Option<usize>;
}

/// Passes on each frame's return address and stack pointer while `visit` returns true.
#[inline(always)]
pub fn trace(visit: &mut dyn FnMut(usize, usize) -> bool) {
    if !may_unwind() {
        return;
    }
    // Only there does the unwinder share state, in dbghelp.
    if cfg!(all(windows, any(target_arch = "x86", target_arch = "arm"))) {
        return backtrace::trace(|frame| visit(frame.ip().addr(), frame.sp().addr()));
    }
    // SAFETY: the unwinders that `backtrace` uses here need no lock of its own, and that lock could
    // be held by a thread that waits for this allocation.
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            visit(code_address(frame.ip().addr()), frame.sp().addr())
        });
    }
}
