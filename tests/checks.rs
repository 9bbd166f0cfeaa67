//! Checks under the real test harness, where they run in parallel.
#![cfg(all(not(leakhound_portable), any(target_os = "linux", windows)))]

use std::cell::RefCell;
use std::hint::black_box;
use std::sync::{Mutex, OnceLock, mpsc};
use std::thread;

use leakhound::{Kind, Tracker, check, find_leaks};

#[global_allocator]
static ALLOC: Tracker = Tracker::new();

#[inline(never)]
fn leak(bytes: usize) {
    std::mem::forget(black_box(vec![1_u8; bytes]));
}

#[track_caller]
fn leaked_by<T>(body: impl FnOnce() -> T) -> usize {
    let (_value, report) = find_leaks(body);
    assert!(report.is_complete());
    report.bytes()
}

#[test]
#[should_panic(expected = "SUMMARY: LeakSanitizer: 70 byte(s) leaked in 1 allocation(s).")]
fn a_leak_fails_the_check() {
    check(|| leak(70));
}

#[test]
fn a_report_is_data() {
    let (value, report) = find_leaks(|| {
        std::mem::forget(black_box(Box::new(vec![1_u8; 100])));
        5
    });
    assert_eq!((value, report.bytes(), report.blocks(), report.is_empty()), (5, 124, 2, false));
    let groups: Vec<_> =
        report.groups().iter().map(|group| (group.kind(), group.bytes(), group.blocks())).collect();
    assert_eq!(groups, [(Kind::Direct, 24, 1), (Kind::Indirect, 100, 1)]);
    let is_here =
        |frame: &leakhound::Frame| frame.file().is_some_and(|file| file.ends_with("checks.rs"));
    assert!(report.groups()[0].frames().iter().any(is_here), "{report}");
}

#[test]
fn what_the_closure_returns_or_stores_outside_is_owned() {
    let mut outside = Vec::new();
    assert_eq!(leaked_by(|| outside.push(String::from("kept"))), 0);
    assert_eq!(leaked_by(|| vec![Box::new(1), Box::new(2)]), 0);
    assert_eq!(leaked_by(|| Box::new(1)), 0);
    black_box(outside);
}

#[test]
fn output_statics_and_thread_locals_are_no_leaks() {
    static CACHE: OnceLock<Vec<String>> = OnceLock::new();
    thread_local!(static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
    check(|| {
        println!("captured {:?}", thread::current().name());
        black_box(CACHE.get_or_init(|| vec![String::from("cached")]));
        SCRATCH.with_borrow_mut(|scratch| scratch.resize(256, 0));
    });
}

#[test]
fn a_caught_panic_and_its_backtrace_are_no_leaks() {
    check(|| {
        assert!(std::panic::catch_unwind(|| panic!("caught {}", black_box(1))).is_err());
        black_box(std::backtrace::Backtrace::force_capture().to_string());
    });
}

#[test]
fn a_block_that_another_thread_holds_or_frees_is_no_leak() {
    let (sender, receiver) = mpsc::sync_channel::<Box<[u8]>>(0);
    let holder =
        thread::spawn(move || receiver.iter().fold(None, |_, newest| black_box(Some(newest))));
    for size in 1..20 {
        check(|| sender.send(vec![0; size].into()).unwrap());
    }
    drop(sender);
    assert_eq!(holder.join().unwrap().unwrap().len(), 19);
}

#[test]
fn each_of_many_racing_checks_sees_only_its_own_leak() {
    thread::scope(|scope| {
        for id in 0..8 {
            scope.spawn(move || {
                for round in 0..4 {
                    let bytes = if (id + round) % 2 == 0 { 0 } else { 40 + id };
                    assert_eq!(leaked_by(|| leak(bytes)), bytes);
                }
            });
        }
    });
}

#[test]
fn nested_checks_report_each_leak_once() {
    static OWNER: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    let outer = leaked_by(|| {
        leak(10);
        assert_eq!(leaked_by(|| leak(20)), 20);
        check(|| OWNER.lock().unwrap().reserve_exact(40));
        std::mem::forget(black_box(std::mem::take(&mut *OWNER.lock().unwrap())));
    });
    assert_eq!(outer, 50);
}

/// This rests on the order in which std starts a thread, which it does not promise.
#[test]
fn a_leak_on_a_thread_that_has_ended_is_blamed_on_this_very_test() {
    let ((), report) = find_leaks(|| {
        thread::spawn(|| leak(10)).join().unwrap();
        thread::Builder::new().name("named".into()).spawn(|| leak(20)).unwrap().join().unwrap();
        thread::scope(|scope| drop(scope.spawn(|| leak(40))));
    });
    assert_eq!(report.bytes(), 70);
    assert!(
        report.causes().iter().all(|cause| cause.thread() == thread::current().name()),
        "{report}"
    );
}

#[test]
fn a_thread_that_outlives_the_check_is_not_its_concern() {
    let (finish, checked) = mpsc::channel();
    let (pool, report) = find_leaks(|| {
        let (done, wait) = mpsc::channel();
        let pool = thread::spawn(move || {
            let hidden = Box::into_raw(Box::new(1_u64)).map_addr(|address| !address);
            done.send(()).unwrap();
            checked.recv().unwrap();
            // SAFETY: this is the pointer from above.
            drop(unsafe { Box::from_raw(black_box(hidden).map_addr(|address| !address)) });
        });
        wait.recv().unwrap();
        pool
    });
    assert!(report.is_empty() && report.is_complete(), "{report}");
    finish.send(()).unwrap();
    pool.join().unwrap();
}

#[test]
fn counts_are_exact_while_another_thread_allocates() {
    let busy = std::thread::spawn(|| (0..20_000).for_each(|n| drop(black_box(Box::new(n)))));
    let older = black_box(vec![0_u8; 500]);
    let (inner, outer) = leakhound::count_allocations(|| {
        drop(black_box(vec![0_u8; 200_000]));
        drop(older);
        leakhound::count_allocations(|| drop(black_box([vec![0_u8; 10], vec![0_u8; 20]]))).1
    });
    let figures = |it: leakhound::Counts| (it.allocations(), it.bytes(), it.peak_bytes());
    assert_eq!([inner, outer].map(figures), [(2, 30, 30), (3, 200_030, 200_000)]);
    assert!(leakhound::is_active());
    busy.join().unwrap();
}
