//! Signal masks and handlers.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Holds back some of the current thread's signals until it is dropped.
pub struct SignalMask(libc::sigset_t);

impl SignalMask {
    pub fn block(fill: impl FnOnce(*mut libc::sigset_t) -> i32) -> Self {
        // SAFETY: zero is a valid set, and both sets outlive the call.
        unsafe {
            let (mut blocked, mut before) = (std::mem::zeroed(), std::mem::zeroed());
            fill(&raw mut blocked);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const blocked, &raw mut before);
            Self(before)
        }
    }
}

impl Drop for SignalMask {
    fn drop(&mut self) {
        // SAFETY: the set came from `pthread_sigmask`.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.0, null_mut()) };
    }
}

/// A blocked signal that an instruction or a seccomp filter raises would end the process, and
/// SIGURG is how another thread's scan may stop this one.
const NEVER_BLOCKED: &[i32] = &[
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGSYS,
    libc::SIGURG,
];

/// These come unasked, and most programs ignore them. The kernel drops one then, unless its thread
/// blocks it. In that case it wakes another thread, whose wait may fail with EINTR.
const IGNORED_BY_DEFAULT: [i32; 2] = [libc::SIGCHLD, libc::SIGWINCH];

/// Blocks every signal that can wait.
pub fn defer_signals() -> SignalMask {
    // SAFETY: `set` points at a set.
    SignalMask::block(|set| unsafe {
        libc::sigfillset(set);
        NEVER_BLOCKED.iter().map(|&signal| libc::sigdelset(set, signal)).sum()
    })
}

/// The same as [`SignalMask`] with the kernel's set, which takes less of a stack that may be nearly full.
#[cfg(target_os = "linux")]
pub struct KernelMask(u64);

#[cfg(target_os = "linux")]
impl KernelMask {
    #[inline(always)]
    pub fn block(set: u64) -> Self {
        let mut before = 0_u64;
        // SAFETY: the kernel reads and writes eight bytes.
        unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &set, &mut before, 8) };
        Self(before)
    }
}

#[cfg(target_os = "linux")]
impl Drop for KernelMask {
    fn drop(&mut self) {
        // SAFETY: the kernel reads eight bytes.
        unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &self.0, 0, 8) };
    }
}

/// A garbage collector's handler reads from the stack pointer to the end of the thread's own stack,
/// so it must not run on another. A report can take seconds, so the user can still end the process.
#[cfg(target_os = "linux")]
#[allow(dead_code, reason = "the portable layer has no side stacks")]
pub fn block_signals_for_side_stack() -> impl Sized {
    const BLOCKED: u64 = {
        // The C libraries reserve the signals from 32 to 34.
        let mut open = 0b111 << 31 | 1 << (libc::SIGINT - 1) | 1 << (libc::SIGTERM - 1);
        let mut at = 0;
        while at < NEVER_BLOCKED.len() {
            open |= 1 << (NEVER_BLOCKED[at] - 1);
            at += 1;
        }
        !open
    };
    KernelMask::block(BLOCKED)
}

/// Takes the signal that our write raised, which could end the program.
pub fn discard_sigpipe() {
    // SAFETY: the sets are valid, and `sigwait` returns at once for a signal that is pending.
    unsafe {
        let (mut pending, mut wanted) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigpending(&raw mut pending);
        libc::sigaddset(&raw mut wanted, libc::SIGPIPE);
        if libc::sigismember(&raw const pending, libc::SIGPIPE) == 1 {
            libc::sigwait(&raw const wanted, &mut 0);
        }
    }
}

/// Installs a signal handler until it is dropped.
pub struct Handler {
    signal: i32,
    pub previous: libc::sigaction,
}

pub type HandlerFn = extern "C" fn(i32, *mut libc::siginfo_t, *mut c_void);

impl Handler {
    pub fn current(signal: i32) -> libc::sigaction {
        // SAFETY: the call only fills the zeroed action.
        unsafe {
            let mut action = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action);
            action
        }
    }

    /// None of the handlers that the program has now interrupts `handler`.
    pub fn install(signal: i32, handler: HandlerFn, flags: i32) -> Self {
        // SAFETY: zero is a valid action, and `handler` has the signature that SA_SIGINFO asks for.
        unsafe {
            let (mut action, mut previous): (libc::sigaction, _) =
                (std::mem::zeroed(), std::mem::zeroed());
            action.sa_sigaction = handler as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | flags;
            libc::sigfillset(&raw mut action.sa_mask);
            for other in IGNORED_BY_DEFAULT {
                if Self::current(other).sa_sigaction <= libc::SIG_IGN {
                    libc::sigdelset(&raw mut action.sa_mask, other);
                }
            }
            libc::sigaction(signal, &raw const action, &raw mut previous);
            Self { signal, previous }
        }
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        // SAFETY: the action came from `sigaction`.
        unsafe { libc::sigaction(self.signal, &raw const self.previous, null_mut()) };
    }
}

/// A debugger stops here. With none, or under a tracer such as strace, the program goes on.
pub fn trap_if_debugged() {
    extern "C" fn go_on(_: i32, _: *mut libc::siginfo_t, _: *mut c_void) {}
    // Never removed: another thread may be about to trap.
    static HANDLER: OnceLock<Handler> = OnceLock::new();
    if crate::sys::platform::is_traced() {
        HANDLER.get_or_init(|| Handler::install(libc::SIGTRAP, go_on, 0));
        // A debugger cannot unwind out of musl's `raise`.
        #[cfg(all(target_env = "musl", target_arch = "x86_64", not(leakhound_portable)))]
        // SAFETY: the signal has a handler.
        unsafe {
            std::arch::asm!("int3");
        }
        #[cfg(not(all(target_env = "musl", target_arch = "x86_64", not(leakhound_portable))))]
        // SAFETY: the signal has a handler.
        unsafe {
            libc::raise(libc::SIGTRAP);
        }
    }
}

fn signal_named(name: &str) -> Option<i32> {
    let signals = [
        ("USR1", libc::SIGUSR1),
        ("USR2", libc::SIGUSR2),
        ("HUP", libc::SIGHUP),
        ("QUIT", libc::SIGQUIT),
        ("WINCH", libc::SIGWINCH),
    ];
    let is_it = |known: &str| {
        [Some(name), name.strip_prefix("SIG")]
            .iter()
            .flatten()
            .any(|name| name.eq_ignore_ascii_case(known))
    };
    signals.iter().find(|(known, _)| is_it(known)).map(|&(_, signal)| signal)
}

pub fn knows_signal(name: &str) -> bool {
    signal_named(name).is_some()
}

/// Has the signal set `flag`. This thread, and so all that it starts, block the signal from now
/// on, so that it interrupts none of the program's waits.
pub fn reserve_signal(name: &str, flag: &'static AtomicBool) {
    static FLAG: OnceLock<&AtomicBool> = OnceLock::new();
    extern "C" fn on_signal(_: i32, _: *mut libc::siginfo_t, _: *mut c_void) {
        FLAG.get().inspect(|flag| flag.store(true, Relaxed));
    }
    if let Some(signal) = signal_named(name) {
        FLAG.get_or_init(|| flag);
        // SAFETY: `set` points at a set.
        let mask = SignalMask::block(|set| unsafe { libc::sigaddset(set, signal) });
        std::mem::forget((mask, Handler::install(signal, on_signal, 0)));
    }
}

/// Lets the current thread take the signal.
pub fn accept_signal(name: &str) {
    if let Some(signal) = signal_named(name) {
        // SAFETY: zero is a valid set.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigaddset(&raw mut set, signal);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const set, null_mut());
        }
    }
}
