//! Each thread's own state: what it is doing, and its next allocation number.

mod life;
mod numbering;

use std::cell::Cell;
use std::ops::Range;

pub use life::spawn_helper;

use super::{Stamp, ThreadLabel, local};
use crate::stack::{Room, Sampler};
use crate::table::{Balance, Flags};

/// How many bytes of fresh addresses a thread gets when it starts, and again with each check.
pub const FRESH_CREDIT: usize = if crate::sys::HAS_SCAN { 1 << 20 } else { 0 };

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Mode {
    /// Running the application's code.
    User,
    /// Running our own code, whose blocks get no number.
    Internal,
    /// Inside `alloc` or `dealloc`, perhaps with a lock held.
    Busy,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Unseen,
    /// How many allocations std makes here depends on other threads, so they get no ordinal.
    Starting {
        allocations: u8,
    },
    Running,
    Ended,
}

/// Has no destructor, so it stays usable until the thread's very last instruction.
pub struct Local {
    pub mode: Cell<Mode>,
    /// The flags of each new block.
    pub flags: Cell<Flags>,
    pub is_freezer: Cell<bool>,
    /// Whether it holds an [`InFlight`](crate::freeze::InFlight).
    pub is_in_flight: Cell<bool>,
    /// Whether it is in the inner allocator, which a signal handler must not enter again.
    pub is_in_inner: Cell<bool>,
    /// Set when an internal allocation arrives, to prove that the tracker is the global allocator.
    pub saw_internal: Cell<bool>,
    /// Whether it is starting the tracker, which cannot record anything yet.
    pub is_starting_tracker: Cell<bool>,
    pub frees: Cell<u64>,
    /// Allocations since the last one that got a guard page.
    pub unpaged_run: Cell<u64>,
    /// While some is left, the thread's blocks get fresh addresses outside checks too.
    pub fresh_credit: Cell<usize>,
    pub room: Room,
    pub sampler: Sampler,
    pub balance: Balance,
    life: Cell<Life>,
    next: Cell<Stamp>,
    /// The offset at which the span needs attention.
    limit: Cell<u32>,
    first_number: Cell<u64>,
    first_ordinal: Cell<u64>,
    batch_end: Cell<u64>,
    epoch: Cell<u64>,
    stack: Cell<(usize, usize)>,
    /// The label's, where it is quick to read.
    serial: Cell<u32>,
    label: Cell<ThreadLabel>,
    /// Its serial, if it is known.
    spawner: Cell<Option<u32>>,
    started_by_std: Cell<bool>,
    tombstone: Cell<usize>,
}

impl Local {
    pub const fn new() -> Self {
        Self {
            mode: Cell::new(Mode::User),
            flags: Cell::new(Flags::NONE),
            is_freezer: Cell::new(false),
            is_in_flight: Cell::new(false),
            is_in_inner: Cell::new(false),
            saw_internal: Cell::new(false),
            is_starting_tracker: Cell::new(false),
            frees: Cell::new(0),
            unpaged_run: Cell::new(0),
            fresh_credit: Cell::new(FRESH_CREDIT),
            room: Room::new(),
            sampler: Sampler::new(),
            balance: Balance::new(),
            life: Cell::new(Life::Unseen),
            next: Cell::new(Stamp::NONE),
            limit: Cell::new(0),
            first_number: Cell::new(0),
            first_ordinal: Cell::new(0),
            batch_end: Cell::new(0),
            epoch: Cell::new(0),
            stack: Cell::new((0, 0)),
            serial: Cell::new(u32::MAX),
            label: Cell::new(ThreadLabel::UNKNOWN),
            spawner: Cell::new(None),
            started_by_std: Cell::new(false),
            tombstone: Cell::new(0),
        }
    }

    /// The thread's own stack; empty if it is not known.
    #[inline(always)]
    pub fn stack(&self) -> Range<usize> {
        let (start, end) = self.stack.get();
        start..end
    }

    #[inline(always)]
    pub fn serial(&self) -> u32 {
        self.serial.get()
    }

    /// Runs `work`, which takes the tracker's locks, where a signal handler cannot take them again.
    pub fn busy<T>(&self, work: impl FnOnce() -> T) -> T {
        self.in_mode(Mode::Busy, work)
    }

    fn in_mode<T>(&self, mode: Mode, work: impl FnOnce() -> T) -> T {
        struct Restore<'a>(&'a Cell<Mode>, Mode);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.set(self.1);
            }
        }
        let _restore = Restore(&self.mode, self.mode.replace(mode));
        work()
    }
}

/// Runs our own code: what it allocates gets no number and is never reported.
pub fn internally<T>(work: impl FnOnce() -> T) -> T {
    local().in_mode(Mode::Internal, work)
}
