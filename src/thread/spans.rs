//! Spans: runs of consecutive allocations by one thread.
//!
//! All allocations of a span share a thread, a check and an epoch, and their numbers count up from
//! the span's first. So a record needs only eight bytes, its [`Stamp`], to give all of those.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::ThreadLabel;
use crate::lock::Mutex;
use crate::memory::{List, OutOfMemory, Words};

/// Unused spans are collected once there are this many, or twice as many as were kept last time.
const MIN_SWEEP: usize = 8192;

pub static SPANS: Mutex<Spans> = Mutex::new(Spans {
    spans: List::new(),
    unused: List::new(),
    checks: List::new(),
    sweep_at: MIN_SWEEP,
});

/// For each span, how many of its blocks with [`Flags::CHECKED`](crate::table::Flags) are live.
static LIVE: Words = Words::new();

/// Tells before from after, which numbers cannot, since they are handed out in batches.
pub static EPOCH: AtomicU64 = AtomicU64::new(0);

/// Returns an epoch that every later allocation has or exceeds, and no earlier one has.
pub fn advance_epoch() -> u64 {
    EPOCH.fetch_add(1, SeqCst) + 1
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Stamp {
    pub span: u32,
    pub offset: u32,
}

impl Stamp {
    /// The stamp of the tracker's own blocks.
    pub const NONE: Self = Self { span: u32::MAX, offset: 0 };

    pub fn origin(self) -> Origin {
        self.origin_in(&SPANS.lock().spans)
    }

    fn origin_in(self, spans: &[Span]) -> Origin {
        let span = spans.get(self.span as usize).unwrap_or(&Span::UNKNOWN);
        let count = |first: u64| if first == 0 { 0 } else { first + u64::from(self.offset) };
        Origin {
            number: count(span.first.number),
            ordinal: count(span.first.ordinal),
            ..span.first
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
struct Span {
    first: Origin,
    is_open: bool,
}

impl Span {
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
    spans: List<u32>,
    has_heap_errors: bool,
}

pub struct Spans {
    spans: List<Span>,
    unused: List<u32>,
    checks: List<Option<Check>>,
    sweep_at: usize,
}

impl Spans {
    /// Opens a span that belongs to `first.check`.
    pub fn open(&mut self, first: Origin) -> Result<u32, OutOfMemory> {
        let id = match self.unused.pop() {
            Some(id) => id,
            None => {
                LIVE.get(self.spans.len()).ok_or(OutOfMemory)?;
                self.spans.push(Span::UNKNOWN)?;
                self.spans.len() as u32 - 1
            }
        };
        self.spans[id as usize] = Span { first, is_open: true };
        self.assign(id, first.check);
        Ok(id)
    }

    pub fn close(&mut self, span: u32) {
        if let Some(span) = self.spans.get_mut(span as usize) {
            span.is_open = false;
        }
    }

    pub fn origin(&self, stamp: Stamp) -> Origin {
        stamp.origin_in(&self.spans)
    }

    /// A span that its check cannot list is left to the exit report.
    fn assign(&mut self, span: u32, check: Option<CheckId>) {
        let listed = |id: &CheckId| {
            self.checks[id.0 as usize].as_mut().is_some_and(|check| check.spans.push(span).is_ok())
        };
        self.spans[span as usize].first.check = check.filter(listed);
    }

    pub fn begin_check(&mut self, outer: Option<CheckId>) -> Result<CheckId, OutOfMemory> {
        let index = self.checks.iter().position(Option::is_none).unwrap_or(self.checks.len());
        if index == self.checks.len() {
            self.checks.push(None)?;
        }
        self.checks[index] = Some(Check { outer, spans: List::new(), has_heap_errors: false });
        Ok(CheckId(index as u32))
    }

    /// Hands all that belonged to `id` to the check around it.
    pub fn end_check(&mut self, id: CheckId) {
        let Some(check) = self.checks[id.0 as usize].take() else { return };
        for &span in check.spans.iter() {
            self.assign(span, check.outer);
        }
        for inner in self.checks.iter_mut().flatten().filter(|inner| inner.outer == Some(id)) {
            inner.outer = check.outer;
        }
    }

    pub fn fail_check_of(&mut self, stamp: Stamp) {
        if let Some(check) =
            self.origin(stamp).check.and_then(|id| self.checks[id.0 as usize].as_mut())
        {
            check.has_heap_errors = true;
        }
    }

    pub fn wants_sweep(&self) -> bool {
        self.unused.is_empty() && self.spans.len() >= self.sweep_at
    }

    /// For each span, whether neither a thread nor a check uses it. No new block can have such a one.
    pub fn idle(&self) -> Result<List<bool>, OutOfMemory> {
        let mut idle = List::with_capacity(self.spans.len())?;
        let is_idle = |span: &Span| !span.is_open && span.first.check.is_none();
        self.spans.iter().try_for_each(|span| idle.push_reserved(is_idle(span)))?;
        Ok(idle)
    }

    /// Takes back the spans that a sweep of so many `blocks` has found `is_unused`.
    pub fn reuse(&mut self, is_unused: &[bool], blocks: usize) {
        for (id, _) in (0..).zip(is_unused).filter(|&(_, &is_unused)| is_unused) {
            let _ = self.unused.push(id);
        }
        // A sweep reads every record, so a large table must be swept less often.
        self.sweep_at = MIN_SWEEP.max(2 * (self.spans.len() - self.unused.len())).max(blocks / 64);
    }
}

#[inline]
pub fn count_allocation(stamp: Stamp) {
    if let Some(live) = LIVE.get(stamp.span as usize) {
        live.fetch_add(1, Relaxed);
    }
}

#[inline]
pub fn count_free(stamp: Stamp) {
    if let Some(live) = LIVE.get(stamp.span as usize) {
        live.fetch_sub(1, Relaxed);
    }
}

pub fn has_heap_errors(check: CheckId) -> bool {
    SPANS.lock().checks[check.0 as usize].as_ref().is_some_and(|check| check.has_heap_errors)
}

/// The serials of the threads that have live blocks under `check`, in order.
pub fn check_threads(check: CheckId) -> Result<List<u32>, OutOfMemory> {
    let spans = SPANS.lock();
    let mut serials = List::new();
    for &span in spans.checks[check.0 as usize].iter().flat_map(|check| check.spans.iter()) {
        let serial = spans.spans[span as usize].first.thread.serial;
        let is_live = LIVE.get(span as usize).is_some_and(|live| live.load(Relaxed) != 0);
        if is_live && serials.last() != Some(&serial) {
            serials.push(serial)?;
        }
    }
    serials.sort_unstable();
    Ok(serials)
}

/// The spans as they were at one moment, for reading stamps after their blocks may have gone.
#[derive(Default)]
pub struct SpanCopy(List<Span>);

impl SpanCopy {
    pub fn now() -> Result<Self, OutOfMemory> {
        List::copy_of(&SPANS.lock().spans).map(Self)
    }

    pub fn origin(&self, stamp: Stamp) -> Origin {
        stamp.origin_in(&self.0)
    }
}
