//! Makes a report from what a scan found.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Amount, Block, Group, Kind, Report, Subject, cause, output, suppressed};
use crate::base::can_allocate;
use crate::config;
use crate::graph::Graph;
use crate::scan::{Findings, ScanError, Status};
use crate::stack::{self, StackId};
use crate::symbols::Stacks;
use crate::thread::MayAllocate;

/// Generous guesses at the memory that a report takes for each block and each stack in it.
const PER_BLOCK: usize = 256;
const PER_STACK: usize = 1024;

impl Report {
    pub(crate) fn new(
        may_allocate: &MayAllocate,
        subject: Subject,
        findings: Result<Findings, ScanError>,
    ) -> Self {
        let report = findings.and_then(|findings| Self::of(may_allocate, subject, &findings));
        report.unwrap_or_else(|error| Self::incomplete(subject, error))
    }

    /// Prints the notice too. It does not allocate.
    pub(crate) fn incomplete(subject: Subject, error: ScanError) -> Self {
        output::notice_incomplete(error);
        Self { error: Some(error), ..Self::empty(subject) }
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
        }
    }

    /// The live report with this `number`, of the stacks that have more bytes `now` than `before`.
    pub(crate) fn of_growth(
        may_allocate: &MayAllocate,
        number: u64,
        before: &BTreeMap<StackId, Amount>,
        now: &BTreeMap<StackId, Amount>,
    ) -> Self {
        let growth = |(id, amount): (&StackId, &Amount)| {
            let grown =
                amount.bytes.saturating_sub(before.get(id).map_or(0, |before| before.bytes));
            (grown != 0).then_some((*id, *amount, grown))
        };
        let mut grown = Vec::from_iter(now.iter().filter_map(growth));
        grown.sort_by_key(|&(.., bytes)| Reverse(bytes));
        let options = config::options();
        let shown =
            if options.format.is_document() { grown.len() } else { options.shown_of(grown.len()) };
        let stacks = Stacks::resolve(may_allocate, grown[..shown].iter().map(|&(id, ..)| id));
        let group = |(id, amount, bytes)| Group {
            kind: Kind::Live,
            amount,
            growth: Some(bytes),
            stack: stacks.get(id).clone(),
            members: Vec::new(),
        };
        Self {
            groups: grown.into_iter().map(group).collect(),
            ..Self::empty(Subject::Growth { number })
        }
    }

    fn of(
        may_allocate: &MayAllocate,
        subject: Subject,
        findings: &Findings,
    ) -> Result<Self, ScanError> {
        let blocks = &*findings.blocks;
        // Each stack may have a group and a cause.
        let room = || blocks.len() * PER_BLOCK + blocks.len().min(stack::count()) * 2 * PER_STACK;
        if !blocks.is_empty() && !can_allocate(room()) {
            return Err(ScanError::OutOfMemory);
        }
        let graph = Graph::new(blocks.len(), &findings.edges);
        let suppresses = subject.takes_suppressions() && !config::rules().is_empty();
        let needs_stack = |status| suppresses || status != Status::OthersLeak;
        let stacks = Stacks::resolve(
            may_allocate,
            blocks
                .iter()
                .filter(|found| needs_stack(found.status))
                .map(|found| found.record.stack()),
        );
        let (is_hidden, used_rules) = match suppresses {
            true if !stacks.are_resolved => return Err(ScanError::NoSymbols),
            true => suppressed::apply(blocks, &graph, &stacks),
            false => (vec![false; blocks.len()], Vec::new()),
        };

        let leaked = Vec::from_iter(
            blocks
                .iter()
                .zip(&is_hidden)
                .map(|(found, hidden)| found.status == Status::Leaked && !hidden),
        );
        let is_direct = graph.direct_leaks(&leaked);
        let causes = cause::find(findings, &graph, &stacks, &leaked);

        let kind_of = |at: usize| match blocks[at].status {
            _ if is_hidden[at] => None,
            Status::Leaked if is_direct[at] => Some(Kind::Direct),
            Status::Leaked => Some(Kind::Indirect),
            Status::Reachable => Some(Kind::Reachable),
            Status::Live => Some(Kind::Live),
            Status::OthersLeak => None,
        };
        Ok(Self {
            subject,
            groups: group(findings, &stacks, kind_of),
            causes,
            used_rules,
            error: None,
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
    let mut groups = Vec::from_iter(members.into_iter().map(|((kind, stack), mut members)| {
        members.sort_unstable_by_key(|block| block.number);
        let mut amount = Amount::default();
        members.iter().for_each(|block| amount.add(block.record.size()));
        Group { kind, amount, growth: None, stack: stacks.get(stack).clone(), members }
    }));
    groups.sort_by_key(|group| (group.kind, Reverse(group.bytes()), group.members[0].number));
    groups
}
