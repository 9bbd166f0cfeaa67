//! Starts one program with the library preloaded.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::arguments::setting;
use crate::program::{self, Obstacle};

/// The first argument with which cargo calls this command as its runner.
pub const RUNNER: &str = "__runner";
/// Holds the [`Plan`].
pub const PLAN: &str = "CARGO_LEAKHOUND_PLAN";
/// The file that describes a [`Launch`], beside its reports.
pub const LAUNCH_FILE: &str = "launch";

/// What the command tells its runner.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub library: PathBuf,
    /// Each launch makes a folder in this one.
    pub logs: PathBuf,
    pub options: String,
    /// The runner that the user had set, with its arguments.
    pub users_runner: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub program: PathBuf,
    pub not_checked: Option<String>,
    /// For a bundle of doc tests: their names, in the order of their numbers.
    pub doc_tests: Vec<String>,
    /// Where it runs, which is its package's folder.
    pub folder: PathBuf,
}

/// Runs a program for cargo. Returns only if that fails.
pub fn run_for_cargo(words: Vec<OsString>) -> anyhow::Result<anyhow::Error> {
    let plan: Plan = serde_json::from_str(&env::var(PLAN).context("only cargo calls the runner")?)?;
    let program = Path::new(words.first().context("no program was given")?).canonicalize()?;
    let mut line =
        plan.users_runner.iter().map(OsStr::new).chain(words.iter().map(OsString::as_os_str));
    let mut command = Command::new(line.next().unwrap_or_default());
    command.args(line);
    let is_listing = env::var_os("NEXTEST").is_some() && words.iter().any(|word| word == "--list");
    if !is_listing {
        let obstacle = program::obstacle(&program);
        let folder = tempfile::tempdir_in(&plan.logs)?.keep();
        let launch = Launch {
            not_checked: obstacle.map(|obstacle| obstacle.reason().to_owned()),
            doc_tests: doc_tests(&program),
            folder: env::current_dir()?,
            program,
        };
        std::fs::write(folder.join(LAUNCH_FILE), serde_json::to_vec(&launch)?)?;
        // A test of a program's status, or a doc test that should panic, must not see ours.
        let log = setting("log_path", &folder.join("report").to_string_lossy().replace('%', "%%"))?;
        let options = format!(
            "{}{log} log_suffix=.json format=json exitcode=0 report_clean=1 report_unused=1",
            plan.options
        );
        let is_target = |folder: &&Path| folder.join("CACHEDIR.TAG").exists();
        let siblings = launch.program.ancestors().find(is_target).map(|folder| folder.join(""));
        prepare(
            &mut command,
            &plan.library,
            obstacle,
            &options,
            [Some(launch.program), siblings].into_iter().flatten(),
        );
    }
    Ok(anyhow::Error::new(command.exec())
        .context(format!("cannot run {:?}", command.get_program())))
}

/// Since the edition 2024, rustdoc merges doc tests into one program, whose functions are numbered.
fn doc_tests(program: &Path) -> Vec<String> {
    let is_bundle = program.ends_with("rust_out") && program::is_doc_test_bundle(program);
    let list =
        is_bundle.then(|| Command::new(program).args(["--list", "--format=terse"]).output().ok());
    let list = list.flatten().map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
    list.unwrap_or_default()
        .lines()
        .filter_map(|line| Some(line.strip_suffix(": test")?.to_owned()))
        .collect()
}

/// Becomes the program, so that its streams, signals and status are its own. Returns only if that fails.
pub fn exec(words: &[OsString], library: &Path, options: &str) -> anyhow::Result<anyhow::Error> {
    let (name, arguments) =
        words.split_first().context("exec needs a program: cargo leakhound exec -- PROGRAM")?;
    let folders = env::var_os("PATH").filter(|_| !name.as_encoded_bytes().contains(&b'/'));
    let on_path = folders
        .and_then(|all| env::split_paths(&all).map(|it| it.join(name)).find(|it| it.is_file()));
    let program = on_path.unwrap_or_else(|| name.into());
    let resolved = program.canonicalize().with_context(|| format!("cannot run {name:?}"))?;
    let obstacle = program::obstacle(&resolved);
    obstacle.inspect(|it| eprintln!("leakhound: {name:?} is not checked: {}", it.reason()));
    let mut command = Command::new(program);
    prepare(command.arg0(name).args(arguments), library, obstacle, options, [resolved]);
    Ok(anyhow::Error::new(command.exec()).context(format!("cannot run {name:?}")))
}

fn prepare(
    command: &mut Command,
    library: &Path,
    obstacle: Option<Obstacle>,
    options: &str,
    programs: impl IntoIterator<Item = PathBuf>,
) {
    if obstacle.is_none_or(Obstacle::allows_preload) {
        let others = env::var_os("LD_PRELOAD").filter(|others| !others.is_empty());
        let libraries = Vec::from_iter([library.into()].into_iter().chain(others));
        let programs = Vec::from_iter(programs.into_iter().map(PathBuf::into_os_string));
        command
            .env("LD_PRELOAD", libraries.join(OsStr::new(":")))
            .env("LEAKHOUND_OPTIONS", options);
        command.env("LEAKHOUND_PROGRAMS", programs.join(OsStr::new("\n")));
    }
}
