//! Finds reference cycles, and a short way round one.

use std::collections::VecDeque;

use super::{Graph, NONE};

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

    let (component_of, count) = components(graph, &is_left);
    let mut all =
        Vec::from_iter((0..count).map(|_| Cycle { members: Vec::new(), is_source: true }));
    for from in (0..graph.len()).filter(|&node| is_left[node]) {
        all[component_of[from] as usize].members.push(from);
        for to in graph.targets(from).filter(|&to| is_left[to]) {
            all[component_of[to] as usize].is_source &= component_of[from] == component_of[to];
        }
    }
    all.retain(|cycle| cycle.members.len() > 1);
    all
}

/// The strongly connected component of each node that `is_in`, and how many there are.
///
/// This is Tarjan's algorithm, with a list in place of recursion, since a chain may be millions long.
fn components(graph: &Graph<'_>, is_in: &[bool]) -> (Vec<u32>, u32) {
    let (mut component_of, mut count) = (vec![NONE; graph.len()], 0);
    // The nodes that have been visited and have no component yet, and the lowest place there that each reaches.
    let (mut open, mut lowest) = (Vec::new(), vec![NONE; graph.len()]);
    let mut path = Vec::new();
    for start in 0..graph.len() {
        let mut entered = Some(start).filter(|&it| is_in[it] && lowest[it] == NONE);
        loop {
            if let Some(node) = entered.take() {
                lowest[node] = open.len() as u32;
                path.push((node, open.len(), graph.targets(node)));
                open.push(node);
            }
            let Some(&mut (node, place, ref mut targets)) = path.last_mut() else { break };
            match targets.find(|&to| is_in[to] && component_of[to] == NONE) {
                Some(to) if lowest[to] == NONE => entered = Some(to),
                Some(to) => lowest[node] = lowest[node].min(lowest[to]),
                None if lowest[node] as usize == place => {
                    path.pop();
                    open.drain(place..).for_each(|member| component_of[member] = count);
                    count += 1;
                }
                None => {
                    path.pop();
                    path.last().iter().for_each(|it| lowest[it.0] = lowest[it.0].min(lowest[node]));
                }
            }
        }
    }
    (component_of, count)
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
    fn two_nodes_share_a_component_if_they_reach_each_other() {
        const SIZE: usize = 12;
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let count = random.usize(..30);
            let mut edges = Vec::from_iter(
                (0..count).map(|_| (random.u32(..SIZE as u32), random.u32(..SIZE as u32))),
            );
            edges.sort_unstable();
            let graph = Graph::new(SIZE, &edges);
            let reached = Vec::from_iter((0..SIZE).map(|start| {
                let mut is_reached = Vec::from_iter((0..SIZE).map(|node| node == start));
                graph.flood([start], |_, to| !std::mem::replace(&mut is_reached[to], true));
                is_reached
            }));
            let (component_of, _) = components(&graph, &[true; SIZE]);
            for (a, b) in (0..SIZE * SIZE).map(|pair| (pair / SIZE, pair % SIZE)) {
                assert_eq!(
                    component_of[a] == component_of[b],
                    reached[a][b] && reached[b][a],
                    "{edges:?}"
                );
            }
        }
    }

    #[test]
    fn a_ring_of_a_million_needs_no_recursion() {
        const SIZE: u32 = 1_000_000;
        let edges = Vec::from_iter((0..SIZE).map(|node| (node, (node + 1) % SIZE)));
        let found = cycles(&Graph::new(SIZE as usize, &edges), &vec![true; SIZE as usize], &[]);
        assert_eq!(Vec::from_iter(found.iter().map(|cycle| cycle.members.len())), [SIZE as usize]);
    }
}
