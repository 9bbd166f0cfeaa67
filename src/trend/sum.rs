//! A level that is the sum of parts, as the heap is of its stacks.
//!
//! Parts show a small leak that the sum's noise would hide. The sum shows a leak that is spread over
//! many parts, and that a part which rises only replaces another.

use std::collections::{BTreeMap, BTreeSet};

use super::series::{Schedule, Series};

pub struct Sum<K> {
    pub total: Series,
    parts: BTreeMap<K, Series>,
    left_out: BTreeSet<K>,
}

/// What keeps rising.
pub struct Rise<K> {
    /// What a round adds.
    pub rate: f64,
    /// The parts that are to blame, each with what a round adds to it, largest first.
    pub parts: Vec<(K, f64)>,
}

impl<K: Ord + Copy> Default for Sum<K> {
    fn default() -> Self {
        Self { total: Series::default(), parts: BTreeMap::new(), left_out: BTreeSet::new() }
    }
}

impl<K: Ord + Copy> Sum<K> {
    pub fn add(&mut self, round: u64, changes: &[(K, i64)]) {
        let mut total = self.total.level();
        for &(key, change) in changes.iter().filter(|it| !self.left_out.contains(&it.0)) {
            let part = self.parts.entry(key).or_default();
            part.note(round, part.level() + change);
            total += change;
        }
        self.total.note(round, total);
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.parts.keys().copied()
    }

    /// From now on, it is as if these parts had never changed.
    pub fn leave_out(&mut self, keys: impl IntoIterator<Item = K>) {
        self.left_out.extend(keys);
        self.parts.retain(|key, _| !self.left_out.contains(key));
        let mut changes = BTreeMap::<u64, i64>::new();
        for part in self.parts.values() {
            let mut before = 0;
            for &(round, level) in part.readings() {
                *changes.entry(round).or_default() += level - std::mem::replace(&mut before, level);
            }
        }
        self.total = Series::default();
        changes
            .into_iter()
            .for_each(|(round, change)| self.total.note(round, self.total.level() + change));
    }

    pub fn is_undecided(&self, now: u64, schedule: &Schedule) -> bool {
        (now < schedule.horizon && self.total.needs_a_longer_look(now))
            || self.parts.values().chain([&self.total]).any(|it| it.is_undecided(now, schedule))
    }

