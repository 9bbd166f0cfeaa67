//! Finds causes, paths and dominators in a graph of blocks. It works on plain data, and knows nothing
//! of the process.

mod causes;
mod cycles;
mod dominators;
mod holders;
mod paths;
mod waking;

pub use causes::{Source, find_sources};
pub use cycles::{cycles, shortest_loop};
pub use dominators::Dominators;
pub use holders::{Holders, Kinship, Sizes};
pub use paths::{Paths, Step, Trust};
pub use waking::{Waiter, never_woken};

/// In a list of nodes or edges, it stands for none.
const NONE: u32 = u32::MAX;

/// The pointers between blocks, which are numbered from 0.
pub struct Graph<'a> {
    /// In order of source.
    edges: &'a [(u32, u32)],
    /// Where each node's edges start, and then where the last one's end.
    starts: Vec<u32>,
}

impl<'a> Graph<'a> {
    pub fn new(nodes: usize, edges: &'a [(u32, u32)]) -> Self {
        let mut starts = vec![0; nodes + 1];
        edges.iter().for_each(|&(from, _)| starts[from as usize + 1] += 1);
        (0..nodes).for_each(|node| starts[node + 1] += starts[node]);
        Self { edges, starts }
    }

    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    /// The places of a node's edges.
    pub fn edges_of(&self, node: usize) -> std::ops::Range<usize> {
        self.starts[node] as usize..self.starts[node + 1] as usize
    }

    pub fn edge_count(&self) -> usize {
        self.edges.len()
    }

    pub fn source(&self, edge: usize) -> usize {
        self.edges[edge].0 as usize
    }

    pub fn target(&self, edge: usize) -> usize {
        self.edges[edge].1 as usize
    }

    pub fn targets(&self, node: usize) -> impl Iterator<Item = usize> + 'a {
        self.edges[self.edges_of(node)].iter().map(|&(_, to)| to as usize)
    }

    /// For each node, whether it is `leaked` and no other leaked node points at it.
    pub fn direct_leaks(&self, leaked: &[bool]) -> Vec<bool> {
        let mut is_direct = leaked.to_vec();
        for &(from, to) in self.edges {
            is_direct[to as usize] &= from == to || !leaked[from as usize];
        }
        is_direct
    }

    /// Offers `enter` each edge out of `starts`, and out of each target for which it returns true.
    pub fn flood(
        &self,
        starts: impl IntoIterator<Item = usize>,
        mut enter: impl FnMut(usize, usize) -> bool,
    ) {
        let mut pending = Vec::new();
        for start in starts {
            pending.push(start);
            while let Some(from) = pending.pop() {
                pending.extend(self.targets(from).filter(|&to| enter(from, to)));
            }
        }
    }
}
