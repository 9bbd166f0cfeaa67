//! The result of a growth check, and who is to blame.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::census::Resource;
use super::holders::{Holdings, Place};
use super::live_graph::LiveGraph;
use super::tasks::{TaskGroup, TaskList, Tasks};
use super::{Retainer, path, suppressed};
use crate::base::{Change, Count, HashSet, Size, sort_by_key};
use crate::config;
use crate::scan::{Root, ScanError, Snapshot};
use crate::stack::StackId;
use crate::symbols::Stacks;
use crate::thread::{self, MayAllocate};
use crate::trend::Series;

const MAX_BLAMED: usize = 3;
/// How many lines the holders may take together, if there are several.
const HOLDERS_LINES: usize = 18;

/// What a [`GrowthCheck`](crate::GrowthCheck) has found.
///
/// It displays as the message of a failed check; that wording may improve between releases.
#[derive(Clone, Debug, Default)]
#[must_use = "it fails no test unless it is asked, as by `assert_flat`"]
pub struct GrowthReport {
    pub(crate) rounds: u64,
    pub(crate) rises: Vec<Rising>,
    pub(crate) blame: Blame,
    /// Why there is no verdict, and whether a test fails for that.
    pub(crate) gap: Option<(&'static str, bool)>,
}

/// A level that keeps rising.
#[derive(Clone, Debug)]
pub struct Rising {
    /// `None` is the heap.
    pub resource: Option<Resource>,
    pub rate: f64,
    pub what: Vec<String>,
    /// Some rounds, each with the level after it.
    levels: [(u64, i64); 5],
}

impl Rising {
    pub fn new(resource: Option<Resource>, rate: f64, series: &Series, now: u64) -> Self {
        let levels = [now / 16, now / 4, now / 2, now * 3 / 4, now]
            .map(|round| (round, series.level_at(round)));
        Self { resource, rate, what: Vec::new(), levels }
    }
}

/// Who holds what the heap has gained.
#[derive(Clone, Debug, Default)]
pub struct Blame {
    retainers: Vec<Retainer>,
    tasks: TaskList,
    /// The lines that allocated it, where there is no scan to find its holders.
    sites: Vec<String>,
}

/// The blocks that may be to blame: those of some stacks, which one family has allocated since an epoch.
pub struct Suspects {
    /// Each with the bytes that it adds in a round, largest first.
    pub stacks: Vec<(StackId, f64)>,
    pub head: u32,
    pub epoch: u64,
}

/// Of these stacks, those that a rule matches, and that of the buffer for a test's output.
pub fn excused_stacks(
    may_allocate: &MayAllocate,
    ids: BTreeSet<StackId>,
) -> Result<Vec<StackId>, ScanError> {
    let (stacks, matched) = (
        Stacks::resolve(may_allocate, ids.iter().copied()),
        suppressed::matched(may_allocate, ids.clone())?,
    );
    Ok(ids
        .into_iter()
        .filter(|id| matched.contains(id) || stacks.get(*id).is_captured_output())
        .collect())
}

impl Suspects {
    /// Fails with the stacks whose blocks are held by intended leaks, if there are any.
    pub fn blame(
        &self,
        may_allocate: &MayAllocate,
        snapshot: Result<Snapshot, ScanError>,
    ) -> Result<Blame, Vec<StackId>> {
        let with_holders = snapshot
            .and_then(|it| LiveGraph::with(may_allocate, &it, |live| self.blame_holders(live)));
        with_holders.unwrap_or_else(|_| {
            let shown = &self.stacks[..self.stacks.len().min(MAX_BLAMED)];
            let stacks = Stacks::resolve(may_allocate, shown.iter().map(|it| it.0));
            let describe = |&(id, rate): &(StackId, f64)| {
                let frames = stacks.get(id).shown().filter(|it| !it.is_std()).skip(1).take(3);
                let callers = String::from_iter(
                    frames.map(|it| format!("\n     called from {}", path::describe(it))),
                );
                format!(
                    "{} a round from {}{callers}",
                    per_round(None, rate),
                    path::site_of(stacks.get(id))
                )
            };
            Ok(Blame { sites: shown.iter().map(describe).collect(), ..Blame::default() })
        })
    }

