//! Finds the async tasks in a snapshot, and those that can never be woken.
//!
//! A task is one block, which starts with its header. All that is particular to a runtime is in its own file.

mod group;
mod tokio;
mod wakers;

use std::collections::BTreeMap;
use std::ops::Range;

pub use group::{NotExamined, TaskGroup, TaskList};
use wakers::Wakers;

use super::typer::Typer;
use crate::base::HashMap;
use crate::graph::{Graph, Waiter, never_woken};
use crate::scan::Snapshot;
use crate::stack;
use crate::symbols::{BlockTypeId, Blocks, Chain, Hold, Types, Value};

const RUNTIMES: [&Runtime; 1] = [&tokio::RUNTIME];
/// Parts of the symbols of runtimes that have no file here: smol's and async-std's tasks, and `futures`' pools.
const UNREAD_RUNTIMES: [&str; 2] = ["10async_task3raw", "16futures_executor11thread_pool"];
const WORD: usize = size_of::<usize>();

struct Runtime {
    /// Parts of the mangled names of the first functions in the vtables of a task and of a waker.
    poll_function: &'static str,
    waker_function: &'static str,
    crate_name: &'static str,
    /// `None` for a type that is no task.
    layout: fn(&mut Types, Value) -> Option<Layout>,
    /// `None` for a word that makes no sense.
    state: fn(u64) -> Option<State>,
}

struct Layout {
    /// The offsets of the word that has its state, and of its links in the runtime's list.
    state: usize,
    links: Range<usize>,
    /// An enum, and the variant in which that has the future.
    stage: (Value, usize),
    future: Value,
    /// Whether it is a closure on a thread of its own.
    is_blocking: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle {
        wakers: usize,
    },
    /// It is running, or is about to.
    Active,
    Done,
}

pub struct Task {
    runtime: &'static Runtime,
    /// It is empty for one that is active.
    chain: Chain,
    is_stuck: bool,
}

/// The tasks that have not ended, by their nodes.
#[derive(Default)]
pub struct Tasks {
    pub all: BTreeMap<usize, Task>,
    /// Why some may be missing.
    pub gap: Option<NotExamined>,
}

struct Heap<'a> {
    snapshot: &'a Snapshot,
    graph: &'a Graph<'a>,
}

impl Blocks for Heap<'_> {
    fn number(&self, block: usize, offset: usize, size: usize) -> Option<u64> {
        let is_inside = offset < self.snapshot.records[block].size() & !(WORD - 1);
        is_inside.then(|| self.snapshot.contents.in_block(block, offset, size))?
    }

    fn follow(&self, block: usize, offset: usize) -> Option<(usize, usize)> {
        let edge = self
            .graph
            .edges_of(block)
            .find(|&edge| self.snapshot.pointers.offset(edge) == offset)?;
        let target = self.graph.target(edge);
        Some((
            target,
            (self.number(block, offset, WORD)? as usize)
                .checked_sub(self.snapshot.records[target].address())?,
        ))
    }
}

fn layout_of(types: &mut Types, id: BlockTypeId) -> Option<(&'static Runtime, Layout)> {
    let value = types.value_of(id)?;
    RUNTIMES.into_iter().find_map(|runtime| Some((runtime, (runtime.layout)(types, value)?)))
}

impl Tasks {
    pub fn find(snapshot: &Snapshot, graph: &Graph<'_>, typer: &mut Typer<'_>) -> Self {
        let type_ids = Vec::from_iter((0..graph.len()).map(|node| typer.type_id(node)));
        let is_stale = Vec::from_iter(
            (0..graph.edge_count()).map(|edge| typer.link(edge).hold == Hold::Stale),
        );
        let is_in_arc = Vec::from_iter((0..graph.edge_count()).map(|edge| {
            is_stale[edge] && typer.type_of(graph.source(edge)).is_some_and(|it| it.is_shared())
        }));
        let Some(types) = typer.types.as_deref_mut() else {
            return Self { gap: Some(NotExamined::NO_TYPES), ..Self::default() };
        };
        let (heap, mut this) = (Heap { snapshot, graph }, Self::default());
        let mut wakers = Wakers::new(&heap);
        let (mut layouts, mut others) = (HashMap::default(), HashMap::default());
        let (mut waiters, mut active, mut links) = (BTreeMap::new(), Vec::new(), BTreeMap::new());
        for (node, id) in type_ids.into_iter().enumerate() {
            let mut is_task = |types: &mut Types, id| {
                layouts.entry(id).or_insert_with(|| layout_of(types, id)).is_some()
            };
            let mut id = id.filter(|&id| is_task(types, id)).ok_or(id);
            if let (Err(other), false) = (id, graph.edges_of(node).is_empty()) {
                // A stale pointer may have given a task a wrong type. One block of each kind is enough to tell.
                let record = snapshot.records[node];
                let look = || {
                    wakers.looks_like_a_task(types, node).then_some(())?;
                    let by_stack = types.allocated_by(stack::frames_of(record.stack()));
                    let found = by_stack.filter(|&id| {
                        is_task(types, id) && types.block_type(id).fits(record.size())
                    });
                    this.gap = this.gap.or(found.is_none().then_some(NotExamined::UNREADABLE));
                    found
                };
                id = others
                    .entry((record.stack(), record.size(), other))
                    .or_insert_with(look)
                    .ok_or(other);
            }
            let Some((runtime, layout)) = id.ok().and_then(|id| layouts[&id].as_ref()) else {
                continue;
            };
            links.insert(node, layout.links.clone());
            let has_future = || {
                types.current_variant(layout.stage.0, |at, size| heap.number(node, at, size))
                    == Some(layout.stage.1)
            };
            let chain = match heap.number(node, layout.state, WORD).and_then(runtime.state) {
                _ if layout.is_blocking => None,
                Some(State::Done) => continue,
                Some(State::Active) => Some(Chain::default()),
                Some(State::Idle { wakers }) if has_future() => {
                    waiters.insert(node, Waiter { wakers });
                    Some(types.chain_of(&heap, node, layout.future))
                }
                _ => {
                    this.gap = Some(NotExamined::UNREADABLE);
                    None
                }
            };
            active.extend((!waiters.contains_key(&node)).then_some(node));
            this.all.extend(chain.map(|chain| (node, Task { runtime, chain, is_stuck: false })));
        }

        if !waiters.is_empty() {
            let (may_wake, is_waker) =
                wakers.of_edges(types, &waiters, &links, (&is_stale, &is_in_arc));
            let wakes = |root: &&(_, usize, u32)| {
                !waiters.contains_key(&(root.2 as usize))
                    || wakers.root_may_wake(types, root.1, root.2 as usize)
            };
            active.extend(snapshot.roots.iter().filter(wakes).map(|root| root.2 as usize));
            for node in
                never_woken(graph, &waiters, active, |edge| may_wake[edge], |edge| is_waker[edge])
            {
                this.all.entry(node).and_modify(|task| task.is_stuck = true);
            }
        }
        if UNREAD_RUNTIMES.iter().any(|part| types.has_function(part)) {
            this.gap = Some(NotExamined::OTHER_RUNTIME);
        } else if links.is_empty()
            && !RUNTIMES.iter().any(|it| types.has_function(it.waker_function))
        {
            this.gap = Some(NotExamined::NO_RUNTIME);
        } else if links.is_empty() && !types.has_fields() {
            this.gap = Some(NotExamined::UNREADABLE);
        }
        this
    }
}
