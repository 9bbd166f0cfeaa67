//! Each test runs one of this binary's functions as a program of its own, with the tracker
//! installed, and checks what that process prints and its status.

#[macro_use]
mod harness;
#[path = "../support/mod.rs"]
mod support;

mod adoption;
mod allocator;
mod breaks;
#[cfg(target_os = "linux")]
mod builds;
mod causes;
#[cfg(target_os = "linux")]
mod faults;
mod fixtures;
#[cfg(target_os = "linux")]
mod forks;
mod formats;
mod growth;
#[cfg(target_os = "linux")]
mod hazards;
mod heap_errors;
#[cfg(target_os = "linux")]
mod kernel;
mod leaks;
#[cfg(target_os = "linux")]
mod names;
mod options;
#[cfg(target_os = "linux")]
mod pages;
mod production;
mod roots;
#[cfg(target_os = "linux")]
mod sandboxes;
#[cfg(target_os = "linux")]
mod signals;
#[cfg(target_os = "linux")]
mod stacks;
mod stale;
mod suite;
mod suppressions;
mod tasks;
mod tools;
#[cfg(target_os = "linux")]
mod waits;
#[cfg(windows)]
mod windows;

use std::process::ExitCode;

#[global_allocator]
static ALLOC: leakhound::Tracker = leakhound::Tracker::new();

fn main() -> ExitCode {
    if let Some(program) = harness::chosen_program() {
        program();
        return ExitCode::SUCCESS;
    }
    harness::run_tests(&[
        adoption::TESTS,
        allocator::TESTS,
        breaks::TESTS,
        #[cfg(target_os = "linux")]
        builds::TESTS,
        causes::TESTS,
        #[cfg(target_os = "linux")]
        faults::TESTS,
        #[cfg(target_os = "linux")]
        forks::TESTS,
        formats::TESTS,
        growth::TESTS,
        #[cfg(target_os = "linux")]
        hazards::TESTS,
        heap_errors::TESTS,
        #[cfg(target_os = "linux")]
        kernel::TESTS,
        leaks::TESTS,
        #[cfg(target_os = "linux")]
        names::TESTS,
        options::TESTS,
        #[cfg(target_os = "linux")]
        pages::TESTS,
        production::TESTS,
        roots::TESTS,
        #[cfg(target_os = "linux")]
        sandboxes::TESTS,
        #[cfg(target_os = "linux")]
        signals::TESTS,
        #[cfg(target_os = "linux")]
        stacks::TESTS,
        stale::TESTS,
        suite::TESTS,
        suppressions::TESTS,
        tasks::TESTS,
        tools::TESTS,
        #[cfg(target_os = "linux")]
        waits::TESTS,
        #[cfg(windows)]
        windows::TESTS,
    ])
}
