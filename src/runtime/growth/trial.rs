//! Finds out whether descriptors or mappings rise with the rounds, or by the work of a test beside them.
//!
//! The kernel does not say which thread has made them. So periods of rounds take turns with idle ones, in which
//! the other threads get as much time. What rises only in the former is the rounds' own.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::report::{Census, Item, Resource};
use crate::sys::{self, ThreadId, resources};
use crate::thread::MayAllocate;

const PERIODS: usize = 6;
const MAX_TRIES: usize = 2 * PERIODS;
const PAUSE: Duration = Duration::from_millis(1);
/// A round may wait for another check's thread, so that one does not stand still for ever.
const MAX_WAIT: Duration = Duration::from_secs(20);

/// The check's own memory comes from the system's allocator, whose mappings rise with it. These bytes are
/// more than it takes for a period, for a round, and for each change of the heap that it notes.
const OWN_BYTES: [i64; 3] = [4096, 128, 64];

/// Other growth checks wait while a trial is on, since their own faults would hide its result.
static IS_ON: AtomicBool = AtomicBool::new(false);

fn wait_until(is_over: impl Fn() -> bool) {
    let mut start = None;
    while !is_over() && start.get_or_insert_with(Instant::now).elapsed() < MAX_WAIT {
        sys::sleep(PAUSE);
    }
}

pub fn wait_for_others() {
    wait_until(|| !IS_ON.load(Relaxed));
}

pub struct Trial {
    head: u32,
    /// Each suspect, with its gains in each period of rounds and in the idle one after it.
    gains: Vec<(Item, Vec<[i64; 2]>)>,
    length: u64,
    rounds_left: u64,
    /// The changes of the heap that have been noted in this period.
    changes: usize,
    tries: usize,
    start: Mark,
}

struct Mark {
    census: Census,
    at: Instant,
    outsiders: Vec<(ThreadId, Duration)>,
}

impl Mark {
    fn now(may_allocate: &MayAllocate, head: u32) -> Self {
        let census = Census::take(may_allocate, Some(head));
        let outsiders = census
            .outsiders
            .iter()
            .filter_map(|&id| Some((id, resources::cpu_time_of(id)?)))
            .collect();
        Self { census, at: Instant::now(), outsiders }
    }

    /// How long the outsiders have run since. `None` if one of them has ended.
    fn outsiders_time(&self) -> Option<Duration> {
        self.outsiders
            .iter()
            .map(|&(id, before)| Some(resources::cpu_time_of(id)?.saturating_sub(before)))
            .sum()
    }
}

pub enum Outcome {
    Undecided,
    /// These rise with the rounds.
    Guilty(Vec<Item>),
    /// Other threads ran only while the rounds did.
    Unknown,
}

impl Trial {
    pub fn begin(may_allocate: &MayAllocate, head: u32, suspects: Vec<Item>, length: u64) -> Self {
        wait_until(|| !IS_ON.swap(true, Relaxed));
        let gains = suspects.into_iter().map(|item| (item, Vec::new())).collect();
        Self {
            head,
            gains,
            length,
            rounds_left: length,
            changes: 0,
            tries: 0,
            start: Mark::now(may_allocate, head),
        }
    }

    pub fn after_round(&mut self, may_allocate: &MayAllocate, changes: usize) -> Outcome {
        (self.rounds_left, self.changes) = (self.rounds_left - 1, self.changes + changes);
        if self.rounds_left != 0 {
            return Outcome::Undecided;
        }
        let (owed, length) = (self.start.outsiders_time(), self.start.at.elapsed());
        let middle = Mark::now(may_allocate, self.head);
        let is_even =
            || owed.zip(middle.outsiders_time()).is_some_and(|(owed, had)| 2 * had >= owed);
        let patience = (8 * length).clamp(Duration::from_millis(100), Duration::from_secs(2));
        if !middle.outsiders.is_empty() {
            sys::sleep(length.min(patience));
            while !is_even() && middle.at.elapsed() < patience {
                sys::sleep(PAUSE);
            }
        }
        let (is_fair, end) = (is_even(), Mark::now(may_allocate, self.head));
        let own = own_bytes(self.length, std::mem::take(&mut self.changes));
        for (item, gains) in self.gains.iter_mut().filter(|_| is_fair) {
            let [start, middle, end] = [&self.start, &middle, &end]
                .map(|it| it.census.levels.get(item).copied().unwrap_or(0));
            let own = if item.resource() == Resource::Mappings { own } else { 0 };
            gains.push([middle - start - own, end - middle]);
        }
        (self.start, self.rounds_left, self.tries) = (end, self.length, self.tries + 1);
        match self.gains.iter().all(|it| it.1.len() == PERIODS) {
            true => Outcome::Guilty(
                self.gains
                    .iter()
                    .filter(|it| rises_with_the_rounds(&it.1))
                    .map(|it| it.0.clone())
                    .collect(),
            ),
            false if self.tries == MAX_TRIES => Outcome::Unknown,
            false => Outcome::Undecided,
        }
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        IS_ON.store(false, Relaxed);
    }
}

fn own_bytes(rounds: u64, changes: usize) -> i64 {
    let [for_a_period, for_a_round, for_a_change] = OWN_BYTES;
    for_a_period + for_a_round * rounds as i64 + for_a_change * changes as i64
}

fn rises_with_the_rounds(gains: &[[i64; 2]]) -> bool {
    let [busy, idle] = [0, 1].map(|at| gains.iter().map(|it| it[at]).sum::<i64>());
    let mostly = |holds: &dyn Fn(i64, i64) -> bool| {
        3 * gains.iter().filter(|it| holds(it[0], it[1])).count() >= 2 * gains.len()
    };
    // One burst from a neighbour spoils the sum, but not the other periods.
    (mostly(&|busy, _| busy > 0) && 8 * idle.abs() <= busy)
        || mostly(&|busy, idle| 8 * idle.abs() < busy)
}

#[test]
fn what_also_rises_or_falls_while_the_rounds_rest_is_not_theirs() {
    assert!(rises_with_the_rounds(&[[9, 0], [0, 1], [8, -1], [9, 0], [7, 0], [9, 1]]));
    assert!(rises_with_the_rounds(&[[4, 0], [4, 5], [4, 0], [4, 0], [4, 0], [4, 0]]));
    assert!(!rises_with_the_rounds(&[[9, 5]; 6]) && !rises_with_the_rounds(&[[9, -9]; 6]));
    assert!(!rises_with_the_rounds(&[[0, 0], [0, 0], [50, 0], [0, 0], [1, 0], [0, 0]]));
}

#[test]
fn the_checks_own_pages_are_no_rise_but_one_page_in_twenty_rounds_is() {
    let rises = |pages: [i64; 6]| {
        rises_with_the_rounds(&pages.map(|it| [it * 4096 - own_bytes(288, 0), 0]))
    };
    assert!(!rises([5, 2, 1, 0, 1, 0]) && !rises([31, 2, 1, 0, 1, 0]));
    assert!(rises([14, 15, 14, 14, 15, 14]));
}