    fn blame_holders(&self, live: &mut LiveGraph<'_>) -> Result<Blame, Vec<StackId>> {
        let (snapshot, stacks) =
            (live.snapshot, HashSet::from_iter(self.stacks.iter().map(|it| it.0)));
        let weights = Vec::from_iter(snapshot.records.iter().map(|record| {
            let is_new = |origin: thread::Origin| {
                origin.epoch >= self.epoch && origin.thread.is_in_family_of(self.head)
            };
            if stacks.contains(&record.stack()) && is_new(snapshot.ranges.origin(record.id)) {
                record.size()
            } else {
                0
            }
        }));
        let (holdings, is_excused) = (Holdings::new(live), excused_nodes(live));
        let (mut by_stack, mut by_holder) =
            (BTreeMap::<StackId, [usize; 2]>::new(), BTreeMap::<Place, usize>::new());
        for (node, &weight) in weights.iter().enumerate().filter(|it| *it.1 != 0) {
            by_stack.entry(live.stack_id(node)).or_default()[usize::from(is_excused[node])] +=
                weight;
            *by_holder.entry(holdings.holders.place_of(node)).or_default() +=
                if is_excused[node] { 0 } else { weight };
        }
        let excused = Vec::from_iter(
            by_stack.iter().filter(|(_, [blamed, excused])| *blamed < excused / 16).map(|it| *it.0),
        );
        if !excused.is_empty() {
            return Err(excused);
        }
        let mut chosen = Vec::from_iter(by_holder);
        sort_by_key(&mut chosen, |it| Reverse(it.1));
        let chosen = Vec::from_iter(
            chosen.iter().take(MAX_BLAMED).take_while(|it| it.1 >= chosen[0].1 / 50).map(|it| it.0),
        );
        let mut tasks = Tasks::list(live, &holdings.holders.retained, |node| weights[node] != 0);
        // The last rounds' tasks may just not have ended yet.
        let most = tasks.groups.iter().map(TaskGroup::count).max().unwrap_or(0);
        tasks.groups.retain(|it| it.count() > (most / 16).max(1));
        Ok(Blame {
            retainers: holdings.describe(live, &chosen, |node| weights[node]),
            tasks,
            sites: Vec::new(),
        })
    }
}

/// The nodes that are ignored or suppressed, and all that they own.
fn excused_nodes(live: &LiveGraph<'_>) -> Vec<bool> {
    let (snapshot, graph) = (live.snapshot, live.graph);
    let ids = if config::rules().is_empty() {
        BTreeSet::new()
    } else {
        snapshot.records.iter().map(|it| it.stack()).collect()
    };
    let matched = suppressed::matched(live.may_allocate, ids).unwrap_or_default();
    let ignored = snapshot.roots.iter().filter(|it| it.0 == Root::Ignored).map(|it| it.2 as usize);
    let mut pending = Vec::from_iter(
        ignored.chain((0..graph.len()).filter(|&node| matched.contains(&live.stack_id(node)))),
    );
    let mut is_excused = vec![false; graph.len()];
    while let Some(node) = pending.pop() {
        if !std::mem::replace(&mut is_excused[node], true) {
            pending.extend(
                graph
                    .edges_of(node)
                    .filter(|&edge| live.typer.is_strong(edge))
                    .map(|edge| graph.target(edge)),
            );
        }
    }
    is_excused
}

impl GrowthReport {
    /// Whether something keeps growing.
    #[must_use]
    pub fn grows(&self) -> bool {
        !self.rises.is_empty()
    }

    /// Panics with this report if something keeps growing; and, as [`check`](crate::check) does, if there is no
    /// verdict.
    #[track_caller]
    pub fn assert_flat(&self) {
        if self.grows() || self.gap.is_some_and(|(_, fails)| fails) {
            std::panic::panic_any(thread::internally(|_| self.to_string()));
        }
    }

