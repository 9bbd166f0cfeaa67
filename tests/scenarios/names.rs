//! Names, types and rules under other manglings, and with less to go on.

use std::process::Command;
use std::time::Duration;

use crate::fixtures::{self, BUILD_TIMEOUT, build};
use crate::harness::Need::{Fixtures, Scan, Tool};
use crate::harness::{Test, leak, on_a_thread, run, run_with};
use crate::leaks::adopt;
use crate::support::{Run, target_command};

pub const TESTS: &[Test] = &[
    test!(each_build_says_what_it_can_and_its_rules_match_the_others, Scan, Fixtures),
    test!(types_change_no_total, Scan),
    test!(a_stack_that_ends_without_unwind_tables_says_so, Scan),
    test!(another_parser_reads_a_heap_snapshot, Scan, Fixtures, Tool("npm", "--version")),
];

fn each_build_says_what_it_can_and_its_rules_match_the_others() {
    let run = |flag: &str, options: &str| {
        let program = build(&format!("--example names -- -C{flag}"));
        Run::of(
            target_command(&program).env("LEAKHOUND_OPTIONS", format!("format=causes {options}")),
        )
    };
    let rules =
        |report: Run| format!("suppression_rules='{}'", report.all("suppress: (.*)").join("\n"));
    let (full, v0) = ("debuginfo=2", "symbol-mangling-version=v0");
    let legacy = rules(run(full, "").says(r"^     \.0 -> \{\d+\} Rc<Node<u8>> "));
    run(v0, &legacy).exits(0);
    let under_v0 = rules(run(v0, "").says(r"\} Rc<Node<u8>> .* from <names::Node<u8>>::pair"));
    run(full, &under_v0).exits(0);

    run("debuginfo=line-tables-only", "")
        .says(r"\} Rc\S* \(40 bytes\) from names::Node<T>::pair at");
    run("strip=debuginfo", "").says("suppress: leak:@names::Node::pair$").exits(23);
    run("strip=symbols", "")
        .says(r"from a stack with no names names\+0x")
        .says("strip = false")
        .never_says("suppress:")
        .exits(23);
}

fn types_change_no_total() {
    let summary =
        |options| run_with(options, || on_a_thread(adopt)).exits(23).first("^(SUMMARY.*)");
    assert_eq!(summary("types=0"), summary("types=1"));
}

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    "call_with_no_tables:",
    "push rax",
    "call rdi",
    "pop rax",
    "ret",
    ".globl call_with_no_tables"
);
#[cfg(target_arch = "aarch64")]
std::arch::global_asm!(
    "call_with_no_tables:",
    "str x30, [sp, #-16]!",
    "blr x0",
    "ldr x30, [sp], #16",
    "ret",
    ".globl call_with_no_tables"
);

fn a_stack_that_ends_without_unwind_tables_says_so() {
    unsafe extern "C" {
        safe fn call_with_no_tables(work: extern "C" fn());
    }
    extern "C" fn work() {
        leak(33);
    }
    run(|| on_a_thread(|| call_with_no_tables(work))).says("Its stack is cut");
    run(|| on_a_thread(|| work())).leaks(33, 1).never_says("is cut");
}

fn another_parser_reads_a_heap_snapshot() {
    const SCRIPT: &str = r#"
        require("@vscode/v8-heap-parser").decode_bytes(require("fs").readFileSync(process.argv[1]))
            .get_class_groups(0, 1000, false)
            .forEach(group => console.error(`${group.name()} ${group.self_size} ${group.retained_size}`));
    "#;
    let (folder, tools) = (tempfile::tempdir().unwrap(), fixtures::target().join("npm"));
    let options = format!("format=heapsnapshot log_path='{}/heap'", folder.path().display());
    run_with(&options, || on_a_thread(adopt)).exits(23);
    let file = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
    let install =
        ["install", "--no-audit", "--ignore-scripts", "@vscode/v8-heap-parser@0.1.0", "--prefix"];
    Run::within(BUILD_TIMEOUT, Command::new("npm").args(install).arg(&tools)).exits(0);
    let mut node = Command::new("node");
    node.args(["-e", SCRIPT]).arg(file).current_dir(&tools);
    Run::within(Duration::from_secs(60), &mut node)
        .says("^Vec<u8> 500 500$")
        .says("^Rc<Child> 48 (548|580)$")
        .exits(0);
}
