//! Puts off the end of the process by SIGINT or SIGTERM, for a report.

use std::ffi::c_void;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use super::signals::{Handler, HandlerFn};

static PENDING: AtomicI32 = AtomicI32::new(0);
/// The process that has a thread to make the report. A forked child may have none.
static WATCHED: AtomicI32 = AtomicI32::new(0);

extern "C" fn on_interrupt(signal: i32, _: *mut libc::siginfo_t, _: *mut c_void) {
    // A later handler of the program's may call the one that it replaced. Then the program decides.
    if Handler::current(signal).sa_sigaction != on_interrupt as HandlerFn as usize {
        return;
    }
    // SAFETY: a handler may make these calls. A second signal then ends the process at once.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        if WATCHED.load(Relaxed) == libc::getpid() {
            PENDING.store(signal, Relaxed);
        } else {
            libc::raise(signal);
        }
    }
}

/// A signal that the program handles or ignores is left alone.
pub fn catch_interrupts() {
    WATCHED.store(std::process::id() as i32, Relaxed);
    PENDING.store(0, Relaxed);
    for signal in [libc::SIGINT, libc::SIGTERM] {
        if Handler::current(signal).sa_sigaction == libc::SIG_DFL {
            std::mem::forget(Handler::install(signal, on_interrupt, libc::SA_ONSTACK));
        }
    }
}

pub fn is_interrupted() -> bool {
    PENDING.load(Relaxed) != 0 && WATCHED.load(Relaxed) == std::process::id() as i32
}

pub fn die_of_interrupt() -> ! {
    let signal = PENDING.load(Relaxed);
    // SAFETY: zero is a valid set, and the rest has no preconditions.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&raw mut set, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const set, std::ptr::null_mut());
        libc::raise(signal);
    }
    // The first process of a container is not ended by a signal that it does not handle.
    super::exit_at_once(128 + signal)
}
