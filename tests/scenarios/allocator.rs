//! The tracker is a correct allocator, and its table follows the heap.

use std::alloc::{Layout, alloc, alloc_zeroed, dealloc, realloc};
use std::hint::black_box;

use crate::harness::{Test, on_a_thread, run_with};

const QUIET: &str = "leak_check_at_exit=0";

fn live() -> (usize, usize) {
    let report = leakhound::live();
    assert!(report.is_complete());
    (report.bytes(), report.blocks())
}

fn every_call_at_every_alignment() {
    let (bytes, blocks) = live();
    for (align, zeroed) in (0..=21).flat_map(|bits| [(1 << bits, false), (1 << bits, true)]) {
        let mut layout = Layout::from_size_align(13, align).unwrap();
        // SAFETY: each call is given the block's current layout, and stays within it.
        unsafe {
            let mut block = black_box(if zeroed { alloc_zeroed(layout) } else { alloc(layout) });
            assert!(!zeroed || std::slice::from_raw_parts(block, 13) == [0; 13]);
            for size in [13, 14, 1025, 1030, 70_000, 70_001, 3 << 20, 2000, 1999, 5] {
                block.write_bytes(size as u8, layout.size());
                block = realloc(block, layout, size);
                assert_eq!(block.addr() % align, 0);
                let kept = std::slice::from_raw_parts(block, size.min(layout.size()));
                assert!(kept == vec![size as u8; kept.len()]);
                layout = Layout::from_size_align(size, align).unwrap();
            }
            assert_eq!(live(), (bytes + 5, blocks + 1));
            dealloc(block, layout);
        }
    }
    assert_eq!(live(), (bytes, blocks));
}

pub const TESTS: &[Test] = &[
    test!(all_four_calls_work_at_every_alignment),
    test!(a_failed_allocation_changes_nothing),
    test!(new_memory_is_filled_under_the_crt_format),
    test!(blocks_keep_their_numbers_while_thousands_of_checks_come_and_go),
];

fn all_four_calls_work_at_every_alignment() {
    run_with(QUIET, every_call_at_every_alignment).runs_clean();
    run_with(QUIET, || drop(leakhound::find_leaks(every_call_at_every_alignment))).exits(0);
}

fn a_failed_allocation_changes_nothing() {
    run_with(QUIET, || {
        let (small, large) = (black_box(vec![1_u8; 10]), black_box(vec![2_u8; 2 << 20]));
        let before = live();
        for mut vector in [Vec::new(), small, large] {
            let (length, first) = (vector.len(), vector.first().copied());
            for too_much in [1 << 60, isize::MAX as usize - length] {
                assert!(black_box(&mut vector).try_reserve_exact(too_much).is_err());
            }
            assert_eq!((vector.first().copied(), live()), (first, before));
            std::mem::forget(vector);
        }
    })
    .runs_clean();
}

fn new_memory_is_filled_under_the_crt_format() {
    fn show_new_bytes() {
        let mut buffer = black_box(vec![0_u8; 3]);
        for capacity in [4, 5000, 5001] {
            buffer.reserve_exact(capacity - 3);
            // SAFETY: the byte is within the capacity, and the tracker has written it.
            print!("{:02X} ", unsafe {
                black_box(buffer.as_ptr()).add(capacity - 1).read_volatile()
            });
        }
        print!("{buffer:?}");
    }
    for options in ["format=crt", "fill=1"] {
        assert_eq!(run_with(options, show_new_bytes).stdout, "CD CD CD [0, 0, 0]");
    }
    assert!(run_with("format=crt fill=0", show_new_bytes).stdout.starts_with("00 "));
}

fn blocks_keep_their_numbers_while_thousands_of_checks_come_and_go() {
    run_with("format=crt leak_check_at_exit=0", || {
        let kept = black_box(vec![1_u8; 777]);
        let line = || {
            leakhound::live()
                .to_string()
                .lines()
                .find(|line| line.contains(" 777 bytes"))
                .map(String::from)
        };
        let before = line().unwrap();
        on_a_thread(|| (0..20_000).for_each(|n| leakhound::check(|| drop(black_box(Box::new(n))))));
        assert_eq!(line(), Some(before));
        drop(kept);
    })
    .runs_clean();
}
