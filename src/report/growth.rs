//! Reports on live memory: what has grown, and who holds it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use super::heap_snapshot::HeapSnapshot;
use super::live_graph::LiveGraph;
use super::path::{self, Site};
use super::retainer::Growth;
use super::typer::Typer;
use super::{Amount, Group, Kind, Report, Subject, output};
use crate::base::{Count, can_allocate};
use crate::config::{self, Format, Options};
use crate::graph::{Graph, Sizes};
use crate::scan::{Root, ScanError, Snapshot};
use crate::stack::{self, StackId};
use crate::symbols::{self, Stacks, Types};
use crate::thread::MayAllocate;

/// How many entries fill a screen, and how many are kept as data, unless `max_leaks` says.
const SHOWN: usize = 4;
const KEPT: usize = 50;
/// A generous guess at the memory that the analysis takes for each block and pointer.
const PER_BLOCK: usize = 64;

pub type ByStack = BTreeMap<StackId, Amount>;

/// What the first and the last live report saw.
#[derive(Default)]
pub struct History {
    stacks: Option<[ByStack; 2]>,
    holders: Option<[Sizes; 2]>,
}

fn remember<T: Clone>(first_and_last: &mut Option<[T; 2]>, now: T) {
    let first = first_and_last.take().map_or_else(|| now.clone(), |[first, _]| first);
    *first_and_last = Some([first, now]);
}

fn limit(options: &Options, default: usize) -> usize {
    options.max_leaks.filter(|&most| most != 0).unwrap_or(default)
}

impl Report {
    /// The live report with this `number`. Its groups are the stacks that have grown since the last.
    pub(crate) fn of_growth(
        may_allocate: &MayAllocate,
        number: u64,
        now: ByStack,
        history: &mut History,
    ) -> Self {
        let options = config::options();
        let growth = |id: &StackId, amount: &Amount| {
            let bytes = |then: &ByStack| then.get(id).map_or(0, |then| then.bytes);
            let [first, last] = history.stacks.as_ref()?.each_ref().map(bytes);
            Some(Growth::new([first, last, amount.bytes]))
        };
        let mut all =
            Vec::from_iter(now.iter().map(|(id, amount)| (growth(id, amount), *amount, *id)));
        let mut grown = Vec::from_iter(all.iter().filter_map(|&(growth, amount, id)| {
            let bytes = growth.map_or(amount.bytes, |growth| growth.since_last.max(0) as usize);
            (bytes != 0).then_some((id, amount, bytes))
        }));
        grown.sort_by_key(|&(.., bytes)| Reverse(bytes));
        all.retain(|(growth, ..)| growth.is_none_or(|it| it.since_first > 0 || it.since_last > 0));
        all.sort_by_key(|&(growth, amount, _)| Reverse((growth, amount.bytes)));

        let (groups, trends) = match options.format {
            Format::Causes => (0, limit(options, 2 * SHOWN)),
            Format::HeapSnapshot => (0, 0),
            format if format.is_document() => (grown.len(), 0),
            _ => (options.shown_of(grown.len(), super::lsan::SHOWN), 0),
        };
        all.truncate(trends);
        let shown = grown[..groups].iter().map(|it| it.0).chain(all.iter().map(|it| it.2));
        let stacks = Stacks::resolve(may_allocate, shown);
        let mut types = (options.reads_types() && stacks.are_resolved && trends != 0)
            .then(|| Types::lock(may_allocate))
            .flatten();
        let trends = all.into_iter().map(|(growth, amount, id)| {
            let stack = stacks.get(id).clone();
            let typed = types.as_mut().and_then(|types| {
                types.allocated_by(stack::frames_of(id)).map(|id| types.block_type(id).name.clone())
            });
            let type_name = typed.or_else(|| Some(stack.type_from_names()?.into()));
            (growth, Site { blocks: amount.blocks, bytes: amount.bytes, type_name, stack })
        });
        let trends = trends.collect();
        let group = |(id, amount, bytes)| Group {
            growth: Some(bytes),
            ..Group::live(amount, stacks.get(id))
        };
        let groups = grown.into_iter().map(group).collect();
        remember(&mut history.stacks, now);
        Self { groups, trends, ..Self::empty(Subject::Growth { number }) }
    }

