//! `track_malloc!`: C's blocks are tracked like Rust's. Elsewhere it only has to build.

#[path = "scenarios/harness.rs"]
#[macro_use]
#[allow(dead_code, unused_macros, reason = "it is shared with the scenarios")]
mod harness;
#[cfg(all(target_os = "linux", target_env = "gnu", not(leakhound_portable)))]
#[path = "malloc/cases.rs"]
mod cases;
mod support;

#[global_allocator]
static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
leakhound::track_malloc!();

fn main() -> std::process::ExitCode {
    if let Some(program) = harness::chosen_program() {
        program();
        return std::process::ExitCode::SUCCESS;
    }
    harness::run_tests(&[
        #[cfg(all(target_os = "linux", target_env = "gnu", not(leakhound_portable)))]
        cases::TESTS,
    ])
}
