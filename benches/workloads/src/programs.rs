//! Programs that allocate heavily, each in its own way.

use std::hint::black_box;
use std::sync::{OnceLock, mpsc};
use std::thread;

/// Runs `work` below ten more frames, as allocations in real programs are.
fn nested<T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn descend<T>(depth: u32, work: impl FnOnce() -> T) -> T {
        if depth == 0 { work() } else { black_box(descend(depth - 1, work)) }
    }
    descend(black_box(10), work)
}

pub fn next_random(state: &mut u64) -> usize {
    *state ^= *state << 13;
    *state ^= *state >> 7;
    *state ^= *state << 17;
    (*state >> 16) as usize
}

/// Replaces random members of a small set of blocks: the allocator's fast path alone.
pub fn churn(threads: usize, steps: usize) {
    let work = || {
        let mut live = vec![Vec::<u8>::new(); 1024];
        let mut state = 0x9E37_79B9_7F4A_7C15;
        for _ in 0..steps {
            let random = next_random(&mut state);
            live[random % 1024] = black_box(Vec::with_capacity(16 + (random >> 16) % 240));
        }
    };
    thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(|| nested(work)))));
}

/// One thread allocates and another frees.
pub fn handoff(batches: usize) {
    let (sender, receiver) = mpsc::sync_channel::<Vec<Box<[usize; 6]>>>(16);
    let consumer = thread::spawn(move || receiver.into_iter().for_each(drop));
    nested(move || {
        (0..batches)
            .for_each(|_| sender.send((0..1000).map(|n| Box::new([n; 6])).collect()).unwrap())
    });
    consumer.join().unwrap();
}

type Blocks = Vec<Box<[usize; 4]>>;

pub fn retain(blocks: usize) -> Blocks {
    nested(|| (0..blocks).map(|n| Box::new([n; 4])).collect())
}

pub fn keep(blocks: usize) {
    static KEPT: OnceLock<Blocks> = OnceLock::new();
    black_box(&KEPT).get_or_init(|| retain(blocks));
}

/// Blocks of 8 to 64 bytes, which one `Vec` owns.
pub fn keep_mixed(blocks: usize) {
    static KEPT: OnceLock<Vec<Box<[u8]>>> = OnceLock::new();
    black_box(&KEPT).get_or_init(|| (0..blocks).map(|n| vec![1; 8 + n % 8 * 8].into()).collect());
}

pub fn leak(blocks: usize) {
    thread::spawn(move || std::mem::forget(retain(blocks))).join().unwrap();
}

pub fn untouched(bytes: usize) {
    static KEPT: OnceLock<Vec<u8>> = OnceLock::new();
    drop(black_box(Vec::<u8>::with_capacity(bytes)));
    black_box(&KEPT).get_or_init(|| Vec::with_capacity(bytes));
}

pub fn json(rounds: usize) {
    let row = |id| {
        serde_json::json!({
            "id": id, "name": format!("user {id}"), "tags": ["a", "bb", "ccc"],
            "address": {"city": "Lyon", "lines": [format!("{id} Main St"), "floor 2"]},
        })
    };
    let text = serde_json::Value::from_iter((0..2000).map(row)).to_string();
    (0..rounds)
        .for_each(|_| drop(black_box(serde_json::from_str::<serde_json::Value>(&text).unwrap())));
}

/// Parses Rust source: deep and varied stacks.
pub fn syn(rounds: usize) {
    (0..rounds)
        .for_each(|_| drop(black_box(syn::parse_file(include_str!("programs.rs")).unwrap())));
}

pub fn regex(rounds: usize) {
    for round in 0..rounds {
        let pattern = format!(r"(?i)(GET|POST|PUT) /v{round}/([a-z]+)/[0-9]{{1,9}}(\?[a-z=&]*)?");
        black_box(regex::Regex::new(&pattern).unwrap().is_match("GET /v1/users/42"));
    }
}

/// Builds binary trees by recursion, so that each node of a tree has a stack of its own.
pub fn trees(rounds: usize) {
    struct Tree(#[allow(dead_code)] Option<Box<(Tree, Tree)>>);

    fn grow(depth: u32) -> Tree {
        Tree(depth.checked_sub(1).map(|depth| Box::new((grow(depth), grow(depth)))))
    }
    (0..rounds).for_each(|_| drop(black_box(nested(|| grow(black_box(12))))));
}

/// Grows strings by appending, to sizes from bytes to a quarter of a megabyte.
pub fn buffers(rounds: usize) {
    let mut state = 0x9E37_79B9_7F4A_7C15;
    for _ in 0..rounds {
        let mut text = String::new();
        let pieces = 1 << (next_random(&mut state) % 14);
        (0..pieces).for_each(|_| text.push_str(black_box("thirty-two bytes of text, or so.")));
        black_box(text);
    }
}

pub fn grow_bytewise(bytes: usize) {
    let mut buffer = Vec::new();
    for _ in 0..bytes {
        buffer.reserve_exact(1);
        black_box(&mut buffer).push(1_u8);
    }
}
