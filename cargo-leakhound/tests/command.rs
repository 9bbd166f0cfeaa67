//! The command, on small projects that know nothing of leakhound.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

#[path = "../../tests/support/mod.rs"]
mod support;

use std::path::Path;
use std::process::Command;

use support::Run;

const LIBRARY: &str = r#"
/// ```
/// assert_eq!(1, 1);
/// ```
///
/// ```should_panic
/// panic!();
/// ```
///
/// ```
/// std::mem::forget(std::hint::black_box(vec![0_u8; 3000]));
/// ```
pub fn lose(bytes: usize) {
    std::mem::forget(std::hint::black_box(vec![0_u8; bytes]));
}

#[test]
fn a_unit_test_with_a_long_name() {
    lose(100);
}

#[test]
fn runs_a_shell() {
    assert!(std::process::Command::new("sh").args(["-c", "exit 0"]).status().unwrap().success());
}
"#;

const OWN_ALLOCATOR: &str = "
use std::alloc::{GlobalAlloc, Layout, System};
struct Own;
unsafe impl GlobalAlloc for Own {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 { unsafe { System.alloc(layout) } }
    unsafe fn dealloc(&self, at: *mut u8, layout: Layout) { unsafe { System.dealloc(at, layout) } }
}
#[global_allocator]
static OWN: Own = Own;
";

fn project(edition: u32) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (path, text) in [
        ("Cargo.toml", &*format!("[package]\nname = 'app'\nedition = '{edition}'")),
        ("src/lib.rs", LIBRARY),
        ("src/main.rs", "fn main() { println!(\"out\"); app::lose(7) }"),
        ("tests/api.rs", "#[test] fn outside() { app::lose(20) }"),
        ("tests/own.rs", OWN_ALLOCATOR),
    ] {
        let path = folder.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    folder
}

fn command(folder: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cargo-leakhound"));
    command.arg("leakhound").args(line.split(' ')).current_dir(folder);
    for name in ["CARGO_TARGET_DIR", "GITHUB_ACTIONS", "LEAKHOUND_OPTIONS"] {
        command.env_remove(name);
    }
    command
}

fn run(folder: &Path, line: &str) -> Run {
    Run::of(&mut command(folder, line))
}

#[test]
fn each_kind_of_test_is_named_and_a_cause_is_given_once() {
    for (edition, doc_test) in
        [(2021, r"src/lib.rs \(line 10\)"), (2024, r"src/lib.rs - lose \(line 10\)")]
    {
        run(project(edition).path(), "test")
            .says(r"^   in: +a_unit_test_with_a_long_name \(app-\w+\)\n +outside \(api-\w+\)$")
            .says(&format!(r"^   in: +{doc_test} \(doc tests\)$"))
            .says(r"^leakhound: NOT CHECKED: own-\w+: it has a global allocator of its own")
            .says("^leakhound: 2 causes of 3120 leaked bytes$")
            .exits(23);
    }
}

#[test]
fn a_baseline_and_rules_hold_across_the_run_and_under_nextest() {
    let folder = project(2024);
    let folder = folder.path();
    run(folder, "test --baseline known.txt --write-baseline").exits(0);
    run(folder, "test --baseline known.txt").says("no leaks in the checked programs").exits(0);
    std::fs::write(folder.join("rules"), "leak:@app::lose\nleak:nothing").unwrap();
    let json = run(folder, "test --tests --suppressions rules --format json").exits(0).stdout;
    let json: serde_json::Value = serde_json::from_str(json.lines().last().unwrap()).unwrap();
    assert_eq!(json["unused_rules"], serde_json::json!(["leak:nothing"]));

    let planted = "\n\n#[test] fn outside() { app::lose(20); Box::leak(Box::new(1_u64)); }";
    std::fs::write(folder.join("tests/api.rs"), planted).unwrap();
    let has_nextest =
        Command::new("cargo").args(["nextest", "--version"]).output().unwrap().status.success();
    assert!(has_nextest || std::env::var_os("CI").is_none());
    for action in ["test", "nextest"].into_iter().take(1 + usize::from(has_nextest)) {
        let mut command = command(folder, &format!("{action} --baseline known.txt"));
        let run = Run::of(command.env("GITHUB_ACTIONS", "true").env("GITHUB_WORKSPACE", folder));
        let run = run.says("^leakhound: 1 cause of 8 leaked bytes$").exits(23);
        assert!(run.stdout.contains("::error file=tests/api.rs,line=3,"), "{}", run.stdout);
    }
}

#[test]
fn run_and_exec_keep_the_programs_streams_and_the_users_runner() {
    let folder = project(2024);
    let folder = folder.path();
    std::fs::create_dir(folder.join(".cargo")).unwrap();
    let config = "target.'cfg(unix)'.runner = ['sh', '-c', 'echo runner; exec \"$0\"']";
    std::fs::write(folder.join(".cargo/config.toml"), config).unwrap();
    assert_eq!(
        run(folder, "run -q").says("1 cause of 7 leaked bytes").exits(23).stdout,
        "runner\nout\n"
    );
    assert_eq!(run(folder, "exec -- target/debug/app").leaks(7, 1).stdout, "out\n");
    run(folder, "exec true").runs_clean();
    run(folder, "test --no-such-option").says("unexpected argument").exits(1);
    run(folder, "test --target x86_64-unknown-linux-musl").says("global_allocator").exits(2);

    let mut rustc = Command::new("rustc");
    std::fs::write(folder.join("alone.rs"), "fn main() {}").unwrap();
    Run::of(rustc.args(["-Ctarget-feature=+crt-static", "alone.rs"]).current_dir(folder)).exits(0);
    run(folder, "exec ./alone").says("is not checked: it is linked statically").exits(0);
}
