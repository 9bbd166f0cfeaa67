//! IdRanges: runs of consecutive allocations by one thread.
//!
//! All allocations of an id range share a thread, a check and an epoch, and their numbers count up
//! from the id range's first. So a record needs only eight bytes, its [`AllocId`], to give all of
//! those.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::label::ThreadLabel;
use super::mode::Busy;
use crate::base::{List, Mutex, OutOfMemory, Rank, Words, mutex};
use crate::sys::Word;

/// Unused id ranges are collected once there are this many, or twice as many as were kept last
/// time.
const MIN_SWEEP: usize = 8192;

pub static ID_RANGES: Mutex<IdRanges> = mutex(
    Rank::IdRanges,
    IdRanges {
        ranges: List::new(),
        unused: List::new(),
        checks: List::new(),
        watched: [None; MAX_WATCHES],
        sweep_at: MIN_SWEEP,
    },
);

/// For each id range, how many of the blocks that it has under a check are live.
static LIVE: Words = Words::new();

/// A watch follows the blocks of one thread's family. This many can run at once.
pub const MAX_WATCHES: usize = 64;
/// For each id range, a bit for each watch that follows its blocks.
static WATCHES: Words = Words::new();
static WATCH_COUNT: Word = Word::new(0);

#[inline(always)]
pub fn is_any_watched() -> bool {
    WATCH_COUNT.get() != 0
}

pub fn watches_of(alloc_id: AllocId) -> u64 {
    WATCHES.get(alloc_id.range as usize).map_or(0, |bits| bits.load(Relaxed))
}

/// Numbers are handed out in batches, so they cannot tell which of two threads' blocks is older.
/// The epoch can, across a checkpoint or a fork.
static EPOCH: Word = Word::new(0);

#[inline(always)]
pub fn epoch() -> u64 {
    EPOCH.get() as u64
}

/// Returns an epoch that every later allocation has or exceeds, and no earlier one has.
pub fn advance_epoch() -> u64 {
    EPOCH.add(1) as u64 + 1
}

static FIRST_OWN_EPOCH: AtomicU64 = AtomicU64::new(0);

/// Blocks of earlier epochs were inherited from the parent process.
pub fn first_own_epoch() -> u64 {
    FIRST_OWN_EPOCH.load(Relaxed)
}

/// A forked child answers only for what it allocates itself.
pub fn disown_earlier_blocks() {
    FIRST_OWN_EPOCH.store(advance_epoch(), Relaxed);
}

/// Identifies an allocation: the index of its id range, and its place in that.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub struct AllocId {
    pub range: u32,
    pub offset: u32,
}

impl AllocId {
    /// The id of the tracker's own blocks.
    pub const NONE: Self = Self { range: u32::MAX, offset: 0 };

    pub fn origin(self, _: &Busy) -> Origin {
        self.origin_in(&ID_RANGES.lock().ranges)
    }

    fn origin_in(self, ranges: &[IdRange]) -> Origin {
        let range = ranges.get(self.range as usize).unwrap_or(&IdRange::UNKNOWN);
        let count = |first: u64| if first == 0 { 0 } else { first + u64::from(self.offset) };
        Origin {
            number: count(range.first.number),
            ordinal: count(range.first.ordinal),
            ..range.first
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub number: u64,
    /// The `K` of `NAME#K`; 0 for what std allocates while it starts a thread.
    pub ordinal: u64,
    pub epoch: u64,
    pub thread: ThreadLabel,
    pub check: Option<CheckId>,
}

/// Displays as `break_alloc` takes it: as `NAME#K` if it can, since that repeats when threads race.
impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.thread.root {
            Some(_) if self.ordinal != 0 => write!(f, "{}#{}", self.thread, self.ordinal),
            _ => write!(f, "{}", self.number),
        }
    }
}

#[derive(Clone, Copy)]
struct IdRange {
    first: Origin,
    is_open: bool,
}

