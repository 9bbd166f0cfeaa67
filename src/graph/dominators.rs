//! The dominator tree. A node dominates those that cannot be reached without it, so they would be
//! freed with it.
//!
//! This is the Semi-NCA algorithm, over arrays and without recursion. A set for each node would take more
//! memory than all the rest of a report.

use super::{Graph, NONE};

pub struct Dominators {
    /// The nodes that can be reached, each after its dominator. The first entry stands for the roots.
    order: Vec<u32>,
    /// For each entry of `order`, that of its immediate dominator.
    parents: Vec<u32>,
}

impl Dominators {
    pub fn new(graph: &Graph<'_>, roots: &[usize], follows: impl Fn(usize) -> bool) -> Self {
        // From here on, a node is named by its place in a depth-first search.
        let (mut order, mut parents, mut places) = (vec![NONE], vec![0], vec![NONE; graph.len()]);
        order.reserve_exact(graph.len());
        parents.reserve_exact(graph.len());
        let mut pending = Vec::from_iter(roots.iter().map(|&root| (root as u32, 0)));
        while let Some((node, parent)) = pending.pop() {
            if places[node as usize] == NONE {
                let place = order.len() as u32;
                places[node as usize] = place;
                order.push(node);
                parents.push(parent);
                let edges = graph.edges_of(node as usize).filter(|&edge| follows(edge));
                let targets = edges.map(|edge| graph.target(edge)).filter(|&to| places[to] == NONE);
                pending.extend(targets.map(|to| (to as u32, place)));
            }
        }
        drop(pending);

        // The search's own edges are known from `parents`, and most edges are such.
        let mut others = Vec::from_iter(roots.iter().map(|&root| (places[root], 0)));
        for edge in (0..graph.edge_count()).filter(|&edge| follows(edge)) {
            let (from, to) = (places[graph.source(edge)], places[graph.target(edge)]);
            if from != NONE && parents[to as usize] != from {
                others.push((to, from));
            }
        }
        drop(places);
        others.sort_unstable();

        let semis = semidominators(&parents, others);
        for node in 1..parents.len() {
            while parents[node] > semis[node] {
                parents[node] = parents[parents[node] as usize];
            }
        }
        Self { order, parents }
    }

    /// Each node that can be reached, with its immediate dominator, which has come before it.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (usize, Option<usize>)> {
        (1..self.order.len()).map(|at| {
            let parent = self.parents[at] as usize;
            (self.order[at] as usize, (parent != 0).then(|| self.order[parent] as usize))
        })
    }
}

/// `edges` are pairs of a target and a source, in order.
fn semidominators(parents: &[u32], mut edges: Vec<(u32, u32)>) -> Vec<u32> {
    let (mut semis, mut ancestors, mut path) = (parents.to_vec(), parents.to_vec(), Vec::new());
    // The least semidominator on the way from each finished node up to its ancestor.
    let mut least = vec![0; parents.len()];
    for node in (1..parents.len() as u32).rev() {
        while let Some(&(_, from)) = edges.last().filter(|&&(to, _)| to == node) {
            edges.pop();
            let mut at = from as usize;
            while at as u32 > node && ancestors[at] > node {
                path.push(at);
                at = ancestors[at] as usize;
            }
            while let Some(below) = path.pop() {
                (least[below], ancestors[below]) = (least[below].min(least[at]), ancestors[at]);
                at = below;
            }
            let semi = if from > node { least[from as usize] } else { from };
            semis[node as usize] = semis[node as usize].min(semi);
        }
        least[node as usize] = semis[node as usize];
    }
    semis
}

#[test]
fn a_dominator_is_the_nearest_node_without_which_there_is_no_path() {
    let mut random = fastrand::Rng::with_seed(8);
    for _ in 0..3000 {
        let nodes = random.usize(1..12);
        let count = random.usize(..3 * nodes);
        let mut node = || random.u32(..nodes as u32);
        let mut edges = Vec::from_iter((0..count).map(|_| (node(), node())));
        edges.sort_unstable();
        let (roots, graph) = ([node() as usize, node() as usize], Graph::new(nodes, &edges));
        let reached_without = |left_out: usize| {
            let mut is_reached = vec![false; nodes];
            let starts = roots.into_iter().filter(|&root| root != left_out);
            starts.clone().for_each(|root| is_reached[root] = true);
            graph.flood(starts, |_, to| {
                to != left_out && !std::mem::replace(&mut is_reached[to], true)
            });
            is_reached
        };
        let reached = Vec::from_iter((0..=nodes).map(reached_without));
        let above = |node: usize| {
            Vec::from_iter((0..nodes).filter(|&other| other != node && !reached[other][node]))
        };
        let nearest =
            |node| (node, above(node).into_iter().max_by_key(|&other| above(other).len()));
        let mut found = Vec::from_iter(Dominators::new(&graph, &roots, |_| true).iter());
        found.sort_unstable();
        assert_eq!(found, Vec::from_iter((0..nodes).filter(|&n| reached[nodes][n]).map(nearest)));
    }
}
