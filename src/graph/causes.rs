//! Finds where leaks start, and what each such source alone keeps alive.

use super::Graph;
use super::cycles::{Cycle, cycles};
use crate::base::{HashMap, HashSet};
use std::hash::Hash;

/// All the direct leaks or cycles that have one shape.
pub struct Source {
    pub count: usize,
    /// The members of the oldest one, in order. A direct leak has one.
    pub oldest: Vec<usize>,
    /// The members of them all.
    pub members: Vec<usize>,
    /// The other nodes that they reach, and no other source does.
    pub owned: Vec<usize>,
}

/// `shape_of` is the same for members that a person would call the same leak. `age_of` is least for
/// the oldest node.
pub fn find_sources<Shape: Eq + Hash>(
    graph: &Graph<'_>,
    leaked: &[bool],
    shape_of: impl Fn(&[usize]) -> Shape,
    age_of: impl Fn(usize) -> u64,
) -> Vec<Source> {
    let is_direct = graph.direct_leaks(leaked);
    let direct = Vec::from_iter((0..graph.len()).filter(|&node| is_direct[node]));
    let mut cycles = cycles(graph, leaked, &direct);
    // A cycle that another points at may be a mere part of it, such as a tree with links to
    // parents. But one that is just like a source would leak alone too, and what points at it may
    // be stale.
    let shape = |cycle: &Cycle| shape_of(&cycle.members);
    let of_sources = HashSet::from_iter(cycles.iter().filter(|cycle| cycle.is_source).map(shape));
    cycles.retain(|cycle| cycle.is_source || of_sources.contains(&shape(cycle)));

    let age = |members: &[usize]| members.iter().map(|&node| age_of(node)).min();
    let (mut sources, mut places) = (Vec::<Source>::new(), HashMap::default());
    let (mut oldest_ages, mut owners) = (Vec::new(), vec![Owner::None; graph.len()]);
    for members in direct.chunks(1).chain(cycles.iter().map(|cycle| &cycle.members[..])) {
        let place = *places.entry(shape_of(members)).or_insert(sources.len());
        if place == sources.len() {
            let oldest = members.to_vec();
            sources.push(Source { count: 0, oldest, members: Vec::new(), owned: Vec::new() });
            oldest_ages.push(age(members));
        } else if age(members) < oldest_ages[place] {
            (sources[place].oldest, oldest_ages[place]) = (members.to_vec(), age(members));
        }
        sources[place].count += 1;
        sources[place].members.extend(members);
        members.iter().for_each(|&member| owners[member] = Owner::Source(place as u32));
    }
    let is_member = Vec::from_iter(owners.iter().map(|&owner| owner != Owner::None));
    spread_owners(graph, |node| leaked[node] && !is_member[node], &mut owners);
    for (node, owner) in owners.into_iter().enumerate().filter(|&(node, _)| !is_member[node]) {
        if let Owner::Source(place) = owner {
            sources[place as usize].owned.push(node);
        }
    }
    sources
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    None,
    Source(u32),
    Several,
}

/// Spreads each owner to all the nodes that it reaches and that `can_be_owned`. A node's owner
/// changes at most twice, so the time is linear.
fn spread_owners(graph: &Graph<'_>, can_be_owned: impl Fn(usize) -> bool, owners: &mut [Owner]) {
    let members = Vec::from_iter((0..graph.len()).filter(|&node| owners[node] != Owner::None));
    graph.flood(members, |from, to| {
        let agrees = [Owner::None, owners[from]].contains(&owners[to]);
        let merged = if agrees { owners[from] } else { Owner::Several };
        can_be_owned(to) && std::mem::replace(&mut owners[to], merged) != merged
    });
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// For each pair of leaked nodes, whether the first leads to the second. It is slow and plain.
    fn closure(edges: &[(u32, u32)], leaked: &[bool]) -> Vec<Vec<bool>> {
        let nodes = leaked.len();
        let has_edge = |a: usize, b: usize| a == b || edges.contains(&(a as u32, b as u32));
        let row = |a| Vec::from_iter((0..nodes).map(|b| leaked[a] && leaked[b] && has_edge(a, b)));
        let mut reaches = Vec::from_iter((0..nodes).map(row));
        for at in 0..nodes.pow(3) {
            let (via, a, b) = (at / nodes / nodes, at / nodes % nodes, at % nodes);
            reaches[a][b] |= reaches[a][via] && reaches[via][b];
        }
        reaches
    }

    #[test]
    fn finds_the_sources_and_owners_that_the_model_finds() {
        let (mut random, mut cycles_seen) = (fastrand::Rng::with_seed(6), 0);
        for _ in 0..2000 {
            let nodes = random.usize(1..10);
            let node = |random: &mut fastrand::Rng| random.u32(..nodes as u32);
            let count = random.usize(..2 * nodes);
            let edges =
                BTreeSet::from_iter((0..count).map(|_| (node(&mut random), node(&mut random))));
            let edges = Vec::from_iter(edges);
            let leaked = Vec::from_iter((0..nodes).map(|_| random.u8(..8) != 0));
            let reaches = closure(&edges, &leaked);

            let all = || 0..nodes;
            let is_top = |a: usize| leaked[a] && all().all(|b| !reaches[b][a] || reaches[a][b]);
            let expected = BTreeSet::from_iter(all().filter(|&top| is_top(top)).map(|top| {
                let is_ours = |node: usize| reaches[top][node];
                let is_shared =
                    |node: usize| all().any(|b| is_top(b) && !is_ours(b) && reaches[b][node]);
                let members = Vec::from_iter(all().filter(|&node| is_ours(node) && is_top(node)));
                (
                    members,
                    Vec::from_iter(all().filter(|&n| is_ours(n) && !is_top(n) && !is_shared(n))),
                )
            }));
            let found = find_sources(&Graph::new(nodes, &edges), &leaked, <[usize]>::to_vec, |_| 0);
            cycles_seen += found.iter().filter(|source| source.oldest.len() > 1).count();
            assert_eq!(
                BTreeSet::from_iter(found.into_iter().map(|s| (s.members, s.owned))),
                expected
            );
        }
        assert!(cycles_seen > 100);
    }

    #[test]
    fn alike_cycles_are_counted_apart_though_one_points_at_another() {
        let edges = [(0, 1), (1, 0), (1, 2), (2, 3), (3, 2), (3, 4)];
        let age = |node| 9 - node as u64;
        let found = find_sources(&Graph::new(5, &edges), &[true; 5], <[usize]>::len, age);
        let found = Vec::from_iter(found.into_iter().map(|s| (s.count, s.oldest, s.owned)));
        assert_eq!(found, [(2, vec![2, 3], vec![4])]);
    }
}
