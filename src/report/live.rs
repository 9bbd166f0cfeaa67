//! Reports on live memory: what has grown, and who holds it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::census::{Census, Resource};
use super::heap_snapshot::HeapSnapshot;
use super::history::History;
use super::holders::Holdings;
use super::live_graph::LiveGraph;
use super::path::Site;
use super::tasks::{NotExamined, TaskGroup, Tasks};
use super::timeline::Point;
use super::{Amount, ByStack, Group, Kind, Report, Subject, output};
use crate::base::sort_by_key;
use crate::config::{self, Format, Options};
use crate::scan::{ScanError, Snapshot};
use crate::stack::{self, StackId};
use crate::symbols::{self, Stacks, Types};
use crate::sys::{self, resources};
use crate::thread::MayAllocate;
use crate::trend::Course;

/// How many entries fill a screen, and how many are kept as data, unless `max_leaks` says.
pub const SHOWN: usize = 4;
const KEPT: usize = 50;
const MIB: i64 = 1 << 20;

/// The first report has no courses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Level {
    pub now: usize,
    pub course: Option<Course>,
}

/// What a live report has besides its groups and its holders.
#[derive(Clone, Debug, Default)]
pub struct Levels {
    /// Since the first report.
    pub seconds: f64,
    pub heap: Level,
    /// Its course leaves out what the reports themselves have taken.
    pub resident: Option<Level>,
    /// Those that have grown, each with what it is.
    pub resources: Vec<(Resource, String, Level)>,
    /// The stacks that have grown most.
    pub sites: Vec<(Option<Course>, Site)>,
}

impl Levels {
    /// Whether resident memory keeps rising, and the heap does not explain that.
    pub fn only_resident_rises(&self) -> bool {
        let courses = self.resident.and_then(|it| it.course).zip(self.heap.course);
        courses.is_some_and(|(resident, heap)| {
            // Blocks that pile up among short-lived ones hold many times their size in pages.
            let explained = heap.since_first.max(0) * if heap.keeps_rising() { 100 } else { 4 };
            resident.keeps_rising() && resident.since_first > MIB + explained
        })
    }
}

pub fn limit(options: &Options, default: usize) -> usize {
    options.max_leaks.filter(|&most| most != 0).unwrap_or(default)
}

fn resident_bytes() -> Option<usize> {
    (!sys::is_sandboxed()).then(resources::resident_bytes)?
}

impl History {
    /// Makes the next live report. `count` lists what is live, and `snapshot` copies the graph.
    pub fn next_report(
        &mut self,
        may_allocate: &MayAllocate,
        count: impl FnOnce() -> Option<ByStack>,
        snapshot: impl FnOnce() -> Result<Snapshot, ScanError>,
    ) -> Option<&Report> {
        let (resident, mut census) = (resident_bytes(), Census::take(may_allocate, None));
        let anonymous = census.leave_out_anonymous(self.own_mapped);
        let now = count()?;
        self.reports += 1;
        self.note_stacks(&now);
        let heap = now.values().map(|it| it.bytes).sum();
        let programs = resident.map(|it| (it as i64 - self.own_resident).max(0) as usize);
        let mut levels = self.levels(may_allocate, heap, programs, &census);
        let mut point = Point {
            seconds: levels.seconds,
            heap,
            resident: programs,
            descriptors: (census.is_whole && resources::ARE_COUNTED)
                .then(|| census.total(Resource::Descriptors) as usize),
            threads: census.total(Resource::Threads) as usize,
            ..Point::default()
        };
        let mut report = Report::empty(Subject::Growth { number: self.reports });
        if config::options().wants_snapshot() {
            report.add_snapshot(may_allocate, snapshot(), Some((self, &mut point)));
        }
        (report.groups, levels.sites) =
            self.grown_stacks(may_allocate, &now, report.retainers.is_none());
        report.levels = Some(levels);

        self.note_point(point, report.retainers());
        if heap > self.peak.0 {
            self.peak = (heap, now);
        }
        if self.reports == 1 {
            self.first_census = census;
        }
        self.own_resident += resident_bytes()
            .zip(resident)
            .map_or(0, |(after, before)| after as i64 - before as i64);
        self.own_mapped +=
            (Census::take(may_allocate, None).leave_out_anonymous(0) - anonymous).max(0);
        Some(self.last.insert(report))
    }

