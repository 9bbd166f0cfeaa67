//! Gives each of a thread's allocations its number, and its check.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::id_ranges::{self, IdRanges};
use super::identity::Phase;
use super::{AllocId, Busy, CheckId, HOOKS, ID_RANGES, Local, Origin};
use crate::base::OutOfMemory;
use crate::config::Options;

/// One shared counter would be a contended cache line, so threads take numbers in batches. Batches
/// grow, so that a thread opens few id ranges however long it runs.
const MIN_BATCH: u64 = 1024;
const MAX_BATCH: u64 = 1 << 24;

static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);

impl Local {
    /// Whether a check answers for the thread's new blocks.
    #[inline(always)]
    pub fn is_checked(&self) -> bool {
        self.ids.is_checked.get()
    }

    /// Numbers an allocation, and counts it if it is under a check. If there is no memory, the number is 0.
    #[inline(always)]
    pub fn next_id(&self, _: &Busy) -> (AllocId, u64) {
        let is_spent = self.ids.next.get().offset == self.ids.limit.get()
            || self.ids.epoch.get() != id_ranges::epoch();
        if is_spent && super::on_side_stack(|| self.renew()).is_err() {
            return (AllocId::NONE, 0);
        }
        let id = self.ids.next.get();
        self.ids.next.set(AllocId { offset: id.offset + 1, ..id });
        if self.is_checked() {
            id_ranges::count_allocation(id);
        }
        (id, self.ids.first_number.get() + id.offset as u64)
    }

    /// Whether the next block is one that sampling gives a stack.
    pub fn wants_stack(&self, options: &Options, size: usize) -> bool {
        self.sampler.wants_stack(
            options,
            size,
            self.next_number() + (u64::from(self.serial()) << 32) + 1,
        )
    }

    pub(super) fn next_number(&self) -> u64 {
        self.ids.first_number.get() + u64::from(self.ids.next.get().offset)
    }

    fn next_ordinal(&self) -> u64 {
        match self.ids.first_ordinal.get() {
            0 => 1,
            first => first + u64::from(self.ids.next.get().offset),
        }
    }

    #[cold]
    fn renew(&self) -> Result<(), OutOfMemory> {
        self.register();
        HOOKS.get().inspect(|hooks| (hooks.before_new_ids)());
        self.count_starting_allocation();
        let mut number = self.next_number();
        if number == self.ids.batch_end.get() {
            let batch = (self.next_ordinal() / 8).clamp(MIN_BATCH, MAX_BATCH);
            let first = NEXT_NUMBER.fetch_add(batch, Relaxed);
            self.ids.batch_end.set(first + batch);
            let longer = u32::try_from(first + batch - self.ids.first_number.get()).ok();
            let goes_on = first == number && self.identity.phase.get() == Phase::Running;
            if let Some(limit) =
                longer.filter(|_| goes_on && self.ids.epoch.get() == id_ranges::epoch())
            {
                self.ids.limit.set(limit);
                return Ok(());
            }
            number = first;
        }
        self.open_range(number, |_, check| Ok(check)).map(drop)
    }

