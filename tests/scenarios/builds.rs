//! Other ways to build a program, and the short stress run.

use std::ffi::{CStr, CString, c_void};
use std::hint::black_box;

use crate::fixtures::{BUILD_TIMEOUT, build, cargo};
use crate::harness::Need::{Fixtures, Scan, Tool};
use crate::harness::{Program, Test};
use crate::sandboxes::in_a_container;
use crate::support::{Run, target_command};

fn load_plugin() -> *mut c_void {
    let path = CString::new(std::env::var("PLUGIN").unwrap()).unwrap();
    // SAFETY: the path is a C string.
    unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }
}

fn function_in(library: *mut c_void, name: &CStr) -> extern "C" fn() -> usize {
    // SAFETY: the plugin's functions take nothing, and return a word.
    unsafe {
        std::mem::transmute::<*mut c_void, Option<_>>(libc::dlsym(library, name.as_ptr())).unwrap()
    }
}

pub const TESTS: &[Test] = &[
    test!(
        other_allocators_and_features_give_the_same_verdicts,
        Scan,
        Fixtures,
        Tool("make", "--version")
    ),
    test!(with_link_time_optimisation_and_panics_that_abort, Scan, Fixtures),
    test!(in_a_library_that_is_unloaded, Scan, Fixtures),
    test!(a_thread_that_a_library_never_sees_is_given_the_stack_of_one_that_it_saw, Scan, Fixtures),
    test!(with_a_shared_std_as_in_the_tests_of_a_proc_macro_crate, Scan, Fixtures),
    test!(under_valgrind_it_stands_aside, Scan, Fixtures, Tool("valgrind", "--version")),
    test!(under_a_sanitizer_it_stands_aside, Scan, Fixtures),
    test!(numbers_hide_no_leak_in_an_executable_whose_heap_lies_low, Scan, Fixtures),
    test!(two_versions_link_into_one_program, Scan, Fixtures),
    test!(a_short_stress_run, Scan, Fixtures),
    test!(a_short_stress_run_under_the_command, Scan, Fixtures),
];

fn other_allocators_and_features_give_the_same_verdicts() {
    for features in ["", "mimalloc", "jemalloc", "deadlock_detection"] {
        let program = build(&format!("--example verdicts --features={features}"));
        Run::of(&mut target_command(&program)).leaks(105_340, 2137);
    }
}

fn with_link_time_optimisation_and_panics_that_abort() {
    let program = build("--example verdicts --profile hardened");
    Run::of(&mut target_command(&program))
        .leaks(105_340, 2137)
        .says("^    #0 .* verdicts::leak_and_keep");
}

fn in_a_library_that_is_unloaded() {
    let program = crate::harness::Program::new(|| {
        let library = load_plugin();
        function_in(library, c"leak_in_plugin")();
        // SAFETY: nothing of the library is used again.
        assert_eq!(unsafe { libc::dlclose(library) }, 0);
        crate::harness::on_a_thread(|| {});
    });
    program.env("PLUGIN", build("--example plugin")).run().leaks(77, 1).says(r"plugin\.rs");
}

fn a_thread_that_a_library_never_sees_is_given_the_stack_of_one_that_it_saw() {
    let program = crate::harness::Program::new(|| {
        let new = function_in(load_plugin(), c"new_in_plugin");
        let inverted = std::thread::spawn(move || !new()).join().unwrap();
        let (holding, held) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let mut owner = 0;
            *black_box(&mut owner) = !black_box(inverted);
            holding.send(()).unwrap();
            loop {
                std::thread::park();
                black_box(&owner);
            }
        });
        held.recv().unwrap();
    });
    program.env("PLUGIN", build("--example plugin")).run().runs_clean();
}

fn with_a_shared_std_as_in_the_tests_of_a_proc_macro_crate() {
    let run = |options| {
        let mut cargo = cargo();
        cargo
            .args("test --quiet --package shared-std".split(' '))
            .env("LEAKHOUND_OPTIONS", options);
        Run::within(BUILD_TIMEOUT, &mut cargo)
    };
    let clean = run("strict=0").never_says("ERROR").exits(0);
    assert_eq!(clean.all("incomplete: (std is a shared library)").len(), 1, "{}", clean.stderr);
    assert!(clean.stdout.contains("1 passed"), "{}", clean.stdout);
    assert!(!run("").status.success());
}

