//! Makes sense of a snapshot: names its roots, types its blocks, and finds their holders.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use super::path::{self, Edge, Member, Site};
use super::retainer::{Growth, Retainer};
use super::typer::{Link, Typer};
use crate::graph::{Dominators, Graph, Holders, Kinship, Paths, Sizes, Step, Trust};
use crate::scan::{Root, Snapshot};
use crate::stack::{self, StackId};
use crate::symbols::{self, Hold, Stacks, Variable};
use crate::thread::{self, MayAllocate};

/// A pointer from outside the heap.
pub struct NamedRoot {
    /// A place in [`LiveGraph::root_names`].
    pub name: usize,
    pub link: Link,
    pub target: usize,
    /// Whether it lies in a static or a thread-local. A word of a stack may be stale, even in a
    /// variable, whose value may have been moved.
    is_variable: bool,
    owner: Owner,
}

/// Whose code a root belongs to. A path had best start in the first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    User,
    Other,
    /// One of our frames may have saved a register of the program's, or may hold a closure of its.
    Tracker,
}

pub struct LiveGraph<'a> {
    pub may_allocate: &'a MayAllocate,
    pub snapshot: &'a Snapshot,
    pub graph: &'a Graph<'a>,
    pub typer: Typer<'a>,
    pub roots: Vec<NamedRoot>,
    pub root_names: Vec<String>,
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl<'a> LiveGraph<'a> {
    /// `variables` has the variable of each of the snapshot's roots.
    pub fn new(
        may_allocate: &'a MayAllocate,
        (snapshot, graph): (&'a Snapshot, &'a Graph<'a>),
        typer: Typer<'a>,
        variables: Vec<Option<Variable>>,
    ) -> Self {
        let mut this = Self {
            may_allocate,
            snapshot,
            graph,
            typer,
            roots: Vec::new(),
            root_names: Vec::new(),
        };
        let stack_of = |address| thread::local().busy(|busy| stack::intern(busy, &[address]));
        let frame_of = |root: &Root| {
            if let Root::Stack { frame, .. } = root { frame.map(|it| it.0) } else { None }
        };
        let stacks = Stacks::resolve(
            may_allocate,
            snapshot.roots.iter().filter_map(|it| frame_of(&it.0)).map(stack_of),
        );
        let mut threads = BTreeMap::new();
        let mut thread_name = |serial| {
            let name = || {
                snapshot.ranges.name_of_thread(serial).map_or(format!("T{serial}"), str::to_owned)
            };
            threads.entry(serial).or_insert_with(name).clone()
        };
        let mut places = BTreeMap::new();
        let function_of = |root: &Root| stacks.get(stack_of(frame_of(root)?)).innermost_function();
        let users =
            snapshot.roots.iter().filter_map(|it| function_of(&it.0)).filter(|it| it.is_users());
        let mut users_crates =
            BTreeSet::from_iter(users.filter_map(|it| Some(it.crate_name()?.to_owned())));
        users_crates.insert(symbols::program_name().0.replace('-', "_"));
        for (&(root, address, target), variable) in snapshot.roots.iter().zip(variables) {
            let owner = match (function_of(&root), &variable) {
                (Some(function), _) if function.is_tracker() => Owner::Tracker,
                (Some(function), _) if function.is_users() => Owner::User,
                (None, Some(it))
                    if users_crates.contains(it.name.split("::").next().unwrap_or_default()) =>
                {
                    Owner::User
                }
                _ => Owner::Other,
            };
            let variable = variable.filter(|_| owner != Owner::Tracker);
            let name = match (root, &variable) {
                (Root::Memory { .. }, Some(variable)) => format!("the static {}", variable.name),
                (Root::Memory { .. }, None) => "memory outside Rust's heap".to_owned(),
                (Root::ThreadLocal { thread, .. }, Some(variable)) => {
                    format!("the thread-local {} of thread {}", variable.name, thread_name(thread))
                }
                (Root::ThreadLocal { thread, .. }, None) => {
                    format!("a thread-local of thread {}", thread_name(thread))
                }
                (Root::Stack { thread, .. }, _) => {
                    let frame = function_of(&root).filter(|_| owner != Owner::Tracker);
                    let place = frame.map(|frame| format!(", in {}", path::describe(frame)));
                    format!(
                        "the stack of thread {}{}",
                        thread_name(thread),
                        place.unwrap_or_default()
                    )
                }
                (Root::Ignored, _) => "an intended leak".to_owned(),
            };
            let name = *places.entry(name).or_insert_with_key(|name| {
                this.root_names.push(name.clone());
                this.root_names.len() - 1
            });
            let (target, is_local) = (target as usize, matches!(root, Root::Stack { .. }));
            let is_variable = variable.is_some() && !is_local;
            let mut link = variable.as_ref().map_or_else(Link::default, |it| {
                this.typer.link_from(it, target, &mut |at, size| {
                    snapshot.contents.near_root(address - it.offset + at, size)
                })
            });
            if let Some(local) = variable.filter(|_| is_local) {
                link.field = link.field.map(|field| format!("{}{field}", local.name).into());
            }
            if link.hold != Hold::Stale {
                this.roots.push(NamedRoot { name, link, target, is_variable, owner });
            }
        }
        this.roots.sort_by_key(|root| {
            (!root.is_variable, root.link.hold, root.owner, root.link.field.is_none())
        });
        for node in this.roots.iter().map(|root| root.target).chain(0..graph.len()) {
            this.typer.spread(node, usize::MAX, |_| true);
        }
        this
    }

    pub fn paths(&self) -> Paths {
        let trust = |root: &NamedRoot| {
            // A frame may well have its own `Arc` of what other blocks hold too.
            let is_own_arc = root.link.field.is_some()
                && self.typer.type_of(root.target).is_some_and(|it| it.is_shared());
            match (root.link.hold == Hold::Strong && (root.is_variable || is_own_arc), root.owner) {
                (true, Owner::User) => Trust::Preferred,
                (true, _) => Trust::Certain,
                (false, Owner::Tracker) => Trust::LastResort,
                (false, _) if root.link.hold != Hold::Strong => Trust::LastResort,
                (false, _) => Trust::Doubtful,
            }
        };
        let roots = Vec::from_iter(self.roots.iter().map(|root| (root.target, trust(root))));
        let hold = |edge| self.typer.link(edge).hold;
        Paths::new(
            self.graph,
            &roots,
            |edge| hold(edge) == Hold::Strong,
            |edge| hold(edge) != Hold::Stale,
        )
    }

    fn holders(&self, paths: &Paths) -> Holders {
        let roots = Vec::from_iter(paths.roots.iter().map(|&root| self.roots[root].target));
        let follows = |edge| {
            self.typer.link(edge).hold == Hold::Strong
                || paths.last_step(self.graph.target(edge)) == Some(Step::Edge(edge))
        };
        let dominators = Dominators::new(self.graph, &roots, follows);

        // A class is made of names, since those are the same in the next report.
        let mut types = BTreeMap::new();
        for node in 0..self.graph.len() {
            let Some(id) = self.typer.type_id(node) else { continue };
            types.entry(id).or_insert_with(|| hash(self.typer.type_of(node).map(|it| &it.name)));
        }
        let fields = Vec::from_iter(self.typer.links.iter().map(|link| hash(&link.field)));
        let stack = |node: usize| u64::from(self.stack_id(node).bits());
        let label = |node| self.typer.type_id(node).map_or_else(|| stack(node), |id| types[&id]);
        let class_of = |node, above: Option<usize>| {
            let (way, kinship) = match (paths.last_step(node), above) {
                (Some(Step::Edge(edge)), Some(above)) if self.graph.source(edge) == above => {
                    let is_recursive = label(above) == label(node);
                    (
                        fields[self.typer.link_place(edge)],
                        if is_recursive { Kinship::Recursive } else { Kinship::Owned },
                    )
                }
                (Some(Step::Root(root)), _) if self.roots[root].is_variable => {
                    let root = &self.roots[root];
                    (hash((&self.root_names[root.name], &root.link.field)), Kinship::Shared)
                }
                (Some(Step::Root(root)), _) => {
                    let is_inner = self.typer.type_of(node).is_some_and(|it| it.is_inner);
                    // Two locals of one type are two holders. Where there is no name that lasts,
                    // the stack that allocated the block tells them apart.
                    let name = self.roots[root].link.field.as_ref().filter(|_| is_inner);
                    (name.map_or_else(|| stack(node), hash), Kinship::Shared)
                }
                // A container has stale copies of what it has moved, as when a tree's node splits.
                (_, Some(above)) if self.typer.type_of(above).is_some_and(|it| it.is_inner) => {
                    (0, Kinship::Recursive)
                }
                _ => (0, Kinship::Shared),
            };
            let mix = |sum: u64, part: u64| {
                (sum.rotate_left(23) ^ part).wrapping_mul(0x9E37_79B9_7F4A_7C15)
            };
            ([above.map_or(0, label), way, label(node)].into_iter().fold(1, mix), kinship)
        };
        Holders::new(
            &dominators,
            self.graph.len(),
            |node| self.snapshot.records[node].size(),
            class_of,
        )
    }

    /// At most `limit` of the largest. With the sizes of the `earlier` reports, the first and the last,
    /// they are those that have grown most. It also returns the sizes now.
    pub fn retainers(
        &mut self,
        paths: &Paths,
        earlier: Option<[&Sizes; 2]>,
        limit: usize,
    ) -> (Vec<Retainer>, Sizes) {
        let (holders, records) = (self.holders(paths), &self.snapshot.records);
        let growth = |at: usize| {
            let sizes = earlier.map(|[first, last]| [first, last, &holders.sizes])?;
            Some(Growth::new(sizes.map(|sizes| holders.all[at].bytes_in(sizes))))
        };
        let mut chosen = Vec::from_iter((0..holders.all.len()).map(|at| (growth(at), at)));
        chosen
            .retain(|(growth, _)| growth.is_none_or(|it| it.since_first > 0 || it.since_last > 0));
        chosen.sort_by_key(|&(growth, at)| Reverse((growth, holders.all[at].bytes)));
        chosen.truncate(limit);

        // For each of those: by stack, the bytes, the blocks and one of them.
        let mut contents = BTreeMap::from_iter(chosen.iter().map(|&(_, at)| (at, BTreeMap::new())));
        for (node, record) in records.iter().enumerate() {
            if let Some(by_stack) = holders.place_of(node).and_then(|at| contents.get_mut(&at)) {
                let sum: &mut (usize, usize, usize) = by_stack.entry(record.stack()).or_default();
                *sum = (sum.0 + record.size(), sum.1 + 1, node);
            }
        }
        let ways = Vec::from_iter(chosen.iter().filter_map(|&(growth, at)| {
            let (root, mut edges) = paths.to(self.graph, holders.all[at].largest)?;
            let omitted = path::keep_ends(&mut edges);
            let first = (self.roots[root].link.clone(), self.roots[root].target);
            let rest =
                edges.iter().map(|&edge| (self.typer.link(edge).clone(), self.graph.target(edge)));
            let steps = Vec::from_iter([first].into_iter().chain(rest));
            Some((growth, &holders.all[at], root, steps, omitted, *contents[&at].values().max()?))
        }));

        let shown = ways.iter().flat_map(|way| way.3.iter().map(|step| step.1).chain([way.5.2]));
        let stacks = Stacks::resolve(self.may_allocate, shown.map(|node| records[node].stack()));
        let retainers = ways.into_iter().map(|(growth, holder, root, steps, omitted, most)| {
            let (bytes, blocks, example) = most;
            let stack = stacks.get(records[example].stack()).clone();
            let type_name = path::type_name(&mut self.typer, example, &stack);
            Retainer {
                root: self.root_names[self.roots[root].name].clone(),
                path: steps
                    .into_iter()
                    .map(|(link, node)| Edge {
                        link,
                        also: Vec::new(),
                        target: self.member(node, &stacks),
                    })
                    .collect(),
                omitted,
                count: holder.count,
                bytes: holder.bytes,
                blocks: holder.blocks,
                growth,
                contents: Site { blocks, bytes, type_name, stack },
            }
        });
        (retainers.collect(), holders.sizes)
    }

    pub fn stack_id(&self, node: usize) -> StackId {
        self.snapshot.records[node].stack()
    }

    fn member(&mut self, node: usize, stacks: &Stacks) -> Member {
        let record = self.snapshot.records[node];
        let number = self.snapshot.ranges.origin(record.id).number;
        Member::new(&mut self.typer, node, number, record.size(), stacks.get(record.stack()))
    }
}
