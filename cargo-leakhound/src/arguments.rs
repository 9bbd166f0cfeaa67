//! The command line.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, ValueEnum};

const EXAMPLES: &str = "\
Examples:
  cargo leakhound test --workspace          unit, integration and doc tests
  cargo leakhound nextest -E 'test(parse)'  the same under cargo-nextest
  cargo leakhound run --watch --html run.html   what grows, and who holds it
  cargo leakhound exec -- target/release/tool input.txt

  cargo leakhound test --baseline leaks.txt --write-baseline    record today's leaks
  cargo leakhound test --baseline leaks.txt                     fail only on new ones

All other arguments go to cargo. The status is cargo's if that fails; else 23 for a leak or a heap
error; and else 24 if some program could not be checked.
[workspace.metadata.leakhound] holds settings for everyone, and LEAKHOUND_OPTIONS takes further options.";

/// Checks tests and programs for memory leaks, in Rust and in C, with no edit and no rebuild.
#[derive(Parser, Debug)]
#[command(bin_name = "cargo leakhound", version, after_help = EXAMPLES, arg_required_else_help = true)]
#[command(override_usage = "cargo leakhound <ACTION> [OPTIONS] [CARGO ARGUMENTS] [-- ARGUMENTS]")]
pub struct Arguments {
    pub action: Action,
    /// A file of known leaks: only new or larger ones fail
    #[arg(long, value_name = "PATH")]
    pub baseline: Option<PathBuf>,
    /// Record this run's leaks in that file, and pass
    #[arg(long)]
    pub write_baseline: bool,
    /// A file with a leak:PATTERN on each line
    #[arg(long, value_name = "PATH")]
    pub suppressions: Option<PathBuf>,
    /// Let the target of this name go unchecked; it is still listed
    #[arg(long, value_name = "NAME")]
    pub allow_unchecked: Vec<String>,
    /// With run and exec: report what grows, every 3 seconds or as given, and sum it up at the end
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "3", value_parser = seconds)]
    pub watch: Option<f64>,
    /// Write the findings as one page, which needs no network
    #[arg(long, value_name = "PATH")]
    pub html: Option<PathBuf>,
    /// With json, the summary is the last line of stdout
    #[arg(long, default_value = "text")]
    pub format: Format,
    /// What goes to cargo, or the program that `exec` runs.
    #[arg(skip)]
    pub rest: Vec<OsString>,
    /// From the manifest. `LEAKHOUND_OPTIONS` overrides them.
    #[arg(skip)]
    pub default_options: String,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Eq, Debug)]
pub enum Action {
    /// Run `cargo test`
    Test,
    /// Run `cargo nextest run`
    Nextest,
    /// Run `cargo run`
    Run,
    /// Run any program, which reports on stderr as it would with the allocator line
    Exec,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Eq, Debug)]
pub enum Format {
    Text,
    Json,
}

impl Arguments {
    /// Our own options may stand anywhere among cargo's, up to a `--` or the program of `exec`.
    pub fn split(mut words: impl Iterator<Item = OsString>) -> Result<Self, clap::Error> {
        let (mut own, mut rest, mut action) = (vec![OsString::new()], Vec::new(), None);
        while let Some(word) = words.next() {
            match word.to_str().map(|word| word.split_inclusive('=').next().unwrap_or(word)) {
                Some(
                    "--baseline" | "--suppressions" | "--format" | "--allow-unchecked" | "--html",
                ) => own.extend([word].into_iter().chain(words.next())),
                Some(
                    "--baseline=" | "--suppressions=" | "--format=" | "--allow-unchecked="
                    | "--html=" | "--watch=" | "--watch" | "--write-baseline" | "--help" | "-h",
                ) => own.push(word),
                _ if action.is_none() => own.push(action.insert(word).clone()),
                Some("--") if action.as_ref().is_some_and(|it| it == "exec") => {
                    rest.extend(&mut words)
                }
                text if text == Some("--") || action.as_ref().is_some_and(|it| it == "exec") => {
                    rest.extend([word].into_iter().chain(&mut words));
                }
                _ => rest.push(word),
            }
        }
        let this = Self { rest, ..Self::try_parse_from(own)? };
        if this.watch.is_some() && !matches!(this.action, Action::Run | Action::Exec) {
            let message = "--watch is for run and exec; in a test, call leakhound::check_growth";
            return Err(Self::command().error(ErrorKind::ArgumentConflict, message));
        }
        Ok(this)
    }

