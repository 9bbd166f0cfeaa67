//! Allocation numbers repeat, and a break stops on one.

use std::hint::black_box;

use crate::harness::Need::{Native, Scan};
use crate::harness::{GDB, Program, Test, leak, run_with};

#[inline(never)]
fn guilty() {
    leak(4321);
    black_box(());
}

/// Dumps the heap by itself, so that it also works where there is no scan.
fn program() {
    (0..3000).for_each(|n| drop(black_box(Box::new(n))));
    guilty();
    (0..10).for_each(|n| drop(black_box(Box::new(n))));
    leakhound::live().write(leakhound::Format::Crt, std::io::stderr()).unwrap();
}

fn number(options: &str) -> String {
    run_with(options, program).first(r"\{(\d+)\} normal block .* 4321 bytes")
}

pub const TESTS: &[Test] = &[
    test!(no_option_shifts_a_number),
    test!(numbers_count_up_across_batches_checks_and_reports),
    test!(with_no_debugger_a_break_prints_and_goes_on),
    test!(code_can_set_the_break),
    test!(gdb_stops_on_the_number_in_the_option, Native, GDB),
    test!(gdb_sets_the_number_through_the_symbol, Native, GDB),
    test!(the_exit_report_runs_under_gdb, Scan, Native, GDB),
];

fn no_option_shifts_a_number() {
    let expected = number("");
    for options in [
        "format=crt",
        "stacks=0",
        "sample_every=7",
        "sample_bytes=512",
        "break_alloc='5,9'",
        "help=1",
    ] {
        assert_eq!(number(options), expected, "{options}");
    }
}

fn numbers_count_up_across_batches_checks_and_reports() {
    let run = run_with("format=crt leak_check_at_exit=0", || {
        let first = black_box(vec![0_u8; 1111]);
        (0..5000).for_each(|n| leakhound::check(|| drop(black_box(Box::new(n)))));
        drop(leakhound::live());
        let mut second = black_box(vec![0_u8; 1]);
        second.reserve_exact(2221);
        eprint!("{}", leakhound::live());
        black_box((first, second));
    });
    let number = |size| {
        run.first(&format!(r"\{{(\d+)\}} normal block .* {size} bytes")).parse::<u64>().unwrap()
    };
    assert_eq!(number(2222), number(1111) + 5002);
}

fn with_no_debugger_a_break_prints_and_goes_on() {
    let number = number("");
    let options = format!("break_alloc={number} stacks=0 leak_check_at_exit=0");
    let expected = format!(
        r"^leakhound: break on allocation \{{{number}\}}, main#{number}: 4321 bytes at 0x\w+\n(    #.*\n)*    #.*guilty"
    );
    run_with(&options, program).says(&expected).exits(0);
    run_with(&format!("{options} abort_on_break=1"), program).says(&expected).aborts();
}

fn code_can_set_the_break() {
    Program::new(|| {
        let number = std::env::var("NUMBER").unwrap().parse().unwrap();
        assert_eq!(leakhound::set_break_alloc(number), -1);
        program();
        assert_eq!(leakhound::set_break_alloc(-1), number);
    })
    .env("NUMBER", "2000")
    .options("leak_check_at_exit=0")
    .run()
    .says(r"break on allocation \{2000\}")
    .exits(0);
}

fn gdb_stops_on_the_number_in_the_option() {
    let run =
        Program::under_gdb(program, &["run"]).options(&format!("break_alloc={}", number(""))).run();
    assert!(run.stdout.contains("SIGTRAP") && run.stdout.contains("guilty"), "{}", run.stdout);
}

fn gdb_sets_the_number_through_the_symbol() {
    let set = format!("set var *(long long *)&leakhound_break_alloc = {}", number(""));
    let run = Program::under_gdb(program, &["starti", "set language c", &set, "continue"]).run();
    assert!(
        run.stdout.contains("SIGTRAP") && run.stdout.contains("guilty"),
        "{}{}",
        run.stdout,
        run.stderr
    );
}

fn the_exit_report_runs_under_gdb() {
    let program = || {
        std::thread::spawn(crate::harness::sleep_for_ever);
        crate::harness::leak_once();
    };
    let run = Program::under_gdb(program, &["run"]).run().says(r"^SUMMARY: .* 33 byte");
    assert!(run.stdout.contains("exited with code 027"), "{}", run.stdout);
}
