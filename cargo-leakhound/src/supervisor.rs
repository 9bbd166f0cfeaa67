//! Runs a child, and hands it the signals that are meant for it.

use std::ffi::OsStr;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{env, io, mem};

use anyhow::Context;
use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH, c_int, pid_t};

use crate::record;

const ENDING: [c_int; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];
const OTHERS: [c_int; 4] = [SIGUSR1, SIGUSR2, SIGWINCH, SIGCHLD];

pub struct Ended {
    pub status: ExitStatus,
    pub interrupt: Option<Interrupt>,
}

/// The last signal that asked the run to end.
#[derive(Clone, Copy)]
pub struct Interrupt {
    pub signal: c_int,
    /// The only process that has been given it, unless the whole group has.
    pub only_for: Option<pid_t>,
}

/// Runs `command` with the relay. This process must have one thread.
pub fn run(mut command: Command, relay: &OsStr) -> anyhow::Result<Ended> {
    // The relay removes the entry that names it. `__start` has the user's own put back.
    let users = env::var_os("LD_PRELOAD");
    command.envs(users.iter().map(|it| (USERS_PRELOAD, it)));
    command.env("LD_PRELOAD", relay).env(record::VARIABLE, "=\n\n");
    // SAFETY: the sets are valid, and the child makes only calls that may follow a `fork`.
    let handled = unsafe {
        let (mut handled, mut before) = (mem::zeroed(), mem::zeroed());
        ENDING
            .iter()
            .chain(&OTHERS)
            .for_each(|&signal| _ = libc::sigaddset(&raw mut handled, signal));
        libc::sigprocmask(libc::SIG_BLOCK, &raw const handled, &raw mut before);
        // If it is ignored, no child can be waited for.
        libc::signal(SIGCHLD, libc::SIG_DFL);
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::sigprocmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
            Ok(())
        });
        handled
    };
    let (mut witness, mut interrupt) = (Witness::new()?, None);
    let mut child = command.spawn().context("cannot start itself")?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(Ended { status, interrupt });
        }
        // SAFETY: the set is valid.
        let signal = unsafe { libc::sigwaitinfo(&raw const handled, std::ptr::null_mut()) };
        if signal <= 0 || signal == SIGCHLD {
            continue;
        }
        // A program may take a second signal to mean that it has to end at once.
        let only_for = (!witness.has_seen(signal)).then_some(child.id() as pid_t);
        match only_for {
            Some(child) => send(child, signal),
            None => witness = Witness::new()?,
        }
        interrupt =
            ENDING.contains(&signal).then_some(Interrupt { signal, only_for }).or(interrupt);
    }
}

const USERS_PRELOAD: &str = "LEAKHOUND_USERS_PRELOAD";

/// Undoes what [`run`] has done to the environment of its child, which this process is.
pub fn restore_environment() {
    if let Some(users) = env::var_os(USERS_PRELOAD) {
        // SAFETY: there is one thread.
        unsafe {
            env::set_var("LD_PRELOAD", users);
            env::remove_var(USERS_PRELOAD);
        }
    }
}

pub fn send(process: pid_t, signal: c_int) {
    // SAFETY: it has no preconditions.
    unsafe { libc::kill(process, signal) };
}

/// If a signal has ended the child, this drops `last` and dies of that signal too.
pub fn share_the_fate_of<T>(status: ExitStatus, last: T) {
    drop(last);
    let Some(signal) = status.signal() else { return };
    // SAFETY: the limit and the set are valid.
    unsafe {
        // The child's core is the one that is wanted.
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        let mut set = mem::zeroed();
        libc::sigaddset(&raw mut set, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &raw const set, std::ptr::null_mut());
        libc::raise(signal);
    }
}

/// A process that only sleeps in our group, with signals blocked. A signal tells nobody whether it was
/// sent to one process or to the group, but one that is pending here was sent to the group.
struct Witness(pid_t);

impl Witness {
    fn new() -> io::Result<Self> {
        // SAFETY: the child makes only calls that may follow a `fork`.
        unsafe {
            match libc::fork() {
                ..0 => Err(io::Error::last_os_error()),
                0 => loop {
                    libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                    libc::pause();
                },
                child => Ok(Self(child)),
            }
        }
    }

    fn has_seen(&self, signal: c_int) -> bool {
        // The kernel signals a group one process after another.
        std::thread::sleep(Duration::from_millis(20));
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap_or_default();
        let pending = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("ShdPnd:")?.trim(), 16).ok());
        pending.is_some_and(|set| set >> (signal - 1) & 1 != 0)
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        send(self.0, libc::SIGKILL);
        // SAFETY: it is our child.
        unsafe { libc::waitpid(self.0, std::ptr::null_mut(), 0) };
    }
}