impl IdRange {
    const UNKNOWN: Self = Self {
        first: Origin {
            number: 0,
            ordinal: 0,
            epoch: 0,
            thread: ThreadLabel::UNKNOWN,
            check: None,
        },
        is_open: false,
    };
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct CheckId(u32);

struct Check {
    outer: Option<CheckId>,
    ranges: List<u32>,
    has_heap_errors: bool,
}

pub struct IdRanges {
    ranges: List<IdRange>,
    unused: List<u32>,
    checks: List<Option<Check>>,
    /// For each watch, the serial of the family's head.
    watched: [Option<u32>; MAX_WATCHES],
    sweep_at: usize,
}

impl IdRanges {
    /// Opens an id range that belongs to `first.check`.
    pub fn open(&mut self, first: Origin) -> Result<u32, OutOfMemory> {
        let id = match self.unused.pop() {
            Some(id) => id,
            None => {
                LIVE.get(self.ranges.len()).ok_or(OutOfMemory)?;
                self.ranges.push(IdRange::UNKNOWN)?;
                self.ranges.len() as u32 - 1
            }
        };
        self.ranges[id as usize] = IdRange { first, is_open: true };
        self.assign(id, first.check);
        if is_any_watched() {
            self.mark_watches(id as usize)?;
        }
        Ok(id)
    }

    fn mark_watches(&self, range: usize) -> Result<(), OutOfMemory> {
        let thread = &self.ranges[range].first.thread;
        let follows =
            |watch: &usize| self.watched[*watch].is_some_and(|it| thread.is_in_family_of(it));
        let bits = (0..MAX_WATCHES).filter(follows).map(|watch| 1 << watch).sum();
        WATCHES.get(range).ok_or(OutOfMemory)?.store(bits, Relaxed);
        Ok(())
    }

    /// Follows all blocks of the family of `head`, old and new. Gives `None` if all watches are taken.
    pub fn begin_watch(&mut self, head: u32) -> Result<Option<usize>, OutOfMemory> {
        let Some(watch) = self.watched.iter().position(Option::is_none) else { return Ok(None) };
        (0..self.ranges.len())
            .try_for_each(|range| WATCHES.get(range).map(drop).ok_or(OutOfMemory))?;
        self.watched[watch] = Some(head);
        WATCH_COUNT.add(1);
        for (range, it) in self.ranges.iter().enumerate() {
            if it.first.thread.is_in_family_of(head) {
                WATCHES.get(range).map(|bits| bits.fetch_or(1 << watch, Relaxed));
            }
        }
        Ok(Some(watch))
    }

    pub fn end_watch(&mut self, watch: usize) {
        self.watched[watch] = None;
        WATCH_COUNT.add(usize::MAX);
        for range in 0..self.ranges.len() {
            WATCHES.get(range).map(|bits| bits.fetch_and(!(1 << watch), Relaxed));
        }
    }

    pub fn close(&mut self, range: u32) {
        if let Some(range) = self.ranges.get_mut(range as usize) {
            range.is_open = false;
        }
    }

    pub fn origin(&self, alloc_id: AllocId) -> Origin {
        alloc_id.origin_in(&self.ranges)
    }

    /// An id range that its check cannot list is left to the exit report.
    fn assign(&mut self, range: u32, check: Option<CheckId>) {
        let listed = |id: &CheckId| {
            self.checks[id.0 as usize]
                .as_mut()
                .is_some_and(|check| check.ranges.push(range).is_ok())
        };
        self.ranges[range as usize].first.check = check.filter(listed);
    }

    pub fn begin_check(&mut self, outer: Option<CheckId>) -> Result<CheckId, OutOfMemory> {
        let index = self.checks.iter().position(Option::is_none).unwrap_or(self.checks.len());
        if index == self.checks.len() {
            self.checks.push(None)?;
        }
        self.checks[index] = Some(Check { outer, ranges: List::new(), has_heap_errors: false });
        Ok(CheckId(index as u32))
    }

