//! What the platforms share in showing a process to a scan.

use std::ops::Range;
use std::time::Duration;

use crate::sys::Context;

/// How long a thread may ignore a request to stop.
#[allow(dead_code, reason = "the portable layer stops no thread")]
pub const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// What a scan knows of another thread.
#[allow(dead_code, reason = "only Linux leaves threads alone")]
pub enum ThreadView<'a> {
    /// It cannot run, and this is all that it holds in registers.
    Stopped { context: &'a Context, vectors: &'a [usize] },
    /// It was left alone, so it can show that a block is reachable but not that one is leaked. If
    /// it was asleep, this is what the kernel told of it.
    Undisturbed(Option<&'a Context>),
}

/// What the tracker has learned of a thread's stacks, for stopping it with a signal.
#[derive(Default)]
#[allow(dead_code, reason = "only Linux sends signals")]
pub struct KnownStacks {
    pub own: Range<usize>,
    pub has_signal_stack: bool,
}

/// Is shown all of the process's memory that may hold pointers.
#[allow(dead_code, reason = "only Linux needs more than `area`")]
pub trait AreaVisitor {
    fn area(&mut self, range: Range<usize>);
    /// Pages that are in memory, though perhaps not yet in this process's page tables.
    fn resident_pages(&mut self, range: Range<usize>);
    /// The data of one chunk that `malloc` has handed out.
    fn chunk(&mut self, range: Range<usize>);
    /// Reads for the map's own use. `None` if that fails, or if nothing more is wanted.
    fn word(&mut self, address: usize) -> Option<usize>;
}

/// Visits the parts of `range` that lie in none of `holes`, whose starts and ends are in order.
pub fn visit_gaps(
    range: Range<usize>,
    holes: &[Range<usize>],
    mut visit: impl FnMut(Range<usize>),
) {
    let mut from = range.start;
    let overlapping = holes[holes.partition_point(|hole| hole.end <= range.start)..].iter();
    for hole in overlapping.take_while(|hole| hole.start < range.end) {
        visit(from..hole.start.max(from));
        from = from.max(hole.end);
    }
    visit(from..range.end.max(from));
}
