//! Causes: what a person has to fix.

mod sources;
mod text;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sources::{Cycle, Owner};
pub use text::write;

use super::Frame;
use super::graph::Graph;
use super::stack::Stack;
use super::symbols::Stacks;
use crate::scan::Findings;
use crate::stack::StackId;
use crate::thread::Origin;

/// A longer loop is cut short.
const MAX_LINKS: usize = 6;

/// A directly leaked block or a reference cycle, with all that it alone keeps alive.
///
/// Those with the same shape and the same stacks, in the same test, are one `Cause` with a
/// [`count`](Self::count). It displays as in a report; that wording may improve between releases.
#[derive(Clone, Debug)]
pub struct Cause {
    count: usize,
    /// How many blocks each one's cycle has; 1 for a direct leak.
    members: usize,
    /// The start of a loop through the oldest one, or its only block.
    links: Vec<Link>,
    loop_length: usize,
    /// The members of the oldest one that are not in `links`.
    other_members: Vec<Site>,
    owned: Vec<Site>,
    bytes: usize,
    blocks: usize,
}

#[derive(Clone, Debug)]
struct Link {
    origin: Origin,
    bytes: usize,
    stack: Arc<Stack>,
    /// The number of the next block in the loop.
    points_at: u64,
}

/// Blocks with one stack.
#[derive(Clone, Debug)]
struct Site {
    blocks: usize,
    bytes: usize,
    stack: Arc<Stack>,
}

impl Cause {
    /// Whether it is a reference cycle, and not a directly leaked block.
    #[must_use]
    pub fn is_cycle(&self) -> bool {
        self.members > 1
    }

    /// How many times it happened.
    #[must_use]
    pub fn count(&self) -> usize {
        self.count
    }

    /// The bytes that it leaked, all those times together.
    #[must_use]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The blocks that it leaked, all those times together.
    #[must_use]
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The full name of the test, or else of the thread, under which it was allocated.
    #[must_use]
    pub fn thread(&self) -> Option<&str> {
        self.links[0].origin.thread.root
    }

    /// The stack of the leaked block, or of one block of the cycle, innermost frame first.
    #[must_use]
    pub fn frames(&self) -> &[Frame] {
        self.links[0].stack.shown_as_slice()
    }

    pub(super) fn stack(&self) -> &Stack {
        &self.links[0].stack
    }

    /// The value of the `break_alloc` option that stops where that block is allocated.
    #[must_use]
    pub fn break_alloc(&self) -> String {
        self.links[0].origin.to_string()
    }

    /// A line for a suppression file that hides this cause, if a stack was recorded for it.
    #[must_use]
    pub fn suppression(&self) -> Option<String> {
        Some(format!("leak:{}", self.links[0].stack.pattern()?))
    }
}

/// What alike causes share: the test, the number of members, and a sum over their stacks.
type Shape = (Option<&'static str>, usize, u64);

struct Finder<'a> {
    findings: &'a Findings,
    graph: &'a Graph<'a>,
    stacks: &'a Stacks,
}

