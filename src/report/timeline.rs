//! The levels of a watched run over time, in bounded memory.

use std::cmp::Reverse;

use super::holders::{Holdings, LOST, Place};
use crate::base::sort_by_key;
use crate::trend::Course;

const MAX_HOLDERS: usize = 24;
/// Between half as many points and this many are kept, at even steps.
const MAX_POINTS: usize = 512;

#[derive(Clone, Default)]
pub struct Point {
    pub seconds: f64,
    pub heap: usize,
    /// Without what the reports themselves have taken.
    pub resident: Option<usize>,
    pub descriptors: Option<usize>,
    pub threads: usize,
    pub tasks: Option<usize>,
    /// The bytes of the holders that were largest or had grown most, by class.
    pub holders: Vec<(u64, usize)>,
}

impl Point {
    /// Keeps those of `all` the holders that a page is likely to show. It changes their order.
    pub(super) fn note_holders(
        &mut self,
        holdings: &Holdings,
        all: &mut [(Place, usize, Option<Course>)],
    ) {
        let class = |place: Place| place.map_or(LOST, |at| holdings.holders.all[at].class);
        for by_growth in [false, true] {
            sort_by_key(all, |&(_, bytes, course)| Reverse((course.filter(|_| by_growth), bytes)));
            self.holders.extend(all.iter().take(MAX_HOLDERS).map(|it| (class(it.0), it.1)));
        }
    }
}

#[derive(Default)]
pub struct Timeline {
    /// The last one is the newest, which may be off the steps.
    pub points: Vec<Point>,
    added: u64,
    /// Points are kept at steps of two to this power.
    halvings: u32,
}

impl Timeline {
    pub fn add(&mut self, point: Point) {
        if self.added.saturating_sub(1) % (1 << self.halvings) != 0 {
            self.points.pop();
        }
        if self.points.len() == MAX_POINTS {
            self.points = std::mem::take(&mut self.points).into_iter().step_by(2).collect();
            self.halvings += 1;
        }
        self.points.push(point);
        self.added += 1;
    }
}

#[test]
fn a_long_run_is_thinned_evenly_and_keeps_both_ends() {
    let mut timeline = Timeline::default();
    for heap in 0..20_000 {
        timeline.add(Point { heap, ..Point::default() });
        let (newest, rest) = timeline.points.split_last().unwrap();
        assert!(
            newest.heap == heap
                && rest.len() < MAX_POINTS
                && rest.len() >= heap.min(MAX_POINTS / 2)
        );
        if heap % 97 == 0 {
            assert!(rest.iter().enumerate().all(|(at, it)| it.heap == at << timeline.halvings));
        }
    }
}
