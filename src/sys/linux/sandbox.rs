//! Seccomp filters, which may end the process at a system call that they do not expect.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::procfs::Status;

/// How many filters the process had when the tracker started.
static INHERITED: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Filter {
    None,
    /// A container's or a service manager's, which was written for programs at large. Under it we
    /// keep to calls that std makes too.
    Inherited,
    /// The program's own, which may allow only what that program does. Under it we only map memory
    /// and read files, as any program does when it starts.
    Own,
}

impl Filter {
    pub fn of(thread: &Status) -> Self {
        match thread.filters {
            0 => Self::None,
            count if count <= INHERITED.load(Relaxed) => Self::Inherited,
            _ => Self::Own,
        }
    }

    /// The current thread's. A filter may be the reason why `/proc` cannot be read.
    pub fn current() -> Self {
        Status::current().map_or(Self::Own, |status| Self::of(&status))
    }
}

pub fn note_inherited_filters() {
    INHERITED.store(Status::current().map_or(0, |status| status.filters), Relaxed);
}

/// Whether the current thread may be killed for starting a thread or looking at files.
pub fn is_sandboxed() -> bool {
    Filter::current() == Filter::Own
}
