//! Causes: what a person has to fix.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::path::{self, Edge, Member, Site};
use super::typer::Typer;
use crate::base::{HashMap, HashSet, sort_by_key};
use crate::config::Allowance;
use crate::graph::{self, Graph, Source};
use crate::scan::Findings;
use crate::stack::StackId;
use crate::symbols::{Frame, Stack, Stacks};
use crate::thread::Origin;

/// Looking up a pointer's field is slow, so it is done for only so many pointers of each cause.
const MAX_TYPED_EDGES: usize = 20_000;

/// To choose the loop to show of a cycle, only so many are compared.
const MAX_LOOPS: usize = 32;

/// A directly leaked block or a reference cycle, with all that it alone keeps alive.
///
/// Those that come from the same lines, in the same test, are one `Cause` with a
/// [`count`](Self::count). It displays as in a report; that wording may improve between releases.
///
/// ```
/// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
/// # fn main() {
/// for cause in leakhound::leaks().causes() {
///     for edge in cause.edges() {
///         println!("{:?} -> {:?}", edge.field(), edge.target().type_name());
///     }
/// }
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Cause {
    pub(super) count: usize,
    /// How many blocks the largest one's cycle has, and all of them together. A direct leak has 1.
    pub(super) size: usize,
    pub(super) in_cycles: usize,
    pub(super) points_at_itself: bool,
    /// The block that stands for it. Types play no part in choosing that.
    pub(super) origin: Origin,
    pub(super) stack: Arc<Stack>,
    /// A loop through the oldest one, or its only block.
    pub(super) members: Vec<Member>,
    pub(super) edges: Vec<Edge>,
    /// How many edges are missing from the middle of that loop.
    pub(super) omitted: usize,
    /// The members of the oldest one that are not on the loop.
    pub(super) other_members: Vec<Site>,
    pub(super) owned: Vec<Site>,
    pub(super) bytes: usize,
    pub(super) blocks: usize,
    /// How much of that the baseline allows.
    pub(super) allowed: Allowance,
    /// How many other causes of its report its rule would hide.
    pub(super) also_hides: usize,
}

impl Cause {
    /// Whether it is a reference cycle, and not a directly leaked block.
    #[must_use]
    pub fn is_cycle(&self) -> bool {
        self.size > 1 || !self.edges.is_empty()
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
        self.origin.thread.root
    }

    /// The stack of the leaked block, or of one block of the cycle, innermost frame first.
    #[must_use]
    pub fn frames(&self) -> &[Frame] {
        self.stack.shown_as_slice()
    }

    /// The leaked block, or the blocks on one loop of the cycle. Of a long loop, only the first and
    /// the last 16 are listed.
    #[must_use]
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// The pointer out of each of those members. The last leads back to the first. A block that
    /// does not point at itself has none.
    #[must_use]
    pub fn edges(&self) -> &[Edge] {
        &self.edges
    }

    /// The value of the `break_alloc` option that stops where that block is allocated.
    #[must_use]
    pub fn break_alloc(&self) -> String {
        self.origin.to_string()
    }

    /// A line for a suppression file that hides this cause, and any other that has its site. There is
    /// none if that function has no exact name.
    #[must_use]
    pub fn suppression(&self) -> Option<String> {
        Some(format!("leak:@{}", self.stack.site_for_a_rule()?))
    }
}

/// What alike causes share: the test, the number of members, and a sum over their stacks.
type Shape = (Option<&'static str>, usize, u64);

pub struct Finder<'a> {
    pub findings: &'a Findings,
    pub graph: &'a Graph<'a>,
    pub stacks: &'a Stacks,
}

