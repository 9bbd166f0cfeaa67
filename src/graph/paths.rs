//! Finds a short path from some root to each node.

use std::collections::VecDeque;

use super::{Graph, NONE};

/// The last step of a node's path.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Step {
    /// The root with this place.
    Root(usize),
    Edge(usize),
}

#[derive(Clone)]
pub struct Paths {
    /// An edge, or the number of edges plus a root.
    last_steps: Vec<u32>,
    edges: usize,
    /// The roots that were needed.
    pub roots: Vec<usize>,
}

/// How far a root is taken to own its node.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Trust {
    Preferred,
    Certain,
    /// It may be a stale word, so it counts only if no other root leads to its node.
    Doubtful,
    LastResort,
}

impl Paths {
    /// Each root is a node. An edge that `may_hold` its target, but is not strong, is a last resort. Any
    /// other is never taken.
    pub fn new(
        graph: &Graph<'_>,
        roots: &[(usize, Trust)],
        is_strong: impl Fn(usize) -> bool,
        may_hold: impl Fn(usize) -> bool,
    ) -> Self {
        let with = |trust| Vec::from_iter((0..roots.len()).filter(|&root| roots[root].1 == trust));
        let mut certain = Self::empty(graph);
        for trust in [Trust::Preferred, Trust::Certain] {
            certain.extend(graph, roots, &with(trust), &is_strong);
        }
        let add_needed =
            |paths: &mut Self, doubtful: Vec<usize>, follows: &dyn Fn(usize) -> bool| {
                let before = paths.roots.len();
                for root in doubtful {
                    if paths.last_step(roots[root].0).is_none() {
                        paths.extend(graph, roots, &[root], follows);
                    }
                }
                paths.roots[before..].to_vec()
            };
        // A root that is kept can be reached only from later ones, which the second pass takes first.
        let mut doubtful = add_needed(&mut certain.clone(), with(Trust::Doubtful), &is_strong);
        doubtful.reverse();
        doubtful = add_needed(&mut certain.clone(), doubtful, &is_strong);
        doubtful.sort_unstable();

        let mut paths = certain;
        paths.extend(graph, roots, &doubtful, &is_strong);
        let reached = (0..graph.len()).filter(|&node| paths.last_step(node).is_some()).collect();
        paths.spread(graph, reached, &may_hold);
        add_needed(&mut paths, with(Trust::LastResort), &may_hold);
        paths
    }

    fn empty(graph: &Graph<'_>) -> Self {
        Self { last_steps: vec![NONE; graph.len()], edges: graph.edge_count(), roots: Vec::new() }
    }

    fn extend(
        &mut self,
        graph: &Graph<'_>,
        roots: &[(usize, Trust)],
        chosen: &[usize],
        follows: impl Fn(usize) -> bool,
    ) {
        let mut queue = VecDeque::new();
        for &root in chosen {
            self.roots.push(root);
            if self.last_steps[roots[root].0] == NONE {
                self.last_steps[roots[root].0] = (self.edges + root) as u32;
                queue.push_back(roots[root].0);
            }
        }
        self.spread(graph, queue, follows);
    }

    fn spread(
        &mut self,
        graph: &Graph<'_>,
        mut queue: VecDeque<usize>,
        follows: impl Fn(usize) -> bool,
    ) {
        while let Some(from) = queue.pop_front() {
            for edge in graph.edges_of(from) {
                let to = graph.target(edge);
                if self.last_steps[to] == NONE && follows(edge) {
                    self.last_steps[to] = edge as u32;
                    queue.push_back(to);
                }
            }
        }
    }

    /// `None` if no root leads to the node.
    pub fn last_step(&self, node: usize) -> Option<Step> {
        let step = Some(self.last_steps[node]).filter(|&step| step != NONE)? as usize;
        Some(step.checked_sub(self.edges).map_or(Step::Edge(step), Step::Root))
    }

    /// The root of a node's path, and its edges from there.
    pub fn to(&self, graph: &Graph<'_>, mut node: usize) -> Option<(usize, Vec<usize>)> {
        let mut edges = Vec::new();
        loop {
            match self.last_step(node)? {
                Step::Edge(edge) => {
                    edges.push(edge);
                    node = graph.source(edge);
                }
                Step::Root(root) => {
                    edges.reverse();
                    return Some((root, edges));
                }
            }
        }
    }
}

#[test]
fn doubtful_roots_and_weak_edges_are_a_last_resort() {
    use Trust::{Certain, Doubtful, Preferred};
    // The weak edges are the first two. 4 is reached only weakly, and 5 not at all.
    let edges = [(0, 2), (0, 4), (0, 1), (1, 2), (3, 0), (5, 0)];
    let graph = Graph::new(6, &edges);
    let roots = [(2, Doubtful), (0, Doubtful), (3, Doubtful)];
    let paths = Paths::new(&graph, &roots, |edge| edge >= 2, |_| true);
    assert_eq!(paths.roots, [2]);
    let expected = [Some((2, vec![4, 2, 3])), Some((2, vec![4, 1])), None];
    assert_eq!([2, 4, 5].map(|node| paths.to(&graph, node)), expected);
    assert_eq!(Paths::new(&graph, &roots, |edge| edge >= 2, |edge| edge != 1).to(&graph, 4), None);

    let way_with =
        |trust| Paths::new(&graph, &[(3, trust), (1, Certain)], |_| true, |_| true).to(&graph, 2);
    assert_eq!([Certain, Preferred].map(way_with), [Some((1, vec![3])), Some((0, vec![4, 0]))]);
}
