//! Collections for reports, which use the ordinary allocator and are quick to compile.
//!
//! std's `BTreeMap` and sorts are compiled again for each type, at many times the cost of these. So a
//! `BTreeMap` is only for what is read in order.

use std::cmp::Ordering;

use rustc_hash::FxBuildHasher;

/// std's own would ask the OS for a seed, which a sandbox may not allow.
pub type HashMap<K, V> = hashbrown::HashMap<K, V, FxBuildHasher>;
pub type HashSet<K> = hashbrown::HashSet<K, FxBuildHasher>;

/// A stable sort, which takes each key once.
pub fn sort_by_key<T, K: Ord>(items: &mut [T], key: impl FnMut(&T) -> K) {
    let keys = Vec::from_iter(items.iter().map(key));
    for (to, from) in swaps(keys.len(), &|a, b| keys[a].cmp(&keys[b])).into_iter().enumerate() {
        items.swap(to, from);
    }
}

/// For each place in turn, the place to swap it with.
fn swaps(count: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<usize> {
    let mut order = Vec::from_iter(0..count);
    order.sort_by(|&a, &b| compare(a, b));
    for to in 0..count {
        // An earlier swap may have moved the item that belongs here.
        while order[to] < to {
            order[to] = order[order[to]];
        }
    }
    order
}

#[test]
fn the_sort_agrees_with_stds() {
    let mut random = fastrand::Rng::with_seed(1);
    for count in 0..300 {
        let mut items = Vec::from_iter((0..count).map(|at| (random.u8(..20), at)));
        let mut expected = items.clone();
        expected.sort_by_key(|it| it.0);
        sort_by_key(&mut items, |it| it.0);
        assert_eq!(items, expected);
    }
}