    /// Replaces the current id range. `choose` is given that range's check, and returns the new
    /// one's.
    pub(super) fn open_range(
        &self,
        number: u64,
        choose: impl FnOnce(&mut IdRanges, Option<CheckId>) -> Result<Option<CheckId>, OutOfMemory>,
    ) -> Result<Option<CheckId>, OutOfMemory> {
        let phase = self.identity.phase.get();
        let is_starting = matches!(phase, Phase::Starting { .. });
        let ordinal = if is_starting { 0 } else { self.next_ordinal() };
        let epoch = id_ranges::epoch();
        let mut ranges = ID_RANGES.lock();
        // An ended thread's last id range may have been swept, and its index given to another.
        let current = Some(self.ids.next.get()).filter(|_| phase != Phase::Ended);
        let check = current.and_then(|id| ranges.origin(id).check);
        let opened = choose(&mut ranges, check).and_then(|check| {
            Ok((
                ranges.open(Origin {
                    number,
                    ordinal,
                    epoch,
                    thread: self.identity.label.get(),
                    check,
                })?,
                check,
            ))
        });
        let Ok((range, check)) = opened else {
            // Gives up the rest of the batch, so that the next allocation tries again.
            self.ids.batch_end.set(self.next_number());
            self.ids.limit.set(self.ids.next.get().offset);
            return Err(OutOfMemory);
        };
        ranges.close(current.map_or(range, |id| id.range));
        let room = self.ids.batch_end.get() - number;
        self.ids.limit.set(if phase == Phase::Running { room } else { room.min(1) } as u32);
        self.ids.next.set(AllocId { range, offset: 0 });
        self.ids.first_number.set(number);
        self.ids.first_ordinal.set(ordinal);
        self.ids.epoch.set(epoch);
        self.ids.is_checked.set(check.is_some() && !is_starting);
        let wants_sweep = ranges.wants_sweep();
        drop(ranges);
        if let Some(hooks) = HOOKS.get().filter(|_| wants_sweep && phase != Phase::Ended) {
            super::on_side_stack(|| (hooks.sweep)(&Busy::vouched_for()));
        }
        Ok(check)
    }

    /// Makes a new check the owner of what this thread, and those that it spawns, allocate.
    pub fn begin_check(&self) -> Result<CheckId, OutOfMemory> {
        self.busy(|_| {
            self.register();
            if matches!(self.identity.phase.get(), Phase::Starting { .. }) {
                self.finish_starting();
            }
            let check = self.open_range(self.next_number(), |ranges, outer| {
                ranges.begin_check(outer).map(Some)
            });
            check?.ok_or(OutOfMemory)
        })
    }

    /// Notes a heap error against this thread's check, if it has one.
    pub fn fail_check(&self) {
        if self.identity.phase.get() != Phase::Ended {
            self.busy(|_| ID_RANGES.lock().fail_check_of(self.ids.next.get()));
        }
    }

    pub fn end_check(&self, check: CheckId) {
        self.busy(|_| {
            ID_RANGES.lock().end_check(check);
            let _ = self.open_range(self.next_number(), |_, outer| Ok(outer));
        });
    }
}

#[test]
fn ids_give_back_each_allocations_number_ordinal_and_check() {
    let work = |seed| {
        let (local, mut random) = (super::local(), fastrand::Rng::with_seed(seed));
        let (mut checks, mut made) = (vec![local.begin_check().unwrap()], Vec::new());
        for _ in 0..5000 {
            match random.u32(..200) {
                0 => checks.push(local.begin_check().unwrap()),
                1 if checks.len() > 1 => local.end_check(checks.pop().unwrap()),
                2 => _ = super::advance_epoch(),
                _ => made.push((local.busy(|busy| local.next_id(busy)), checks.len())),
            }
            // A block passes to the check around its own when that ends.
            made.iter_mut()
                .rev()
                .take_while(|made| made.1 > checks.len())
                .for_each(|made| made.1 = checks.len());
        }
        for (ordinal, &((id, number), depth)) in (1..).zip(&made) {
            let origin = local.busy(|busy| id.origin(busy));
            assert_eq!(
                (origin.number, origin.ordinal, origin.check),
                (number, ordinal, Some(checks[depth - 1]))
            );
        }
        Vec::from_iter(made.iter().map(|&((_, number), _)| number))
    };
    let threads = [1, 2, 3, 4].map(|seed| std::thread::spawn(move || work(seed)));
    let numbers = threads.map(|thread| thread.join().unwrap());
    assert!(numbers.iter().all(|numbers| numbers.is_sorted()));
    let distinct = std::collections::BTreeSet::from_iter(numbers.iter().flatten());
    assert_eq!(distinct.len(), numbers.iter().map(Vec::len).sum());
}
