//! What every Unix does in the same way.

mod interrupts;
mod signals;
mod streams;

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use interrupts::{catch_interrupts, die_of_interrupt, is_interrupted};
#[allow(unused_imports, reason = "only Linux installs further handlers")]
pub use signals::{
    Handler, HandlerFn, accept_signal, defer_signals, knows_signal, reserve_signal,
    trap_if_debugged,
};
#[cfg(target_os = "linux")]
#[allow(unused_imports, reason = "the portable layer has no side stacks")]
pub use signals::{KernelMask, block_signals_for_side_stack};

use super::{HELPER_STACK, HelperTask, hooks};
use crate::sys::List;

pub fn page_size() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Maps `length` zeroed bytes.
pub fn map(length: usize) -> Option<NonNull<u8>> {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    #[cfg(target_os = "linux")]
    let error = errno().get();
    // SAFETY: a new anonymous mapping replaces nothing.
    let start = unsafe { libc::mmap(null_mut(), length, access, kind, -1, 0) };
    #[cfg(target_os = "linux")]
    errno().set(error);
    NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED)
}

/// # Safety
/// This is a whole mapping from [`map`], which is not used again.
pub unsafe fn unmap(start: NonNull<u8>, length: usize) {
    // SAFETY: the caller gives the mapping up.
    unsafe { libc::munmap(start.as_ptr().cast(), length) };
}

fn is_privileged() -> bool {
    // SAFETY: it has no preconditions.
    #[cfg(target_os = "linux")]
    return unsafe { libc::getauxval(libc::AT_SECURE) != 0 };
    // SAFETY: these have no preconditions.
    #[cfg(not(target_os = "linux"))]
    unsafe {
        libc::getuid() != libc::geteuid() || libc::getgid() != libc::getegid()
    }
}

/// Nothing in a setuid process, whose environment could make it write a log anywhere.
pub fn trusted_variable(name: &CStr) -> Option<List<u8>> {
    if is_privileged() {
        return None;
    }
    // SAFETY: `getenv` returns null or a C string, which is copied at once.
    let value = unsafe { CStr::from_ptr(NonNull::new(libc::getenv(name.as_ptr()))?.as_ptr()) };
    List::copy_of(value.to_bytes()).ok()
}

pub fn exit_at_once(status: i32) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Set in a process that was forked while other threads ran, whose locks may be held for ever.
pub static HAS_LOST_THREADS: AtomicBool = AtomicBool::new(false);

pub fn watch_threads_and_forks() {
    extern "C" fn before() {
        hooks::installed().inspect(|hooks| (hooks.before_fork)());
    }
    extern "C" fn in_parent() {
        hooks::installed().inspect(|hooks| (hooks.after_fork_in_parent)());
    }
    extern "C" fn in_child() {
        // SAFETY: the C library calls this in the child, before `fork` returns.
        let has_lost_threads =
            hooks::installed().is_some_and(|hooks| unsafe { (hooks.after_fork_in_child)() });
        HAS_LOST_THREADS.fetch_or(has_lost_threads, Relaxed);
    }

    watch_thread_ends();
    // glibc's `pthread_atfork` ties the handlers to our module, and drops them early in `exit`,
    // while other threads can still fork.
    #[cfg(all(target_os = "linux", target_env = "gnu", not(leakhound_portable)))]
    // SAFETY: the handlers stay loaded, since our module is pinned.
    unsafe {
        type Hook = extern "C" fn();
        unsafe extern "C" {
            fn __register_atfork(
                before: Hook,
                in_parent: Hook,
                in_child: Hook,
                module: *mut c_void,
            ) -> i32;
        }
        __register_atfork(before, in_parent, in_child, null_mut());
    }
    #[cfg(not(all(target_os = "linux", target_env = "gnu", not(leakhound_portable))))]
    // SAFETY: the C library forgets the handlers before it unloads them.
    unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    }
}

static THREAD_END: OnceLock<libc::pthread_key_t> = OnceLock::new();

