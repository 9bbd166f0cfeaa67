//! Makes a report from what a scan found.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::cause::Finder;
use super::known::{self, Verdict};
use super::typer::Typer;
use super::{Amount, Block, Group, Kind, Report, Subject, host, output, suppressed};
use crate::base::{can_allocate, sort_by_key};
use crate::config::{self, Allowance};
use crate::graph::Graph;
use crate::scan::{Findings, Peek, ScanError, Status};
use crate::stack::{self, StackId};
use crate::symbols::{Stacks, Types};
use crate::thread::MayAllocate;

/// Generous guesses at the memory that a report takes for each block and each stack in it.
const PER_BLOCK: usize = 256;
const PER_STACK: usize = 1024;

impl Report {
    /// `counts` says that its leaks will not be reported again, so they use up the baseline.
    pub(crate) fn new(
        may_allocate: &MayAllocate,
        subject: Subject,
        findings: Result<Findings, ScanError>,
        counts: bool,
    ) -> Self {
        let report =
            findings.and_then(|findings| Self::of(may_allocate, subject, &findings, counts));
        report.unwrap_or_else(|error| Self::incomplete(subject, error))
    }

    /// Prints the notice too. It does not allocate.
    pub(crate) fn incomplete(subject: Subject, error: ScanError) -> Self {
        output::notice_incomplete(error);
        Self { error: Some(error), ..Self::empty(subject) }
    }

    /// Adds the rules and entries that nothing has matched. Only a whole run can tell those.
    pub(crate) fn add_unused(&mut self, _: &MayAllocate) {
        let entries =
            if config::options().write_baseline { Vec::new() } else { known::unused_entries() };
        self.unused = self.is_complete().then(|| [suppressed::unused_rules(), entries]);
    }

    /// Whether there is memory for a live report of all the stacks that there are.
    pub(crate) fn has_room_for_growth() -> bool {
        can_allocate(stack::count() * PER_STACK)
    }

    pub(crate) fn empty(subject: Subject) -> Self {
        Self {
            subject,
            groups: Vec::new(),
            causes: Vec::new(),
            used_rules: Vec::new(),
            error: None,
            levels: None,
            tasks: Default::default(),
            retainers: None,
            graph: None,
            known: Vec::new(),
            unused: None,
        }
    }

