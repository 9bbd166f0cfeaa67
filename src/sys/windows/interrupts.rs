//! Puts off the end of the process by a console's Ctrl-C, for a report.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use windows_sys::Win32::Foundation::STATUS_CONTROL_C_EXIT;
use windows_sys::Win32::System::Console::SetConsoleCtrlHandler;
use windows_sys::Win32::System::Threading::{INFINITE, Sleep};

static IS_PENDING: AtomicBool = AtomicBool::new(false);

/// Handlers are called newest first, each event on a thread of its own. So this one hears only of
/// what the program's have declined.
unsafe extern "system" fn on_interrupt(_: u32) -> i32 {
    if !IS_PENDING.swap(true, Relaxed) {
        // SAFETY: it has no preconditions. The thread that reports ends the process.
        unsafe { Sleep(INFINITE) };
    }
    0
}

pub fn catch_interrupts() {
    // SAFETY: the handler stays loaded, since our module is pinned.
    unsafe { SetConsoleCtrlHandler(Some(on_interrupt), 1) };
}

pub fn is_interrupted() -> bool {
    IS_PENDING.load(Relaxed)
}

pub fn die_of_interrupt() -> ! {
    super::exit_at_once(STATUS_CONTROL_C_EXIT)
}
