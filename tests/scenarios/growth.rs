//! Checkpoints and live reports.

use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use leakhound::{Checkpoint, Format};

use crate::harness::Need::{Native, Scan};
use crate::harness::{Program, Test, leak, on_a_thread, run_with, sleep_for_ever};
use crate::support::lines;

const QUIET: &str = "leak_check_at_exit=0";

static CACHE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

#[inline(never)]
fn grow_cache() {
    CACHE.lock().unwrap().push(black_box(vec![1; 10_000]));
}

#[inline(never)]
fn fill_once() -> Vec<u8> {
    black_box(vec![1; 5_000_000])
}

#[inline(never)]
fn fill_later() -> Vec<u8> {
    black_box(vec![2; 50_000])
}

fn logs(folder: &Path) -> Vec<PathBuf> {
    let all = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut logs =
        Vec::from_iter(all.filter(|path| path.extension().is_some_and(|suffix| suffix == "txt")));
    logs.sort();
    logs
}

fn reports_so_far() -> usize {
    logs(Path::new(&std::env::var("FOLDER").unwrap())).len()
}

/// Calls `step` until `count` reports have been written.
fn until_reports(count: usize, step: impl Fn()) {
    while reports_so_far() < count {
        step();
        thread::sleep(Duration::from_millis(10));
    }
}

fn live_reports(options: &str, program: fn()) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let options =
        format!("{options} {QUIET} log_path='{}/heap' log_suffix=.txt", folder.path().display());
    Program::new(program).options(&options).env("FOLDER", folder.path()).run().runs_clean();
    logs(folder.path()).iter().map(|log| std::fs::read_to_string(log).unwrap()).collect()
}

pub const TESTS: &[Test] = &[
    test!(a_check_of_a_round_that_frees_all_stops_early),
    test!(a_checkpoint_tells_before_from_after_across_threads),
    test!(statistics_are_exact_on_one_thread_and_print_as_the_crts),
    test!(each_live_report_names_what_grew),
    test!(one_call_is_one_entry_whatever_its_sizes),
    test!(one_realloc_is_one_entry_whether_it_moves_or_not),
    test!(a_buffer_that_doubles_now_and_then_stays_on_top),
    test!(a_live_report_names_the_holder_that_grows, Scan),
    test!(a_local_that_grows_is_not_taken_for_a_larger_one_of_its_type, Scan),
    test!(a_live_report_counts_what_is_lost, Scan),
    test!(a_live_report_names_descriptors_and_threads, Scan, Native),
    test!(a_watch_ends_with_what_still_rises_and_what_has_levelled_off, Scan),
    test!(a_rule_excuses_growth_and_a_check_with_no_records_has_no_verdict),
    test!(live_reports_shift_no_number),
    test!(a_signal_asks_for_a_report_and_interrupts_no_wait, Native),
    test!(bad_live_options_are_refused_by_name),
];

fn a_checkpoint_tells_before_from_after_across_threads() {
    run_with(QUIET, || {
        static STEP: Barrier = Barrier::new(2);
        // This thread's numbers come from an early batch, and so are lower than the checkpoint's.
        let worker = thread::spawn(|| {
            let before = black_box(vec![0_u8; 100]);
            (0..2).for_each(|_| _ = STEP.wait());
            let after = black_box(vec![0_u8; 20]);
            (0..2).for_each(|_| _ = STEP.wait());
            drop((before, after));
        });
        STEP.wait();
        (0..5000).for_each(|n| drop(black_box(Box::new(n))));
        let newest = black_box(vec![0_u8; 300]);
        let checkpoint = Checkpoint::now();
        drop(newest);
        let _kept = black_box(vec![0_u8; 3]);
        (0..2).for_each(|_| _ = STEP.wait());
        let report = checkpoint.allocated_since();
        assert_eq!((report.bytes(), report.blocks()), (23, 2));
        let mut dump = Vec::new();
        report.write(Format::Crt, &mut dump).unwrap();
        assert!(dump.starts_with(b"Dumping objects ->\n"));
        STEP.wait();
        worker.join().unwrap();
    })
    .runs_clean();
}

