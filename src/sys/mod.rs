//! The operating system and the CPU. This layer knows nothing else of the tracker.
//!
//! A platform is a folder that fills the lists below. The first is required. For each of the
//! others, it can take the stand-ins of `portable` until it has its own. Unless its documentation
//! says otherwise, no primitive allocates from the global allocator.

#[macro_use]
mod weak;

mod backoff;
mod clock;
mod context;
mod cpu;
mod file_lock;
mod helper_task;
mod hooks;
mod inspection;
mod list;
pub mod malloc;
#[cfg(any(not(unix), miri))]
mod no_signals;
mod rule;
#[cfg(all(unix, not(miri)))]
pub mod unix;

// `by_platform!` lets `inspect` choose its folder too. No other layer may name one of these modules.
cfg_if::cfg_if! {
    if #[cfg(all(
        not(any(leakhound_portable, miri)),
        target_os = "linux",
        any(target_env = "gnu", target_env = "musl"),
        any(target_arch = "x86_64", target_arch = "aarch64"),
        target_pointer_width = "64",
    ))] {
        mod image;
        #[macro_use]
        pub mod linux;
        macro_rules! by_platform {
            (linux => { $($linux:item)* } windows => { $($windows:item)* } portable => { $($portable:item)* }) => { $($linux)* };
        }
        use linux as platform;
        pub use linux::{modules::has_static_thread_locals, pin_own, static_local::thread_pointer};
    } else if #[cfg(all(not(any(leakhound_portable, miri)), windows, target_arch = "x86_64"))] {
        #[cfg_attr(target_env = "msvc", path = "native_local.rs")]
        #[cfg_attr(not(target_env = "msvc"), path = "keyed_local.rs")]
        #[macro_use]
        pub mod locals;
        mod image;
        pub mod no_resources;
        mod no_rules;
        #[macro_use]
        pub mod windows;
        macro_rules! by_platform {
            (linux => { $($linux:item)* } windows => { $($windows:item)* } portable => { $($portable:item)* }) => { $($windows)* };
        }
        use windows as platform;
    } else {
        #[cfg_attr(all(not(miri), any(unix, all(windows, target_env = "gnu"))), path = "keyed_local.rs")]
        #[cfg_attr(not(all(not(miri), any(unix, all(windows, target_env = "gnu")))), path = "native_local.rs")]
        #[macro_use]
        pub mod locals;
        pub mod no_resources;
        mod no_rules;
        #[macro_use]
        mod portable;
        macro_rules! by_platform {
            (linux => { $($linux:item)* } windows => { $($windows:item)* } portable => { $($portable:item)* }) => { $($portable)* };
        }
        use portable as platform;
    }
}

// Every platform has these, the methods of `Stream`, the macro `run_before_main!` and the
// function `watch_process`.
pub use platform::{
    ThreadId, exit_at_once, is_main_thread, map, notify_at_thread_end, page_size, spawn,
    std_is_shared, thread_handle, thread_id, trap_if_debugged, trusted_variable, unmap,
};

// For the scan.
pub use platform::{
    HAS_SCAN, MALLOC_POINTS_AT_BLOCKS, Reader, call_on_stack, is_readable, is_sandboxed,
    visit_nearby_roots,
};

// For knowing a thread's name, its stack, and when its start is over.
pub use platform::{
    dead_stack, first_frame_of_main, full_thread_name, has_signal_stack, progress_of,
    short_thread_name, stack_bounds, stack_holds_thread_locals, std_is_starting_thread,
};

// For fresh addresses, guard pages and large tables.
pub use platform::{catch_faults, make_inaccessible, max_mappings, placed, prefer_huge_pages};

// For the fast unwinder.
pub use platform::{
    HAS_RULES, code_version, is_permanent_code, is_signal_return, lacks_unwind_table, read_rule,
};

// For modules, statics and types in reports.
pub use platform::{Image, module_of, program_thread_locals};

// For what grows besides the heap.
pub use platform::resources;

// For signals.
#[cfg(any(not(unix), miri))]
pub use no_signals::{accept_signal, defer_signals, knows_signal, reserve_signal};
pub use platform::{catch_interrupts, die_of_interrupt, is_interrupted};
#[cfg(all(unix, not(miri)))]
pub use unix::{accept_signal, defer_signals, knows_signal, reserve_signal};

// The rest is the same on every platform.
pub use backoff::{Backoff, sleep};
pub use clock::{Deadline, process_id};
pub use context::{Context, Frame, RootFrame};
pub use cpu::{
    Position, Word, add_alone, address_in, clear_scratch_registers, code_address, load_relaxed,
    load_short, load_word, opaque, order_for_the_compiler, stack_pointer, store_relaxed, untagged,
    weigh_stack,
};
pub use file_lock::{lock_for_replacing, when_not_in_use};
#[allow(unused_imports, reason = "the portable layer may use std's threads")]
use helper_task::{HELPER_STACK, HelperTask};
pub use hooks::{Hooks, install_hooks};
pub use inspection::{Error, LazyReader, read_if_readable};
pub use list::{List, ListAllocator, OutOfMemory, lend_memory};
#[cfg(test)]
pub use platform::test_stacks;
pub use rule::Rule;
pub use weak::leakhound_break_alloc;

/// Whether Miri, Valgrind or a sanitizer is watching the program. Our padding would hide errors
/// from it, and our reads of freed and unused memory would seem to be errors.
pub fn is_under_another_checker() -> bool {
    cfg!(miri) || cpu::is_under_valgrind() || platform::has_sanitizer()
}

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// What another thread is doing.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "each platform can tell only some")]
pub enum Progress {
    Gone,
    /// Or nothing can be told of it.
    Asleep,
    /// It is running or ready to, and has had this much of a CPU so far.
    Awake(std::time::Duration),
}

/// A thread's name as the kernel keeps it, padded with zeros.
pub type ShortName = [u8; 16];

/// Calls the closure if these are exactly the bytes of a live block, which stays allocated
/// meanwhile.
pub type HoldBlock = fn(std::ops::Range<usize>, &mut dyn FnMut());

/// An open file, socket or the like.
#[allow(dead_code, reason = "only Linux lists them")]
pub struct Descriptor {
    pub number: i32,
    /// As in `file`, `socket` or `eventfd`.
    pub kind: String,
    pub target: String,
}

/// A static or a thread-local in a symbol table.
#[derive(Clone, Copy)]
pub struct Variable {
    pub is_thread_local: bool,
    /// For a thread-local, its offset among the module's.
    pub address: u64,
    /// 0 if the file does not say.
    pub size: u64,
    pub name: &'static str,
}

/// An access to memory that the CPU refused.
#[derive(Clone, Copy)]
pub struct Fault {
    pub address: usize,
    pub is_write: bool,
    pub instruction: usize,
    pub frame_pointer: usize,
    pub stack_pointer: usize,
}

/// Passes on each frame's return address and stack pointer while `visit` returns true.
#[inline(always)]
pub fn trace(visit: &mut dyn FnMut(usize, usize) -> bool) {
    if !platform::may_unwind() {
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
