//! The time that the tracker's own functions take.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::{programs, seconds};

pub fn measure(name: &str, count: usize) -> f64 {
    match name {
        "sieve" => seconds(|| drop(leakhound::check(|| sieve(count << 10)))),
        "suite" => seconds(|| suite(count)),
        _ => beside_live_blocks(name, count),
    }
}

/// Allocates so many bytes in blocks of 16 bytes to 2 KiB, and keeps one block in 1,000.
fn sieve(mut bytes: usize) -> Vec<Vec<u8>> {
    let blocks = (0_usize..).map_while(|n| {
        let size = 16 + n * 7919 % 2033;
        bytes = bytes.checked_sub(size)?;
        Some((n, black_box(vec![1_u8; size])))
    });
    blocks.filter_map(|(n, block)| (n % 1000 == 0).then_some(block)).collect()
}

/// Runs checks on threads of their own, as a test harness does. Each leaves one block behind.
fn suite(checks: usize) {
    let test = || leakhound::check(|| (drop(programs::retain(1000)), black_box(Box::new(0))).1);
    black_box(Vec::from_iter((0..checks).map(|_| std::thread::spawn(test).join().unwrap())));
}

fn beside_live_blocks(name: &str, live_blocks: usize) -> f64 {
    let live = programs::retain(live_blocks);
    let figure = match name {
        "check" => {
            let check = || leakhound::check(|| drop(programs::retain(100)));
            seconds(|| (0..1000).for_each(|_| check())) / 1000.0
        }
        "flat" => seconds(|| leakhound::check_growth(|| drop(programs::retain(10)))),
        "grows" => {
            let (mut kept, check) = (Vec::new(), leakhound::GrowthCheck::new());
            let round = || kept.push(programs::retain(10));
            seconds(|| assert!(check.run(round).to_string().contains("keeps growing, after")))
        }
        "scan" => seconds(|| assert!(leakhound::leaks().is_empty())),
        "retainers" => {
            seconds(|| assert!(leakhound::retainers().retainers()[0].blocks() > live_blocks))
        }
        "retainers_pause" => longest_pause(|| drop(leakhound::retainers())),
        "census_pause" => longest_pause(|| std::thread::sleep(Duration::from_secs(3))),
        "live_pause" => longest_pause(|| drop(leakhound::live())),
        other => panic!("no workload is named {other}"),
    };
    black_box(live);
    figure
}

/// The longest that another thread waits for one allocation during `work`.
fn longest_pause(work: impl FnOnce()) -> f64 {
    let (is_done, has_started) = (AtomicBool::new(false), Barrier::new(2));
    let allocate = || seconds(|| drop(black_box(Box::new(0))));
    std::thread::scope(|scope| {
        let other = scope.spawn(|| {
            has_started.wait();
            let go_on = || (!is_done.load(Ordering::Relaxed)).then(allocate);
            std::iter::from_fn(go_on).fold(0.0, f64::max)
        });
        has_started.wait();
        work();
        is_done.store(true, Ordering::Relaxed);
        other.join().unwrap()
    })
}
