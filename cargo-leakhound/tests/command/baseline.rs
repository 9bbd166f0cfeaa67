//! Baselines across a whole run.

use crate::project::{Project, doc_test, has_nextest, leak, main, manifest, test};

const WRITE: &str = "test --baseline leaks.txt --write-baseline";
const CHECK: &str = "test --baseline leaks.txt";

#[test]
fn targets_of_one_name_have_entries_of_their_own() {
    let (clean, leaking) = (test("loses", ""), test("loses", &leak(12)));
    let project = Project::new(&[
        ("Cargo.toml", "[workspace]\nmembers = ['a', 'b']\nresolver = '3'"),
        ("a/Cargo.toml", &manifest("a", 2024, "")),
        ("a/src/lib.rs", &leaking),
        ("a/src/main.rs", &(main("") + &clean)),
        ("a/tests/it.rs", &leaking),
        ("b/Cargo.toml", &manifest("b", 2024, "")),
        ("b/tests/it.rs", &clean),
    ]);
    project.check(WRITE).says("^leakhound: recorded 2 known leaks in leaks.txt$").exits(0);
    project
        .check(CHECK)
        .says("^leakhound: passed over 2 known leaks$")
        .never_says("no leaks|unused")
        .exits(0);
    if has_nextest() {
        project.check("nextest --baseline leaks.txt").says("2 known").never_says("unused").exits(0);
    }
    project.write("a/src/lib.rs", &test("loses", &leak(15)));
    project.write("a/tests/it.rs", &test("loses", &leak(5_000_000)));
    project.write("b/tests/it.rs", &leaking);
    let run = project.check(CHECK).says("The baseline allows 1048 bytes, and this has 5000000");
    let run = run.never_says("unused").exits(23);
    project.check("test --baseline none.txt").says("none.txt.*--write-baseline makes").exits(2);
    assert_eq!(run.all("in: +loses (.*)"), ["(it, a/tests/it.rs)", "(it, b/tests/it.rs)"]);
    project
        .check("test --baseline a/src/lib.rs/leaks.txt --write-baseline")
        .says("cannot write.*leaks.txt")
        .exits(2);
}

#[test]
fn a_doc_tests_entry_follows_its_item() {
    for edition in [2021, 2024] {
        let known = doc_test("known", &leak(423));
        let project =
            Project::new(&[("Cargo.toml", &manifest("app", edition, "")), ("src/lib.rs", &known)]);
        project.check(WRITE).exits(0);
        project.write("src/lib.rs", &(doc_test("clean", "let _ = 1;") + &known));
        project.check(CHECK).says("1 known").never_says("unused").exits(0);
        project
            .write("src/lib.rs", &(doc_test("known", "let _ = 1;") + &doc_test("new", &leak(423))));
        project
            .check(CHECK)
            .says(r"unused baseline entry: app \| doc tests \| src/lib.rs - known \|")
            .exits(23);
    }
}

#[test]
fn one_leak_in_a_binary_is_one_entry_however_many_tests_start_it() {
    let start = |word| {
        let body = format!(
            r#"std::process::Command::new(env!("CARGO_BIN_EXE_app")).arg("{word}").status().unwrap();"#
        );
        test(word, &body)
    };
    let source =
        main(r#"std::mem::forget(std::env::args().nth(1).filter(|word| word != "clean"))"#);
    let project = Project::new(&[
        ("src/main.rs", &source),
        ("tests/cli.rs", &["a", "bbb", "cc", "clean"].map(start).concat()),
    ]);
    project.write("leaks.txt", "leakhound baseline version 1\n# Why.\napp | main 5f3a09c1 | direct | app::main | 9 bytes | 1 block");
    for line in [CHECK, WRITE, CHECK] {
        project.check(line).says("1 known leak").never_says("unused").exits(0);
    }
    let entry = "app | app (bin) | main | direct | app::main | 3 bytes | 1 block | 3 bytes";
    assert_eq!(
        Vec::from_iter(project.read("leaks.txt").lines().filter(|it| it.starts_with("app"))),
        [entry]
    );
    project.write("src/main.rs", &main(""));
    project.check(WRITE).says("recorded 0 known leaks").exits(0);
    assert_eq!(project.read("leaks.txt").lines().count(), 2);
}