fn statistics_are_exact_on_one_thread_and_print_as_the_crts() {
    let run = run_with(QUIET, || {
        let old = black_box(vec![0_u8; 50]);
        let before = Checkpoint::now().statistics();
        drop((leakhound::live(), old));
        let peak = black_box(vec![0_u8; 1 << 20]);
        drop((black_box(vec![0_u8; 1000]), peak));
        let after = Checkpoint::now().statistics();
        assert_eq!(after.peak_bytes(), before.live_bytes() - 50 + (1 << 20) + 1000);
        assert_eq!((after - before).total_blocks(), 2);
        print!("{}", after - before);
    });
    let expected = "\\A0 bytes in 0 Free Blocks.\n-50 bytes in -1 Normal Blocks.\n0 bytes in 0 CRT Blocks.\n\
                        0 bytes in 0 Ignore Blocks.\n0 bytes in 0 Client Blocks.\n\
                        Largest number used: \\d+ bytes.\nTotal allocations: 1049576 bytes.\n\\z";
    let stdout = run.runs_clean().stdout;
    assert!(lines(expected).is_match(&stdout), "{stdout}");
}

fn each_live_report_names_what_grew() {
    let reports = live_reports("report_interval=0.3", || {
        let steady = fill_once();
        until_reports(3, grow_cache);
        drop(steady);
    });
    assert!(reports[0].contains("Live allocation of 5000000 byte(s)"), "{}", reports[0]);
    for report in &reports[1..3] {
        let largest = report.split("\n\n").nth(1).unwrap();
        assert!(largest.starts_with("Growth of ") && largest.contains("grow_cache"), "{report}");
        assert!(!report.contains("fill_once"));
    }
}

fn one_call_is_one_entry_whatever_its_sizes() {
    let reports = live_reports("report_interval=0.3 format=causes", || {
        until_reports(1, || {});
        let mut kept = Vec::with_capacity(2000);
        for size in black_box([100, 3000]).into_iter().cycle().take(2000) {
            kept.push(Vec::<u8>::with_capacity(size));
        }
        until_reports(reports_so_far() + 2, || {});
        std::mem::forget(black_box(kept));
    });
    let last = reports.last().unwrap();
    assert!(last.contains("1. +3.0 MiB since the first report"), "{last}");
}

/// The small blocks are moved, and the large ones are resized where they lie.
fn one_realloc_is_one_entry_whether_it_moves_or_not() {
    let reports = live_reports("report_interval=0.3 format=causes", || {
        until_reports(1, || {});
        let mut kept = Vec::with_capacity(200);
        for size in black_box([90, 29_990]).into_iter().cycle().take(200) {
            let mut block = black_box(Vec::<u8>::with_capacity(size));
            block.reserve_exact(size + 10);
            kept.push(block);
        }
        until_reports(reports_so_far() + 2, || {});
        std::mem::forget(black_box(kept));
    });
    let last = reports.last().unwrap();
    assert!(last.contains("1. +2.9 MiB since the first report"), "{last}");
}

fn a_buffer_that_doubles_now_and_then_stays_on_top() {
    let reports = live_reports("report_interval=0.3 format=causes", || {
        until_reports(1, || {});
        let once = fill_once();
        until_reports(4, grow_cache);
        drop(once);
    });
    let top = lines(
        r"^1\. \+4\.8 MiB since the first report, \+0 bytes since the last, levelled off\n.*fill_once",
    );
    assert!(top.is_match(&reports[3]) && reports[3].lines().count() < 30, "{}", reports[3]);
}

fn a_live_report_names_the_holder_that_grows() {
    let reports = live_reports("report_interval=0.3 format=causes retainers=1", || {
        let steady = fill_once();
        until_reports(3, || (0..20).for_each(|_| grow_cache()));
        drop(steady);
    });
    let top = lines(
        r"^1\. \+[\d.]+ [KM]iB since the first .*still rising.*\n +the static scenarios::growth::CACHE$",
    );
    assert!(top.is_match(&reports[2]) && !reports[2].contains("fill_once"), "{}", reports[2]);
}

fn a_local_that_grows_is_not_taken_for_a_larger_one_of_its_type() {
    let reports = live_reports("report_interval=0.3 format=causes retainers=1", || {
        let steady = fill_once();
        until_reports(1, || {});
        let late = fill_later();
        until_reports(3, || {});
        drop((steady, late));
    });
    let top = lines(r"^1\. \+48\.8 KiB since the first .*\n.*\n.*fill_later");
    assert!(top.is_match(&reports[2]) && !reports[2].contains("fill_once"), "{}", reports[2]);
}

