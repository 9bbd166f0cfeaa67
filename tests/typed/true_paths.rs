//! No path takes a stale word, in random graphs that are full of them.
#![cfg(all(target_os = "linux", not(leakhound_portable)))]

use std::collections::{BTreeMap, VecDeque};
use std::hint::black_box;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Mutex;

use fastrand::Rng;

#[global_allocator]
static ALLOC: leakhound::Tracker = leakhound::Tracker::new();

/// Only fields whose names start with `own` own anything.
#[derive(Default)]
#[allow(dead_code, reason = "the scan reads them")]
struct Node {
    own_child: Option<Box<Node>>,
    #[allow(clippy::vec_box, reason = "each node has to be a block")]
    own_list: Vec<Box<Node>>,
    own_payload: Vec<u8>,
    decoys: Decoys,
}

#[derive(Default)]
#[allow(dead_code, reason = "the scan reads them")]
struct Decoys {
    spare: Vec<*const Node>,
    ring: VecDeque<*const Node>,
    tree: BTreeMap<u8, *const Node>,
    padded: Option<Box<ManuallyDrop<Padded>>>,
    variant: Option<Box<Variant>>,
}

// SAFETY: their pointers are never followed.
unsafe impl Send for Decoys {}

#[repr(C)]
struct Padded(u32, u64);

#[repr(C, u8)]
#[allow(dead_code, reason = "only the tag changes")]
enum Variant {
    Empty,
    Full(*const Node),
}

impl Decoys {
    /// Leaves the address in a place that owns nothing.
    fn plant(&mut self, random: &mut Rng, node: *const Node) {
        match random.u8(..5) {
            0 => _ = (self.spare.push(node), black_box(&mut self.spare).pop()),
            1 => _ = (self.ring.push_back(node), black_box(&mut self.ring).pop_front()),
            2 => {
                _ = (
                    self.tree.insert(0, std::ptr::null()),
                    self.tree.insert(1, node),
                    black_box(&mut self.tree).remove(&1),
                )
            }
            // SAFETY: the word is a number and its padding.
            3 => unsafe {
                let padded = self.padded.insert(Box::new(ManuallyDrop::new(Padded(0, 0))));
                (&raw mut **padded).cast::<*const Node>().write_volatile(node);
            },
            // SAFETY: the first byte is the tag.
            _ => unsafe {
                (&raw mut **self.variant.insert(Box::new(Variant::Full(node))))
                    .cast::<u8>()
                    .write_volatile(0)
            },
        }
    }
}

static OWNER: Mutex<Option<Box<Node>>> = Mutex::new(None);
/// Every node is nearer to this than to its owner.
static DECOYS: Mutex<Vec<Decoys>> = Mutex::new(Vec::new());

fn grow(random: &mut Rng, depth: u32, all: &mut Vec<*const Node>) -> Box<Node> {
    let mut node =
        Box::new(Node { own_payload: vec![1; random.usize(1000..50_000)], ..Node::default() });
    if depth != 0 {
        node.own_child = random.bool().then(|| grow(random, depth - 1, all));
        node.own_list = (0..random.usize(1..3)).map(|_| grow(random, depth - 1, all)).collect();
    }
    for _ in 0..all.len().min(3) {
        let other = all[random.usize(..all.len())];
        node.decoys.plant(random, other);
    }
    all.push(&raw const *node);
    node
}

/// The frames that come next take these words over, in slots that they do not use.
#[inline(never)]
fn leave_in_a_dead_frame(all: &[*const Node]) {
    black_box(std::array::from_fn::<_, 256, _>(|at| all[at % all.len()]));
}

#[inline(never)]
fn look() -> leakhound::Report {
    black_box(&MaybeUninit::<[usize; 256]>::uninit());
    black_box(leakhound::retainers())
}

#[test]
fn no_path_takes_a_stale_word() {
    for seed in 0..8 {
        let (mut random, mut all) = (Rng::with_seed(seed), Vec::new());
        *black_box(&OWNER).lock().unwrap() = Some(grow(&mut random, 3, &mut all));
        let decoy = |&node| {
            let mut decoys = Decoys::default();
            decoys.plant(&mut random, node);
            decoys
        };
        *black_box(&DECOYS).lock().unwrap() = all.iter().map(decoy).collect();
        leave_in_a_dead_frame(&all);
        drop(all);
        let report = look();
        let is_nodes = |name: Option<&str>| name.is_some_and(|name| name.starts_with("Box<Node"));
        let ways = report
            .retainers()
            .iter()
            .filter(|it| it.path().iter().any(|edge| is_nodes(edge.target().type_name())));
        let ways = Vec::from_iter(ways);
        assert!(!ways.is_empty(), "{report}");
        for way in ways {
            let last_node =
                way.path().iter().rposition(|edge| is_nodes(edge.target().type_name())).unwrap();
            let fields =
                String::from_iter(way.path()[..=last_node].iter().filter_map(|edge| edge.field()));
            assert!(
                way.root().ends_with("OWNER") && !fields.contains("decoys"),
                "seed {seed}: {way}"
            );
        }
    }
}