    pub fn rise(&self, now: u64, horizon: u64) -> Option<Rise<K>> {
        let rises = |it: &Series| it.rises_steadily(now) || it.rises_in_steps(now, horizon);
        let mut parts = Vec::from_iter(self.parts.iter().filter(|it| rises(it.1)));
        let gained: i64 = parts.iter().map(|it| it.1.gain(now, 4, 15)).sum();
        if 2 * self.total.gain(now, 4, 15) < gained {
            return None;
        } else if rises(&self.total) && 2 * gained < self.total.gain(now, 4, 15) {
            parts = Vec::from_iter(self.parts.iter().filter(|it| it.1.gain(now, 8, 16) > 0));
        }
        let rate = match rises(&self.total) {
            true => self.total.rate(now),
            false => parts.iter().map(|it| it.1.rate(now)).sum(),
        };
        let late_rate = |it: &Series| {
            if rises(it) { it.rate(now) } else { it.gain(now, 8, 16) as f64 * 2.0 / now as f64 }
        };
        let mut parts =
            Vec::from_iter(parts.into_iter().map(|(&key, part)| (key, late_rate(part))));
        parts.sort_by(|a, b| b.1.total_cmp(&a.1));
        (!parts.is_empty()).then_some(Rise { rate, parts })
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Gives the levels of three parts after a round.
    type Program = Box<dyn FnMut(i64) -> [i64; 3]>;

    /// Whether it is blamed, and after how many rounds.
    fn judge(mut program: Program) -> (bool, u64) {
        let (mut sum, mut before, schedule) = (Sum::default(), [0; 3], Schedule::DEFAULT);
        for now in 1..=schedule.most {
            let levels = program(now as i64);
            sum.add(now, &[0, 1, 2].map(|part| (part, levels[part] - before[part])));
            before = levels;
            if !schedule.looks_at(now) || now < schedule.earliest_pass {
                continue;
            } else if now >= schedule.horizon && sum.rise(now, schedule.horizon).is_some() {
                return (true, now);
            } else if !sum.is_undecided(now, &schedule) {
                return (false, now);
            }
        }
        (false, schedule.most)
    }

    fn one(mut level: impl FnMut(i64) -> i64 + 'static) -> Program {
        Box::new(move |round| [level(round), 0, 0])
    }

    fn capacity(length: i64) -> i64 {
        (length.max(4) as u64).next_power_of_two() as i64
    }

    /// Counts how often something has happened that has a chance of one in `rounds`.
    fn sometimes(mut random: Rng, rounds: u32) -> impl FnMut() -> i64 {
        let mut count = 0;
        move || {
            count += i64::from(random.u32(..rounds) == 0);
            count
        }
    }

    #[test]
    fn what_keeps_rising_is_blamed() {
        for seed in 0..20 {
            let random = || Rng::with_seed(seed);
            let (period, start) = (random().i64(2..1000), random().i64(..=100).rem_euclid(100));
            let (mut rare, mut pushed, mut noise, mut hiss) =
                (sometimes(random(), 20), sometimes(random(), 3), random(), random());
            let programs: [(_, Program); 8] = [
                ("each round", one(|round| round)),
                ("one in twenty", one(move |_| 8 * rare())),
                ("one in two hundred", one(|round| round / 200)),
                ("doubling", one(move |round| 8 * (capacity(round + start) - capacity(start)))),
                ("doubling at random", one(move |_| capacity(pushed()))),
                ("under a sawtooth", one(move |round| round % period * 100 + round / period * 8)),
                ("beside noise", Box::new(move |round| [round / 20 * 64, noise.i64(0..2000), 0])),
                ("within noise", one(move |round| round * 4 + hiss.i64(0..500))),
            ];
            for (name, program) in programs {
                assert!(judge(program).0, "{name}, with the seed {seed}");
            }
        }
    }

    #[test]
    fn what_is_bounded_is_not() {
        for seed in 0..40 {
            let random = || Rng::with_seed(seed);
            let size = if seed == 0 { 4096 } else { random().i64(2..4096) };
            let (mut keys, mut cached) = (random(), BTreeSet::new());
            let (mut bursts, mut peak) = (random(), 0);
            let (mut lengths, mut ring) = (random(), [0; 200]);
            let programs: [(_, Program); 7] = [
                (
                    "a cache",
                    Box::new(move |round| {
                        [round.min(size) * 100, capacity(round.min(size) * 8 / 7), 0]
                    }),
                ),
                (
                    "random keys",
                    one(move |_| (cached.insert(keys.i64(0..size / 2)), cached.len() as i64).1),
                ),
                ("a batch", one(move |round| round % size * 100)),
                (
                    "a pool",
                    one(move |_| {
                        (peak = peak.max(bursts.u64(..).leading_zeros()), 4096 * i64::from(peak)).1
                    }),
                ),
                (
                    "a ring",
                    one(move |round| {
                        (ring[round as usize % 200] = lengths.i64(40..104), ring.iter().sum()).1
                    }),
                ),
                (
                    "late statics",
                    Box::new(move |round| [200, 500, size].map(|at| 9000 * i64::from(round > at))),
                ),
                ("replaced entries", Box::new(|round| [16, -16, 0].map(|it| it * round.min(9000)))),
            ];
            for (name, program) in programs {
                assert!(!judge(program).0, "{name}, with the seed {seed}");
            }
        }
    }

    #[test]
    fn a_flat_level_passes_early_and_a_leak_is_given_time() {
        assert_eq!(judge(one(|round| round.min(3) * 1000)), (false, 256));
        assert_eq!(judge(one(|round| round)), (true, 4608));
    }

    #[test]
    fn a_part_that_is_left_out_leaves_the_sum_too() {
        let mut sum = Sum::default();
        (1..=64).for_each(|round| sum.add(round, &[(0, 10), (1, 1)]));
        sum.leave_out([0]);
        sum.add(65, &[(0, 10), (1, 1)]);
        let rise = sum.rise(64, 32).unwrap();
        assert_eq!((sum.total.level(), rise.rate, rise.parts), (65, 1.0, vec![(1, 1.0)]));
    }
}