fn a_live_report_counts_what_is_lost() {
    let reports = live_reports("report_interval=0.3 format=causes retainers=1", || {
        until_reports(3, || on_a_thread(|| leak(100_000)));
    });
    assert!(lines(r"^1\. .*still rising.*\n +lost: ").is_match(&reports[2]), "{}", reports[2]);
}

fn a_live_report_names_descriptors_and_threads() {
    let reports = live_reports("report_interval=0.3 format=causes", || {
        until_reports(3, || {
            std::mem::forget(std::fs::File::open("/dev/null").unwrap());
            // The tracker learns of a thread from an allocation, and an old std makes none to start one.
            thread::spawn(|| {
                drop(black_box(Box::new(0)));
                sleep_for_ever()
            });
            thread::sleep(Duration::from_millis(40));
        });
    });
    let threads = match std::env::var_os("LEAKHOUND_TEST_OLD_STD") {
        Some(_) => r"^threads: \+\d+ .*a line that is not known",
        None => r"^threads: \+\d+ .*growth\.rs:\d+",
    };
    for pattern in [r"^descriptors: \+\d+ .*still rising: .*/dev/null", threads] {
        assert!(lines(pattern).is_match(&reports[2]), "{}", reports[2]);
    }
}

fn a_watch_ends_with_what_still_rises_and_what_has_levelled_off() {
    let logs = live_reports("watch=0.2 types=0", || {
        until_reports(1, || {});
        let once = fill_once();
        until_reports(5, grow_cache);
        drop(once);
    });
    let summary = logs.iter().find(|it| it.starts_with("leakhound: summary of ")).unwrap();
    let (rising, levelled) = summary.split_once("leakhound: levelled off").expect(summary);
    assert!(lines(r"^1\. \+.* a second, .*\n.*CACHE").is_match(rising), "{summary}");
    assert!(levelled.contains("fill_once") && !rising.contains("fill_once"), "{summary}");
}

fn a_rule_excuses_growth_and_a_check_with_no_records_has_no_verdict() {
    let program = || leakhound::check_growth(grow_cache);
    run_with("", program).says("keeps growing(.|\n)*grow_cache").exits(101);
    run_with(&format!("{QUIET} suppression_rules='leak:grow_cache'"), program).exits(0);
    run_with("record_all=0 strict=0", program).never_says("panicked").exits(0);
}

fn live_reports_shift_no_number() {
    let program = || {
        thread::sleep(Duration::from_millis(500));
        (0..5000).for_each(|n| drop(black_box(Box::new(n))));
        let _kept = black_box(vec![0_u8; 4321]);
        leakhound::live().write(Format::Crt, std::io::stderr()).unwrap();
    };
    let number =
        |options| run_with(options, program).first(r"\{(\d+)\} normal block .* 4321 bytes");
    assert_eq!(number("report_interval=0.1 log_path=stdout"), number(""));
}

fn a_signal_asks_for_a_report_and_interrupts_no_wait() {
    let reports = live_reports("report_signal=USR2", || {
        grow_cache();
        #[cfg(unix)]
        // SAFETY: these are plain calls of the C library.
        unsafe {
            thread::spawn(|| {
                thread::sleep(Duration::from_millis(200));
                libc::kill(libc::getpid(), libc::SIGUSR2)
            });
            assert_eq!(libc::poll(std::ptr::null_mut(), 0, 1000), 0);
        }
        until_reports(1, || {});
    });
    assert!(reports.len() == 1 && reports[0].contains("grow_cache"), "{reports:?}");
}

fn bad_live_options_are_refused_by_name() {
    for (name, value) in [
        ("report_signal", "KILL"),
        ("report_interval", "-1"),
        ("report_interval", "NaN"),
        ("report_interval", "0.001"),
        ("watch", "0.001"),
    ] {
        run_with(&format!("{name}={value}"), || {}).says(&format!("option '{name}'")).exits(23);
    }
    #[cfg(not(feature = "profile"))]
    run_with("format=pprof", || {})
        .says("'pprof' for option 'format'.*cargo feature `profile`")
        .exits(23);
}

/// It runs alone, since a check looks for longer while a neighbour's mappings or descriptors rise.
fn a_check_of_a_round_that_frees_all_stops_early() {
    run_with(QUIET, || {
        let report = leakhound::GrowthCheck::new().run(|| drop(black_box(vec![1_u8; 1000])));
        report.assert_flat();
        assert!(report.incomplete_reason().is_none() && report.rounds() < 2000, "{report}");
    })
    .exits(0);
}
