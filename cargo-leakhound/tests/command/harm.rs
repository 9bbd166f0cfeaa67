//! Tests run as cargo would run them, and a program that is not checked does not notice.

use crate::project::{COMMAND, Project, doc_test, leak, main, test};
use crate::support::Run;

#[test]
fn each_doc_test_runs_once_in_a_process_of_its_own() {
    let start = r#"pub fn start() {
        static STARTED: std::sync::OnceLock<()> = std::sync::OnceLock::new();
        STARTED.set(()).unwrap();
        let log = std::fs::File::options().create(true).append(true).open("ran");
        std::io::Write::write_all(&mut log.unwrap(), b"x").unwrap();
    }
    "#;
    let passing =
        start.to_owned() + &doc_test("a", "app::start();") + &doc_test("b", "app::start();");
    let project = Project::new(&[("src/lib.rs", &passing)]);
    project.check("test --doc").says("checked 1 program: doc tests of app").exits(0);
    assert_eq!(project.read("ran"), "xx");
    project.write(
        "src/lib.rs",
        &(doc_test("a", "std::process::exit(0);") + &doc_test("b", "panic!();")),
    );
    assert!(
        project
            .check("test --doc -- --test-threads=1")
            .exits(101)
            .stdout
            .contains("1 passed; 1 failed")
    );
}

#[test]
fn no_program_finds_anything_of_ours_in_its_environment() {
    let body = r#"for (name, value) in std::env::vars() { println!("{name}={value}") }
        std::process::Command::new("sh").args(["-c", "env -i env; env"]).status().unwrap();"#;
    let build = main(r#"std::fs::write("built", format!("{:?}", std::env::vars())).unwrap()"#);
    let project = Project::new(&[("src/main.rs", &main(body)), ("build.rs", &build)]);
    let preloaded = |mut command: std::process::Command| {
        Run::of(command.env("LD_PRELOAD", "libm.so.6")).exits(0).stdout
    };
    let (checked, mut plain) =
        (preloaded(project.leakhound("run")), project.command(env!("CARGO")));
    assert!(
        !project.read("built").contains("LEAKHOUND") && !project.read("built").contains("relay.so")
    );
    plain.arg("run");
    let sorted =
        |text: &str| std::collections::BTreeSet::from_iter(text.lines().map(str::to_owned));
    assert_eq!(sorted(&checked), sorted(&preloaded(plain)));
}

#[test]
fn other_allocators_sanitizers_and_users_run_as_ever() {
    let tools = r#"use std::os::unix::process::CommandExt;
        let mut tools = ["./over_jemalloc", "./sanitized", "/bin/true"].map(std::process::Command::new);
        if std::env::var_os("IS_ROOT").is_some() { tools[2].uid(65534); }
        for mut tool in tools {
            let output = tool.output().unwrap();
            assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        }"#;
    let over_jemalloc =
        "#include <stdlib.h>\nvoid *mallocx(size_t, int);\nint main() { free(mallocx(100, 0)); }";
    let project = Project::new(&[
        ("src/lib.rs", &test("runs_tools", tools)),
        ("plain.c", "int main() {}"),
        ("je.c", over_jemalloc),
    ]);
    let built = Run::of(project.command("cc").args(["je.c", "-ljemalloc", "-o", "over_jemalloc"]));
    if !built.status.success() && std::env::var_os("CI").is_none() {
        return eprintln!("skipped: there is no jemalloc");
    }
    let is_root =
        project.shell("cc plain.c -fsanitize=address -o sanitized && id -u").stdout == "0\n";
    let run = Run::of(project.leakhound("test --lib").envs(is_root.then_some(("IS_ROOT", "1"))));
    run.says("no leaks").exits(0);
    project
        .check("exec ./over_jemalloc")
        .says("NOT CHECKED: over_jemalloc: its malloc is not glibc's")
        .exits(24);
    project.check("exec ./sanitized").says("a sanitizer checks it").exits(0);
    let run =
        Run::of(project.leakhound("test --lib -- nothing").env("LD_PRELOAD", "libjemalloc.so.2"));
    run.says("NOT CHECKED: app: its malloc").exits(24);
}

#[test]
fn an_exit_on_a_thread_in_a_container_gets_its_verdict() {
    let contain = "#include <linux/filter.h>\n#include <sys/prctl.h>\n#include <unistd.h>
        int main(int count, char **words) {
            struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, 0x7fff0000);
            struct sock_fprog filter = {1, &allow};
            return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &filter) || execvp(words[1], words + 1);
        }";
    let body = format!(
        "std::thread::spawn(|| {{ {} }}).join().unwrap();
        let _held = std::hint::black_box(vec![vec![1_u8; 100]; 10]);
        std::thread::spawn(|| std::process::exit(0));
        loop {{ std::hint::black_box(vec![1; 10]); }}",
        leak(33)
    );
    let project = Project::new(&[("src/main.rs", &main(&body)), ("contain.c", contain)]);
    project.shell("cc contain.c -o contain && cargo build");
    for _ in 0..5 {
        Run::of(project.command("./contain").args([COMMAND, "exec", "target/debug/app"]))
            .leaks(33, 1);
    }
}

#[test]
fn run_and_exec_keep_the_programs_streams_and_the_users_runner() {
    let config = "target.'cfg(unix)'.runner = ['sh', '-c', 'echo runner; exec \"$0\"']";
    let source = main(&format!("println!(\"out\"); {}", leak(7)));
    let project = Project::new(&[("src/main.rs", &source), (".cargo/config.toml", config)]);
    assert_eq!(
        project.check("run -q").says("1 cause of 7 leaked bytes").exits(23).stdout,
        "runner\nout\n"
    );
    assert_eq!(project.check("exec -- target/debug/app").leaks(7, 1).stdout, "out\n");
    project.check("exec true").runs_clean();
    project.check("exec no-such-program").says("cannot run \"no-such-program\"").exits(2);
    project.check("test --no-such-option").says("unexpected argument").exits(1);
}

#[test]
fn a_thread_with_the_smallest_stack_can_start_a_program() {
    let body = r#"let start = || std::process::Command::new(env!("CARGO_BIN_EXE_app")).status();
        let thread = std::thread::Builder::new().stack_size(1).spawn(start).unwrap();
        assert!(thread.join().unwrap().unwrap().success());"#;
    let project =
        Project::new(&[("src/main.rs", &main("")), ("tests/it.rs", &test("starts", body))]);
    project.check("test --test it").says("checked 2 programs: app; it").exits(0);
}
