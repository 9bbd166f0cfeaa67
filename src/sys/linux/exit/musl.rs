//! musl tells no handler the status. So a copy of the process finishes the exit, and shows it.

use std::time::{Duration, Instant};

use crate::sys::Backoff;

/// The lowest priority runs last, and then only the flush of C's streams is left.
#[used]
#[unsafe(link_section = ".fini_array.00000")]
static FINALISER: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    let Some(failing) = super::report() else { return };
    // SAFETY: the copy only closes its own descriptors, so that its flush writes nothing, and then
    // goes on exiting. With no signal to send when it ends, the program cannot notice it.
    unsafe {
        let copy = match crate::sys::is_sandboxed() {
            true => -1,
            false => libc::syscall(libc::SYS_clone, 0, 0, 0, 0, 0) as i32,
        };
        if copy == 0 {
            if libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) != 0 {
                (0..libc::sysconf(libc::_SC_OPEN_MAX).min(1 << 20))
                    .for_each(|open| _ = libc::close(open as i32));
            }
        } else if copy < 0 || status_of(copy).unwrap_or(0) == 0 {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(failing);
        }
    }
}

/// The copy can hang, on a stream that another thread had locked.
fn status_of(copy: i32) -> Option<i32> {
    let deadline = Instant::now() + Duration::from_secs(5);
    let (mut status, mut backoff) = (0, Backoff::default());
    // SAFETY: `copy` is our own child, and `status` is valid for writing.
    unsafe {
        while libc::waitpid(copy, &raw mut status, libc::WNOHANG | libc::__WALL) == 0 {
            if Instant::now() > deadline {
                libc::kill(copy, libc::SIGKILL);
            }
            backoff.wait();
        }
    }
    libc::WIFEXITED(status).then(|| libc::WEXITSTATUS(status))
}
