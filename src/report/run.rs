//! Which target this process is, and how it was started, as a baseline names them.

use std::path::Path;

use crate::config::{self, DOC_TESTS, Key, MAIN, Target};
use crate::{symbols, thread};

pub struct Run {
    pub target: Target,
    pub is_test_binary: bool,
    /// It takes the place of a test's name, for what no test allocated.
    pub main: String,
    has_filter: bool,
}

impl Run {
    pub fn current() -> Self {
        let (name, is_test_binary) = symbols::program_name();
        let (launch, path) = (config::launch(), std::env::current_exe().unwrap_or_default());
        let package = launch.and_then(|it| it.value("package")).map(str::to_owned);
        let package = package.or_else(|| std::env::var("CARGO_PKG_NAME").ok()).unwrap_or_default();
        let source = match is_test_binary {
            true => root_source(&path),
            false if path.parent().is_some_and(|it| it.ends_with("examples")) => {
                Some("example".into())
            }
            false => Some("bin".into()),
        };
        let name = match source {
            _ if name == "rust_out" => DOC_TESTS.to_owned(),
            Some(source) => format!("{name} ({source})"),
            None => name,
        };
        let target = Target::new(&package, &name);

        let arguments =
            Vec::from_iter(std::env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned()));
        let main = match launch.filter(|_| config::is_quiet()) {
            Some(launch) if target.is_doc_tests() => {
                config::doc_test_name(launch.value("test").unwrap_or(MAIN))
            }
            Some(_) => MAIN.to_owned(),
            None => main_with(&arguments),
        };
        let has_filter = arguments
            .iter()
            .any(|it| !it.starts_with('-') || it.starts_with("--skip") || it == "--ignored");
        Self { target, is_test_binary, main, has_filter }
    }

    /// Whether this process would have seen the entry's leak, had it been there.
    pub fn has_run(&self, key: &Key) -> bool {
        // Under the command, all the runs of a program answer together.
        let is_mains =
            || key.test == self.main || (config::is_quiet() && self.main == MAIN && key.is_mains());
        let is_seen =
            || !key.is_mains() && thread::local().busy(|_| thread::is_known_name(&key.test));
        key.target.may_be(&self.target)
            && match self.target.is_doc_tests() {
                true => key.test == self.main && !key.is_mains(),
                false => is_mains() || is_seen(),
            }
    }

    /// The same, or the entry is for a test that no longer exists.
    pub fn is_due(&self, key: &Key) -> bool {
        let runs_all = self.is_test_binary && !self.has_filter;
        self.has_run(key) || (runs_all && key.target == self.target && !key.is_mains())
    }
}

/// A package may have a library, a binary and a test of one name. The file in which rustc lists an
/// executable's sources begins with the target's own.
fn root_source(executable: &Path) -> Option<String> {
    let text = std::fs::read_to_string(executable.with_extension("d")).ok()?;
    let sources = text.lines().next()?.split_once(": ")?.1.replace("\\ ", "\0");
    let first = sources.split(' ').next()?.replace('\0', " ");
    let parts = Vec::from_iter(first.split(['/', '\\']));
    Some(parts[parts.len().saturating_sub(2)..].join("/"))
}

/// A lone process must not drop the entry of a run with other arguments, which does other things. A
/// path differs from one checkout to the next, and any argument may be a secret.
fn main_with(arguments: &[String]) -> String {
    let words = Vec::from_iter(arguments.iter().filter(|it| !it.contains(['/', '\\'])));
    // This is FNV-1a. std's hashes may change between releases, and this one is stored.
    let bytes = words.iter().flat_map(|word| word.bytes().chain([0]));
    let hash = bytes
        .fold(0x811C_9DC5, |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    if words.is_empty() { MAIN.to_owned() } else { format!("{MAIN} {hash:08x}") }
}
