//! One level, read after each round, and whether it keeps rising.
//!
//! The rules look at its *floor*: at each round, the lowest that the level has been from then until
//! now. A batch that is flushed has a flat floor, and a leak under such a sawtooth a rising one.

/// A cache of 4,096 entries has been full for a while by then.
const HORIZON: u64 = 4608;
const WINDOWS: u64 = 16;
/// The most rounds between two looks.
const MAX_STRIDE: u64 = 32;

/// When a check may pass, when it may blame, and when it has to end.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub earliest_pass: u64,
    pub horizon: u64,
    pub most: u64,
}

impl Schedule {
    pub const DEFAULT: Self = Self::of(4 * HORIZON);
    /// Each window needs a round.
    pub const LEAST: u64 = 2 * WINDOWS;

    /// It leaves time after the horizon, in which a buffer can double once more.
    pub const fn of(most: u64) -> Self {
        let horizon = match most {
            _ if most < 2 * HORIZON => most / 2,
            _ if most < 4 * HORIZON => HORIZON,
            _ => most / 4,
        };
        Self { earliest_pass: if horizon < 256 { horizon } else { 256 }, horizon, most }
    }

    /// Whether to judge after this round. Each window has a look.
    pub fn looks_at(&self, round: u64) -> bool {
        round % ((1 << round.max(1).ilog2()) / WINDOWS).clamp(1, MAX_STRIDE) == 0
            || round == self.most
    }
}

#[derive(Clone, Copy)]
struct Step {
    round: u64,
    floor: i64,
}

/// It starts at 0, before round 1.
#[derive(Clone)]
pub struct Series {
    /// Where the floor rises. The last one has the level now.
    steps: Vec<Step>,
    /// The rounds of the last falls, oldest first.
    falls: [u64; 4],
    /// The last round that undid a rise of some age, and the greatest such age.
    undone_at: u64,
    longest_tooth: u64,
    /// Each change.
    readings: Vec<(u64, i64)>,
}

impl Default for Series {
    fn default() -> Self {
        let steps = vec![Step { round: 0, floor: 0 }];
        Self { steps, falls: [0; 4], undone_at: 0, longest_tooth: 0, readings: Vec::new() }
    }
}

impl Series {
    pub fn level(&self) -> i64 {
        self.steps[self.steps.len() - 1].floor
    }

    pub fn readings(&self) -> &[(u64, i64)] {
        &self.readings
    }

    pub fn note(&mut self, round: u64, level: i64) {
        if level == self.level() {
            return;
        }
        self.readings.push((round, level));
        let kept = self.steps.partition_point(|step| step.floor <= level);
        let since = self.steps.get(kept).map_or(round, |step| step.round);
        if kept < self.steps.len() {
            self.falls = [self.falls[1], self.falls[2], self.falls[3], round];
            self.longest_tooth = self.longest_tooth.max(round - since);
            self.undone_at = if round - since > MAX_STRIDE { round } else { self.undone_at };
            self.steps.truncate(kept);
        }
        if self.steps.last().is_none_or(|step| step.floor != level) {
            self.steps.push(Step { round: since, floor: level });
        }
    }

    pub fn level_at(&self, round: u64) -> i64 {
        let after = self.readings.partition_point(|it| it.0 <= round);
        after.checked_sub(1).map_or(0, |at| self.readings[at].1)
    }

    fn steps_until(&self, round: u64) -> usize {
        self.steps.partition_point(|step| step.round <= round)
    }

    fn floor(&self, round: u64) -> i64 {
        self.steps[self.steps_until(round) - 1].floor
    }

    /// How far the floor rose between two sixteenths of the run.
    pub fn gain(&self, now: u64, from: u64, to: u64) -> i64 {
        self.floor(now * to / WINDOWS) - self.floor(now * from / WINDOWS)
    }

    /// What a round adds. The start is left out as warm-up, and the end since it may yet be undone.
    pub fn rate(&self, now: u64) -> f64 {
        let to = if self.is_calm(now) { WINDOWS } else { WINDOWS - 1 };
        self.gain(now, 4, to) as f64 / (now * (to - 4)) as f64 * WINDOWS as f64
    }

