//! Real leaks are found, exactly, and change the exit status.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::hint::black_box;
use std::rc::Rc;
use std::sync::Mutex;

use crate::harness::Need::Scan;
use crate::harness::{Test, leak, leak_once, on_a_thread, run, run_with};

struct Parent {
    child: RefCell<Option<Rc<Child>>>,
}

struct Child {
    _parent: Rc<Parent>,
    _payload: Vec<u8>,
}

/// Leaks a cycle of two blocks that owns a third: 580 bytes.
#[inline(never)]
pub fn adopt() {
    let parent = Rc::new(Parent { child: RefCell::new(None) });
    let child = Rc::new(Child { _parent: parent.clone(), _payload: vec![7; 500] });
    *parent.child.borrow_mut() = Some(child);
    black_box(&parent);
}

/// Leaks 100 records of 24 bytes, each of which owns 8 more.
#[inline(never)]
pub fn lose_records() {
    let record = |cost: u64| Box::into_raw(Box::new((Box::<str>::from("R0_R1_R2"), cost)));
    black_box((0..100).map(record).collect::<BTreeSet<_>>());
}

pub const TESTS: &[Test] = &[
    test!(a_forgotten_buffer_is_reported_with_its_function, Scan),
    #[cfg(not(target_env = "musl"))]
    test!(a_leak_in_mains_own_frame, Scan),
    test!(process_exit_keeps_what_its_callers_hold, Scan),
    test!(a_failing_status_is_kept, Scan),
    test!(a_cycle_has_no_direct_leak, Scan),
    test!(what_a_leak_owns_is_indirect, Scan),
    test!(a_block_that_points_at_itself_is_direct, Scan),
    test!(the_allocators_bookkeeping_hides_no_size, Scan),
    test!(recycled_memory_hides_no_leak, Scan),
    test!(a_long_list_needs_no_recursion, Scan),
    test!(one_call_is_one_group_whichever_way_it_takes_through_the_tracker, Scan),
    test!(leaks_answers_at_any_time_and_again_at_exit, Scan),
    test!(the_exit_report_has_only_what_no_check_reported, Scan),
    test!(a_panicking_check_leaves_its_leaks_to_the_exit, Scan),
];

fn a_forgotten_buffer_is_reported_with_its_function() {
    run(leak_once).leaks(33, 1).says(r"^    #\d+ 0x[0-9a-f]+ in .*leak.* .*harness\.rs:\d+");
}

/// With musl, dead frames are roots.
#[cfg(not(target_env = "musl"))]
fn a_leak_in_mains_own_frame() {
    run(|| println!("{}", black_box(vec![7_u32; 10]).leak().len())).leaks(40, 1);
}

fn process_exit_keeps_what_its_callers_hold() {
    run(|| {
        let held = vec![String::from("still in use"); 3];
        leak_once();
        if black_box(true) {
            std::process::exit(0);
        }
        black_box(held);
    })
    .leaks(33, 1);
}

fn a_failing_status_is_kept() {
    run(|| {
        leak_once();
        std::process::exit(7);
    })
    .says("^SUMMARY")
    .exits(7);
    run(|| {
        leak_once();
        panic!("in main");
    })
    .says("^SUMMARY")
    .exits(101);
}

fn a_cycle_has_no_direct_leak() {
    run(|| on_a_thread(adopt)).leaks(580, 3).never_says("^Direct");
}

fn what_a_leak_owns_is_indirect() {
    run(|| on_a_thread(lose_records))
        .leaks(3200, 200)
        .says(r"^Direct leak of 2400 byte\(s\) in 100 ")
        .says(r"^Indirect leak of 800 byte\(s\) in 100 ");
}

fn a_block_that_points_at_itself_is_direct() {
    run(|| {
        on_a_thread(|| {
            let slot = Box::leak(Box::new(0_usize));
            *slot = std::ptr::from_ref(slot).expose_provenance();
            black_box(slot);
        });
    })
    .says("^Direct leak of 8 ");
}

fn the_allocators_bookkeeping_hides_no_size() {
    run(|| on_a_thread(|| (1..=136).rev().chain([24]).for_each(leak))).leaks(9340, 137);
    run(|| on_a_thread(|| [5000, 200_000, 40 << 20].into_iter().for_each(leak)))
        .leaks(205_000 + (40 << 20), 3);
}

fn recycled_memory_hides_no_leak() {
    static KEPT: Mutex<Vec<Vec<usize>>> = Mutex::new(Vec::new());
    run(|| {
        on_a_thread(|| {
            for count in [20; 100].into_iter().chain([3000]) {
                let mut pointers = Vec::new();
                (0..count).for_each(|_| pointers.push(Box::into_raw(Box::new([1_u8; 48]))));
                let capacity = black_box(pointers).capacity();
                KEPT.lock().unwrap().push(Vec::with_capacity(capacity));
            }
        });
    })
    .leaks(240_000, 5000);
}

fn a_long_list_needs_no_recursion() {
    struct Node(#[allow(dead_code)] Option<Box<Node>>);
    run_with("stacks=0", || {
        on_a_thread(|| {
            std::mem::forget(black_box(
                (0..200_000).fold(None, |next, _| Some(Box::new(Node(next)))),
            ))
        });
    })
    .leaks(1_600_000, 200_000)
    .says(r"^Direct leak of 8 byte\(s\) in 1 ");
}

/// One of these blocks is moved, and the other is resized where it lies.
fn one_call_is_one_group_whichever_way_it_takes_through_the_tracker() {
    run(|| {
        on_a_thread(|| {
            for size in black_box(&[10, 4999][..]) {
                let mut bytes = Vec::<u8>::with_capacity(*size);
                bytes.reserve_exact(5000);
                std::mem::forget(black_box(bytes));
            }
        });
    })
    .leaks(10_000, 2)
    .says(r"^Direct leak of 10000 byte\(s\) in 2 ");
}

fn leaks_answers_at_any_time_and_again_at_exit() {
    run(|| {
        assert!(leakhound::leaks().is_empty());
        on_a_thread(adopt);
        let reports = [(); 3].map(|()| leakhound::leaks());
        for report in &reports {
            assert_eq!((report.bytes(), report.blocks(), report.is_complete()), (580, 3, true));
        }
        // A report that is still alive must not own what it lists.
        black_box(&reports);
    })
    .leaks(580, 3);
}

fn the_exit_report_has_only_what_no_check_reported() {
    run(|| {
        leak_once();
        assert_eq!(leakhound::find_leaks(adopt).1.bytes(), 580);
    })
    .leaks(33, 1);
}

fn a_panicking_check_leaves_its_leaks_to_the_exit() {
    run(|| {
        let body = || {
            leak(33);
            std::panic::resume_unwind(Box::new(5_u8));
        };
        on_a_thread(move || {
            assert!(std::panic::catch_unwind(|| leakhound::check(body)).unwrap_err().is::<u8>())
        });
    })
    .leaks(33, 1);
}