/// `direct` lists the leaked blocks that no other one points at. The largest cause comes first.
pub fn find(
    findings: &Findings,
    graph: &Graph<'_>,
    stacks: &Stacks,
    leaked: &[bool],
    direct: &[usize],
) -> Vec<Cause> {
    let finder = Finder { findings, graph, stacks };
    let mut cycles = sources::cycles(graph, leaked, direct);
    // A cycle that another points at may be a mere part of it, such as a tree with links to parents.
    // But one that is just like a source would leak alone too, and what points at it may be stale.
    let shape_of = |cycle: &Cycle| finder.shape_and_age(&cycle.members).0;
    let of_sources =
        BTreeSet::from_iter(cycles.iter().filter(|cycle| cycle.is_source).map(shape_of));
    cycles.retain(|cycle| cycle.is_source || of_sources.contains(&shape_of(cycle)));

    // For each shape: its place in `causes`, how many have it, and the oldest one.
    let mut shapes: BTreeMap<Shape, (u32, usize, u64, &[usize])> = BTreeMap::new();
    let mut owners = vec![Owner::None; graph.len()];
    for members in direct.chunks(1).chain(cycles.iter().map(|cycle| &cycle.members[..])) {
        let (shape, number) = finder.shape_and_age(members);
        let place = shapes.len() as u32;
        let (place, count, oldest_number, oldest) =
            shapes.entry(shape).or_insert((place, 0, number, members));
        *count += 1;
        if number < *oldest_number {
            (*oldest_number, *oldest) = (number, members);
        }
        members.iter().for_each(|&member| owners[member] = Owner::Cause(*place));
    }
    let is_member = Vec::from_iter(owners.iter().map(|&owner| owner != Owner::None));
    sources::spread_owners(graph, leaked, &mut owners);

    let mut alike = Vec::from_iter(shapes.into_values());
    alike.sort_unstable_by_key(|&(place, ..)| place);
    let mut causes = Vec::from_iter(
        alike.into_iter().map(|(_, count, _, oldest)| finder.describe(oldest, count)),
    );
    let mut owned = vec![Vec::new(); causes.len()];
    for (node, owner) in owners.into_iter().enumerate() {
        if let Owner::Cause(place) = owner {
            let cause = &mut causes[place as usize];
            (cause.bytes, cause.blocks) =
                (cause.bytes + findings.blocks[node].record.size(), cause.blocks + 1);
            owned[place as usize].extend((!is_member[node]).then_some(node));
        }
    }
    causes.iter_mut().zip(owned).for_each(|(cause, owned)| cause.owned = finder.sites(owned));
    causes.sort_by_key(|cause| (Reverse(cause.bytes), cause.links[0].origin.number));
    causes
}

impl Finder<'_> {
    fn origin(&self, node: usize) -> Origin {
        self.findings.spans.origin(self.findings.blocks[node].record.stamp)
    }

    fn stack_id(&self, node: usize) -> StackId {
        self.findings.blocks[node].record.stack()
    }

    fn shape_and_age(&self, members: &[usize]) -> (Shape, u64) {
        let identities =
            members.iter().map(|&node| self.stacks.get(self.stack_id(node)).identity());
        let stacks = identities.fold(0, u64::wrapping_add);
        let oldest =
            members.iter().map(|&node| self.origin(node)).min_by_key(|origin| origin.number);
        (
            (oldest.and_then(|origin| origin.thread.root), members.len(), stacks),
            oldest.map_or(0, |origin| origin.number),
        )
    }

    fn describe(&self, members: &[usize], count: usize) -> Cause {
        // The loop starts at the oldest block that the user's own code asked for.
        let rank = |&&node: &&usize| {
            let stack = self.stacks.get(self.stack_id(node));
            (stack.users_frame().is_none(), stack.depth() == 0, self.origin(node).number)
        };
        let start = members.iter().min_by_key(rank).copied().unwrap_or_default();
        let path = sources::shortest_loop(self.graph, members, start);
        let shown = &path[..path.len().min(MAX_LINKS)];
        let link = |(at, &node): (usize, &usize)| Link {
            origin: self.origin(node),
            bytes: self.findings.blocks[node].record.size(),
            stack: self.stacks.get(self.stack_id(node)).clone(),
            points_at: self.origin(path[(at + 1) % path.len()]).number,
        };
        Cause {
            count,
            members: members.len(),
            links: shown.iter().enumerate().map(link).collect(),
            loop_length: path.len(),
            other_members: self.sites(members.iter().copied().filter(|node| !shown.contains(node))),
            owned: Vec::new(),
            bytes: 0,
            blocks: 0,
        }
    }

    /// Largest first.
    fn sites(&self, nodes: impl IntoIterator<Item = usize>) -> Vec<Site> {
        let mut sites = BTreeMap::new();
        for node in nodes {
            let id = self.stack_id(node);
            let site = sites.entry(id).or_insert_with(|| Site {
                blocks: 0,
                bytes: 0,
                stack: self.stacks.get(id).clone(),
            });
            (site.blocks, site.bytes) =
                (site.blocks + 1, site.bytes + self.findings.blocks[node].record.size());
        }
        let mut sites = Vec::from_iter(sites.into_values());
        sites.sort_by_key(|site| Reverse(site.bytes));
        sites
    }
}
