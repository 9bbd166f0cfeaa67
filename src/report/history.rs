//! What the earlier live reports of a process have seen.

use std::collections::BTreeMap;
use std::time::Instant;

use super::census::{Census, Item};
use super::holders::{Holdings, LOST, Place};
use super::timeline::{Point, Timeline};
use super::{ByStack, Report, Retainer};
use crate::base::HashSet;
use crate::graph::Sizes;
use crate::stack::StackId;
use crate::trend::{Course, Courses, discount_moves};

#[derive(Default)]
pub struct History {
    pub(super) reports: u64,
    pub(super) started: Option<Instant>,
    pub(super) first_census: Census,
    /// The heap, and resident memory.
    pub(super) totals: Courses<usize>,
    pub(super) items: Courses<Item>,
    pub(super) tasks: Courses<String>,
    /// How much resident memory the reports themselves have added, and how much C's `malloc` has mapped for them.
    pub(super) own_resident: i64,
    pub(super) own_mapped: i64,
    stacks: Courses<StackId>,
    /// The sizes at the first report and at the last.
    holders: Option<[Sizes; 2]>,
    holder_courses: BTreeMap<u64, Course>,
    pub(super) timeline: Timeline,
    /// What was live when the heap was at its highest.
    pub(super) peak: (usize, ByStack),
    pub(super) growth: BTreeMap<StackId, Course>,
    pub(super) last: Option<Report>,
    /// The newest description of each holder on the timeline, by class.
    pub(super) described: BTreeMap<u64, Retainer>,
}

/// What the others have lost, given what all have gained together.
fn lost<'a>(courses: impl Iterator<Item = &'a Course>, gained: i64) -> i64 {
    (courses.map(|it| it.since_first.max(0)).sum::<i64>() - gained).max(0)
}

impl History {
    pub(super) fn note_point(&mut self, point: Point, retainers: &[Retainer]) {
        self.timeline.add(point);
        self.described.extend(retainers.iter().rev().map(|it| (it.class, it.clone())));
        let points = self.timeline.points.iter();
        let classes = HashSet::from_iter(points.flat_map(|it| &it.holders).map(|it| it.0));
        self.described.retain(|class, _| classes.contains(class));
    }

    pub(super) fn note_stacks(&mut self, now: &ByStack) {
        self.growth = self.stacks.note(now.iter().map(|(&id, amount)| (id, amount.bytes as i64)));
        let lost = lost(self.growth.values(), self.growth.values().map(|it| it.since_first).sum());
        discount_moves(self.growth.values_mut(), lost);
    }

    /// Each holder's bytes, and after the first report its course. The last is the memory that is lost.
    pub(super) fn note_holders(
        &mut self,
        holdings: &Holdings,
        all_bytes: usize,
    ) -> Vec<(Place, usize, Option<Course>)> {
        /// The key of the whole heap among the sizes.
        const ALL: u64 = 1;
        let holders = &holdings.holders;
        let lost_bytes = all_bytes - holders.all.iter().map(|it| it.bytes).sum::<usize>();
        let mut now = holders.sizes.clone();
        now.extend([(LOST, lost_bytes), (ALL, all_bytes)]);
        let (earlier, before) = (self.holders.take(), std::mem::take(&mut self.holder_courses));
        let follow = |place: Place| {
            let holder = place.map(|at| &holders.all[at]);
            let course = earlier.as_ref().map(|[first, last]| {
                let [first, last, now] = [first, last, &now]
                    .map(|sizes| holder.map_or(sizes[&LOST], |it| it.bytes_in(sizes)) as i64);
                let class = holder.map_or(LOST, |it| it.class);
                let course =
                    before.get(&class).copied().unwrap_or_default().then(now - first, now - last);
                *self.holder_courses.entry(class).or_insert(course)
            });
            (place, holder.map_or(lost_bytes, |it| it.bytes), course)
        };
        let mut all = Vec::from_iter((0..holders.all.len()).map(Some).chain([None]).map(follow));
        let first = earlier.map_or_else(|| now.clone(), |[first, _]| first);
        let lost = lost(all.iter().flat_map(|it| &it.2), all_bytes as i64 - first[&ALL] as i64);
        discount_moves(all.iter_mut().flat_map(|it| &mut it.2), lost);
        self.holders = Some([first, now]);
        all
    }
}
