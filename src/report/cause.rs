//! Causes: what a person has to fix.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::graph::{self, Graph, Source};
use crate::scan::Findings;
use crate::stack::StackId;
use crate::symbols::{Frame, Stack, Stacks};
use crate::thread::Origin;

/// A longer loop is cut short.
const MAX_LINKS: usize = 6;

/// A directly leaked block or a reference cycle, with all that it alone keeps alive.
///
/// Those with the same shape and the same stacks, in the same test, are one `Cause` with a
/// [`count`](Self::count). It displays as in a report; that wording may improve between releases.
#[derive(Clone, Debug)]
pub struct Cause {
    pub(super) count: usize,
    /// How many blocks each one's cycle has; 1 for a direct leak.
    pub(super) members: usize,
    /// The start of a loop through the oldest one, or its only block.
    pub(super) links: Vec<Link>,
    pub(super) loop_length: usize,
    /// The members of the oldest one that are not in `links`.
    pub(super) other_members: Vec<Site>,
    pub(super) owned: Vec<Site>,
    pub(super) bytes: usize,
    pub(super) blocks: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Link {
    pub(super) origin: Origin,
    pub(super) bytes: usize,
    pub(super) stack: Arc<Stack>,
    /// The number of the next block in the loop.
    pub(super) points_at: u64,
}

/// Blocks with one stack.
#[derive(Clone, Debug)]
pub(super) struct Site {
    pub(super) blocks: usize,
    pub(super) bytes: usize,
    pub(super) stack: Arc<Stack>,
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

/// The largest cause comes first.
pub fn find(
    findings: &Findings,
    graph: &Graph<'_>,
    stacks: &Stacks,
    leaked: &[bool],
) -> Vec<Cause> {
    let finder = Finder { findings, graph, stacks };
    let age_of = |node| finder.origin(node).number;
    let sources = graph::find_sources(graph, leaked, |members| finder.shape_of(members), age_of);
    let mut causes = Vec::from_iter(sources.iter().map(|source| finder.describe(source)));
    causes.sort_by_key(|cause| (Reverse(cause.bytes), cause.links[0].origin.number));
    causes
}

impl Finder<'_> {
    fn origin(&self, node: usize) -> Origin {
        self.findings.ranges.origin(self.findings.blocks[node].record.id)
    }

    fn stack_id(&self, node: usize) -> StackId {
        self.findings.blocks[node].record.stack()
    }

    fn shape_of(&self, members: &[usize]) -> Shape {
        let identities =
            members.iter().map(|&node| self.stacks.get(self.stack_id(node)).identity());
        let stacks = identities.fold(0, u64::wrapping_add);
        let oldest =
            members.iter().map(|&node| self.origin(node)).min_by_key(|origin| origin.number);
        (oldest.and_then(|origin| origin.thread.root), members.len(), stacks)
    }

    fn describe(&self, source: &Source) -> Cause {
        let (members, all) = (&source.oldest, source.members.iter().chain(&source.owned));
        // The loop starts at the oldest block that the user's own code asked for.
        let rank = |&&node: &&usize| {
            let stack = self.stacks.get(self.stack_id(node));
            (stack.users_frame().is_none(), stack.depth() == 0, self.origin(node).number)
        };
        let start = members.iter().min_by_key(rank).copied().unwrap_or_default();
        let path = graph::shortest_loop(self.graph, members, start);
        let shown = &path[..path.len().min(MAX_LINKS)];
        let link = |(at, &node): (usize, &usize)| Link {
            origin: self.origin(node),
            bytes: self.findings.blocks[node].record.size(),
            stack: self.stacks.get(self.stack_id(node)).clone(),
            points_at: self.origin(path[(at + 1) % path.len()]).number,
        };
        Cause {
            count: source.count,
            members: members.len(),
            links: shown.iter().enumerate().map(link).collect(),
            loop_length: path.len(),
            other_members: self.sites(members.iter().copied().filter(|node| !shown.contains(node))),
            owned: self.sites(source.owned.iter().copied()),
            bytes: all.map(|&node| self.findings.blocks[node].record.size()).sum(),
            blocks: source.members.len() + source.owned.len(),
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