impl Finder<'_> {
    pub fn sources(&self, leaked: &[bool]) -> Vec<Source> {
        let age_of = |node| self.origin(node).number;
        graph::find_sources(self.graph, leaked, |members| self.shape_of(members), age_of)
    }

    /// Each source comes with what the baseline allows it. The largest cause is first.
    pub fn causes(&self, sources: Vec<(Source, Allowance)>, typer: &mut Typer<'_>) -> Vec<Cause> {
        let merged = self.merge_alike(sources).into_iter();
        let mut causes = Vec::from_iter(merged.map(|(source, allowed, size)| Cause {
            size,
            ..self.describe(&source, allowed, typer)
        }));
        sort_by_key(&mut causes, |cause| (Reverse(cause.bytes), cause.origin.number));
        // A rule for any block of a cycle hides all of it.
        let mut causes_at = HashMap::<String, usize>::default();
        for cause in &causes {
            let stacks = cause.members.iter().map(|it| &it.stack).chain([&cause.stack]);
            let stacks = stacks.chain(cause.other_members.iter().map(|it| &it.stack));
            for site in HashSet::from_iter(stacks.filter_map(|it| it.site())) {
                *causes_at.entry_ref(site).or_default() += 1;
            }
        }
        for cause in &mut causes {
            let count = cause.stack.site_for_a_rule().and_then(|site| causes_at.get(site));
            cause.also_hides = count.map_or(0, |count| count - 1);
        }
        causes
    }

    /// One fault may be reached by many stacks, and may make cycles of many sizes. Each result comes with
    /// its largest size, and is shown by the smallest.
    fn merge_alike(&self, sources: Vec<(Source, Allowance)>) -> Vec<(Source, Allowance, usize)> {
        let mut merged = BTreeMap::<_, (Source, Allowance, usize)>::new();
        for (mut source, allowed) in sources {
            let sites =
                BTreeSet::from_iter(source.oldest.iter().map(|&node| self.stack(node).likeness()));
            let (test, size) = (self.shape_of(&source.oldest).0, source.oldest.len());
            let rank = |it: &Source| (it.oldest.len(), self.origin(self.anchor(it)).number);
            match merged.entry((test, size > 1, sites)) {
                Entry::Vacant(entry) => _ = entry.insert((source, allowed, size)),
                Entry::Occupied(mut entry) => {
                    let (all, all_allowed, largest) = entry.get_mut();
                    if rank(&source) < rank(all) {
                        std::mem::swap(&mut all.oldest, &mut source.oldest);
                    }
                    (all.count, *largest) = (all.count + source.count, size.max(*largest));
                    all.members.extend(source.members);
                    all.owned.extend(source.owned);
                    all_allowed.blocks = all_allowed.blocks.saturating_add(allowed.blocks);
                    all_allowed.bytes = all_allowed.bytes.saturating_add(allowed.bytes);
                }
            }
        }
        merged.values_mut().for_each(|it| it.0.owned.sort_unstable());
        merged.into_values().collect()
    }

    pub fn origin(&self, node: usize) -> Origin {
        self.findings.ranges.origin(self.findings.blocks[node].record.id)
    }

    fn stack_id(&self, node: usize) -> StackId {
        self.findings.blocks[node].record.stack()
    }

    fn shape_of(&self, members: &[usize]) -> Shape {
        let identities = members.iter().map(|&node| self.stack(node).identity());
        let stacks = identities.fold(0, u64::wrapping_add);
        let oldest =
            members.iter().map(|&node| self.origin(node)).min_by_key(|origin| origin.number);
        (oldest.and_then(|origin| origin.thread.root), members.len(), stacks)
    }

    pub fn stack(&self, node: usize) -> &Arc<Stack> {
        self.stacks.get(self.stack_id(node))
    }

    pub fn size(&self, node: usize) -> usize {
        self.findings.blocks[node].record.size()
    }

    /// Orders blocks so that those which the user's own code allocated come first, and among them the oldest.
    fn rank(&self, node: usize) -> impl Ord + use<> {
        let stack = self.stack(node);
        (stack.users_frame().is_none(), stack.depth() == 0, self.origin(node).number)
    }

    /// The block that stands for a source.
    pub fn anchor(&self, source: &Source) -> usize {
        source.oldest.iter().copied().min_by_key(|&node| self.rank(node)).unwrap_or_default()
    }

    fn describe(&self, source: &Source, allowed: Allowance, typer: &mut Typer<'_>) -> Cause {
        let (anchor, oldest) = (self.anchor(source), &source.oldest);
        let is_part =
            |node| oldest.binary_search(&node).or(source.owned.binary_search(&node)).is_ok();
        for &node in [anchor].iter().chain(oldest.iter().take(64)) {
            typer.spread(node, MAX_TYPED_EDGES, is_part);
        }
        let mut edges = self.find_loop(oldest, typer);
        let mut on_loop = Vec::from_iter(edges.iter().map(|&edge| self.graph.source(edge)));
        on_loop.sort_unstable();
        let others = oldest
            .iter()
            .copied()
            .filter(|it| !edges.is_empty() && on_loop.binary_search(it).is_err());
        let other_members = self.sites(others, typer);
        let omitted = path::keep_ends(&mut edges);

        let member = |typer: &mut Typer<'_>, node| {
            Member::new(typer, node, self.origin(node).number, self.size(node), self.stack(node))
        };
        let nodes = edges
            .iter()
            .map(|&edge| self.graph.source(edge))
            .chain(edges.is_empty().then_some(anchor));
        Cause {
            count: source.count,
            size: oldest.len(),
            in_cycles: source.members.len(),
            points_at_itself: self.graph.targets(anchor).any(|it| it == anchor),
            origin: self.origin(anchor),
            stack: self.stack(anchor).clone(),
            members: nodes.map(|node| member(typer, node)).collect(),
            edges: Vec::from_iter(edges.iter().map(|&edge| Edge {
                link: typer.link(edge).clone(),
                also: self.other_fields(edge, typer),
                target: member(typer, self.graph.target(edge)),
            })),
            omitted,
            allowed,
            also_hides: 0,
            other_members,
            owned: self.sites(source.owned.iter().copied(), typer),
            bytes: source.members.iter().chain(&source.owned).map(|&node| self.size(node)).sum(),
            blocks: source.members.len() + source.owned.len(),
        }
    }

    fn other_fields(&self, edge: usize, typer: &Typer<'_>) -> Vec<Arc<str>> {
        let is_alike = |&other: &usize| {
            self.graph.target(other) == self.graph.target(edge) && typer.is_strong(other)
        };
        let alike = self.graph.edges_of(self.graph.source(edge)).filter(is_alike);
        let mut fields =
            BTreeSet::from_iter(alike.filter_map(|other| typer.link(other).field.clone()));
        fields.retain(|field| !field.is_empty() && Some(field) != typer.link(edge).field.as_ref());
        fields.into_iter().collect()
    }

    /// The edges of a loop within the sorted `members`, over strong pointers if there is such a one.
    fn find_loop(&self, members: &[usize], typer: &Typer<'_>) -> Vec<usize> {
        let place = |node| Some(members.binary_search(&node).ok()? as u32);
        let mut edges = Vec::from_iter(members.iter().flat_map(|&node| self.graph.edges_of(node)));
        edges.retain(|&edge| place(self.graph.target(edge)).is_some());
        if let &[only] = members {
            // A block that points into itself is mostly no cycle of owners. A future does that, for one.
            let is_named_shared = || {
                self.stack(only)
                    .type_from_names()
                    .is_some_and(|it| it.starts_with("Rc") || it.starts_with("Arc"))
            };
            let holds = |edge: &usize| match typer.type_of(only) {
                Some(known) => known.is_shared() && typer.is_strong(*edge),
                None => is_named_shared(),
            };
            return edges.into_iter().find(holds).into_iter().collect();
        }
        sort_by_key(&mut edges, |&edge| (self.graph.source(edge), !typer.is_strong(edge)));
        let strong = Vec::from_iter(edges.iter().copied().filter(|&edge| typer.is_strong(edge)));
        let pair = |&edge: &usize| {
            Some((place(self.graph.source(edge))?, place(self.graph.target(edge))?))
        };
        let [pairs, strong_pairs] =
            [&edges, &strong].map(|edges| Vec::from_iter(edges.iter().filter_map(pair)));
        let strong_graph = Graph::new(members.len(), &strong_pairs);

        let is_inner = |at: usize| typer.type_of(members[at]).is_some_and(|it| it.is_inner);
        let is_users = |at: usize| self.stack(members[at]).is_called_by_user();
        let rank = |&at: &usize| (is_inner(at), self.rank(members[at]));
        let all = vec![true; members.len()];
        // The nodes of one B-tree point at each other, which is no fault.
        let in_cycles =
            graph::cycles(&strong_graph, &all, &[]).into_iter().flat_map(|it| it.members);
        let mut starts = Vec::from_iter(in_cycles.filter(|&at| !is_inner(at)));
        if starts.is_empty() {
            let is_unowned = strong_graph.direct_leaks(&all);
            let start = (0..members.len()).min_by_key(|at| (!is_unowned[*at], rank(at)));
            let found =
                graph::shortest_loop(&Graph::new(members.len(), &pairs), start.unwrap_or_default());
            return found.into_iter().map(|at| edges[at]).collect();
        }
        // If there are many loops, a short one through the user's own blocks explains the cycle best.
        sort_by_key(&mut starts, |at| (!is_users(*at), rank(at)));
        let tried =
            starts.iter().take(MAX_LOOPS).take_while(|&&at| is_users(at) == is_users(starts[0]));
        let loops = tried.map(|&start| graph::shortest_loop(&strong_graph, start));
        loops.min_by_key(Vec::len).unwrap_or_default().into_iter().map(|at| strong[at]).collect()
    }

    /// Largest first.
    fn sites(&self, nodes: impl Iterator<Item = usize>, typer: &mut Typer<'_>) -> Vec<Site> {
        // Keep one block of each stack, to look its type up. One whose type is known from a pointer is best.
        let mut sums = BTreeMap::new();
        for node in nodes {
            let (blocks, bytes, example) = sums.entry(self.stack_id(node)).or_insert((0, 0, node));
            (*blocks, *bytes) = (*blocks + 1, *bytes + self.size(node));
            *example = typer.type_id(node).map_or(*example, |_| node);
        }
        let mut sites = Vec::from_iter(sums.into_values().map(|(blocks, bytes, example)| {
            let stack = self.stack(example).clone();
            Site { blocks, bytes, type_name: path::type_name(typer, example, &stack), stack }
        }));
        sort_by_key(&mut sites, |site| Reverse(site.bytes));
        sites
    }
}
