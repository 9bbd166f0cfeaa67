//! Suppressions, as LeakSanitizer has them.

use crate::harness::Need::Scan;
use crate::harness::{Program, Test, leak_once, on_a_thread, run_with};
use crate::leaks::{adopt, lose_records};
use crate::support::Run;

fn with_file(contents: &[u8], program: fn()) -> Run {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my leaks.supp");
    std::fs::write(&path, contents).unwrap();
    Program::new(program).env("LSAN_OPTIONS", format!("suppressions='{}'", path.display())).run()
}

fn two_leaks() {
    on_a_thread(adopt);
    leak_once();
}

pub const TESTS: &[Test] = &[
    test!(the_table_comes_before_a_summary_of_the_rest, Scan),
    test!(with_all_suppressed_only_the_table_prints, Scan),
    test!(a_suppressed_block_is_a_root_but_its_parent_is_not_hidden, Scan),
    test!(the_trackers_own_frames_match_no_rule, Scan),
    test!(checks_obey_them, Scan),
    test!(a_broken_file_ends_even_a_clean_run),
];

fn the_table_comes_before_a_summary_of_the_rest() {
    with_file(b"\xEF\xBB\xBF# known\r\n\r\nleak:unused\r\n LEAK: ^scenarios*::adopt$ ", two_leaks).leaks(33, 1).says(
            "^\n-{53}\nSuppressions used:\n  count      bytes template\n      3        580 \\^scenarios\\*::adopt\\$\n-{53}\n\nSUMMARY",
        );
}

fn with_all_suppressed_only_the_table_prints() {
    with_file(b"leak:leaks.rs\nleak:harness.rs", two_leaks)
        .exits(0)
        .says(r"\A-{53}\n(.*\n){4}-{53}\n\n\z");
    run_with("suppression_rules='leak:short_backtrace' print_suppressions=0", two_leaks)
        .runs_clean();
}

fn a_suppressed_block_is_a_root_but_its_parent_is_not_hidden() {
    let program = || on_a_thread(lose_records);
    with_file(b"leak:Box<*>::new$", program).exits(0).says("^    100       2400 ");
    with_file(b"leak:From<&str>", program).leaks(2400, 100);
}

fn the_trackers_own_frames_match_no_rule() {
    with_file(b"leak:Heap\nleak:heap/mod.rs", leak_once).leaks(33, 1);
}

fn checks_obey_them() {
    with_file(b"leak:adopt", || {
        leakhound::check(adopt);
        leakhound::check_all_freed(adopt);
    })
    .exits(0);
}

fn a_broken_file_ends_even_a_clean_run() {
    for (contents, cause) in [
        (&b"leak:a\nrace:b"[..], "line 2: expected leak:PATTERN .* found 'race:b'"),
        (b"\n\nleak: ", "line 3: an empty pattern"),
        (b"\xFF\xFEl\0e\0", "line 1: not UTF-8"),
        (&vec![b'\n'; 5 << 20], "larger than the limit of 4 MiB"),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, contents).unwrap();
        let run = run_with(&format!("suppressions='{}'", file.path().display()), || {});
        run.says(&format!("^leakhound: suppressions file '.*': {cause}")).exits(23);
    }
    run_with("suppressions=missing.supp", || {}).says("'missing.supp': .*os error 2").exits(23);
    run_with("suppression_rules=oops", || {}).says("option 'suppression_rules': line 1").exits(23);
}