    fn cargos_words(&self) -> impl Iterator<Item = &str> {
        self.rest.iter().take_while(|it| *it != "--").filter_map(|it| it.to_str())
    }

    pub fn has_cargo_flag(&self, name: &str) -> bool {
        self.cargos_words().any(|word| word == name)
    }

    /// Each value of one of cargo's own options.
    pub fn cargo_options(&self, name: &str) -> impl Iterator<Item = &str> {
        let before = [""].into_iter().chain(self.cargos_words());
        before.zip(self.cargos_words()).filter_map(move |(before, word)| {
            let joined = word.strip_prefix(name).filter(|rest| !rest.is_empty());
            let joined = joined
                .and_then(|rest| rest.strip_prefix('=').or((name.len() == 2).then_some(rest)));
            (before == name).then_some(word).or(joined)
        })
    }

    /// What the tracker sets after `LEAKHOUND_OPTIONS`. Programs run in other folders, so paths are whole.
    pub fn tracker_options(&self) -> anyhow::Result<String> {
        let has_file = self.baseline.is_some() || !self.write_baseline;
        ensure!(has_file, "--write-baseline needs --baseline PATH, or `baseline` in the manifest");
        let mut options = match (self.action, self.format) {
            (Action::Exec, Format::Text) => "",
            (Action::Exec, Format::Json) => "format=json",
            _ => "report_unused=1",
        }
        .to_owned();
        for (name, path) in [("baseline", &self.baseline), ("suppressions", &self.suppressions)] {
            let Some(path) = path else { continue };
            let whole = std::path::absolute(path)?;
            if name == "baseline" && self.write_baseline {
                let create = |folder| {
                    fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder))
                };
                whole
                    .parent()
                    .map(create)
                    .transpose()
                    .with_context(|| format!("cannot write --baseline {path:?}"))?;
                options += " write_baseline=1";
            } else {
                let hint = if name == "baseline" { ", which --write-baseline makes" } else { "" };
                path.metadata()
                    .with_context(|| format!("cannot read the {name} {path:?}{hint}"))?;
            }
            options += &setting(name, &whole.to_string_lossy())?;
        }
        Ok(options)
    }
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.parse().ok().filter(|it| (0.1..=1e6).contains(it));
    seconds.ok_or("expected a number of seconds, from 0.1 to 1000000")
}

/// A space, and then `name='value'`.
fn setting(name: &str, value: &str) -> anyhow::Result<String> {
    let Some(quote) = ['\'', '"'].into_iter().find(|&quote| !value.contains(quote)) else {
        bail!("the path {value:?} has both kinds of quote, which LEAKHOUND_OPTIONS cannot hold");
    };
    Ok(format!(" {name}={quote}{value}{quote}"))
}

#[test]
fn our_options_are_taken_from_among_cargos() {
    let split = |line: &str| Arguments::split(line.split(' ').map(OsString::from)).unwrap();
    let test = split("test -p a --baseline b --target=c --format=json -- --format terse");
    assert_eq!(
        (test.action, test.format, test.baseline.as_deref()),
        (Action::Test, Format::Json, Some("b".as_ref()))
    );
    assert_eq!(test.rest, ["-p", "a", "--target=c", "--", "--format", "terse"]);
    assert_eq!(
        ["--target", "-p", "--format"].map(|name| test.cargo_options(name).next()),
        [Some("c"), Some("a"), None]
    );
    for line in ["exec --suppressions s -- ls --help", "--suppressions s exec ls --help"] {
        assert_eq!(split(line).rest, ["ls", "--help"]);
    }
}
