//! Async tasks, on real runtimes.

use std::path::Path;

use crate::fixtures;
use crate::harness::Need::{Fixtures, Scan};
use crate::harness::{Test, run};
use crate::support::{Run, target_command};

pub const TESTS: &[Test] = &[
    test!(stuck_tasks_are_told_from_idle_ones, Fixtures),
    test!(an_old_tokio_is_read_too, Fixtures),
    test!(a_program_with_no_runtime_is_not_said_to_have_no_stuck_task, Scan),
];

fn examine(program: &Path) {
    for (runtime, on_own_channel) in [("current", 1), ("threads", 1), ("local", 2)] {
        let run = Run::of(
            target_command(program).arg(runtime).env("LEAKHOUND_OPTIONS", "leak_check_at_exit=0"),
        );
        let (stuck, growth) =
            run.stderr.split_once("leakhound: this keeps growing").expect(&run.stderr);
        let pattern = r"^\d+ tasks? of \w+::(\w+) can never be woken .*\n +waits in .*tasks\.rs:\d+ on .*\n +spawned by .*tasks\.rs:\d+";
        let mut found = Vec::from_iter(
            crate::support::lines(pattern).captures_iter(stuck).map(|it| it[1].to_owned()),
        );
        found.sort();
        let mut expected = vec!["stuck_after_the_signal", "stuck_on_a_forgotten_sender"];
        expected.extend(["stuck_on_its_own_channel"].repeat(on_own_channel));
        expected.extend(["stuck_on_its_own_lock", "stuck_on_its_partner", "stuck_on_its_partner"]);
        assert_eq!(found, expected, "{runtime}: {stuck}");
        assert_eq!(stuck.matches("can never be woken").count(), found.len(), "{runtime}: {stuck}");
        assert!(
            growth.contains(" tasks of ") && !growth.contains("never be woken"),
            "{runtime}: {growth}"
        );
    }
}

fn stuck_tasks_are_told_from_idle_ones() {
    examine(&fixtures::build("--example tasks --features suite -- -Cdebuginfo=2"));
}

fn an_old_tokio_is_read_too() {
    examine(&fixtures::build("--manifest-path old-tokio/Cargo.toml"));
}

fn a_program_with_no_runtime_is_not_said_to_have_no_stuck_task() {
    run(|| eprintln!("{}", leakhound::stuck_tasks().unwrap_err()))
        .says("^tasks were not examined")
        .exits(0);
}
