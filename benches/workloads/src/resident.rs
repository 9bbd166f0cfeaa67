//! The memory that a process keeps.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;

use crate::programs::next_random;

fn bytes() -> f64 {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<f64>().unwrap() * 4096.0
}

/// From 8 bytes to `2^bits`, with each doubling as likely as the next.
fn block(state: &mut u64, bits: usize) -> Vec<u8> {
    let least = 8 << (next_random(state) % (bits - 3));
    black_box(vec![1; least + next_random(state) % least])
}

pub fn after_freeing(mut total: usize) -> f64 {
    let mut state = 0x9E37_79B9_7F4A_7C15;
    let blocks = std::iter::repeat_with(|| block(&mut state, 17));
    let mut blocks = Vec::from_iter(
        blocks.take_while(|it| total.checked_sub(it.len()).map(|left| total = left).is_some()),
    );
    while !blocks.is_empty() {
        blocks.swap_remove(next_random(&mut state) % blocks.len());
    }
    drop(blocks);
    bytes()
}

/// Each thread has made and freed many blocks, and keeps a few.
pub fn with_threads(threads: usize) -> f64 {
    let all = Barrier::new(threads + 1);
    let work = |mut state| {
        let mut kept = vec![Vec::new(); 16];
        (0..2000).for_each(|step| kept[step % 16] = block(&mut state, 13));
        all.wait();
        all.wait();
    };
    thread::scope(|scope| {
        (1..=threads as u64).for_each(|seed| drop(scope.spawn(move || work(seed << 20))));
        (all.wait(), bytes(), all.wait()).1
    })
}
