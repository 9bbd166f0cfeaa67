//! Each program ends as checked, or as not checked.

use crate::project::{FREES_TWICE, Project, doc_test, has_nextest, leak, main, manifest, test};
use crate::support::Run;

const WRAPPER: &str = "#!/bin/sh\necho wrapped >> wrapped\nexec \"$@\"\n";
const APP: &str = r#"env!("CARGO_BIN_EXE_app")"#;

fn allocator(alloc: &str, dealloc: &str) -> String {
    format!(
        "use std::alloc::{{GlobalAlloc, Layout, System}};
        static mut MEMORY: [u8; 1 << 24] = [0; 1 << 24];
        static USED: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        #[global_allocator] static OWN: Own = Own;
        struct Own;
        unsafe impl GlobalAlloc for Own {{
            unsafe fn alloc(&self, layout: Layout) -> *mut u8 {{ {alloc} }}
            unsafe fn dealloc(&self, at: *mut u8, layout: Layout) {{ {dealloc} }}
        }}\n"
    )
}

#[test]
fn an_allocator_is_judged_by_whether_it_calls_malloc_even_with_lto_and_no_symbols() {
    let bump = "let start = (&raw mut MEMORY).cast::<u8>()
        .add(USED.fetch_add(layout.size() + layout.align(), std::sync::atomic::Ordering::SeqCst));
        start.add(start.align_offset(layout.align()))";
    let forwards = allocator("System.alloc(layout)", "System.dealloc(at, layout)");
    let project = Project::new(&[
        (
            "Cargo.toml",
            &manifest("app", 2024, "[profile.release]\nlto = true\nstrip = true\nopt-level = 1"),
        ),
        ("tests/my-arena.rs", &(allocator(bump, "") + &test("passes", ""))),
        ("tests/forwards.rs", &(forwards + &test("loses", &leak(411)))),
        ("src/lib.rs", ""),
    ]);
    for profile in ["dev", "release"] {
        let check = |more: &str| project.check(&format!("test --profile {profile} --test {more}"));
        check("my-arena")
            .says("NOT CHECKED: my-arena: .*wrapping.*--allow-unchecked my-arena$")
            .exits(24);
        check("my-arena --allow-unchecked my-arena").says("allowed: my-arena").exits(0);
        check("forwards").says("411 bytes").never_says("NOT CHECKED").exits(23);
    }
}

#[test]
fn a_program_with_std_as_a_shared_library_is_checked() {
    let manifest = manifest("app", 2024, "[lib]\nproc-macro = true");
    let project =
        Project::new(&[("Cargo.toml", &manifest), ("src/lib.rs", &test("loses", &leak(420)))]);
    project.check("test").says("420 bytes").never_says("NOT CHECKED").exits(23);
    project.check("test --no-run").says("checked 0 programs").exits(0);
}

#[test]
fn a_test_is_checked_behind_any_runner_or_is_called_unchecked() {
    let nextest = "experimental = ['wrapper-scripts']\nscripts.wrapper.w.command = 'sh wrap'
        [[profile.default.scripts]]\nfilter = 'all()'\nrun-wrapper = 'w'";
    let project = Project::new(&[
        ("src/lib.rs", &(test("known", &leak(414)) + &test("loses", &leak(413)))),
        (".cargo/config.toml", "[env]\nLEAKHOUND_OPTIONS = \"suppression_rules='leak:known'\""),
        (".config/nextest.toml", nextest),
        ("wrap", WRAPPER),
        (
            "static.c",
            "#include <unistd.h>\nint main(int n, char **words) { execv(words[1], words + 1); }",
        ),
    ]);
    project.shell("cc -static static.c -o static");
    let behind = |runner: &str| {
        project.check(&format!("test --lib --config target.'cfg(unix)'.runner={runner}"))
    };
    for runner in ["'./wrap'", "'./static'"] {
        behind(runner).says("413 bytes").never_says("414 bytes").says("1 known leak$").exits(23);
    }
    assert_eq!(project.read("wrapped"), "wrapped\n");
    behind("['env','-i']").says("413 bytes").exits(23);
    behind("'true'").says("NOT CHECKED: app: its runner, true, did not start it").exits(24);
    if has_nextest() {
        project.check("nextest").says("413 bytes").never_says("NOT CHECKED").exits(23);
        assert_eq!(project.read("wrapped"), "wrapped\n".repeat(3));
    }
}

