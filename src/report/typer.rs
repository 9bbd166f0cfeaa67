//! Gives the blocks of a graph their types, and its edges their fields.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::MutexGuard;

use crate::base::HashMap;
use crate::graph::Graph;
use crate::scan::Pointers;
use crate::stack::{self, StackId};
use crate::symbols::{BlockType, BlockTypeId, Field, Hold, InUse, Types, Variable};
use crate::table::Record;

/// What is known of a pointer.
#[derive(Clone, Default, PartialEq, Eq, Hash, Debug)]
pub struct Link {
    pub field: Option<Arc<str>>,
    pub hold: Hold,
}

/// A node's type, and how it was learned. There may be ten million, so it takes four bytes.
#[derive(Clone, Copy, Default)]
struct State(u32);

impl State {
    const VISITED: u32 = 1 << 31;
    const FROM_POINTER: u32 = 1 << 30;

    fn of_type(self) -> Option<BlockTypeId> {
        (self.0 % Self::FROM_POINTER).checked_sub(1).map(BlockTypeId)
    }
}

/// Reads the number of some size at some offset in a node, as the scan saw it.
pub type Read<'a> = dyn FnMut(usize, usize, usize) -> Option<u64> + 'a;

pub struct Typer<'a> {
    /// With none, nothing has a type, and every pointer counts as strong.
    pub types: Option<MutexGuard<'static, Types>>,
    graph: &'a Graph<'a>,
    pointers: &'a Pointers,
    record: &'a dyn Fn(usize) -> Record,
    read: Box<Read<'a>>,
    nodes: Vec<State>,
    /// For each edge, a place in `links`. The first stands for an unknown one.
    edges: Vec<u32>,
    pub links: Vec<Link>,
    link_places: HashMap<Link, u32>,
    by_stack: HashMap<StackId, Option<BlockTypeId>>,
    in_use: HashMap<usize, InUse>,
}

impl<'a> Typer<'a> {
    pub fn new(
        types: Option<MutexGuard<'static, Types>>,
        (graph, pointers): (&'a Graph<'a>, &'a Pointers),
        record: &'a dyn Fn(usize) -> Record,
        read: Box<Read<'a>>,
    ) -> Self {
        Self {
            types,
            graph,
            pointers,
            record,
            read,
            nodes: vec![State::default(); graph.len()],
            edges: vec![0; graph.edge_count()],
            links: vec![Link::default()],
            link_places: HashMap::default(),
            by_stack: HashMap::default(),
            in_use: HashMap::default(),
        }
    }

    pub fn link_place(&self, edge: usize) -> usize {
        self.edges[edge] as usize
    }

    pub fn link(&self, edge: usize) -> &Link {
        &self.links[self.link_place(edge)]
    }

    pub fn is_strong(&self, edge: usize) -> bool {
        self.link(edge).hold <= Hold::Number
    }

    /// It is known once the node has been visited.
    pub fn type_id(&self, node: usize) -> Option<BlockTypeId> {
        self.nodes[node].of_type()
    }

    pub fn type_of(&self, node: usize) -> Option<&BlockType> {
        Some(self.types.as_ref()?.block_type(self.type_id(node)?))
    }

    /// The part of a buffer that holds no element, as far as its owner is known.
    pub fn spare_bytes(&self, node: usize) -> usize {
        let known = self.in_use.get(&node).and_then(|&in_use| Some((self.type_of(node)?, in_use)));
        known.map_or(0, |(of, in_use)| of.spare_bytes((self.record)(node).size(), in_use))
    }

    /// Gives a node that has no type the one that its stack tells.
    pub fn type_by_stack(&mut self, node: usize) -> Option<BlockTypeId> {
        if let (None, Some(types)) = (self.nodes[node].of_type(), &mut self.types) {
            let record = (self.record)(node);
            let allocated = || types.allocated_by(stack::frames_of(record.stack()));
            let id = (*self.by_stack.entry(record.stack()).or_insert_with(allocated))?;
            self.nodes[node].0 |= types.block_type(id).fits(record.size()).then_some(id.0 + 1)?;
        }
        self.type_id(node)
    }

    /// Types the pointer to `target` that lies in a variable.
    pub fn link_from(
        &mut self,
        variable: &Variable,
        target: usize,
        contents: &mut dyn FnMut(usize, usize) -> Option<u64>,
    ) -> Link {
        let mut field = || {
            let types = self.types.as_mut()?;
            let of = types.type_of(variable)?;
            types.field_at((of, 0, None), (variable.offset, (self.record)(target).size()), contents)
        };
        field().map_or_else(Link::default, |field| self.follow(field, target))
    }

    /// Types all that `start` holds strongly, as far as `enters` allows, or until so many edges have
    /// been seen.
    pub fn spread(&mut self, start: usize, mut edges_left: usize, enters: impl Fn(usize) -> bool) {
        let is_new = |this: &Self, node: usize| this.nodes[node].0 & State::VISITED == 0;
        if self.types.is_none() || !is_new(self, start) {
            return;
        }
        let mut queue = VecDeque::from([start]);
        self.nodes[start].0 |= State::VISITED;
        while let Some(from) = queue.pop_front() {
            let of = self.type_by_stack(from);
            for edge in self.graph.edges_of(from).take(edges_left) {
                let to = self.graph.target(edge);
                if let Some(field) = of.and_then(|of| self.field(from, of, edge)) {
                    let link = self.follow(field, to);
                    self.edges[edge] = *self.link_places.entry(link).or_insert_with_key(|link| {
                        self.links.push(link.clone());
                        self.links.len() as u32 - 1
                    });
                }
                if self.is_strong(edge) && is_new(self, to) && enters(to) {
                    self.nodes[to].0 |= State::VISITED;
                    queue.push_back(to);
                }
                edges_left -= 1;
            }
        }
    }

    fn field(&mut self, from: usize, of: BlockTypeId, edge: usize) -> Option<Field> {
        let (types, source) = (self.types.as_mut()?, (self.record)(from));
        let (offset, bytes) =
            (self.pointers.offset(edge), (self.record)(self.graph.target(edge)).size());
        let block = (of, source.size(), self.in_use.get(&from).copied());
        let whole_words = source.size() & !(size_of::<usize>() - 1);
        types.field_at(block, (offset, bytes), &mut |at, size| {
            (at < whole_words).then(|| (self.read)(from, at, size))?
        })
    }

    /// The optimiser merges alike functions, so the first pointer that owns a block overrules its
    /// stack. The block is then visited again.
    fn follow(&mut self, field: Field, to: usize) -> Link {
        let state = self.nodes[to];
        if let Some(id) = field.target.filter(|_| state.0 & State::FROM_POINTER == 0) {
            let owns =
                self.types.as_ref().is_some_and(|types| types.block_type(id).names_its_owner());
            if field.hold == Hold::Strong && (owns || self.type_by_stack(to).is_none()) {
                self.nodes[to] = State(State::FROM_POINTER | (id.0 + 1));
                self.in_use.extend(field.in_use.map(|in_use| (to, in_use)));
            }
        }
        Link { field: Some(field.path), hold: field.hold }
    }
}
