//! Options from the environment.

use crate::harness::Need::{NoScan, Scan};
use crate::harness::{Program, Test, leak_once, run_with};

pub const TESTS: &[Test] = &[
    test!(a_bad_option_ends_the_process_at_start_and_is_named),
    test!(leakhound_options_override_lsan_options, Scan),
    test!(lsan_options_never_stop_a_program, Scan),
    test!(options_can_be_included_from_files, Scan),
    test!(the_verdict_can_be_changed_or_turned_off, Scan),
    test!(a_check_that_cannot_look_says_so_once),
    test!(with_no_scan_the_exit_says_so_and_passes, NoScan),
    test!(help_lists_the_options),
];

fn a_bad_option_ends_the_process_at_start_and_is_named() {
    for (options, message) in [
        ("formt=crt", "unknown option 'formt'"),
        ("format=xml", "invalid value 'xml' for option 'format'"),
        ("strict=on", "option 'strict': expected 0, no, false, 1, yes or true"),
        ("max_leaks=0x10", "option 'max_leaks'"),
        ("exitcode=256", "option 'exitcode'"),
        ("sample_every=0", "option 'sample_every': expected 1 or more"),
        ("malloc_context_size=257", "option 'malloc_context_size': expected at most 256"),
        ("break_alloc=12,40", "expected '=' after '40'.*quote the value: break_alloc='...'"),
        (r"log_path=C:\logs", "quote the value: log_path='...'"),
        ("log_path='x", "unterminated string in option 'log_path'"),
        ("\x1b[2J=1", r"unknown option '\\u\{1b\}\[2J'"),
    ] {
        let run = run_with(options, || println!("started"));
        assert_eq!(
            run.says(&format!("^leakhound: LEAKHOUND_OPTIONS: .*{message}")).exits(23).stdout,
            ""
        );
    }
    run_with("exitcode=0 x=1", || {}).exits(1);
}

fn leakhound_options_override_lsan_options() {
    let lsan = |options| Program::new(leak_once).env("LSAN_OPTIONS", options);
    lsan("use_tls=1:exitcode=5:exitcode=6").run().exits(6);
    lsan("exitcode=5").options("exitcode=7").run().exits(7);
}

fn lsan_options_never_stop_a_program() {
    let lsan =
        |options| Program::new(leak_once).env("LSAN_OPTIONS", options).run().says("^SUMMARY");
    lsan("exitcode=-1:max_leaks=-1:color=1:malloc_context_size=1000")
        .never_says("LSAN_OPTIONS")
        .exits(255);
    for (options, message) in [
        ("max_leaks=many:exitcode=5", "'max_leaks'"),
        ("exitcode=5:verbose", "expected '='"),
        ("sample_every=0:exitcode=5", "'sample_every'"),
        ("include=missing:exitcode=5", "included file 'missing'"),
        ("suppressions=missing:exitcode=5", "suppressions file 'missing'"),
    ] {
        lsan(options).says(&format!("^leakhound: LSAN_OPTIONS: .*{message}.*going on")).exits(5);
    }
}

fn options_can_be_included_from_files() {
    let folder = tempfile::tempdir().unwrap();
    let [outer, inner, circle] = ["outer", "inner", "circle"].map(|name| folder.path().join(name));
    let include = |path: &std::path::Path| format!("include='{}'", path.display());
    std::fs::write(&outer, format!("\u{FEFF}exitcode=5\r\n{}\r\n", include(&inner))).unwrap();
    std::fs::write(&inner, "exitcode=6 include_if_exists=missing").unwrap();
    std::fs::write(&circle, include(&circle)).unwrap();
    Program::new(leak_once)
        .env("LSAN_OPTIONS", include(&outer))
        .run()
        .never_says("LSAN_OPTIONS")
        .exits(6);
    run_with(&format!("{} exitcode=7", include(&outer)), leak_once).exits(7);
    run_with(&include(&circle), leak_once)
        .says("include each other")
        .never_says("SUMMARY")
        .exits(23);
}

fn the_verdict_can_be_changed_or_turned_off() {
    run_with("exitcode=0", leak_once).says("^SUMMARY").exits(0);
    run_with("abort_on_error=1", leak_once).says("^SUMMARY").aborts();
    for options in ["detect_leaks=0", "leak_check_at_exit=0", "enabled=0"] {
        run_with(options, leak_once).runs_clean();
    }
}

fn a_check_that_cannot_look_says_so_once() {
    fn checks() {
        leakhound::check(leak_once);
        assert!(!leakhound::find_leaks(leak_once).1.is_complete());
    }
    assert_eq!(run_with("enabled=0", checks).exits(0).all("(incomplete)").len(), 1);
}

fn with_no_scan_the_exit_says_so_and_passes() {
    let notice =
        r"\Aleakhound: the leak check is incomplete: this platform has no reachability scan\n\z";
    run_with("", || leakhound::check(|| crate::harness::leak(33))).says(notice).exits(0);
    run_with("", leak_once).says(notice).exits(0);
    run_with("leak_check_at_exit=0", leak_once).runs_clean();
}

fn help_lists_the_options() {
    run_with("help=1", || {}).says("^malloc_context_size=64\n    How many frames").exits(0);
}
