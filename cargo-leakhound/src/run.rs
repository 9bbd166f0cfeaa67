//! One run of the command: its folder, its plan, and its status.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::{env, fs};

use anyhow::Context;

use crate::arguments::{Action, Arguments, Format};
use crate::launch::Launch;
use crate::library::Libraries;
use crate::page::Page;
use crate::record::{self, HEADER};
use crate::summary::Summary;
use crate::workspace::{self, Workspace};
use crate::{github, supervisor};

/// The first argument with which this command calls itself, so that the relay sees the first `exec` too.
pub const START: &str = "__start";

/// Becomes the program that these words name. Returns only if that fails.
pub fn start(words: &[OsString]) -> anyhow::Error {
    let error = Command::new(&words[0]).args(&words[1..]).exec();
    anyhow::Error::new(error).context(format!("cannot run {:?}", words[0]))
}

/// Returns the status to exit with.
pub fn run(mut arguments: Arguments, libraries: &Libraries) -> anyhow::Result<u8> {
    let is_exec = arguments.action == Action::Exec;
    // If cargo cannot read the workspace, it will say so itself when it is asked to build.
    let (workspace, no_workspace) = match (!is_exec).then(|| Workspace::ask_cargo(&arguments)) {
        Some(Err(error)) => (Workspace::default(), Some(error)),
        asked => (asked.transpose()?.unwrap_or_default(), None),
    };
    workspace.apply_settings(&mut arguments)?;
    let arguments = &arguments;
    let page = arguments.html.as_deref().map(Page::at).transpose()?;
    let folder = libraries.new_run_folder()?;
    let plan = folder.path().join(record::PLAN);
    fs::write(&plan, write_plan(arguments, &workspace, folder.path())?)?;

    let mut command = Command::new(env::current_exe()?);
    let relay = folder.path().join(record::RELAY).into_os_string();
    command.arg(START).args(command_line(arguments));
    let ended = supervisor::run(command, &relay)?;
    let launches = Launch::gather(folder.path(), ended.interrupt)?;

    let mut summary = Summary::of(&launches, &workspace, arguments);
    if let Some(error) = no_workspace.filter(|_| ended.status.success()) {
        summary
            .add_not_checked("workspace", &format!("cargo does not list its binaries: {error:#}"));
    }
    let plan = fs::read(plan)?;
    for entry in record::values(&plan[HEADER..], "target").filter(|it| it[0] == record::MISSED) {
        let name = String::from_utf8_lossy(&entry[1..]);
        let reason = "it was started as another user, or in a sandbox, from where it cannot report";
        summary.add_not_checked(name.split('/').next().unwrap_or_default(), reason);
    }
    if plan[record::WENT_BLIND] != 0 && launches.is_empty() && !arguments.has_cargo_flag("--no-run")
    {
        let reason = "no program was seen to start, and cargo or nextest is not a dynamic executable for glibc";
        summary.add_not_checked("workspace", reason);
    }
    if is_exec {
        // The program has printed its own findings.
        eprint!("{}", summary.gaps());
    } else {
        github::publish(&summary)?;
        eprint!("{}", summary.growth());
        match arguments.format {
            Format::Text => eprint!("{summary}"),
            Format::Json => println!("{}", serde_json::to_string(&summary)?),
        }
    }
    if let Some(page) = page {
        let mut words = command_line(arguments);
        // Arguments after the first few may be secrets, and a page is passed around.
        words.truncate(if is_exec { 1 } else { 2 });
        let names = words.iter().filter_map(|it| Path::new(it).file_name()?.to_str());
        page.write(&summary, &Vec::from_iter(names).join(" "), code_of(ended.status))?;
    }
    if is_exec {
        supervisor::share_the_fate_of(ended.status, folder);
    }
    Ok(match code_of(ended.status) {
        0 => summary.status(),
        code => code,
    })
}

fn code_of(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

fn command_line(arguments: &Arguments) -> Vec<OsString> {
    let has_run = arguments.rest.first().is_some_and(|word| word == "run" || word == "r");
    let action: &[&str] = match arguments.action {
        Action::Exec => return arguments.rest.clone(),
        Action::Nextest if has_run => &["nextest"],
        Action::Nextest => &["nextest", "run"],
        Action::Run => &["run"],
        Action::Test => &["test"],
    };
    let action = action.iter().map(OsString::from);
    [workspace::cargo()].into_iter().chain(action).chain(arguments.rest.clone()).collect()
}

/// What the relay needs: which programs to check, and how.
fn write_plan(
    arguments: &Arguments,
    workspace: &Workspace,
    folder: &Path,
) -> anyhow::Result<Vec<u8>> {
    let mut plan = vec![0; HEADER];
    let mut add = |name: &str, value: &OsStr| {
        plan.extend([name.as_bytes(), b"=", value.as_encoded_bytes(), b"\0"].concat());
    };
    add("options", arguments.tracker_options()?.as_ref());
    add("project", arguments.default_options.as_ref());
    add("seen", folder.join("seen").as_ref());
    match arguments.action {
        Action::Exec => add("program", program_of(&arguments.rest)?.as_ref()),
        _ => add("quiet", "1".as_ref()),
    }
    if arguments.html.is_some() {
        add("page", "1".as_ref());
    }
    if arguments.action == Action::Run
        || (arguments.action == Action::Exec && arguments.html.is_some())
        || arguments.watch.is_some()
    {
        let watch = arguments.watch.unwrap_or(0.0);
        add("outermost_defaults", format!("report_on_interrupt=1 watch={watch}").as_ref());
    }
    workspace.folders().for_each(|folder| add("folder", folder.join("").as_ref()));
    for (package, target) in workspace.targets() {
        add(
            "target",
            format!("{}{}/{}", record::NOT_MISSED as char, target.name, package.name).as_ref(),
        );
    }
    Ok(plan)
}

fn program_of(words: &[OsString]) -> anyhow::Result<PathBuf> {
    let name = words.first().context("exec needs a program: cargo leakhound exec -- PROGRAM")?;
    let found = which::which(name).with_context(|| format!("cannot run {name:?}"))?;
    Ok(found.canonicalize()?)
}