    fn levels(
        &mut self,
        may_allocate: &MayAllocate,
        heap: usize,
        resident: Option<usize>,
        census: &Census,
    ) -> Levels {
        let totals = [heap as i64, resident.unwrap_or(0) as i64];
        let totals = self.totals.note(totals.into_iter().enumerate());
        let heap = Level { now: heap, course: totals.get(&0).copied() };
        let mut items = Vec::from_iter(self.items.note(census.levels.clone()));
        // An inner allocator's mappings grow with the heap, and any mapping may come once.
        let least_mapped = MIB.max(2 * heap.course.map_or(0, |it| it.since_first));
        items.retain(|(item, course)| match item.resource() {
            Resource::Mappings => course.keeps_rising() && course.since_first >= least_mapped,
            _ => course.has_grown(),
        });
        sort_by_key(&mut items, |(item, course)| (item.resource(), Reverse(*course)));
        let largest = items
            .chunk_by(|a, b| a.0.resource() == b.0.resource())
            .flat_map(|alike| alike.iter().take(2));
        let describe = |(item, course): &(super::Item, Course)| {
            let level = Level { now: census.levels[item].max(0) as usize, course: Some(*course) };
            (item.resource(), census.describe(may_allocate, item, &self.first_census), level)
        };
        Levels {
            resources: largest.map(describe).collect(),
            seconds: self.started.get_or_insert_with(Instant::now).elapsed().as_secs_f64(),
            heap,
            resident: resident.map(|now| Level { now, course: totals.get(&1).copied() }),
            sites: Vec::new(),
        }
    }

    /// The stacks that have grown since the last report, and those that have grown most since the first.
    fn grown_stacks(
        &self,
        may_allocate: &MayAllocate,
        now: &ByStack,
        wants_sites: bool,
    ) -> (Vec<Group>, Vec<(Option<Course>, Site)>) {
        let options = config::options();
        let mut all = Vec::from_iter(
            now.iter().map(|(id, amount)| (self.growth.get(id).copied(), *amount, *id)),
        );
        let mut grown = Vec::from_iter(all.iter().filter_map(|&(course, amount, id)| {
            let bytes = course.map_or(amount.bytes, |it| it.since_last.max(0) as usize);
            (bytes != 0).then_some((id, amount, bytes))
        }));
        sort_by_key(&mut grown, |&(.., bytes)| Reverse(bytes));
        all.retain(|(course, ..)| course.is_none_or(|it| it.has_grown()));
        sort_by_key(&mut all, |&(course, amount, _)| Reverse((course, amount.bytes)));

        let (groups, sites) = match options.live_format() {
            Format::Causes if wants_sites => (0, limit(options, 2 * SHOWN)),
            Format::Causes | Format::HeapSnapshot => (0, 0),
            format if format.is_document() => (grown.len(), 0),
            _ => (options.shown_of(grown.len(), super::lsan::SHOWN), 0),
        };
        all.truncate(sites);
        let shown = grown[..groups].iter().map(|it| it.0).chain(all.iter().map(|it| it.2));
        let stacks = Stacks::resolve(may_allocate, shown);
        let group = |(id, amount, bytes)| Group {
            growth: Some(bytes),
            ..Group::live(amount, stacks.get(id))
        };
        let site = |(course, amount, id): (_, Amount, _)| {
            (course, Site::of_stack(may_allocate, &stacks, id, (amount.bytes, amount.blocks)))
        };
        (grown.into_iter().map(group).collect(), all.into_iter().map(site).collect())
    }
}

impl Site {
    fn of_stack(
        may_allocate: &MayAllocate,
        stacks: &Stacks,
        id: StackId,
        (bytes, blocks): (usize, usize),
    ) -> Self {
        let types = (config::options().reads_types() && stacks.are_resolved)
            .then(|| Types::lock(may_allocate))
            .flatten();
        let typed = types.and_then(|mut types| {
            types.allocated_by(stack::frames_of(id)).map(|id| types.block_type(id).name.clone())
        });
        let stack = stacks.get(id).clone();
        Self {
            blocks,
            bytes,
            type_name: typed.or_else(|| Some(stack.type_from_names()?.into())),
            stack,
        }
    }
}

impl Report {
    /// All that is live, and who holds it.
    pub(crate) fn of_snapshot(
        may_allocate: &MayAllocate,
        snapshot: Result<Snapshot, ScanError>,
    ) -> Self {
        let mut report = Self::empty(Subject::Held);
        let outcome = snapshot.and_then(|snapshot| {
            LiveGraph::with(may_allocate, &snapshot, |live| report.analyse(live, None, true))?;
            let mut by_stack = ByStack::new();
            snapshot
                .records
                .iter()
                .for_each(|it| by_stack.entry(it.stack()).or_default().add(it.size()));
            let stacks = Stacks::resolve(may_allocate, by_stack.keys().copied());
            report.groups = by_stack
                .into_iter()
                .map(|(id, amount)| Group::live(amount, stacks.get(id)))
                .collect();
            sort_by_key(&mut report.groups, |group| Reverse(group.bytes()));
            Ok(())
        });
        outcome.map_or_else(|error| Self::incomplete(Subject::Held, error), |()| report)
    }

