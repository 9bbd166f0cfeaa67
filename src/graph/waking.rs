//! Finds the tasks that nothing could wake.
//!
//! A runtime's list points at every task, so an idle one does not count as reached by just any pointer. It
//! takes one that can wake it.

use std::collections::BTreeMap;

use super::Graph;

/// An idle task.
#[derive(Clone, Copy)]
pub struct Waiter {
    /// How many wakers it has, by its own count.
    pub wakers: usize,
}

/// `live` are the nodes that roots hold, or that are running. An edge that `may_wake` leads into a waiter,
/// and one that `is_waker` accounts for one of its wakers.
pub fn never_woken(
    graph: &Graph<'_>,
    waiters: &BTreeMap<usize, Waiter>,
    live: impl IntoIterator<Item = usize>,
    may_wake: impl Fn(usize) -> bool,
    is_waker: impl Fn(usize) -> bool,
) -> Vec<usize> {
    let (mut is_waiter, mut is_reached) = (vec![false; graph.len()], vec![false; graph.len()]);
    waiters.keys().for_each(|&node| is_waiter[node] = true);
    let reach = |is_reached: &mut [bool], mut pending: Vec<usize>| {
        pending.retain(|&node| !std::mem::replace(&mut is_reached[node], true));
        while let Some(from) = pending.pop() {
            for edge in graph.edges_of(from) {
                let to = graph.target(edge);
                if !is_reached[to] && (!is_waiter[to] || may_wake(edge)) {
                    is_reached[to] = true;
                    pending.push(to);
                }
            }
        }
    };
    reach(&mut is_reached, live.into_iter().collect());

    // A waker that is counted but not found may be anywhere, so its task is taken to be alive.
    let mut found = vec![0_u32; graph.len()];
    for edge in 0..graph.edge_count() {
        let to = graph.target(edge);
        found[to] += u32::from(is_waiter[to] && !is_reached[to] && is_waker(edge));
    }
    let in_doubt = waiters.iter().filter(|(node, waiter)| waiter.wakers > found[**node] as usize);
    reach(&mut is_reached, in_doubt.map(|it| *it.0).collect());
    waiters
        .iter()
        .filter(|(node, waiter)| waiter.wakers == 0 || !is_reached[**node])
        .map(|it| *it.0)
        .collect()
}

#[test]
fn only_a_waker_leads_into_a_waiter_and_a_missing_one_clears_it() {
    // The list 0 has the tasks 1 to 4. Task 1 owns its own channel, 5. Task 2 waits on the live channel 6. Task 3
    // has a waker that is nowhere, and owns the channel 7, on which task 4 waits.
    let edges = [(0, 1), (0, 2), (0, 3), (0, 4), (0, 6), (1, 5), (3, 7), (5, 1), (6, 2), (7, 4)];
    let (graph, is_waker) = (Graph::new(8, &edges), |edge: usize| edges[edge].0 > 4);
    let stuck = |wakers_of_3| {
        let waiters = [1, 2, 3, 4]
            .map(|node| (node, Waiter { wakers: if node == 3 { wakers_of_3 } else { 1 } }));
        never_woken(&graph, &waiters.into(), [0], is_waker, is_waker)
    };
    assert_eq!((stuck(1), stuck(0)), (vec![1], vec![1, 3, 4]));
}