    /// Whether it has only risen since the warm-up. Another thread may have been caught in the middle of
    /// something a few times.
    fn is_calm(&self, now: u64) -> bool {
        self.falls[0].max(self.undone_at) <= now / WINDOWS
    }

    /// Whether the next step is still to be expected. A buffer takes twice as long for each.
    fn is_on_time(&self, now: u64) -> bool {
        let steps = &self.steps[self.steps_until(now / WINDOWS) - 1..];
        let longest = steps.windows(2).map(|pair| pair[1].round - pair[0].round).max();
        longest.is_some_and(|gap| now - steps[steps.len() - 1].round <= gap * 9 / 4 + MAX_STRIDE)
    }

    /// A cache with random keys fills ever more slowly. A leak adds twice as much in twice the time.
    fn keeps_its_pace(&self, end: u64) -> bool {
        let [early, middle, late] = [end / 4, end / 2, end].map(|round| self.floor(round));
        4 * (late - middle) >= 5 * (middle - early)
    }

    /// Whether its floor has risen in every window, up to the end. Noise does not do that.
    pub fn rises_steadily(&self, now: u64) -> bool {
        (2..WINDOWS - 1).all(|window| self.gain(now, window, window + 1) > 0)
            && 2 * (WINDOWS as i64 - 3) * self.gain(now, WINDOWS - 2, WINDOWS - 1)
                >= self.gain(now, 2, WINDOWS - 1)
            && self.keeps_its_pace(now * (WINDOWS - 1) / WINDOWS)
    }

    /// Whether it rises by rare steps, of which one has come after the `horizon`. A pool's peaks are
    /// rare too, but they become rarer.
    pub fn rises_in_steps(&self, now: u64, horizon: u64) -> bool {
        let count = |from, to| {
            self.steps_until(now * to / WINDOWS) - self.steps_until(now * from / WINDOWS)
        };
        let is_regular = || {
            count(1, 4) > 0
                && count(4, 8) > 1
                && count(8, 16) >= 6
                && count(1, 16) >= 12
                && self.keeps_its_pace(now)
        };
        self.is_calm(now)
            && self.steps[self.steps.len() - 1].round >= horizon
            && (self.doubles() || is_regular())
    }

    /// Whether each of its last steps was larger than the one before, and took longer.
    fn doubles(&self) -> bool {
        let Some(last) = self.steps.last_chunk::<5>() else { return false };
        last.windows(3).all(|it| {
            let gains = (it[2].floor - it[1].floor) as f64 / (it[1].floor - it[0].floor) as f64;
            let gaps = (it[2].round - it[1].round) as f64 / (it[1].round - it[0].round) as f64;
            gains >= 1.4 && (1.3..3.2).contains(&gaps)
        })
    }

    /// Whether more rounds may yet show that it keeps rising.
    pub fn is_undecided(&self, now: u64, schedule: &Schedule) -> bool {
        let climbs = self.gain(now, 4, 8) > 0 && self.gain(now, 8, 12) > 0;
        match now < schedule.horizon {
            true => {
                climbs || (self.is_calm(now) && (self.gain(now, 8, 16) > 0 || self.is_on_time(now)))
            }
            false => {
                (climbs
                    && (self.gain(now, 12, 14) > 0
                        || (self.longest_tooth > now / WINDOWS && !self.is_calm(now))))
                    || (self.is_calm(now) && self.steps.len() > 4 && self.is_on_time(now))
            }
        }
    }

    /// Whether too few of its teeth have been seen to tell where they end, or a small rise lies under noise.
    pub fn needs_a_longer_look(&self, now: u64) -> bool {
        now < 4 * self.longest_tooth || self.gain(now, 4, 12) > 0
    }
}

#[test]
fn the_floor_is_the_lowest_level_from_then_on() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let (mut series, mut levels) = (Series::default(), vec![0]);
        for round in 1..60 {
            levels.push(levels[levels.len() - 1] + random.i64(-3..=4));
            series.note(round, levels[round as usize]);
        }
        for round in 0..60 {
            assert_eq!(Some(&series.floor(round as u64)), levels[round..].iter().min());
            assert_eq!(series.level_at(round as u64), levels[round]);
        }
    }
}
