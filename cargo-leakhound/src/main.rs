//! `cargo leakhound`: checks programs that have no allocator line, through a preloaded tracker.
#![cfg_attr(not(unix), allow(dead_code))]

mod arguments;
#[cfg(unix)]
mod cargo;
#[cfg(unix)]
mod launch;
#[cfg(unix)]
mod library;
#[cfg(unix)]
mod program;
#[cfg(unix)]
mod summary;

use std::process::ExitCode;

use arguments::Arguments;

const LEAK_STATUS: u8 = 23;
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

#[cfg(unix)]
fn run() -> anyhow::Result<u8> {
    use arguments::{Action, Format};

    if std::env::args_os().nth(1).is_some_and(|word| word == launch::RUNNER) {
        return Err(launch::run_for_cargo(std::env::args_os().skip(2).collect())?);
    }
    let arguments = parse_arguments();
    anyhow::ensure!(!library::BYTES.is_empty(), "{UNSUPPORTED}. {ALLOCATOR_LINE}");
    let library = library::install()?;
    if arguments.action != Action::Exec {
        return cargo::run(&arguments, &library);
    }
    let format = if arguments.format == Format::Json { " format=json" } else { "" };
    Err(launch::exec(&arguments.rest, &library, &(arguments.tracker_options()? + format))?)
}

#[cfg(not(unix))]
fn run() -> anyhow::Result<u8> {
    parse_arguments();
    anyhow::bail!("{UNSUPPORTED}. {ALLOCATOR_LINE}")
}
