//! What a project that already leaks needs: exact rules, a baseline, and results to keep.

use std::path::Path;

use crate::harness::Need::{Native, Scan};
use crate::harness::{Program, Test, leak, leak_once, on_a_thread, run, run_with};
use crate::leaks::adopt;
use crate::support::Run;

pub const TESTS: &[Test] = &[
    test!(a_printed_rule_hides_its_own_site_and_not_its_callees, Scan),
    test!(a_baseline_passes_what_it_knows_and_reports_only_the_rest, Scan),
    test!(many_processes_write_one_baseline, Scan),
    test!(a_broken_baseline_never_passes_and_is_never_overwritten),
    test!(each_failed_check_leaves_a_whole_document, Scan),
    test!(ignoring_a_local_says_so_once, Scan),
    test!(an_interrupt_gets_a_report_unless_the_program_handles_it, Scan, Native),
];

fn a_printed_rule_hides_its_own_site_and_not_its_callees() {
    fn start() {
        std::mem::forget(std::hint::black_box(vec![0_u8; 64]));
        std::env::var_os("MORE").inspect(|_| leak(33));
    }
    let program = || on_a_thread(std::hint::black_box::<fn()>(start));
    let rule = run(program).first("suppress: (leak:@.*::start)$");
    let options = format!("suppression_rules='{rule}\nleak:@nothing' report_unused=1");
    let unused = run_with(&options, program).exits(0).all("unused rule: (.*)");
    assert_eq!(unused, ["leak:@nothing"]);
    Program::new(program).options(&options).env("MORE", "1").run().leaks(33, 1);
}

/// Runs a check for each `NAME=BYTES,…` in `TESTS`, on a thread of that name.
fn suite() {
    for test in std::env::var("TESTS").unwrap().split(' ') {
        let (name, sizes) = test.split_once('=').unwrap();
        let sizes = Vec::from_iter(sizes.split(',').filter_map(|size| size.parse().ok()));
        let body = move || {
            leakhound::check(|| {
                sizes.first().inspect(|&&size| if size == 580 { adopt() } else { leak(size) });
                sizes.get(1).inspect(|&&size| leak(size));
            });
        };
        let _ = std::thread::Builder::new().name(name.into()).spawn(body).unwrap().join();
    }
}

fn with_baseline(path: &Path, options: &str, tests: &str) -> Run {
    let options = format!("baseline='{}' {options}", path.display());
    Program::new(suite).options(&options).env("TESTS", tests).run()
}

fn entries(path: &Path) -> Vec<String> {
    std::fs::read_to_string(path).unwrap().lines().skip(2).map(str::to_owned).collect()
}

fn a_baseline_passes_what_it_knows_and_reports_only_the_rest() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("new folder/known.txt");
    with_baseline(path, "write_baseline=1", "t::b=33 t::a=580").exits(0).never_says("panicked");
    let entry = |rest| format!("leakhound | scenarios (scenarios/main.rs) | {rest}");
    let cycle = &*entry("t::a | cycle | scenarios::leaks::adopt | 32 bytes | 3 blocks | 580 bytes");
    let direct =
        &*entry("t::b | direct | scenarios::harness::leak | 33 bytes | 1 block | 33 bytes");
    assert_eq!(entries(path), [cycle, direct]);

    with_baseline(path, "", "t::a=580 t::b=40").runs_clean();
    with_baseline(path, "", "t::b=50000").says("50000 byte.s. leaked");
    let run = with_baseline(path, "", "t::a=580,7 t::b=9,33 t::c=33");
    assert_eq!(run.all(r"LeakSanitizer: (\d+) byte\(s\) leaked in 1 "), ["7", "9", "33"]);
    let run = with_baseline(path, "report_unused=1", "t::a=580 t::b=");
    assert_eq!(run.all(r"unused baseline entry: leakhound \| [^|]* \| (\S+)"), ["t::b"]);

    std::fs::write(
        path,
        std::fs::read_to_string(path).unwrap().replace(cycle, &format!("# Why.\n{cycle}")),
    )
    .unwrap();
    with_baseline(path, "write_baseline=1", "t::b=").runs_clean();
    assert_eq!(entries(path), ["# Why.", cycle]);
}

