//! What the summary says.

use crate::project::{Project, doc_test, leak, manifest, test};
use crate::support::Run;

fn project(edition: u32) -> Project {
    let library = doc_test("documented", &leak(3000))
        + "/// ```should_panic\n/// panic!();\n/// ```\n"
        + "pub fn lose(bytes: usize) { std::mem::forget(std::hint::black_box(vec![0_u8; bytes])) }\n"
        + &test("a_unit_test_with_a_long_name", "lose(100)");
    Project::new(&[
        ("Cargo.toml", &manifest("app", edition, "")),
        ("src/lib.rs", &library),
        ("tests/the-api.rs", &test("outside", "app::lose(20)")),
    ])
}

#[test]
fn each_kind_of_test_is_named_and_a_cause_is_given_once() {
    for edition in [2021, 2024] {
        project(edition)
            .check("test")
            .says("^leakhound: checked 3 programs: app; doc tests of app; the-api$")
            .says(r"^   in: +a_unit_test_with_a_long_name \(app\)\n +outside \(the-api\)$")
            .says(r"^   in: +src/lib.rs - documented \(line 1\) \(doc tests of app\)$")
            .says("^leakhound: 2 causes of 3120 leaked bytes$")
            .exits(23);
    }
}

#[test]
fn json_and_github_get_the_same_findings() {
    let project = project(2024);
    project.write("rules", "leak:@app::lose\nleak:nothing");
    let json = project.check("test --tests --suppressions rules --format json").exits(0).stdout;
    let json: serde_json::Value = serde_json::from_str(json.lines().last().unwrap()).unwrap();
    assert_eq!(json["unused_rules"], serde_json::json!(["leak:nothing"]));
    assert_eq!(
        (&json["version"], &json["known"], &json["checked"][1]),
        (&1.into(), &2.into(), &"the-api".into())
    );

    let mut command = project.leakhound("test --lib");
    command.env("GITHUB_ACTIONS", "true").env("GITHUB_WORKSPACE", project.root());
    let run = Run::of(command.env("GITHUB_STEP_SUMMARY", project.root().join("page"))).exits(23);
    assert!(run.stdout.contains("::error file=src/lib.rs,line=8,"), "{}", run.stdout);
    assert!(project.read("page").contains("\n    leakhound: 1 cause of 100 leaked bytes\n"));
}

#[test]
fn a_rule_is_offered_only_for_the_users_own_function_and_says_what_else_it_hides() {
    let shout =
        "std::mem::forget(std::hint::black_box(std::hint::black_box(\"a\").to_uppercase()));";
    let tests = test("twice", &format!("{}\n{}", leak(31), leak(32))) + &test("shouts", shout);
    let project = Project::new(&[("src/lib.rs", &tests)]);
    let run = project.check("test --lib").says("That rule also hides 1 other cause").exits(23);
    run.never_says("debug = true");
    // With no debug information, an inlined test's site is a function of std's.
    let run = project.check("test --lib --release").says("build with `debug = true`").exits(23);
    run.never_says("suppress: leak:@(test|str)::");
}
