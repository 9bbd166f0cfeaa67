//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, bail};
use clap::{Parser, ValueEnum};

const EXAMPLES: &str = "\
Examples:
  cargo leakhound test --workspace          unit, integration and doc tests
  cargo leakhound nextest -E 'test(parse)'  the same under cargo-nextest
  cargo leakhound run --example server
  cargo leakhound exec -- target/release/tool input.txt

  cargo leakhound test --baseline leaks.txt --write-baseline    record today's leaks
  cargo leakhound test --baseline leaks.txt                     fail only on new ones

All other arguments go to cargo. The status is cargo's if that fails, and else 23 for a leak.
LEAKHOUND_OPTIONS takes further options.";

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
    #[arg(long, requires = "baseline")]
    pub write_baseline: bool,
    /// A file with a leak:PATTERN on each line
    #[arg(long, value_name = "PATH")]
    pub suppressions: Option<PathBuf>,
    /// With json, the summary is the last line of stdout
    #[arg(long, default_value = "text")]
    pub format: Format,
    /// What goes to cargo, or the program that `exec` runs.
    #[arg(skip)]
    pub rest: Vec<OsString>,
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
                Some("--baseline" | "--suppressions" | "--format") => {
                    own.extend([word].into_iter().chain(words.next()))
                }
                Some(
                    "--baseline=" | "--suppressions=" | "--format=" | "--write-baseline" | "--help"
                    | "-h",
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
        Ok(Self { rest, ..Self::try_parse_from(own)? })
    }

    /// The value of one of cargo's own options.
    pub fn cargo_option(&self, name: &str) -> Option<&str> {
        let words = Vec::from_iter(
            self.rest.iter().take_while(|it| *it != "--").filter_map(|it| it.to_str()),
        );
        let joined = words.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        joined.or_else(|| words.windows(2).find(|pair| pair[0] == name).map(|pair| pair[1]))
    }

    /// The value of `LEAKHOUND_OPTIONS` for the programs. They run in other folders, so paths are whole.
    pub fn tracker_options(&self) -> anyhow::Result<String> {
        let mut options = std::env::var("LEAKHOUND_OPTIONS").unwrap_or_default();
        for (name, path) in [("baseline", &self.baseline), ("suppressions", &self.suppressions)] {
            let Some(path) = path else { continue };
            if name == "suppressions" || !self.write_baseline {
                path.metadata().with_context(|| format!("cannot read --{name} {path:?}"))?;
            }
            options += &setting(name, &std::path::absolute(path)?.to_string_lossy())?;
        }
        Ok(options + if self.write_baseline { " write_baseline=1" } else { "" })
    }
}

/// A space, and then `name='value'`.
pub fn setting(name: &str, value: &str) -> anyhow::Result<String> {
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
        ["--target", "-p", "--format"].map(|name| test.cargo_option(name)),
        [Some("c"), Some("a"), None]
    );
    for line in ["exec --suppressions s -- ls --help", "--suppressions s exec ls --help"] {
        assert_eq!(split(line).rest, ["ls", "--help"]);
    }
}
