//! Finds reference cycles, and a short way round one.

use std::collections::VecDeque;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

use super::Graph;

/// Nodes that all reach each other.
pub struct Cycle {
    /// In order.
    pub members: Vec<usize>,
    /// Whether no other leaked node points at it.
    pub is_source: bool,
}

/// The cycles among the `leaked` nodes that no `direct` one reaches.
pub fn cycles(graph: &Graph<'_>, leaked: &[bool], direct: &[usize]) -> Vec<Cycle> {
    let mut is_left = leaked.to_vec();
    direct.iter().for_each(|&node| is_left[node] = false);
    graph.flood(direct.iter().copied(), |_, to| std::mem::take(&mut is_left[to]));

    let mut rest = DiGraph::<usize, ()>::new();
    let place = Vec::from_iter(
        (0..graph.len())
            .map(|node| if is_left[node] { rest.add_node(node) } else { NodeIndex::end() }),
    );
    for from in (0..graph.len()).filter(|&node| is_left[node]) {
        graph
            .targets(from)
            .filter(|&to| is_left[to])
            .for_each(|to| _ = rest.add_edge(place[from], place[to], ()));
    }
    // Unlike `tarjan_scc`, it does not recurse.
    let components = kosaraju_scc(&rest);
    let mut component_of = vec![0; rest.node_count()];
    for (component, nodes) in components.iter().enumerate() {
        nodes.iter().for_each(|node| component_of[node.index()] = component);
    }
    let mut is_source = vec![true; components.len()];
    for edge in rest.raw_edges() {
        let (from, to) = (component_of[edge.source().index()], component_of[edge.target().index()]);
        is_source[to] &= from == to;
    }
    let cycle = |(nodes, is_source): (&Vec<NodeIndex>, bool)| {
        let mut members = Vec::from_iter(nodes.iter().map(|&node| rest[node]));
        members.sort_unstable();
        Cycle { members, is_source }
    };
    components.iter().zip(is_source).filter(|(nodes, _)| nodes.len() > 1).map(cycle).collect()
}

/// The edges of a shortest way from `start` through other nodes and back. Empty if there is none.
pub fn shortest_loop(graph: &Graph<'_>, start: usize) -> Vec<usize> {
    let (mut came_by, mut queue) = (vec![None; graph.len()], VecDeque::from([start]));
    while let Some(from) = queue.pop_front() {
        for edge in graph.edges_of(from).filter(|&edge| graph.target(edge) != from) {
            let to = graph.target(edge);
            if to == start {
                let back = std::iter::successors(Some(edge), |&edge| came_by[graph.source(edge)]);
                let mut path = Vec::from_iter(back);
                path.reverse();
                return path;
            } else if came_by[to].is_none() {
                came_by[to] = Some(edge);
                queue.push_back(to);
            }
        }
    }
    Vec::new()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_nothing_points_at_is_a_source() {
        // 0 is direct and owns the cycle 1-2. The cycle 3-4-5 owns the cycle 6-7. Both reach 8.
        let edges = [
            (0, 1),
            (1, 2),
            (2, 1),
            (2, 8),
            (3, 4),
            (4, 3),
            (4, 5),
            (5, 3),
            (5, 6),
            (6, 7),
            (7, 6),
            (7, 8),
        ];
        let (graph, leaked) = (Graph::new(9, &edges), [true; 9]);
        let cycles = cycles(&graph, &leaked, &[0]).into_iter();
        let mut found = Vec::from_iter(cycles.map(|cycle| (cycle.members, cycle.is_source)));
        found.sort();
        assert_eq!(found, [(vec![3, 4, 5], true), (vec![6, 7], false)]);
        let nodes =
            |start| Vec::from_iter(shortest_loop(&graph, start).iter().map(|&at| edges[at].0));
        assert_eq!([3, 5, 0].map(nodes), [vec![3, 4], vec![5, 3, 4], vec![]]);
    }

    #[test]
    fn a_ring_of_a_million_needs_no_recursion() {
        const SIZE: u32 = 1_000_000;
        let edges = Vec::from_iter((0..SIZE).map(|node| (node, (node + 1) % SIZE)));
        let found = cycles(&Graph::new(SIZE as usize, &edges), &vec![true; SIZE as usize], &[]);
        assert_eq!(Vec::from_iter(found.iter().map(|cycle| cycle.members.len())), [SIZE as usize]);
    }
}