fn under_valgrind_it_stands_aside() {
    let mut valgrind = std::process::Command::new("valgrind");
    valgrind.args(["--quiet", "--error-exitcode=9"]).arg(build("--example verdicts"));
    Run::of(&mut valgrind).runs_clean();
}

fn under_a_sanitizer_it_stands_aside() {
    let mut cargo = cargo();
    cargo
        .args("rustc --example sanitized -- -Zsanitizer=leak".split(' '))
        .env("RUSTC_BOOTSTRAP", "sanitized");
    Run::within(BUILD_TIMEOUT, &mut cargo).exits(0);
    let program = crate::fixtures::target().join("debug/examples/sanitized");
    // The sanitizer sees the block at its own size, with no padding of ours.
    Run::of(&mut target_command(&program)).leaks(777, 1).never_says("leakhound:");
}

fn numbers_hide_no_leak_in_an_executable_whose_heap_lies_low() {
    let mut cargo = cargo();
    Run::within(
        BUILD_TIMEOUT,
        cargo.args("rustc --example low_heap -- -Crelocation-model=static".split(' ')),
    )
    .exits(0);
    Run::of(&mut target_command(&crate::fixtures::target().join("debug/examples/low_heap")))
        .leaks(100_000, 1000);
}

fn two_versions_link_into_one_program() {
    let (root, folder) =
        (env!("CARGO_MANIFEST_DIR"), crate::fixtures::target().join("two-versions"));
    let manifest = std::fs::read_to_string(format!("{root}/Cargo.toml")).unwrap();
    let dependencies =
        &manifest[manifest.find("[dependencies]").unwrap()..manifest.find("[lints]").unwrap()];
    let dependencies =
        dependencies.replace("path = \"macros\"", &format!("path = '{root}/macros'"));
    let main = "#[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
            fn main() {
                assert!(std::panic::catch_unwind(other::leaks).is_err());
                assert_eq!(other::leakhound_break_alloc.load(std::sync::atomic::Ordering::Relaxed), -1);
                std::thread::spawn(|| _ = std::hint::black_box(vec![1_u8; 33]).leak()).join().unwrap();
            }";
    let package =
        |name| format!("[package]\nname = '{name}'\nversion = '9.0.0'\nedition = '2024'\n");
    for (path, text) in [
        (
            "other/Cargo.toml",
            format!("{}[lib]\npath = '{root}/src/lib.rs'\n{dependencies}", package("leakhound")),
        ),
        (
            "Cargo.toml",
            format!(
                "{}[workspace]\n[dependencies]\nleakhound = {{ path = '{root}', default-features = false }}\n\
                 other = {{ path = 'other', package = 'leakhound' }}\n[profile.dev]\ndebug = 'limited'",
                package("both"),
            ),
        ),
        ("src/main.rs", main.to_owned()),
    ] {
        std::fs::create_dir_all(folder.join(path).parent().unwrap()).unwrap();
        std::fs::write(folder.join(path), text).unwrap();
    }
    Run::within(BUILD_TIMEOUT, cargo().args(["run", "--quiet"]).current_dir(folder)).leaks(33, 1);
}

fn a_short_stress_run() {
    let stress = || target_command(&build("--example stress"));
    Run::within(BUILD_TIMEOUT, stress().args(["12", "1"])).exits(0);
    let mut contained = in_a_container(Program { command: stress() }).command;
    Run::within(BUILD_TIMEOUT, contained.args(["6", "13"])).exits(0);
}

fn a_short_stress_run_under_the_command() {
    let mut cargo = cargo();
    cargo.args("build -p cargo-leakhound --manifest-path ../../Cargo.toml --target-dir".split(' '));
    let target = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    Run::within(BUILD_TIMEOUT, cargo.arg(target)).exits(0);
    let mut stress =
        target_command(&build("--example stress_under_the_command --features no_line"));
    stress.env("STRESS_UNDER", target.join("debug/cargo-leakhound"));
    Run::within(BUILD_TIMEOUT, stress.args(["12", "1"])).exits(0);
    Run::within(BUILD_TIMEOUT, &mut in_a_container(Program { command: stress }).command).exits(0);
}