fn many_processes_write_one_baseline() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("known.txt");
    std::thread::scope(|scope| {
        for test in 0..8 {
            scope.spawn(move || {
                with_baseline(path, "write_baseline=1 symbolize=0", &format!("t::{test}=33"))
                    .exits(0)
            });
        }
    });
    assert_eq!((entries(path).len(), folder.path().read_dir().unwrap().count()), (8, 1));
}

fn a_broken_baseline_never_passes_and_is_never_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("known.txt");
    with_baseline(path, "", "t::a=")
        .says("baseline '.*known.txt': there is no such file")
        .exits(23);
    std::fs::write(path, "\n<<<<<<< HEAD\n").unwrap();
    for options in ["", "write_baseline=1"] {
        with_baseline(path, options, "t::a=")
            .says("known.txt': line 2: .* merge conflict")
            .exits(23);
    }
    assert_eq!(std::fs::read_to_string(path).unwrap(), "\n<<<<<<< HEAD\n");
    run_with("write_baseline=1", || {}).says("needs a file").exits(23);
}

fn each_failed_check_leaves_a_whole_document() {
    let folder = tempfile::tempdir().unwrap();
    let options = format!("format=json log_path='{}/log'", folder.path().display());
    let program = Program::new(|| {
        suite();
        leak_once();
    });
    program.options(&options).env("TESTS", "t::a=1 t::b= t::c=2").run().exits(23);
    let mut sizes = Vec::from_iter(folder.path().read_dir().unwrap().map(|entry| {
        let text = std::fs::read(entry.unwrap().path()).unwrap();
        serde_json::from_slice::<serde_json::Value>(&text).unwrap()["bytes"].as_u64().unwrap()
    }));
    sizes.sort_unstable();
    assert_eq!(sizes, [1, 2, 33]);
}

fn ignoring_a_local_says_so_once() {
    let run = run(|| {
        let boxed = Box::new(7);
        (0..2).for_each(|_| leakhound::ignore(&raw const boxed));
        leakhound::ignore("a constant");
    });
    assert_eq!(
        run.exits(0).all(r"`ignore` at \S*(adoption).rs:\d+:\d+ was given a local").len(),
        1
    );
}

#[cfg(not(unix))]
fn an_interrupt_gets_a_report_unless_the_program_handles_it() {
    unreachable!("it needs Linux");
}

#[cfg(unix)]
fn an_interrupt_gets_a_report_unless_the_program_handles_it() {
    use std::os::unix::process::ExitStatusExt;

    fn terminate() {
        leak_once();
        // SAFETY: it has no preconditions.
        unsafe { libc::raise(libc::SIGTERM) };
    }
    let waits: fn() = || {
        terminate();
        crate::harness::sleep_for_ever()
    };
    for program in [waits, terminate] {
        let run = run_with("report_on_interrupt=1", program).says("33 byte.s. leaked");
        assert_eq!(run.status.signal(), Some(libc::SIGTERM));
    }
    let handles = || {
        static OURS: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        extern "C" fn chain(signal: i32) {
            // SAFETY: leakhound's handler has this signature, and reads only its first argument.
            unsafe {
                std::mem::transmute::<usize, extern "C" fn(i32, usize, usize)>(*OURS.get().unwrap())(
                    signal, 0, 0,
                )
            };
        }
        // SAFETY: the handler is a function.
        OURS.set(unsafe { libc::signal(libc::SIGTERM, chain as extern "C" fn(i32) as usize) })
            .unwrap();
        terminate();
        std::thread::sleep(std::time::Duration::from_millis(200));
    };
    run_with("report_on_interrupt=1", handles).leaks(33, 1);
}
