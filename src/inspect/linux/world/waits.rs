//! What an interruption does to a system call that is asleep.

use crate::sys::linux::procfs::{EPOLL_WAIT, OLD_WAITS, SENDFILE, Syscall};
use crate::sys::linux::registers::SHOWS_THE_CALL;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Effect {
    /// After a tracer's stop, the kernel goes on with the call, and keeps its deadline.
    Resumed,
    /// The call may fail with EINTR. It can be made again, which starts its timeout afresh.
    Replayed,
    /// The call may return early with a part of its work done, which cannot be undone.
    CutShort,
}

pub fn effect_on(call: &Syscall) -> Effect {
    let waits_for_all = |flags: usize| call.arguments[flags] & libc::MSG_WAITALL as usize != 0;
    match call.number {
        libc::SYS_futex
        | libc::SYS_nanosleep
        | libc::SYS_clock_nanosleep
        | libc::SYS_ppoll
        | libc::SYS_pselect6
        | libc::SYS_wait4
        | libc::SYS_waitid
        | libc::SYS_rt_sigsuspend
        | libc::SYS_restart_syscall => Effect::Resumed,
        number if OLD_WAITS.contains(&number) => Effect::Resumed,
        libc::SYS_write
        | libc::SYS_writev
        | libc::SYS_pwritev2
        | libc::SYS_sendto
        | libc::SYS_sendmsg
        | libc::SYS_sendmmsg
        | libc::SYS_recvmmsg
        | libc::SYS_splice
        | libc::SYS_close
        | SENDFILE => Effect::CutShort,
        // To trace a thread in these calls is to wait for it, while it waits for the traced threads to end.
        libc::SYS_execve | libc::SYS_execveat => Effect::CutShort,
        libc::SYS_recvfrom if waits_for_all(3) => Effect::CutShort,
        libc::SYS_recvmsg if waits_for_all(2) => Effect::CutShort,
        libc::SYS_io_uring_enter if call.arguments[1] as u32 != 0 => Effect::CutShort,
        _ => Effect::Replayed,
    }
}

/// Whether a tracer should make this call again if a signal that the program ignores ends it.
pub fn is_shielded(call: &Syscall) -> bool {
    // An event loop expects EINTR, and its timers would be late if its timeout began afresh.
    let has_timers = match call.number {
        libc::SYS_epoll_pwait | EPOLL_WAIT => call.arguments[3] as i32 >= 0,
        libc::SYS_epoll_pwait2 => call.arguments[3] != 0,
        _ => false,
    };
    SHOWS_THE_CALL && effect_on(call) == Effect::Replayed && !has_timers
}

/// Whether a call that has failed with EINTR has done nothing, and can be made again as it was.
pub fn can_be_replayed(call: &Syscall) -> bool {
    // `close` has freed its descriptor even when it fails. The kernel forgets what
    // `restart_syscall` was to go on with as soon as a handler returns.
    !matches!(call.number, libc::SYS_close | libc::SYS_restart_syscall)
}
