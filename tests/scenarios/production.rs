//! The production mode, `record_all=0`.

use std::hint::black_box;

use leakhound::Checkpoint;

use crate::harness::{Test, leak_once, run_with};

pub const TESTS: &[Test] = &[
    test!(estimates_follow_reallocs_and_frees_on_other_threads),
    test!(a_verdict_is_incomplete_and_never_clean),
    test!(what_needs_every_block_is_refused),
];

/// About 6,400 samples leave a standard error of 1.3%.
fn estimates_follow_reallocs_and_frees_on_other_threads() {
    run_with("record_all=0 sample_bytes=16384 leak_check_at_exit=0", || {
        const BYTES: usize = 100 << 20;
        let before = Checkpoint::now();
        let grown = |size: usize| {
            let mut block = black_box(Vec::<u8>::with_capacity(size / 4));
            block.reserve_exact(size);
            black_box(block)
        };
        let make = || Vec::from_iter((0..BYTES / 4096).map(|_| grown(4096)));
        let (kept, freed) = (make(), make());
        std::thread::spawn(|| drop(freed)).join().unwrap();
        let statistics = Checkpoint::now().statistics() - before.statistics();
        let report = before.allocated_since();
        for estimate in [report.bytes(), report.blocks() * 4096, statistics.live_bytes() as usize] {
            assert!(estimate.abs_diff(BYTES) < BYTES / 10, "{estimate}");
        }
        assert!(report.to_string().contains("these are estimates"));
        drop(kept);
        assert!(before.allocated_since().bytes() < BYTES / 100);
    })
    .runs_clean();
}

fn a_verdict_is_incomplete_and_never_clean() {
    run_with("record_all=0", leak_once).says("incomplete: .*record_all=0").exits(0);
    run_with("record_all=0", || {
        assert!(leakhound::is_active() && !leakhound::find_leaks(|| {}).1.is_complete());
        assert!(leakhound::leaks().incomplete_reason().unwrap().contains("record_all=0"));
    })
    .exits(0);
}

fn what_needs_every_block_is_refused() {
    run_with("record_all=0 debug_heap=1", || {}).says("'record_all'.*debug_heap").exits(23);
}
