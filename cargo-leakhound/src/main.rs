//! `cargo leakhound`: checks programs that have no allocator line, through a preloaded tracker.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

mod arguments;
#[cfg(target_os = "linux")]
mod github;
#[cfg(target_os = "linux")]
mod launch;
#[cfg(target_os = "linux")]
mod library;
#[cfg(target_os = "linux")]
mod page;
#[cfg(target_os = "linux")]
mod program;
#[cfg(target_os = "linux")]
mod record;
#[cfg(target_os = "linux")]
mod run;
#[cfg(target_os = "linux")]
mod settings;
#[cfg(target_os = "linux")]
mod summary;
#[cfg(target_os = "linux")]
mod supervisor;
#[cfg(target_os = "linux")]
mod workspace;

use std::process::ExitCode;

use arguments::Arguments;

const LEAK_STATUS: u8 = 23;
const UNCHECKED_STATUS: u8 = 24;
const UNSUPPORTED: &str = "it works only on Linux with glibc, on x86-64 or 64-bit Arm";
const ALLOCATOR_LINE: &str = "Add leakhound to the project instead, with this line:
#[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();";

fn main() -> ExitCode {
    ExitCode::from(run().unwrap_or_else(|error| {
        eprintln!("cargo leakhound: {error:#}");
        2
    }))
}

fn parse_arguments() -> Arguments {
    // cargo passes the name of its subcommand.
    let words = std::env::args_os().skip(1).skip_while(|word| word == "leakhound");
    Arguments::split(words).unwrap_or_else(|error| error.exit())
}

#[cfg(target_os = "linux")]
fn run() -> anyhow::Result<u8> {
    if std::env::args_os().nth(1).is_some_and(|word| word == run::START) {
        supervisor::restore_environment();
        return Err(run::start(&Vec::from_iter(std::env::args_os().skip(2))));
    }
    let arguments = parse_arguments();
    anyhow::ensure!(library::IS_BUILT, "{UNSUPPORTED}. {ALLOCATOR_LINE}");
    run::run(arguments, &library::Libraries::install()?)
}

#[cfg(not(target_os = "linux"))]
fn run() -> anyhow::Result<u8> {
    parse_arguments();
    anyhow::bail!("{UNSUPPORTED}. {ALLOCATOR_LINE}")
}
