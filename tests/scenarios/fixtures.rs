//! Builds the programs in `tests/fixtures`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::support::{Run, lines};

pub const BUILD_TIMEOUT: Duration = Duration::from_secs(900);

/// Where cargo builds them.
pub fn target() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("fixtures")
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures"));
    cargo.env("CARGO_TARGET_DIR", target());
    cargo
        .env("CARGO_TERM_COLOR", "never")
        .env("RUST_BACKTRACE", "0")
        .env_remove("LEAKHOUND_OPTIONS");
    cargo
}

/// Runs `cargo build` with `arguments`, and returns the last file that it made.
pub fn build(arguments: &str) -> PathBuf {
    let mut command = cargo();
    // Flags after `--` are for the last crate only, so nothing else is built again.
    command
        .args([
            if arguments.contains(" -- ") { "rustc" } else { "build" },
            "--message-format=json-render-diagnostics",
        ])
        .args(arguments.split(' '));
    let output = Run::within(BUILD_TIMEOUT, &mut command).exits(0).stdout;
    let made =
        lines(r#""filenames":\["([^"]+)""#).captures_iter(&output).last().unwrap()[1].to_owned();
    made.into()
}