    /// All that is live, and who holds it.
    pub(crate) fn of_snapshot(
        may_allocate: &MayAllocate,
        snapshot: Result<Snapshot, ScanError>,
    ) -> Self {
        let mut report = Self::empty(Subject::Held);
        let outcome = snapshot.and_then(|snapshot| {
            report.analyse(may_allocate, &snapshot, &mut History::default(), true)?;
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
            report.groups.sort_by_key(|group| Reverse(group.bytes()));
            Ok(())
        });
        outcome.map_or_else(|error| Self::incomplete(Subject::Held, error), |()| report)
    }

    /// Adds the retainers, and the graph if the format is for that. If it cannot, it says why.
    pub(crate) fn add_snapshot(
        &mut self,
        may_allocate: &MayAllocate,
        snapshot: Result<Snapshot, ScanError>,
        history: &mut History,
    ) {
        let keeps_graph = config::options().format == Format::HeapSnapshot;
        let outcome = snapshot.and_then(|it| self.analyse(may_allocate, &it, history, keeps_graph));
        outcome.unwrap_or_else(output::notice_incomplete);
    }

    fn analyse(
        &mut self,
        may_allocate: &MayAllocate,
        snapshot: &Snapshot,
        history: &mut History,
        keeps_graph: bool,
    ) -> Result<(), ScanError> {
        let (options, records) = (config::options(), &snapshot.records);
        let room = (records.len() + snapshot.pointers.edges.len()) * PER_BLOCK;
        can_allocate(room).then_some(()).ok_or(ScanError::OutOfMemory)?;
        let may_look_up = options.symbolize && symbols::can_look_up(may_allocate);
        let mut types = may_look_up.then(|| Types::lock(may_allocate)).flatten();
        let variables = Vec::from_iter(snapshot.roots.iter().map(|(root, ..)| match *root {
            Root::Memory { address } => types.as_mut()?.static_at(address),
            Root::ThreadLocal { offset, .. } => types.as_mut()?.thread_local_at(offset),
            Root::Stack { frame: Some((address, offset)), .. } if options.types => {
                types.as_mut()?.local_at(address, offset)
            }
            _ => None,
        }));
        let (graph, record) =
            (Graph::new(records.len(), &snapshot.pointers.edges), |node| records[node]);
        let types = types.filter(|_| options.types);
        let typer = Typer::new(
            types,
            (&graph, &snapshot.pointers),
            &record,
            Box::new(|node, at, size| snapshot.contents.in_block(node, at, size)),
        );
        let mut live = LiveGraph::new(may_allocate, (snapshot, &graph), typer, variables);
        let paths = live.paths();
        let earlier = history.holders.as_ref().map(<[_; 2]>::each_ref);
        let (retainers, sizes) = live.retainers(&paths, earlier, limit(options, KEPT));
        remember(&mut history.holders, sizes);
        self.retainers = Some(retainers);
        self.graph = keeps_graph.then(|| Arc::new(HeapSnapshot::new(&mut live, &paths)));
        Ok(())
    }
}

impl Group {
    fn live(amount: Amount, stack: &Arc<symbols::Stack>) -> Self {
        Self { kind: Kind::Live, amount, growth: None, stack: stack.clone(), members: Vec::new() }
    }
}

/// A live report in the format `causes`.
pub fn write_trends(report: &Report, number: u64, out: &mut dyn Write) -> io::Result<()> {
    let what = match report.trends.is_empty() {
        _ if number == 1 => "what is live",
        true => "nothing has grown",
        false => "what has grown",
    };
    writeln!(out, "leakhound: live report {number}: {what}")?;
    for (place, (growth, site)) in (1..).zip(&report.trends).filter(|_| report.retainers.is_none())
    {
        write!(out, "{place}. ")?;
        growth.iter().try_for_each(|growth| write!(out, "{growth}\n     "))?;
        writeln!(out, "{site}")?;
        let Some(first) = site.stack.first_outside_std().filter(|_| !site.stack.is_stripped())
        else {
            continue;
        };
        let caller = site
            .stack
            .users_frame()
            .filter(|&it| it != first)
            .or_else(|| site.stack.caller_of(first));
        caller
            .iter()
            .try_for_each(|it| writeln!(out, "     called from {}", path::describe(it)))?;
    }
    Ok(())
}

pub fn write_retainers(report: &Report, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let shown = &report.retainers()[..report.retainers().len().min(limit(options, SHOWN))];
    if !shown.is_empty() {
        writeln!(out, "leakhound: the top {}", Count(shown.len(), "holder"))?;
    }
    (1..).zip(shown).try_for_each(|(place, retainer)| writeln!(out, "{place}. {retainer}"))
}
