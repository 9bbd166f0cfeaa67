//! Makes sense of a snapshot: names its roots, types its blocks, and finds their holders.

use std::cmp::Reverse;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use super::path;
use super::tasks::Tasks;
use super::typer::{Link, Typer};
use crate::base::{HashMap, HashSet, can_allocate, sort_by_key};
use crate::config;
use crate::graph::{Dominators, Graph, Holders, Kinship, Paths, Step, Trust};
use crate::scan::{Root, ScanError, Snapshot};
use crate::stack::{self, StackId};
use crate::symbols::{self, Frame, Hold, Stacks, Types, Variable};
use crate::thread::{self, MayAllocate};

/// A generous guess at the memory that the analysis takes for each block and pointer.
const PER_BLOCK: usize = 64;
/// How many pointers into a root's frame are tried for its variable. A deep recursion has thousands.
const MAX_POINTERS: usize = 64;

/// A pointer from outside the heap, or a task that has not ended.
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
    pub tasks: Tasks,
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl<'a> LiveGraph<'a> {
    pub fn with<T>(
        may_allocate: &MayAllocate,
        snapshot: &Snapshot,
        work: impl FnOnce(&mut LiveGraph<'_>) -> T,
    ) -> Result<T, ScanError> {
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
        let read = Box::new(|node, at, size| snapshot.contents.in_block(node, at, size));
        let typer = Typer::new(
            types.filter(|_| options.types),
            (&graph, &snapshot.pointers),
            &record,
            read,
        );
        let mut live = LiveGraph::new(may_allocate, (snapshot, &graph), typer, variables);
        live.add_tasks();
        Ok(work(&mut live))
    }

    /// `variables` has the variable of each of the snapshot's roots.
    fn new(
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
            tasks: Tasks::default(),
        };
        let stack_of = |address| thread::local().busy(|busy| stack::intern(busy, &[address]));
        let frame_of = |root: &Root| {
            if let Root::Stack { frame, .. } = root { frame.map(|it| it.0) } else { None }
        };
        let frames = snapshot.roots.iter().filter_map(|it| frame_of(&it.0));
        let sources = snapshot
            .roots
            .iter()
            .flat_map(|it| snapshot.pointers_before(it.0, it.1).iter().rev().take(MAX_POINTERS));
        let frames = HashSet::from_iter(frames.chain(sources.map(|it| it.source.0)));
        let stacks = Stacks::resolve(may_allocate, frames.into_iter().map(stack_of));
        let mut threads = HashMap::default();
        let mut thread_name = |serial| {
            let name = || {
                snapshot.ranges.name_of_thread(serial).map_or(format!("T{serial}"), str::to_owned)
            };
            threads.entry(serial).or_insert_with(name).clone()
        };
        let mut places = HashMap::default();
        let function_of = |root: &Root| stacks.get(stack_of(frame_of(root)?)).innermost_function();
        let users =
            snapshot.roots.iter().filter_map(|it| function_of(&it.0)).filter(|it| it.is_users());
        let mut users_crates =
            HashSet::from_iter(users.filter_map(|it| Some(it.crate_name()?.to_owned())));
        users_crates.insert(symbols::program_name().0.replace('-', "_"));
        let is_users = |root: &Root| function_of(root).is_some_and(Frame::is_users);
        for (&(root, address, target), variable) in snapshot.roots.iter().zip(variables) {
            let (root, variable) = (variable.is_none() || !is_users(&root))
                .then(|| this.variable_of_inner_frame(root, address, is_users))
                .flatten()
                .map_or((root, variable), |(root, variable)| (root, Some(variable)));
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
        sort_by_key(&mut this.roots, |root| {
            // A variable keeps a copy of what has been moved out of it, mostly into some struct's field.
            let depth = root.link.field.as_ref().map(|it| it.matches('.').count().min(1));
            (!root.is_variable, root.link.hold, root.owner, Reverse(depth))
        });
        for node in this.roots.iter().map(|root| root.target).chain(0..graph.len()) {
            this.typer.spread(node, usize::MAX, |_| true);
        }
        this
    }

    /// A value that was moved into a closure or a call still lies in an outer frame, such as one of std's
    /// that starts a thread. This finds the user's frame that owns it.
    fn variable_of_inner_frame(
        &mut self,
        root: Root,
        address: usize,
        is_users: impl Fn(&Root) -> bool,
    ) -> Option<(Root, Variable)> {
        let (Root::Stack { thread, .. }, Some(types)) = (root, &mut self.typer.types) else {
            return None;
        };
        self.snapshot.pointers_before(root, address).iter().rev().take(MAX_POINTERS).find_map(
            |pointer| {
                let inner =
                    Some(Root::Stack { thread, frame: Some(pointer.source) }).filter(&is_users)?;
                Some((inner, types.local_behind(pointer.source, address - pointer.target)?))
            },
        )
    }

    /// A way to a task through its runtime says nothing, so each task is a root.
    fn add_tasks(&mut self) {
        self.tasks = Tasks::find(self.snapshot, self.graph, &mut self.typer);
        let stacks = Stacks::resolve(
            self.may_allocate,
            self.tasks.all.keys().map(|&node| self.stack_id(node)),
        );
        let (mut names, mut roots) = (HashMap::default(), Vec::new());
        for (&target, task) in &self.tasks.all {
            let &mut (name, owner) =
                names.entry(self.stack_id(target)).or_insert_with_key(|&stack| {
                    let site = task.spawned_at(stacks.get(stack));
                    self.root_names.push(site.map_or("a task".to_owned(), |it| {
                        format!("the task spawned at {}", path::line_of(it))
                    }));
                    (
                        self.root_names.len() - 1,
                        if site.is_some_and(Frame::is_users) { Owner::User } else { Owner::Other },
                    )
                });
            roots.push(NamedRoot { name, link: Link::default(), target, is_variable: true, owner });
        }
        self.roots.retain(|root| !self.tasks.all.contains_key(&root.target));
        self.roots.append(&mut roots);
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

    pub fn holders(&self, paths: &Paths) -> Holders {
        let roots = Vec::from_iter(paths.roots.iter().map(|&root| self.roots[root].target));
        let follows = |edge| {
            self.typer.link(edge).hold == Hold::Strong
                || paths.last_step(self.graph.target(edge)) == Some(Step::Edge(edge))
        };
        let dominators = Dominators::new(self.graph, &roots, follows);

        // A class is made of names, since those are the same in the next report.
        let mut types = HashMap::default();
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

    pub fn stack_id(&self, node: usize) -> StackId {
        self.snapshot.records[node].stack()
    }
}
