//! A user's test suite, with the attribute, under the real runners.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use crate::fixtures;
use crate::harness::Need::{Fixtures, Scan, Tool};
use crate::harness::{GDB, Test};
use crate::support::{Run, lines, target_command};

fn suite() -> PathBuf {
    fixtures::build("--test suite --features suite")
}

/// Both streams, since the harness prints a failed test's output on stdout.
fn run(options: &str, arguments: &[&str]) -> Run {
    let run = Run::of(
        target_command(&suite())
            .arg("--test-threads=8")
            .args(arguments)
            .env("LEAKHOUND_OPTIONS", options),
    );
    Run { stderr: run.stdout + &run.stderr, stdout: String::new(), status: run.status }
}

fn leaking_tests() -> BTreeSet<String> {
    let names = lines(r"fn (leaks\w+)\(")
        .captures_iter(include_str!("../fixtures/tests/suite.rs"))
        .map(|name| name[1].to_owned())
        .collect::<BTreeSet<_>>();
    assert_eq!(names.len(), 9);
    names
}

pub const TESTS: &[Test] = &[
    test!(exactly_the_leaking_tests_fail, Scan, Fixtures),
    test!(
        exactly_the_leaking_tests_fail_under_nextest,
        Scan,
        Fixtures,
        Tool("cargo-nextest", "--version")
    ),
    test!(the_exit_report_names_a_test_that_has_no_attribute, Scan, Fixtures),
    test!(the_printed_break_stops_gdb_while_other_tests_race, Scan, Fixtures, GDB),
    test!(the_printed_rule_gives_a_clean_run, Scan, Fixtures),
];

fn exactly_the_leaking_tests_fail() {
    let run = run("", &[]).exits(101).says("^test result: FAILED. 10 passed; 9 failed; 1 ignored");
    assert_eq!(BTreeSet::from_iter(run.all(r"^test (\w+) .*FAILED")), leaking_tests());
    assert_eq!(
        BTreeSet::from_iter(run.all(r"(?:in test|spawned under) (leaks\w+)")),
        leaking_tests()
    );
    // The exit report has the rest, and repeats nothing.
    assert_eq!(run.all(r"^SUMMARY: \w+: (\d+)").last().unwrap(), "221");
}

fn exactly_the_leaking_tests_fail_under_nextest() {
    let mut nextest = fixtures::cargo();
    nextest.args("nextest run --features suite --test suite --no-fail-fast -j8".split(' '));
    let run = Run::within(
        fixtures::BUILD_TIMEOUT,
        nextest.env("LEAKHOUND_OPTIONS", "leak_check_at_exit=0"),
    );
    assert_eq!(
        BTreeSet::from_iter(run.all(r"^ +FAIL .* (\S+)$")),
        leaking_tests(),
        "{}",
        run.stderr
    );
}

fn the_exit_report_names_a_test_that_has_no_attribute() {
    run("", &["unchecked"])
        .exits(23)
        .says("in test a_module_whose_name_alone_is_longer_than_the_kernel_keeps::unchecked ");
}

fn the_printed_break_stops_gdb_while_other_tests_race() {
    let report = run("format=causes", &[]);
    for (test, bytes) in [("leaks_plain", 101), ("leaks_on_a_joined_worker", 106)] {
        let setting = report.first(&format!(r#"LEAKHOUND_OPTIONS="(break_alloc='{test}.*)""#));
        let mut gdb = Command::new("gdb");
        gdb.args(["-nx", "-batch", "-ex", "run", "-ex", "backtrace", "--args"])
            .arg(suite())
            .arg("--test-threads=8");
        let run = Run::of(gdb.env("LEAKHOUND_OPTIONS", setting))
            .says(&format!("break on allocation .*: {bytes} bytes"));
        assert!(
            lines(&format!(r"suite::lose .*\n(.*\n)*.*{test}")).is_match(&run.stdout),
            "{}",
            run.stdout
        );
    }
}

fn the_printed_rule_gives_a_clean_run() {
    let rule = run("", &["leaks_plain"]).first("^   suppress: (.*)");
    assert_eq!(rule, "leak:@suite::lose");
    run(&format!("suppression_rules='{rule}'"), &["--skip", "instead_of"])
        .exits(0)
        .says("^Suppressions used:");
}
