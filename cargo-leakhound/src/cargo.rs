//! Runs cargo, with this command as the runner of each program that it builds.

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use cargo_config2::Config;

use crate::arguments::{Action, Arguments, Format};
use crate::launch::{PLAN, Plan, RUNNER};
use crate::summary::Summary;
use crate::{ALLOCATOR_LINE, LEAK_STATUS};

/// The target that the preloaded library was built for.
const TARGET: &str = env!("TARGET");

/// Returns the status to exit with.
pub fn run(arguments: &Arguments, library: &Path) -> anyhow::Result<u8> {
    let config = Config::load().context("cannot read cargo's configuration")?;
    for target in config.build_target_for_config(arguments.cargo_option("--target"))? {
        ensure!(
            target.triple() == TARGET,
            "it can check only {TARGET}, and not {}. {ALLOCATOR_LINE}",
            target.triple()
        );
    }
    let users_runner = config.runner(TARGET)?.map(|runner| {
        let words = [runner.path.into_os_string()].into_iter().chain(runner.args);
        words.map(|word| word.to_string_lossy().into_owned()).collect()
    });
    let logs = tempfile::Builder::new().prefix("cargo-leakhound.").tempdir()?;
    let plan = Plan {
        library: library.to_owned(),
        logs: logs.path().to_owned(),
        options: arguments.tracker_options()?,
        users_runner: users_runner.unwrap_or_default(),
    };

    let has_run = arguments.rest.first().is_some_and(|word| word == "run" || word == "r");
    let action: &[&str] = match arguments.action {
        Action::Nextest if has_run => &["nextest"],
        Action::Nextest => &["nextest", "run"],
        Action::Run => &["run"],
        Action::Test | Action::Exec => &["test"],
    };
    // cargo splits a runner at its spaces, and this path has none.
    let runner = format!("/proc/{}/exe {RUNNER}", std::process::id());
    let status = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
        .args(action)
        .args(&arguments.rest)
        .env(format!("CARGO_TARGET_{}_RUNNER", TARGET.to_uppercase().replace('-', "_")), runner)
        .env(PLAN, serde_json::to_string(&plan)?)
        .status()
        .context("cannot run cargo")?;

    let mut summary = Summary::read(logs.path())?;
    if arguments.action == Action::Test && config.cargo_version()?.minor < 89 {
        summary
            .add_not_checked("doc tests", "cargo gives them to a runner only from version 1.89 on");
    }
    if env::var_os("GITHUB_ACTIONS").is_some_and(|value| value == "true") {
        let root = env::var_os("GITHUB_WORKSPACE")
            .map_or_else(env::current_dir, |root| Ok(root.into()))?;
        summary.annotations(root.as_ref()).for_each(|line| println!("{line}"));
    }
    match arguments.format {
        Format::Text => eprint!("{summary}"),
        Format::Json => println!("{}", serde_json::to_string(&summary)?),
    }
    Ok(match status.code().or(status.signal().map(|signal| 128 + signal)) {
        Some(0) if summary.has_findings() => LEAK_STATUS,
        code => code.unwrap_or(1) as u8,
    })
}
