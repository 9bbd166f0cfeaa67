//! Retainers name the root and the field that hold memory.
#![cfg(all(not(leakhound_portable), any(target_os = "linux", all(windows, target_env = "gnu"))))]

use std::cell::RefCell;
use std::collections::HashMap;
use std::hint::black_box;
use std::sync::{LazyLock, Mutex};

use leakhound::Format;
use serde_json::Value;

#[global_allocator]
static ALLOC: leakhound::Tracker = leakhound::Tracker::new();

#[derive(Default)]
struct State {
    seen: HashMap<u32, Vec<u8>>,
    recent: Vec<Vec<u8>>,
}

/// A report has the holders of the whole process.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
static STATE: LazyLock<Mutex<Box<State>>> = LazyLock::new(Mutex::default);
thread_local!(static SCRATCH: RefCell<String> = const { RefCell::new(String::new()) });

#[inline(never)]
fn hold_on_the_stack() -> leakhound::Report {
    let local = black_box(vec![0_u16; 100_000]);
    let report = leakhound::retainers();
    black_box(&local);
    report
}

#[test]
fn each_holder_has_its_bytes_its_root_and_its_fields() {
    let _alone = ONE_AT_A_TIME.lock();
    let frame = || vec![1; 10_000];
    STATE.lock().unwrap().seen.extend((0..100).map(|key| (key, frame())));
    STATE.lock().unwrap().recent.extend((0..50).map(|_| frame()));
    SCRATCH.with_borrow_mut(|text| text.reserve_exact(300_000));
    let report = hold_on_the_stack();

    let top = &report.retainers()[..4];
    let sizes = Vec::from_iter(top.iter().map(|it| (it.bytes() / 100_000, it.blocks())));
    assert_eq!(sizes, [(10, 101), (5, 51), (3, 1), (2, 1)], "{report}");
    let fields =
        |at: usize| String::from_iter(top[at].path().iter().filter_map(|edge| edge.field()));
    assert_eq!([0, 1].map(fields), [".seen", ".recent"], "{report}");
    assert_eq!(top[0].root(), "the static retainers::STATE");
    assert_eq!(top[0].path()[0].target().type_name(), Some("Box<State>"));
    if cfg!(target_os = "linux") {
        assert!(
            top[2].root().starts_with("the thread-local retainers::SCRATCH of thread each_holder"),
            "{report}"
        );
        assert!(top[3].root().contains(", in retainers::hold_on_the_stack at "), "{report}");
    }

    if cfg!(all(target_os = "linux", target_arch = "x86_64", debug_assertions)) {
        assert_eq!(fields(3), "local", "{report}");
    }

    let written = |format| {
        let mut bytes = Vec::new();
        report.write(format, &mut bytes).unwrap();
        serde_json::from_slice::<Value>(&bytes).unwrap()
    };
    assert_eq!(written(Format::Json)["retainers"][0]["path"][1]["field"], ".seen");
    let snapshot = written(Format::HeapSnapshot);
    let sizes =
        snapshot["nodes"].as_array().unwrap().chunks(7).map(|node| node[3].as_u64().unwrap());
    assert_eq!(sizes.sum::<u64>(), report.bytes() as u64);
    assert!(snapshot["strings"].as_array().unwrap().contains(&"HashMap<u32, Vec<u8>>".into()));
    assert!(leakhound::live().write(Format::HeapSnapshot, Vec::new()).is_err());
}

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64", debug_assertions))]
fn a_value_that_was_moved_into_a_closure_or_a_call_keeps_its_fields() {
    use std::sync::{Arc, Barrier};

    fn serve(mut argument: State, barrier: &Barrier) {
        argument.recent.reserve_exact(75_000 / size_of::<Vec<u8>>());
        barrier.wait();
        barrier.wait();
    }
    let _alone = ONE_AT_A_TIME.lock();
    let barrier = Arc::new(Barrier::new(2));
    let (mut first, mut second, shared) = (State::default(), State::default(), barrier.clone());
    let server = std::thread::spawn(move || {
        black_box(&mut first).recent.reserve_exact(95_000 / size_of::<Vec<u8>>());
        black_box(&mut second).recent.reserve_exact(85_000 / size_of::<Vec<u8>>());
        serve(State::default(), &shared);
    });
    barrier.wait();
    let report = leakhound::retainers();
    barrier.wait();
    server.join().unwrap();

    for (size, field) in [(9, "first.recent"), (8, "second.recent"), (7, "argument.recent")] {
        let holder = report.retainers().iter().find(|it| it.bytes() / 10_000 == size);
        let holder = holder.unwrap_or_else(|| panic!("{report}"));
        assert_eq!(holder.path()[0].field(), Some(field), "{report}");
        assert!(holder.root().contains(", in retainers::a_value_that_was_moved"), "{report}");
    }
}
