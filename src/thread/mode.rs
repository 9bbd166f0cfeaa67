//! What a thread may do just now.

use std::marker::PhantomData;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Mode {
    /// Running the application's code.
    User,
    /// Running our own code, whose blocks get no number.
    Internal,
    /// Inside `alloc` or `dealloc`, perhaps with a lock held.
    Busy,
}

/// Shows that the thread may hold a lock. A signal handler that allocates meanwhile sees the mode
/// `Busy`, and does not wait for one.
#[must_use]
pub struct Busy {
    pub before: Mode,
    is_per_thread: PhantomData<*const ()>,
}

impl Busy {
    #[inline(always)]
    pub(super) fn entered_from(before: Mode) -> Self {
        Self { before, is_per_thread: PhantomData }
    }

    /// For a caller that is in that mode already, or that has deferred signals.
    #[inline(always)]
    pub const fn vouched_for() -> Self {
        Self { before: Mode::Busy, is_per_thread: PhantomData }
    }
}
