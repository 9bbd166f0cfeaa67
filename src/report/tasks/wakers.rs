//! Tells which pointers to a task could wake it.
//!
//! A waker is the task's address beside the runtime's vtable. Timers, semaphores and the like link a part of
//! the task's future into their lists, so any pointer into its interior may lead to a waker too.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Heap, RUNTIMES, Runtime, WORD};
use crate::base::HashMap;
use crate::graph::Waiter;
use crate::scan::Peek;
use crate::symbols::{Blocks, Types};

pub struct Wakers<'a> {
    heap: &'a Heap<'a>,
    peek: Option<Peek>,
    /// Whether each word that has been asked about is a waker's vtable.
    vtables: HashMap<u64, bool>,
}

impl<'a> Wakers<'a> {
    pub(super) fn new(heap: &'a Heap<'a>) -> Self {
        Self { heap, peek: Peek::new(), vtables: HashMap::default() }
    }

    /// Whether `word` points at a table that starts with such a function. Tables never change.
    fn is_table(
        &mut self,
        types: &mut Types,
        word: u64,
        function: fn(&Runtime) -> &'static str,
    ) -> bool {
        let is_address =
            word % WORD as u64 == 0 && word >= 4096 && !crate::heap::may_be_ours(word as usize);
        let first = is_address.then(|| self.peek.as_mut()?.number(word as usize, WORD)).flatten();
        first.is_some_and(|first| {
            RUNTIMES.iter().any(|it| types.is_function(first as usize, function(it)))
        })
    }

    /// Whether a word beside the one at `at` is a waker's vtable.
    fn has_vtable(
        &mut self,
        types: &mut Types,
        at: usize,
        read: impl Fn(usize) -> Option<u64>,
    ) -> bool {
        [at.wrapping_sub(WORD), at + WORD].into_iter().filter_map(read).any(|word| {
            let known = self.vtables.get(&word).copied();
            known.unwrap_or_else(|| {
                let is_vtable = self.is_table(types, word, |it| it.waker_function);
                self.vtables.insert(word, is_vtable);
                is_vtable
            })
        })
    }

    /// Whether one of a block's first words is a task's vtable.
    pub fn looks_like_a_task(&mut self, types: &mut Types, node: usize) -> bool {
        const HEADER_WORDS: usize = 6;
        let heap = self.heap;
        let mut words = (1..HEADER_WORDS).filter_map(|at| heap.number(node, at * WORD, WORD));
        words.any(|word| self.is_table(types, word, |it| it.poll_function))
    }

    /// For each edge into a waiter: whether it may wake that, and whether it is a waker. `links` has the
    /// place of each task's links.
    pub fn of_edges(
        &mut self,
        types: &mut Types,
        waiters: &BTreeMap<usize, Waiter>,
        links: &BTreeMap<usize, Range<usize>>,
        (is_stale, is_in_arc): (&[bool], &[bool]),
    ) -> (Vec<bool>, Vec<bool>) {
        let heap @ Heap { snapshot, graph } = self.heap;
        let (mut may_wake, mut is_waker) =
            (vec![false; graph.edge_count()], vec![false; graph.edge_count()]);
        let is_at_start = |edge| {
            heap.number(graph.source(edge), snapshot.pointers.offset(edge), WORD)
                == Some(snapshot.records[graph.target(edge)].address() as u64)
        };
        for edge in
            (0..graph.edge_count()).filter(|&edge| waiters.contains_key(&graph.target(edge)))
        {
            let (from, at) = (graph.source(edge), snapshot.pointers.offset(edge));
            if links.get(&from).is_none_or(|links| !links.contains(&at)) {
                let is_start = is_at_start(edge);
                is_waker[edge] =
                    is_start && self.has_vtable(types, at, |at| heap.number(from, at, WORD));
                // Padding and other variants hold copies from a stack, which often point into the task that ran before.
                // Types can be wrong about that, but a waiter that is really linked points back.
                let is_task = links.contains_key(&from);
                let leads_back =
                    |back| graph.target(back) == from && !(is_task && is_at_start(back));
                let is_leftover = (is_task || is_in_arc[edge])
                    && is_stale[edge]
                    && !graph.edges_of(graph.target(edge)).any(leads_back);
                may_wake[edge] = is_waker[edge] || (!is_start && !is_leftover);
            }
        }
        (may_wake, is_waker)
    }

    /// A pointer in a register has no neighbours, and so it counts.
    pub fn root_may_wake(&mut self, types: &mut Types, address: usize, target: usize) -> bool {
        let snapshot = self.heap.snapshot;
        let read = |at| snapshot.contents.near_root(at, WORD);
        read(address) != Some(snapshot.records[target].address() as u64)
            || self.has_vtable(types, address, read)
    }
}