/// Runs again in later rounds of destructors, so as to come after the program's own.
unsafe extern "C" fn at_thread_end(rounds_left: *mut c_void) {
    match rounds_left.addr() {
        // SAFETY: the C library calls this from no code of ours.
        1 => unsafe { hooks::thread_end() },
        rounds_left => set_rounds_left(rounds_left - 1),
    }
}

fn set_rounds_left(rounds: usize) {
    if let Some(&key) = THREAD_END.get() {
        // SAFETY: the key was created, and its value is never dereferenced.
        unsafe { libc::pthread_setspecific(key, std::ptr::without_provenance(rounds)) };
    }
}

fn watch_thread_ends() {
    let mut key = 0;
    // SAFETY: the destructor is a function that stays loaded.
    if unsafe { libc::pthread_key_create(&raw mut key, Some(at_thread_end)) } == 0 {
        let _ = THREAD_END.set(key);
    }
}

/// Has the hook called when the current thread ends.
pub fn notify_at_thread_end() {
    set_rounds_left(3);
}

/// Starts a detached thread that takes none of the program's signals. It calls `prepare` before it
/// allocates or frees anything. This allocates.
pub fn spawn(prepare: fn(), work: Box<dyn FnOnce() + Send>) -> bool {
    extern "C" fn run(task: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` gave this thread the task.
        unsafe { HelperTask::run(task) };
        null_mut()
    }

    let _inherited = defer_signals();
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the attributes are initialised before use.
    HelperTask::hand_over(prepare, work, |task| unsafe {
        libc::pthread_attr_init(attributes.as_mut_ptr());
        libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), HELPER_STACK);
        libc::pthread_attr_setdetachstate(attributes.as_mut_ptr(), libc::PTHREAD_CREATE_DETACHED);
        let error = libc::pthread_create(thread.as_mut_ptr(), attributes.as_ptr(), run, task);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
        error == 0
    })
}

/// The last thing that std does to start a thread is to give it a stack for the handler of stack
/// overflows, if that handler is installed.
#[cfg(target_os = "linux")]
pub fn std_is_starting_thread() -> bool {
    !has_signal_stack() && Handler::current(libc::SIGSEGV).sa_flags & libc::SA_ONSTACK != 0
}

/// Whether the current thread has an alternate stack for signal handlers.
#[cfg(target_os = "linux")]
pub fn has_signal_stack() -> bool {
    signal_stack_setting().ss_flags & libc::SS_DISABLE == 0
}

#[cfg(target_os = "linux")]
pub fn signal_stack_setting() -> libc::stack_t {
    // SAFETY: the call only fills the zeroed structure.
    unsafe {
        let mut stack: libc::stack_t = std::mem::zeroed();
        libc::sigaltstack(std::ptr::null(), &raw mut stack);
        stack
    }
}

#[cfg(target_os = "linux")]
#[allow(dead_code, reason = "32-bit targets have no use for it")]
pub fn range_of_signal_stack(stack: &libc::stack_t) -> Option<std::ops::Range<usize>> {
    let start = stack.ss_sp.addr();
    (stack.ss_flags & libc::SS_DISABLE == 0).then(|| start..start.saturating_add(stack.ss_size))
}

/// The current thread's `errno`.
#[cfg(target_os = "linux")]
#[allow(dead_code, reason = "32-bit targets have no use for it")]
pub fn errno() -> &'static std::cell::Cell<i32> {
    // SAFETY: it lasts as long as its thread, and a reference to a `Cell` cannot leave the thread.
    unsafe { &*libc::__errno_location().cast() }
}

/// Whether std's code is in another module than ours.
pub fn std_is_shared() -> bool {
    let module_of = |code: *const ()| {
        // SAFETY: the call only fills the zeroed structure.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(code.cast(), &raw mut info);
            info.dli_fbase
        }
    };
    module_of(std::process::abort as *const ()) != module_of(std_is_shared as *const ())
}

/// Tells running threads apart with no system call. It stays the same in a forked child.
pub fn thread_handle() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}
