//! Which thread this is, and where it is in its allocation numbers.

use super::id_ranges::AllocId;
use super::label::ThreadLabel;
use crate::base::Cell;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Unseen,
    /// How many allocations std makes here depends on other threads, so they get no ordinal.
    Starting {
        allocations: u8,
    },
    Running,
    Ended,
}

/// Which thread this is, and how far it has come.
pub struct Identity {
    pub phase: Cell<Phase>,
    pub label: Cell<ThreadLabel>,
    /// A copy of the label's, which is quicker to read.
    pub serial: Cell<u32>,
    /// The serial of the thread that spawned it, if that is known.
    pub spawner: Cell<Option<u32>>,
    pub started_by_std: Cell<bool>,
    pub tombstone: Cell<usize>,
}

impl Identity {
    pub const fn new() -> Self {
        Self {
            phase: Cell::new(Phase::Unseen),
            label: Cell::new(ThreadLabel::UNKNOWN),
            serial: Cell::new(ThreadLabel::UNKNOWN.serial),
            spawner: Cell::new(None),
            started_by_std: Cell::new(false),
            tombstone: Cell::new(0),
        }
    }
}

/// Where a thread is in its current id range.
pub struct IdCursor {
    pub next: Cell<AllocId>,
    /// The offset at which the range has to be extended or replaced.
    pub limit: Cell<u32>,
    pub epoch: Cell<u64>,
    pub first_number: Cell<u64>,
    pub first_ordinal: Cell<u64>,
    pub batch_end: Cell<u64>,
    pub is_checked: Cell<bool>,
}

impl IdCursor {
    pub const fn new() -> Self {
        Self {
            next: Cell::new(AllocId::NONE),
            limit: Cell::new(0),
            epoch: Cell::new(0),
            first_number: Cell::new(0),
            first_ordinal: Cell::new(0),
            batch_end: Cell::new(0),
            is_checked: Cell::new(false),
        }
    }
}
