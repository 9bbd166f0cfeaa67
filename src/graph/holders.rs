//! Divides the reachable nodes among the holders that a person would name.
//!
//! Going down the dominator tree, each field is a holder of its own, until a node has many alike
//! children, as a collection does. Those count towards the collection.

use std::collections::BTreeMap;

use super::{Dominators, NONE};
use crate::base::{HashMap, HashSet};

/// More alike nodes than this are elements, and not fields.
const MAX_FIELDS: usize = 16;

/// How a node is related to its dominator.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kinship {
    /// The dominator points at it.
    Owned,
    /// They are parts of one collection, as the nodes of a linked list are.
    Recursive,
    /// It is held in several ways, or by roots.
    Shared,
}

/// The retained bytes of each class of nodes, for comparing with a later graph.
pub type Sizes = BTreeMap<u64, usize>;

/// All the nodes of one class that are holders.
#[derive(Default)]
pub struct Holder {
    pub class: u64,
    /// The classes of the holders just below, whose bytes are not counted here.
    below: HashSet<u64>,
    pub count: usize,
    pub bytes: usize,
    pub blocks: usize,
    /// The node that retains most.
    pub largest: usize,
}

impl Holder {
    /// What it would have held when the classes had these sizes.
    pub fn bytes_in(&self, sizes: &Sizes) -> usize {
        let size = |class| sizes.get(class).copied().unwrap_or(0);
        size(&self.class).saturating_sub(self.below.iter().map(size).sum())
    }
}

pub struct Holders {
    pub all: Vec<Holder>,
    pub sizes: Sizes,
    /// For each node, the bytes that only it keeps alive, with its own.
    pub retained: Vec<usize>,
    /// For each node, the place in `all` of the holder that it counts towards.
    places: Vec<u32>,
}

impl Holders {
    /// `class_of` is given a node and its dominator. A class stays the same from graph to graph.
    pub fn new(
        dominators: &Dominators,
        nodes: usize,
        size_of: impl Fn(usize) -> usize,
        class_of: impl Fn(usize, Option<usize>) -> (u64, Kinship),
    ) -> Self {
        let (mut retained, mut counts) = (vec![0; nodes], HashMap::<u64, usize>::default());
        for (node, above) in dominators.iter().rev() {
            retained[node] += size_of(node);
            above.inspect(|&above| retained[above] += retained[node]);
            *counts.entry(class_of(node, above).0).or_default() += 1;
        }
        let mut this = Self {
            all: Vec::new(),
            sizes: Sizes::new(),
            retained: Vec::new(),
            places: vec![NONE; nodes],
        };
        let (mut is_holder, mut place_of_class) = (vec![false; nodes], HashMap::default());
        for (node, above) in dominators.iter() {
            let mut place = above.map_or(0, |above| this.places[above] as usize);
            let class = above.is_none_or(|above| is_holder[above]).then(|| class_of(node, above));
            if let Some((class, kinship)) = class.filter(|it| it.1 != Kinship::Recursive) {
                *this.sizes.entry(class).or_default() += retained[node];
                is_holder[node] =
                    above.is_none() || kinship == Kinship::Shared || counts[&class] <= MAX_FIELDS;
                if is_holder[node] {
                    above.inspect(|_| _ = this.all[place].below.insert(class));
                    place = *place_of_class.entry(class).or_insert_with(|| {
                        this.all.push(Holder { class, largest: node, ..Holder::default() });
                        this.all.len() - 1
                    });
                    let holder = &mut this.all[place];
                    holder.count += 1;
                    if retained[node] > retained[holder.largest] {
                        holder.largest = node;
                    }
                }
            }
            this.places[node] = place as u32;
            this.all[place].bytes += size_of(node);
            this.all[place].blocks += 1;
        }
        Self { retained, ..this }
    }

    pub fn place_of(&self, node: usize) -> Option<usize> {
        (self.places[node] != NONE).then(|| self.places[node] as usize)
    }
}

#[test]
fn a_collection_holds_its_elements_and_its_growth_does_not_depend_on_how_it_was_divided() {
    // A struct, 0, has the collections 1 and 2. Each node's class is that of its dominator.
    let holders = |elements: u32| {
        let mut edges = vec![(0, 1), (0, 2), (1, 3)];
        edges.extend((4..4 + elements).map(|element| (2, element)));
        let graph = super::Graph::new(4 + elements as usize, &edges);
        let class_of = |node, above| match above {
            Some(above @ 1..) => (10 + above as u64, Kinship::Owned),
            _ => (node as u64, Kinship::Owned),
        };
        Holders::new(&Dominators::new(&graph, &[0], |_| true), graph.len(), |_| 10, class_of)
    };
    let (before, now) = (holders(3), holders(100));
    let collection = &now.all[now.place_of(50).unwrap()];
    assert_eq!((collection.largest, collection.bytes, collection.blocks), (2, 1010, 101));
    assert_eq!(collection.bytes_in(&now.sizes) - collection.bytes_in(&before.sizes), 970);
    assert_eq!(now.all.iter().filter(|it| it.bytes == it.bytes_in(&before.sizes)).count(), 3);
}
