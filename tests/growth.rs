//! Growth checks that run beside each other: those named `grows` are on faults, and the rest on bounded use.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hint::black_box;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

use leakhound::{GrowthCheck, GrowthReport, Options, Tracker, check_growth};

#[global_allocator]
static ALLOC: Tracker = Tracker::new().with_options(Options::new().leak_check_at_exit(false));

/// `round` is given its number.
fn check(mut round: impl FnMut(u64)) -> GrowthReport {
    let mut numbers = 0..;
    GrowthCheck::new().run(|| round(numbers.next().unwrap()))
}

#[track_caller]
fn assert_grows(report: &GrowthReport, bytes_per_round: std::ops::Range<f64>) {
    assert!(bytes_per_round.contains(&report.bytes_per_round()), "{report}");
    let message = report.to_string();
    assert!(message.contains("growth.rs:") && message.lines().count() <= 30, "{message}");
}

fn entry(bytes: usize) -> Vec<u8> {
    black_box(vec![1; bytes])
}

/// Runs each round's work on a thread that began before the rounds.
fn check_on_a_worker(work: impl FnMut() + Send + 'static) -> GrowthReport {
    let ((ask, asked), (answer, answered)) = (mpsc::channel::<()>(), mpsc::channel());
    let mut work = work;
    thread::spawn(move || asked.iter().for_each(|()| (work(), answer.send(()).unwrap()).1));
    check(|_| ask.send(()).map(|()| answered.recv().unwrap()).unwrap())
}

#[test]
fn grows_in_a_map() {
    let mut map = BTreeMap::new();
    assert_grows(&check(|number| _ = map.insert(number, entry(1000))), 1000.0..1100.0);
}

#[test]
fn grows_in_a_vec_that_doubles() {
    let mut list = Vec::new();
    assert_grows(&check(|number| list.push(number)), 4.0..33.0);
}

#[test]
fn grows_by_one_entry_in_twenty_rounds() {
    let mut list = std::collections::LinkedList::new();
    assert_grows(&check(|number| list.extend((number % 20 == 0).then_some(number))), 0.5..1.5);
}

#[test]
fn grows_under_a_sawtooth() {
    let (mut batch, mut kept) = (Vec::new(), std::collections::LinkedList::new());
    let report = check(|number| {
        batch.push(entry(500));
        if number % 50 == 0 {
            batch.clear();
            kept.push_back(entry(1000));
        }
    });
    assert_grows(&report, 10.0..40.0);
}

#[test]
fn grows_by_what_is_lost() {
    assert_grows(&check(|_| std::mem::forget(entry(64))), 60.0..68.0);
}

#[test]
fn grows_on_a_worker() {
    let mut kept = Vec::new();
    assert_grows(&check_on_a_worker(move || kept.push(entry(1000))), 1000.0..1100.0);
}

#[test]
fn grows_by_dead_weak_pointers() {
    let mut listeners = Vec::new();
    assert_grows(
        &check(|_| listeners.push(Arc::downgrade(&Arc::new([0_u8; 984])))),
        1000.0..1100.0,
    );
}

#[test]
#[should_panic = "leakhound: this keeps growing"]
fn grows_and_panics() {
    let mut log = String::new();
    check_growth(|| log += "one more line");
}

#[test]
fn grows_by_threads() {
    let mut senders = Vec::new();
    let report = GrowthCheck::new().most_rounds(64).run(|| {
        let (sender, receiver) = mpsc::channel::<()>();
        let started = Arc::new(std::sync::Barrier::new(2));
        let theirs = started.clone();
        thread::spawn(move || (entry(1), theirs.wait(), receiver.recv()));
        started.wait();
        senders.push(sender);
    });
    assert!((0.9..1.1).contains(&report.threads_per_round()), "{report}");
}

#[test]
#[cfg(all(target_os = "linux", not(leakhound_portable)))]
fn grows_by_descriptors() {
    let mut files = Vec::with_capacity(10_000);
    let report = GrowthCheck::new()
        .most_rounds(128)
        .run(|| files.push(std::fs::File::open("/dev/zero").unwrap()));
    assert!((0.9..1.1).contains(&report.descriptors_per_round()), "{report}");
    assert!(report.to_string().contains("/dev/zero"), "{report}");
}

#[test]
fn a_round_frees_all() {
    let report = check(|_| drop(entry(1000)));
    report.assert_flat();
    assert!(report.incomplete_reason().is_none(), "{report}");
}

#[test]
fn a_cache_fills() {
    let mut cache = HashMap::new();
    check(|number| _ = cache.insert(number % 1000, entry(100))).assert_flat();
}

#[test]
fn a_ring_turns() {
    let mut ring = VecDeque::new();
    check(|number| {
        ring.push_back(entry(10 + number as usize % 77));
        ring.drain(..ring.len().saturating_sub(300));
    })
    .assert_flat();
}

#[test]
fn a_batch_is_flushed() {
    let mut batch = Vec::new();
    check(|number| if number % 700 == 699 { batch = Vec::new() } else { batch.push(entry(100)) })
        .assert_flat();
}

#[test]
fn a_static_starts_late() {
    static LATE: OnceLock<Vec<u8>> = OnceLock::new();
    check(|number| _ = (number > 100).then(|| LATE.get_or_init(|| entry(1 << 20)))).assert_flat();
}

#[test]
fn a_table_churns() {
    let mut table = HashMap::new();
    check(|number| _ = (table.insert(number, entry(40)), table.remove(&number.wrapping_sub(200))))
        .assert_flat();
}

#[test]
fn a_worker_frees_what_it_makes() {
    check_on_a_worker(|| drop(entry(1000))).assert_flat();
}

#[test]
fn what_a_test_prints_is_not_growth() {
    check(|_| print!(".")).assert_flat();
}

#[test]
fn a_large_cache_needs_a_warm_up_and_a_log_an_allowance() {
    let (mut cache, mut log) = (Vec::new(), std::collections::LinkedList::new());
    GrowthCheck::new()
        .warm_up(30_000)
        .run(|| cache.extend((cache.len() < 30_000).then(|| entry(8))))
        .assert_flat();
    GrowthCheck::new().allow_bytes_per_round(30).run(|| log.push_back(1_u64)).assert_flat();
}

#[test]
fn what_is_ignored_may_grow() {
    check(|_| leakhound::ignore(Box::leak(Box::new([0_u8; 100])))).assert_flat();
}

#[test]
#[should_panic = "could not check for growth"]
fn a_loop_that_is_left_early_has_no_verdict() {
    let mut check = GrowthCheck::new();
    check.next_round();
    check.finish().assert_flat();
}