#[test]
fn a_binary_is_checked_however_a_test_starts_it() {
    let run = |how: &str| {
        format!("assert!(std::process::Command::new{how}.status().unwrap().success());")
    };
    let system = format!(
        r#"unsafe extern "C" {{ fn system(line: *const u8) -> i32; }}
        assert_eq!(unsafe {{ system(concat!("'", {APP}, "'\0").as_ptr()) }}, 0);"#
    );
    let tests = [
        test("starts_it_with_no_environment", &run(&format!("({APP}).env_clear()"))),
        test(
            "starts_it_through_a_shell",
            &run(&format!(r#"("sh").args(["-c", "env $0; exit", {APP}])"#)),
        ),
        test(
            "starts_it_from_its_folder",
            &run(&format!(r#"("./app").current_dir(&{APP}[..{APP}.len() - 3])"#)),
        ),
        test("starts_it_through_system", &system),
    ];
    let project = Project::new(&[
        ("src/main.rs", &main(&leak(416))),
        ("tests/cli.rs", &tests.concat()),
        ("target/there", ""),
    ]);
    let run = Run::of(
        project.leakhound("test").env("CARGO_BUILD_BUILD_DIR", project.root().join("objects")),
    );
    let starters =
        run.says("1 cause of 1664 leaked bytes$").exits(23).all("app, started by starts_it_(.*)");
    assert_eq!(
        starters,
        ["from_its_folder", "through_a_shell", "through_system", "with_no_environment"]
    );
}

#[test]
fn a_program_that_gives_no_verdict_does_not_pass() {
    let body = format!(
        r#"unsafe extern "C" {{ fn _exit(status: i32) -> !; }}
        if std::env::args().len() > 1 {{ free_twice() }} {} unsafe {{ _exit(0) }}"#,
        leak(417)
    );
    let project = Project::new(&[
        ("src/main.rs", &(main(&body) + FREES_TWICE)),
        ("alone.rs", &main("")),
        ("script", WRAPPER),
    ]);
    project.check("run").says("NOT CHECKED: app: it was killed, or ended by `_exit`").exits(24);
    project
        .check("run --allow-unchecked app -- twice")
        .says("attempting double-free")
        .says("app::free_twice")
        .exits(23);
    project.check("exec target/debug/app").says("NOT CHECKED: app").exits(24);
    project.check("exec ./script").says("it is a script").exits(24);
    project.shell("rustc -Ctarget-feature=+crt-static alone.rs");
    project.check("exec ./alone").says("it is linked statically").exits(24);
    project.check("exec --allow-unchecked alone ./alone").exits(0);
    for options in ["enabled=0", "detect_leaks=0", "record_all=0", "exitcode=0"] {
        project.write("src/main.rs", &main(&leak(417)));
        Run::of(project.leakhound("run").env("LEAKHOUND_OPTIONS", options)).exits(0);
    }
}

#[test]
fn a_heap_error_is_in_the_summary_though_its_tests_output_is_swallowed() {
    let source = FREES_TWICE.replace("fn free_twice", "pub fn free_twice")
        + &test("misuses", "free_twice()")
        + &doc_test("documented", "app::free_twice();");
    let project = Project::new(&[("src/lib.rs", &source)]);
    let is_whole =
        |run: Run| run.says("attempting double-free").says("^previously allocated by").exits(23);
    is_whole(project.check("test --doc")).says(r"in: +src/lib.rs - documented \(line \d+\)");
    if has_nextest() {
        is_whole(project.check("nextest"));
    }
}

#[test]
fn mains_dead_frames_hide_no_leak_though_the_loader_has_started_the_tracker() {
    // No later call reaches so deep, to overwrite the pointer.
    let deep = format!("fn deep(n: u32) {{ if n > 0 {{ deep(n - 1) }} else {{ {} }} }}", leak(9));
    let project = Project::new(&[("src/main.rs", &(main("deep(5000)") + &deep))]);
    project.check("run -q").says("1 cause of 9 leaked bytes").exits(23);
    project.check("exec target/debug/app").leaks(9, 1);
}