    /// Why there is no verdict, if there is none, in words that may improve between releases.
    #[must_use]
    pub fn incomplete_reason(&self) -> Option<&'static str> {
        self.gap.map(|gap| gap.0)
    }

    /// How many rounds were judged, after any warm-up.
    #[must_use]
    pub fn rounds(&self) -> u64 {
        self.rounds
    }

    fn rate(&self, resource: Option<Resource>) -> f64 {
        self.rises.iter().find(|it| it.resource == resource).map_or(0.0, |it| it.rate)
    }

    /// What a round adds to the heap. Like the next three, it is 0 unless that keeps growing.
    #[must_use]
    pub fn bytes_per_round(&self) -> f64 {
        self.rate(None)
    }

    /// How many descriptors a round leaves open. Only Linux has them counted.
    #[must_use]
    pub fn descriptors_per_round(&self) -> f64 {
        self.rate(Some(Resource::Descriptors))
    }

    /// How many threads a round leaves running.
    #[must_use]
    pub fn threads_per_round(&self) -> f64 {
        self.rate(Some(Resource::Threads))
    }

    /// How many bytes a round leaves mapped outside the heap. Only Linux has them counted.
    #[must_use]
    pub fn mapped_bytes_per_round(&self) -> f64 {
        self.rate(Some(Resource::Mappings))
    }

    /// Who holds what the heap has gained, most first. Memory that is lost has an empty path.
    #[must_use]
    pub fn retainers(&self) -> &[Retainer] {
        &self.blame.retainers
    }

    /// The async tasks that have piled up.
    #[must_use]
    pub fn tasks(&self) -> &[TaskGroup] {
        &self.blame.tasks.groups
    }
}

fn is_in_bytes(resource: Option<Resource>) -> bool {
    matches!(resource, None | Some(Resource::Mappings))
}

fn per_round(resource: Option<Resource>, rate: f64) -> String {
    match is_in_bytes(resource) {
        true if rate >= 10.0 => Size(rate.round() as usize).to_string(),
        true => format!("{rate:.2} bytes"),
        false => format!("{rate:.2}"),
    }
}

impl fmt::Display for Rising {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.resource.map_or("the heap", Resource::name);
        write!(f, "{name}: +{} a round", per_round(self.resource, self.rate))?;
        self.what.iter().try_for_each(|what| write!(f, "\n     {what}"))?;
        let levels = self.levels.map(|(round, level)| match is_in_bytes(self.resource) {
            true => format!("{round}: {}", Change(level)),
            false => format!("{round}: {level:+}"),
        });
        write!(f, "\n     after round {}", levels.join(", "))
    }
}

impl fmt::Display for GrowthReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rounds = Count(self.rounds as usize, "round");
        match self.gap {
            _ if self.grows() => writeln!(f, "leakhound: this keeps growing, after {rounds}")?,
            Some((reason, _)) => {
                return write!(f, "leakhound: could not check for growth, since {reason}");
            }
            None => return write!(f, "leakhound: nothing keeps growing, after {rounds}"),
        }
        self.rises.iter().try_for_each(|rise| writeln!(f, "{rise}"))?;
        let Blame { retainers, tasks, sites } = &self.blame;
        tasks.groups.iter().take(2).try_for_each(|group| writeln!(f, "{group}"))?;
        let mut lines = 0;
        for (place, text) in
            (1..).zip(retainers.iter().map(Retainer::to_string).chain(sites.iter().cloned()))
        {
            lines += text.lines().count();
            if place == 1 || lines <= HOLDERS_LINES {
                writeln!(f, "{place}. {text}")?;
            }
        }
        tasks.notable_gap().iter().try_for_each(|gap| writeln!(f, "{gap}"))?;
        write!(
            f,
            "If this is a cache that takes longer to fill, give a GrowthCheck a warm-up, or more rounds."
        )
    }
}
