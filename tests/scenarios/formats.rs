//! Reports follow their originals to the byte.

use std::hint::black_box;

use crate::harness::Need::Scan;
use crate::harness::{Test, leak, leak_once, on_a_thread, run, run_with};
use crate::leaks::lose_records;

const FRAMES: &str = r"(    #\d+ 0x[0-9a-f]+ in .+\n)+";

fn three_sizes() {
    on_a_thread(|| {
        leak(10);
        leak(30);
        leak(20);
        black_box(());
    });
}

pub const TESTS: &[Test] = &[
    test!(the_lsan_layout, Scan),
    test!(groups_come_largest_first_and_max_leaks_cuts_no_total, Scan),
    test!(the_crt_layout, Scan),
    test!(reachable_blocks_are_listed_but_do_not_fail_the_run, Scan),
    test!(stacks_hide_the_tracker_and_the_runtime, Scan),
    test!(a_block_without_a_stack_is_still_reported, Scan),
    test!(options_shape_the_frames, Scan),
    test!(colour_and_the_summary_can_be_chosen, Scan),
    test!(log_path_takes_the_report, Scan),
    test!(json_counts_an_overrun_that_only_the_exit_finds, Scan),
];

fn the_lsan_layout() {
    run(|| on_a_thread(lose_records)).says(&format!(
        "\\A\n={{65}}\n==\\d+==ERROR: LeakSanitizer: detected memory leaks\n\n\
             Direct leak of 2400 byte\\(s\\) in 100 object\\(s\\) allocated from:\n{FRAMES}\n\
             Indirect leak of 800 byte\\(s\\) in 100 object\\(s\\) allocated from:\n{FRAMES}\n\
             SUMMARY: LeakSanitizer: 3200 byte\\(s\\) leaked in 200 allocation\\(s\\)\\.\n"
    ));
}

fn groups_come_largest_first_and_max_leaks_cuts_no_total() {
    assert_eq!(run(three_sizes).all(r"^Direct leak of (\d+) "), ["30", "20", "10"]);
    let run = run_with("max_leaks=1:report_objects=1", three_sizes).leaks(60, 3).says(&format!(
            "^The 1 top leak\\(s\\):\nDirect leak of 30 .*\n{FRAMES}\n\
             Objects leaked above:\n0x[0-9a-f]+ \\(30 bytes\\)\n\nOmitting 2 more leak\\(s\\)\\.\nSUMMARY"
        ));
    run.never_says("^Direct leak of 20");
}

fn the_crt_layout() {
    let run = run_with("format=crt", || {
        on_a_thread(|| {
            std::mem::forget(black_box(b"hello,\tleak and more".to_vec()));
            std::mem::forget(black_box(Vec::<u8>::with_capacity(4)));
        });
    });
    let block = r".*formats\.rs\(\d+\) : \{\d+\} normal block at 0x[0-9A-F]{16},";
    let run = run.exits(23).says(&format!(
            "\\ADetected memory leaks!\nDumping objects ->\n\
             {block} 4 bytes long\\.\n Data: <    > CD CD CD CD \n\
             {block} 20 bytes long\\.\n Data: <hello, leak and > 68 65 6C 6C 6F 2C 09 6C 65 61 6B 20 61 6E 64 20 \n\
             Object dump complete\\.\n\\z"
        ));
    let numbers: Vec<u64> =
        run.all(r"\{(\d+)\}").iter().map(|number| number.parse().unwrap()).collect();
    assert_eq!(numbers[0], numbers[1] + 1);
}

fn reachable_blocks_are_listed_but_do_not_fail_the_run() {
    fn keep() {
        static KEPT: std::sync::OnceLock<Vec<u8>> = std::sync::OnceLock::new();
        black_box(&KEPT).set(vec![1; 555]).unwrap();
    }
    run_with("show_reachable=1", keep)
        .says("^Reachable allocation of 555 ")
        .never_says("SUMMARY|ERROR")
        .exits(0);
    run_with("show_reachable=1,format=crt", keep).says(", 555 bytes long").exits(0);
    run_with("show_reachable=1", leak_once).leaks(33, 1);
}

fn stacks_hide_the_tracker_and_the_runtime() {
    let hidden = r"^    #.*(in <?leakhound::|__rust_alloc|/raw_vec|short_backtrace|thread_start)";
    run(leak_once).never_says(hidden);
    run_with("full_stacks=1", leak_once).says("^    #.* in <?leakhound::").says("short_backtrace");
}

fn a_block_without_a_stack_is_still_reported() {
    for options in ["stacks=0", "malloc_context_size=0", "sample_bytes=1000000000000"] {
        run_with(options, leak_once).leaks(33, 1).says("no stack.*stacks=1");
    }
    let run =
        run_with("sample_every=10", || on_a_thread(|| (0..1000).for_each(|_| leak(black_box(3)))));
    assert_eq!(run.leaks(3000, 1000).all(r"^Direct leak .* in (\d+) object"), ["900", "100"]);
}

fn options_shape_the_frames() {
    run_with("symbolize=0", leak_once)
        .says(r"^    #0 0x[0-9a-f]+  \(.*scenarios.*\+0x[0-9a-f]+\)$");
    run_with("strip_path_prefix=scenarios", leak_once).says(r" .harness\.rs:\d+");
    let calls = |options| {
        let mut addresses = run_with(options, leak_once).all(r"^    #\d+ (0x\w+)");
        addresses.dedup();
        addresses.len()
    };
    assert_eq!(calls("malloc_context_size=1"), 1);
    assert!(calls("") > 1);
}

fn colour_and_the_summary_can_be_chosen() {
    run_with("color=always", leak_once).says("^\x1b\\[1m\x1b\\[31m==\\d+==ERROR");
    run_with("print_summary=0", leak_once).never_says("SUMMARY|\x1b").exits(23);
}

fn log_path_takes_the_report() {
    let folder = tempfile::tempdir().unwrap();
    let options =
        format!("log_path='{}/new/%%-%p' log_suffix=.txt log_exe_name=1", folder.path().display());
    run_with(&options, || {}).runs_clean();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    assert_eq!(run_with(&options, leak_once).exits(23).stderr, "");
    let log = folder.path().join("new").read_dir().unwrap().next().unwrap().unwrap();
    let name = log.file_name().into_string().unwrap();
    assert!(crate::support::lines(r"^%-\d+\.scenarios.*\.\d+\.txt$").is_match(&name), "{name}");
    assert!(std::fs::read_to_string(log.path()).unwrap().contains("\n==scenarios"));

    assert!(run_with("log_path=stdout", leak_once).stdout.contains("SUMMARY"));
    run_with(&format!("log_path='{}/x'", log.path().display()), leak_once)
        .says("cannot write")
        .leaks(33, 1);
}

fn json_counts_an_overrun_that_only_the_exit_finds() {
    run_with("format=json", || {
        leak_once();
        let block = crate::harness::block(10);
        leakhound::ignore(block);
        // SAFETY: the byte lies in the block's redzone.
        unsafe { black_box(block).add(10).write(0) };
    })
    .says(r#""heap_errors": ?1\b"#)
    .exits(23);
}
