//! Gives each of a thread's allocations its number, and its check.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{FRESH_CREDIT, Life, Local};
use crate::memory::OutOfMemory;
use crate::stack;
use crate::table::Flags;
use crate::thread::spans::{self, EPOCH, SPANS};
use crate::thread::{CheckId, Origin, Stamp, sweep};

/// One shared counter would be a contended cache line, so threads take numbers in batches. Batches
/// grow, so that a thread opens few spans however long it runs.
const MIN_BATCH: u64 = 1024;
const MAX_BATCH: u64 = 1 << 24;

static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);

impl Local {
    /// Numbers an allocation, and counts it if it is under a check. The mode is `Busy`.
    #[inline(always)]
    pub fn stamp(&self) -> Option<(Stamp, u64)> {
        if self.next.get().offset == self.limit.get() || self.epoch.get() != EPOCH.load(Relaxed) {
            stack::on_side_stack(|| self.renew()).ok()?;
        }
        let stamp = self.next.get();
        self.next.set(Stamp { offset: stamp.offset + 1, ..stamp });
        if self.flags.get().any(Flags::CHECKED) {
            spans::count_allocation(stamp);
        }
        Some((stamp, self.first_number.get() + stamp.offset as u64))
    }

    pub(super) fn next_number(&self) -> u64 {
        self.first_number.get() + u64::from(self.next.get().offset)
    }

    fn next_ordinal(&self) -> u64 {
        match self.first_ordinal.get() {
            0 => 1,
            first => first + u64::from(self.next.get().offset),
        }
    }

    #[cold]
    fn renew(&self) -> Result<(), OutOfMemory> {
        self.register();
        crate::monitor::restart_if_forked();
        self.count_starting_allocation();
        let mut number = self.next_number();
        if number == self.batch_end.get() {
            let batch = (self.next_ordinal() / 8).clamp(MIN_BATCH, MAX_BATCH);
            let first = NEXT_NUMBER.fetch_add(batch, Relaxed);
            self.batch_end.set(first + batch);
            let longer = u32::try_from(first + batch - self.first_number.get()).ok();
            let goes_on = first == number && self.life.get() == Life::Running;
            if let Some(limit) =
                longer.filter(|_| goes_on && self.epoch.get() == EPOCH.load(Relaxed))
            {
                self.limit.set(limit);
                return Ok(());
            }
            number = first;
        }
        self.open_span(number, |_, check| Ok(check)).map(drop)
    }

    /// Replaces the current span. `choose` is given that span's check, and returns the new one's.
    pub(super) fn open_span(
        &self,
        number: u64,
        choose: impl FnOnce(&mut spans::Spans, Option<CheckId>) -> Result<Option<CheckId>, OutOfMemory>,
    ) -> Result<Option<CheckId>, OutOfMemory> {
        let life = self.life.get();
        let is_starting = matches!(life, Life::Starting { .. });
        let ordinal = if is_starting { 0 } else { self.next_ordinal() };
        let epoch = EPOCH.load(Relaxed);
        let mut spans = SPANS.lock();
        // An ended thread's last span may have been swept, and its id given to another.
        let current = Some(self.next.get()).filter(|_| life != Life::Ended);
        let check = current.and_then(|stamp| spans.origin(stamp).check);
        let opened = choose(&mut spans, check).and_then(|check| {
            Ok((
                spans.open(Origin { number, ordinal, epoch, thread: self.label.get(), check })?,
                check,
            ))
        });
        let Ok((span, check)) = opened else {
            // Gives up the rest of the batch, so that the next allocation tries again.
            self.batch_end.set(self.next_number());
            self.limit.set(self.next.get().offset);
            return Err(OutOfMemory);
        };
        spans.close(current.map_or(span, |stamp| stamp.span));
        let room = self.batch_end.get() - number;
        self.limit.set(if life == Life::Running { room } else { room.min(1) } as u32);
        self.next.set(Stamp { span, offset: 0 });
        self.first_number.set(number);
        self.first_ordinal.set(ordinal);
        self.epoch.set(epoch);
        let checked = if check.is_some() && !is_starting { Flags::CHECKED } else { Flags::NONE };
        self.flags.set(self.flags.get().only(Flags::IGNORED) | checked);
        let wants_sweep = spans.wants_sweep();
        drop(spans);
        if wants_sweep && life != Life::Ended {
            stack::on_side_stack(sweep::step);
        }
        Ok(check)
    }

    /// Makes a new check the owner of what this thread, and those that it spawns, allocate.
    pub fn begin_check(&self) -> Result<CheckId, OutOfMemory> {
        self.fresh_credit.set(FRESH_CREDIT);
        self.busy(|| {
            self.register();
            if matches!(self.life.get(), Life::Starting { .. }) {
                self.finish_starting();
            }
            let check = self
                .open_span(self.next_number(), |spans, outer| spans.begin_check(outer).map(Some));
            check?.ok_or(OutOfMemory)
        })
    }

    /// Notes a heap error against this thread's check, if it has one.
    pub fn fail_check(&self) {
        if self.life.get() != Life::Ended {
            self.busy(|| SPANS.lock().fail_check_of(self.next.get()));
        }
    }

    pub fn end_check(&self, check: CheckId) {
        self.busy(|| {
            SPANS.lock().end_check(check);
            let _ = self.open_span(self.next_number(), |_, outer| Ok(outer));
        });
    }
}
