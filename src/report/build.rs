//! Makes a report from what a scan found.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::graph::Graph;
use super::room::{PER_BLOCK, PER_STACK, can_allocate};
use super::symbols::Stacks;
use super::{Amount, Block, Group, Kind, Report, Subject, causes, output, suppressed};
use crate::scan::{Findings, Obstacle, Status};
use crate::stack::{self, StackId};
use crate::{options, suppress};

impl Report {
    /// The mode must be `Internal`.
    pub(crate) fn new(subject: Subject, findings: Result<Findings, Obstacle>) -> Self {
        let report = findings.and_then(|findings| Self::of(subject, &findings));
        report.unwrap_or_else(|obstacle| Self::incomplete(subject, obstacle))
    }

    /// Prints the notice too. It does not allocate.
    pub(crate) fn incomplete(subject: Subject, obstacle: Obstacle) -> Self {
        output::notice_incomplete(obstacle);
        Self { obstacle: Some(obstacle), ..Self::empty(subject) }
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
            obstacle: None,
        }
    }

    /// The live report with this `number`, of the stacks that have more bytes `now` than `before`.
    pub(crate) fn of_growth(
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
        let options = options::get();
        let shown =
            if options.format.is_document() { grown.len() } else { options.shown_of(grown.len()) };
        let stacks = Stacks::resolve(grown[..shown].iter().map(|&(id, ..)| id));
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

    fn of(subject: Subject, findings: &Findings) -> Result<Self, Obstacle> {
        let blocks = &*findings.blocks;
        // Each stack may have a group and a cause.
        let room = || blocks.len() * PER_BLOCK + blocks.len().min(stack::count()) * 2 * PER_STACK;
        if !blocks.is_empty() && !can_allocate(room()) {
            return Err(Obstacle::OutOfMemory);
        }
        let graph = Graph::new(blocks.len(), &findings.edges);
        let suppresses = subject.takes_suppressions() && !suppress::rules().is_empty();
        let needs_stack = |status| suppresses || status != Status::OthersLeak;
        let stacks = Stacks::resolve(
            blocks
                .iter()
                .filter(|found| needs_stack(found.status))
                .map(|found| found.record.stack()),
        );
        let (is_hidden, used_rules) = match suppresses {
            true if !stacks.are_resolved => return Err(Obstacle::NoSymbols),
            true => suppressed::apply(blocks, &graph, &stacks),
            false => (vec![false; blocks.len()], Vec::new()),
        };

        let leaked = Vec::from_iter(
            blocks
                .iter()
                .zip(&is_hidden)
                .map(|(found, hidden)| found.status == Status::Leaked && !hidden),
        );
        let mut is_direct = leaked.clone();
        for &(from, to) in findings.edges.iter() {
            is_direct[to as usize] &= from == to || !leaked[from as usize];
        }
        let direct = Vec::from_iter((0..blocks.len()).filter(|&at| is_direct[at]));
        let causes = causes::find(findings, &graph, &stacks, &leaked, &direct);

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
            obstacle: None,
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
        let number = findings.spans.origin(found.record.stamp).number;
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