    /// Hands all that belonged to `id` to the check around it.
    pub fn end_check(&mut self, id: CheckId) {
        let Some(check) = self.checks[id.0 as usize].take() else { return };
        for &range in check.ranges.iter() {
            self.assign(range, check.outer);
        }
        for inner in self.checks.iter_mut().flatten().filter(|inner| inner.outer == Some(id)) {
            inner.outer = check.outer;
        }
    }

    pub fn fail_check_of(&mut self, alloc_id: AllocId) {
        if let Some(check) =
            self.origin(alloc_id).check.and_then(|id| self.checks[id.0 as usize].as_mut())
        {
            check.has_heap_errors = true;
        }
    }

    pub fn wants_sweep(&self) -> bool {
        self.unused.is_empty() && self.ranges.len() >= self.sweep_at
    }

    /// For each id range, whether neither a thread nor a check uses it. No new block can have such
    /// a one.
    pub fn idle(&self) -> Result<List<bool>, OutOfMemory> {
        let mut idle = List::with_capacity(self.ranges.len())?;
        let is_idle = |range: &IdRange| !range.is_open && range.first.check.is_none();
        self.ranges.iter().try_for_each(|range| idle.push_reserved(is_idle(range)))?;
        Ok(idle)
    }

    /// Takes back the id ranges that a sweep of so many `blocks` has found `is_unused`.
    pub fn reuse(&mut self, is_unused: &[bool], blocks: usize) {
        for (id, _) in (0..).zip(is_unused).filter(|&(_, &is_unused)| is_unused) {
            let _ = self.unused.push(id);
        }
        // A sweep reads every record, so a large table must be swept less often.
        self.sweep_at = MIN_SWEEP.max(2 * (self.ranges.len() - self.unused.len())).max(blocks / 64);
    }
}

#[inline]
pub fn count_allocation(alloc_id: AllocId) {
    if let Some(live) = LIVE.get(alloc_id.range as usize) {
        live.fetch_add(1, Relaxed);
    }
}

#[inline]
pub fn count_free(alloc_id: AllocId) {
    if let Some(live) = LIVE.get(alloc_id.range as usize) {
        live.fetch_sub(1, Relaxed);
    }
}

pub fn has_heap_errors(check: CheckId) -> bool {
    ID_RANGES.lock().checks[check.0 as usize].as_ref().is_some_and(|check| check.has_heap_errors)
}

/// The serials of the threads that have run under `check`, in order. It may list `only_with_blocks` that
/// are still live.
pub fn check_threads(check: CheckId, only_with_blocks: bool) -> Result<List<u32>, OutOfMemory> {
    let ranges = ID_RANGES.lock();
    let mut serials = List::new();
    for &range in ranges.checks[check.0 as usize].iter().flat_map(|check| check.ranges.iter()) {
        let serial = ranges.ranges[range as usize].first.thread.serial;
        let is_live = LIVE.get(range as usize).is_some_and(|live| live.load(Relaxed) != 0);
        if (is_live || !only_with_blocks) && serials.last() != Some(&serial) {
            serials.push(serial)?;
        }
    }
    serials.sort_unstable();
    Ok(serials)
}

/// The id ranges as they were at one moment, for reading ids after their blocks may have gone.
#[derive(Default)]
pub struct IdRangesCopy(List<IdRange>);

impl IdRangesCopy {
    pub fn now() -> Result<Self, OutOfMemory> {
        List::copy_of(&ID_RANGES.lock().ranges).map(Self)
    }

    pub fn origin(&self, alloc_id: AllocId) -> Origin {
        alloc_id.origin_in(&self.0)
    }

    pub fn name_of_thread(&self, serial: u32) -> Option<&'static str> {
        let labels = self.0.iter().map(|range| range.first.thread);
        labels.filter(|label| label.serial == serial).find_map(|label| label.name)
    }
}
