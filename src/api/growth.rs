//! Growth checks: whether something keeps growing as a round of work is repeated.

use std::fmt;
use std::hint::black_box;

use crate::report::GrowthReport;
use crate::runtime::{self, Judge, Settings};
use crate::sys::RootFrame;
use crate::thread;
use crate::trend::Schedule;

/// Repeats `round`, and panics if the heap, descriptors, threads or mappings keep growing with the rounds.
///
/// It stops after a few hundred rounds if all is flat, and runs a few thousand before it blames. A cache that
/// fills, a pool and a batch that is flushed are not growth. It answers for its own thread and for those that
/// descend from it, so tests can run in parallel.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// let (mut sessions, mut next_id) = (std::collections::HashMap::new(), 0);
/// leakhound::check_growth(|| {
///     next_id += 1;
///     sessions.insert(next_id, vec![0_u8; 100]);
///     sessions.remove(&next_id);
/// });
/// # }
/// ```
///
/// # Panics
/// On growth; if it could not check, unless under `strict=0`; and if [`Tracker`](crate::Tracker) is not the
/// global allocator.
#[track_caller]
pub fn check_growth(round: impl FnMut()) {
    GrowthCheck::new().run(round).assert_flat();
}

/// [`check_growth`] with settings, and with the result as data.
///
/// It can drive a loop, so that a round can `.await`:
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # async fn serve_one_request() {}
/// # async fn test() {
/// let mut check = leakhound::GrowthCheck::new().warm_up(10_000);
/// while check.next_round() {
///     serve_one_request().await;
/// }
/// check.finish().assert_flat();
/// # }
/// # fn main() {}
/// ```
#[must_use]
pub struct GrowthCheck {
    settings: Settings,
    warm_up: u64,
    state: State,
}

enum State {
    WarmingUp,
    Judging(Box<Judge>),
    Done(Box<GrowthReport>),
}

impl GrowthCheck {
    /// A check with no warm-up, at most 18,432 rounds, and no growth allowed.
    pub fn new() -> Self {
        Self {
            settings: Settings { schedule: Schedule::DEFAULT, allowed_bytes: 0.0 },
            warm_up: 0,
            state: State::WarmingUp,
        }
    }

    /// Runs so many rounds first, unwatched. It is for a cache of more than about 4,000 rounds' entries.
    pub fn warm_up(self, rounds: u64) -> Self {
        Self { warm_up: rounds, ..self }
    }

    /// Has a verdict by this round, after the warm-up. It may blame from half of them on, or from a quarter of many.
    /// To confirm a blame, it can run up to twice as many.
    ///
    /// # Panics
    /// If that is fewer than 32, from which nothing could be told.
    #[track_caller]
    pub fn most_rounds(mut self, rounds: u64) -> Self {
        assert!(
            rounds >= Schedule::LEAST,
            "a growth check needs at least {} rounds",
            Schedule::LEAST
        );
        self.settings.schedule = Schedule::of(rounds);
        self
    }

    /// Lets the heap grow by so many bytes in each round, on average.
    pub fn allow_bytes_per_round(mut self, bytes: usize) -> Self {
        self.settings.allowed_bytes = bytes as f64;
        self
    }

    /// Repeats `round` until there is a verdict.
    ///
    /// # Panics
    /// If [`Tracker`](crate::Tracker) is not the global allocator.
    #[track_caller]
    pub fn run(mut self, mut round: impl FnMut()) -> GrowthReport {
        while self.next_round() {
            round();
        }
        self.finish()
    }

    /// Notes the round that has just ended, if there was one, and says whether it needs another. Before it blames,
    /// it blocks the thread for a few seconds.
    ///
    /// # Panics
    /// If [`Tracker`](crate::Tracker) is not the global allocator.
    #[track_caller]
    #[inline(never)]
    pub fn next_round(&mut self) -> bool {
        let marker = 0_u8;
        runtime::require_tracker();
        match &mut self.state {
            State::WarmingUp if self.warm_up > 0 => self.warm_up -= 1,
            State::WarmingUp => {
                self.state = Judge::begin(self.settings).map_or_else(State::Done, State::Judging)
            }
            State::Judging(judge) => {
                if let Some(report) =
                    judge.after_round(RootFrame::Above(black_box(&raw const marker).addr()))
                {
                    self.state = State::Done(thread::internally(|_| Box::new(report)));
                }
            }
            State::Done(_) => {}
        }
        !matches!(self.state, State::Done(_))
    }

    /// The result. It has no verdict unless [`next_round`](Self::next_round) has returned false.
    pub fn finish(self) -> GrowthReport {
        match self.state {
            State::Done(report) => *report,
            _ => GrowthReport {
                gap: Some(("the loop was left before the last round", true)),
                ..GrowthReport::default()
            },
        }
    }
}

impl Default for GrowthCheck {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for GrowthCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GrowthCheck").field("settings", &self.settings).finish_non_exhaustive()
    }
}