    fn of(
        may_allocate: &MayAllocate,
        subject: Subject,
        findings: &Findings,
        counts: bool,
    ) -> Result<Self, ScanError> {
        let blocks = &*findings.blocks;
        // Each stack may have a group and a cause.
        let room = || blocks.len() * PER_BLOCK + blocks.len().min(stack::count()) * 2 * PER_STACK;
        if !blocks.is_empty() && !can_allocate(room()) {
            return Err(ScanError::OutOfMemory);
        }
        let graph = Graph::new(blocks.len(), &findings.pointers.edges);
        let (mut is_hidden, used_rules) =
            match subject.takes_suppressions() && !config::rules().is_empty() {
                true => suppressed::apply(may_allocate, blocks, &graph)?,
                false => (vec![false; blocks.len()], Vec::new()),
            };
        host::hide_own_leaks(may_allocate, findings, &graph, &mut is_hidden);
        let shown = blocks
            .iter()
            .zip(&is_hidden)
            .filter(|(it, hidden)| it.status != Status::OthersLeak && !**hidden);
        let mut bytes = BTreeMap::<StackId, usize>::new();
        shown.for_each(|(found, _)| {
            *bytes.entry(found.record.stack()).or_default() += found.record.size()
        });
        let mut ids = Vec::from_iter(bytes.keys().copied());
        sort_by_key(&mut ids, |id| Reverse(bytes[id]));
        let options = config::options();
        let stacks = match subject == Subject::Leaks
            && counts
            && options.max_leaks.is_none()
            && !options.format.is_document()
        {
            true => Stacks::resolve_first(may_allocate, &ids),
            false => Stacks::resolve(may_allocate, ids),
        };
        let leaked = |is_hidden: &[bool]| {
            Vec::from_iter(
                blocks
                    .iter()
                    .zip(is_hidden)
                    .map(|(it, hidden)| it.status == Status::Leaked && !hidden),
            )
        };
        let finder = Finder { findings, graph: &graph, stacks: &stacks };
        let sources = finder.sources(&leaked(&is_hidden));

        let verdicts = match config::baseline().filter(|_| !sources.is_empty()) {
            Some(_) if !stacks.are_resolved => return Err(ScanError::NoSymbols),
            Some((_, baseline)) => known::judge(baseline, &finder, &sources, counts),
            None => vec![Verdict::New(Allowance::default()); sources.len()],
        };
        let (mut new, mut known) = (Vec::new(), Vec::new());
        let mut may_be_known = leaked(&is_hidden);
        for (source, verdict) in sources.into_iter().zip(verdicts) {
            source.members.iter().for_each(|&member| may_be_known[member] = false);
            match verdict {
                Verdict::Known => known.extend(source.members),
                Verdict::New(allowed) => new.push((source, allowed)),
            }
        }
        graph.flood(known.clone(), |_, to| {
            std::mem::take(&mut may_be_known[to]).then(|| known.push(to)).is_some()
        });
        known.iter().for_each(|&node| is_hidden[node] = true);

        let reads_types = !new.is_empty() && stacks.are_resolved && config::options().reads_types();
        let types = reads_types.then(|| Types::lock(may_allocate)).flatten();
        let record = |node: usize| blocks[node].record;
        // Nothing can reach a leaked block, so it is still as the scan saw it.
        let mut peek = Peek::new();
        let read = move |node: usize, at, size| {
            peek.as_mut()?.number(blocks[node].record.address() + at, size)
        };
        let mut typer = Typer::new(types, (&graph, &findings.pointers), &record, Box::new(read));
        let causes = finder.causes(new, &mut typer);
        drop(typer);

        let is_direct = graph.direct_leaks(&leaked(&is_hidden));
        let kind_of = |at: usize| match blocks[at].status {
            _ if is_hidden[at] => None,
            Status::Leaked if is_direct[at] => Some(Kind::Direct),
            Status::Leaked => Some(Kind::Indirect),
            Status::Reachable => Some(Kind::Reachable),
            Status::Live => Some(Kind::Live),
            Status::OthersLeak => None,
        };
        Ok(Self {
            groups: group(findings, &stacks, kind_of),
            causes,
            used_rules,
            known: known.into_iter().map(record).collect(),
            ..Self::empty(subject)
        })
    }
}

fn group(
    findings: &Findings,
    stacks: &Stacks,
    kind_of: impl Fn(usize) -> Option<Kind>,
) -> Vec<Group> {
    let mut members: BTreeMap<(Kind, StackId), Vec<Block>> = BTreeMap::new();
    for (at, found) in findings.blocks.iter().enumerate() {
        let Some(kind) = kind_of(at) else { continue };
        let number = findings.ranges.origin(found.record.id).number;
        let block = Block { record: found.record, number, preview: found.preview };
        members.entry((kind, found.record.stack())).or_default().push(block);
    }
    // One call in the program has a stack for each way through the tracker. A longer way leaves less
    // room for the outer frames.
    let mut members =
        Vec::from_iter(members.into_iter().map(|((kind, id), all)| (kind, stacks.get(id), all)));
    sort_by_key(&mut members, |(kind, stack, _)| (*kind, stack.outside_tracker()));
    members.dedup_by(|(kind, stack, blocks), (kept_kind, kept, kept_blocks)| {
        let is_same = kind == kept_kind
            && stack.outside_tracker().starts_with(kept.outside_tracker())
            && stack.shown().eq(kept.shown());
        is_same.then(|| kept_blocks.append(blocks)).is_some()
    });
    let mut groups = Vec::from_iter(members.into_iter().map(|(kind, stack, mut members)| {
        members.sort_unstable_by_key(|block| block.number);
        let mut amount = Amount::default();
        members.iter().for_each(|block| amount.add(block.record.size()));
        Group { kind, amount, growth: None, stack: stack.clone(), members }
    }));
    sort_by_key(&mut groups, |group| (group.kind, Reverse(group.bytes()), group.members[0].number));
    groups
}
