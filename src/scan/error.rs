//! Why a scan could not see everything.

use std::fmt;

use crate::base::OutOfMemory;
use crate::heap::LockError;
use crate::{config, sys};

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum ScanError {
    TurnedOff,
    Unsupported,
    OutOfMemory,
    UntrackedBlocks,
    StuckInAllocator,
    NoProcessInfo,
    Unreadable,
    ThreadWouldNotStop,
    HiddenPages,
    Sandboxed,
    SharedStd,
    AnotherChecker,
    ExitInsideAllocator,
    NoSymbols,
    MallocBypassed,
    Sampled,
    OwnAllocator,
    OwnMalloc,
    NoJournal,
}

impl From<OutOfMemory> for ScanError {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

impl From<sys::Error> for ScanError {
    fn from(error: sys::Error) -> Self {
        match error {
            sys::Error::Unsupported => Self::Unsupported,
            sys::Error::OutOfMemory => Self::OutOfMemory,
            sys::Error::NoProcessInfo => Self::NoProcessInfo,
            sys::Error::Unreadable => Self::Unreadable,
            sys::Error::ThreadWouldNotStop => Self::ThreadWouldNotStop,
            sys::Error::HiddenPages => Self::HiddenPages,
            sys::Error::Sandboxed => Self::Sandboxed,
        }
    }
}

impl From<LockError> for ScanError {
    fn from(error: LockError) -> Self {
        match error {
            LockError::UntrackedBlocks => Self::UntrackedBlocks,
            LockError::StuckInAllocator => Self::StuckInAllocator,
        }
    }
}

impl fmt::Display for ScanError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason())
    }
}

impl ScanError {
    /// Whether a run or a check fails for it. It does not where the user has chosen to have no verdict.
    pub fn fails(self) -> bool {
        let is_chosen = matches!(self, Self::TurnedOff | Self::Sampled | Self::AnotherChecker);
        config::options().strict && sys::HAS_SCAN && !is_chosen
    }

    /// Whether another try may not meet it.
    pub fn may_pass(self) -> bool {
        matches!(self, Self::ThreadWouldNotStop | Self::StuckInAllocator)
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::TurnedOff => {
                "leak checking is turned off by enabled=0, detect_leaks=0 or leak_check_at_exit=0"
            }
            Self::Sampled => "only some blocks have a record, under record_all=0",
            Self::Unsupported => "this platform has no reachability scan",
            Self::OutOfMemory => "there was no memory for it",
            Self::UntrackedBlocks => {
                "some blocks have no record, for lack of memory or because a signal handler allocated"
            }
            Self::StuckInAllocator => "a thread would not leave the allocator",
            Self::NoProcessInfo => {
                "the process's threads and mappings could not be listed (on Linux, from /proc)"
            }
            Self::Unreadable => "the process may not read its own memory through the kernel",
            Self::ThreadWouldNotStop => "a thread could not be stopped",
            Self::NoSymbols => {
                "the names that suppressions or the baseline need could not be looked up"
            }
            Self::HiddenPages => {
                "some memory that may hold pointers is paged out to a file or a server, or cannot be read"
            }
            Self::MallocBypassed => {
                "some library could call glibc's own free, so C's blocks cannot be tracked; for Rust's, use the allocator line alone"
            }
            Self::Sandboxed => "the program's seccomp filter may forbid stopping its threads",
            Self::SharedStd => {
                "std is a shared library that does not use the global allocator, as under -Cprefer-dynamic \
                 and in the tests of a proc-macro crate; `cargo leakhound` checks those"
            }
            Self::OwnAllocator => {
                "it has a global allocator that does not call malloc; wrap that in leakhound::Tracker::wrapping"
            }
            Self::OwnMalloc => {
                "its malloc is not glibc's, so C's blocks cannot be seen; for Rust's, use the allocator line alone"
            }
            Self::NoJournal => "it had something to report, but could no longer write a file",
            Self::AnotherChecker => "leakhound stands aside under Miri, Valgrind or a sanitizer",
            Self::ExitInsideAllocator => "a signal handler exited from inside the allocator",
        }
    }
}