    /// Adds the retainers, the tasks, and the graph if the format is for that. If it cannot, it says why.
    pub(crate) fn add_snapshot(
        &mut self,
        may_allocate: &MayAllocate,
        snapshot: Result<Snapshot, ScanError>,
        history: Option<(&mut History, &mut Point)>,
    ) {
        let keeps_graph = config::options().format == Format::HeapSnapshot;
        let outcome = snapshot.and_then(|it| {
            LiveGraph::with(may_allocate, &it, |live| self.analyse(live, history, keeps_graph))
        });
        outcome.unwrap_or_else(output::notice_incomplete);
    }

    fn analyse(
        &mut self,
        live: &mut LiveGraph<'_>,
        history: Option<(&mut History, &mut Point)>,
        keeps_graph: bool,
    ) {
        let (holdings, records) = (Holdings::new(live), &live.snapshot.records);
        self.tasks = Tasks::list(live, &holdings.holders.retained, |_| true);
        let mut all = Vec::from_iter(
            holdings.holders.all.iter().enumerate().map(|(at, it)| (Some(at), it.bytes, None)),
        );
        let mut growth = &BTreeMap::new();
        if let Some((history, point)) = history {
            all = history.note_holders(&holdings, records.iter().map(|it| it.size()).sum());
            let counts = history
                .tasks
                .note(self.tasks.groups.iter().map(|it| (it.kind(), it.count() as i64)));
            self.tasks.groups.iter_mut().for_each(|it| it.course = counts.get(&it.kind()).copied());
            point.tasks = self.tasks.gap.is_none().then_some(live.tasks.all.len());
            point.note_holders(&holdings, &mut all);
            growth = &history.growth;
        }
        all.retain(|&(_, bytes, course): &(_, _, Option<Course>)| {
            bytes != 0 && course.is_none_or(|it| it.has_grown())
        });
        sort_by_key(&mut all, |&(_, bytes, course)| Reverse((course, bytes)));
        all.truncate(limit(config::options(), KEPT));
        // In a report of growth, the lines that matter are those whose blocks have grown.
        let weight = |node: usize| match growth.get(&records[node].stack()) {
            Some(course) if !course.has_grown() => 0,
            _ => records[node].size(),
        };
        let mut retainers =
            holdings.describe(live, &Vec::from_iter(all.iter().map(|it| it.0)), weight);
        retainers.iter_mut().zip(all).for_each(|(retainer, (.., course))| retainer.course = course);
        self.retainers = Some(retainers);
        self.graph = keeps_graph.then(|| Arc::new(HeapSnapshot::new(live, &holdings.paths)));
    }
}

/// The tasks that can never be woken.
pub fn stuck_tasks(
    may_allocate: &MayAllocate,
    snapshot: Result<Snapshot, ScanError>,
) -> Result<Vec<TaskGroup>, NotExamined> {
    let list = |live: &mut LiveGraph<'_>| {
        Tasks::list(live, &Holdings::new(live).holders.retained, |_| true)
    };
    let mut list = snapshot
        .and_then(|it| LiveGraph::with(may_allocate, &it, list))
        .map_err(NotExamined::for_lack_of_scan)?;
    list.groups.retain(TaskGroup::is_stuck);
    list.gap.filter(|_| list.groups.is_empty()).map_or(Ok(list.groups), Err)
}

impl Group {
    fn live(amount: Amount, stack: &Arc<symbols::Stack>) -> Self {
        Self { kind: Kind::Live, amount, growth: None, stack: stack.clone(), members: Vec::new() }
    }
}

#[test]
fn a_heap_that_keeps_rising_explains_far_more_resident_memory_than_its_size() {
    let level = |steps: [i64; 2]| {
        let course = Course::default().then(steps[0], steps[0]).then(steps[1], steps[1] - steps[0]);
        Level { now: 0, course: Some(course) }
    };
    let resident = Some(level([6 * MIB, 13 * MIB]));
    let says =
        |heap| Levels { heap: level(heap), resident, ..Levels::default() }.only_resident_rises();
    assert!(says([0, 0]) && says([2 * MIB, 2 * MIB]) && says([100, 200]));
    assert!(!says([MIB, 2 * MIB]) && !says([9 * MIB, 9 * MIB]));
}
