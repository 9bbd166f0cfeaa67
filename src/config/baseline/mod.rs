//! A baseline: the leaks that a project has today, and that do not fail a run.

#[cfg(any(test, fuzzing))]
pub mod properties;
mod text;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use once_cell::sync::OnceCell;
pub use text::plain;

use crate::base::Escaped;
use crate::config::Options;
use crate::sys;

static LOADED: OnceCell<(PathBuf, Baseline)> = OnceCell::new();

/// It has no line and no path, so that it outlasts edits and is the same in any checkout.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct Key {
    pub program: String,
    pub test: String,
    pub is_cycle: bool,
    pub site: String,
    /// It only tells apart the causes of one site. A leak that changes its size is still known.
    pub size: usize,
}

impl Key {
    pub fn new(program: &str, test: &str, is_cycle: bool, site: &str, size: usize) -> Self {
        Self { program: plain(program), test: plain(test), is_cycle, site: plain(site), size }
    }
}

#[derive(Default, PartialEq, Eq, Debug)]
pub struct Entry {
    pub blocks: usize,
    /// The lines that the user has written above it.
    comments: Vec<String>,
}

#[derive(Default, PartialEq, Eq, Debug)]
pub struct Baseline {
    pub entries: BTreeMap<Key, Entry>,
    /// Those after the last entry.
    comments: Vec<String>,
}

impl Baseline {
    /// The error names the file.
    pub fn read(path: &Path, may_be_missing: bool) -> Result<Self, String> {
        let mut bytes = Vec::new();
        let read = sys::when_not_in_use(|| File::open(path))
            .and_then(|it| it.take(text::MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        let outcome = match read {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.to_string()),
            Err(_) if !may_be_missing => {
                Err("there is no such file; write_baseline=1 makes it".to_owned())
            }
            _ => Self::parse(&bytes).map_err(|error| error.to_string()),
        };
        outcome.map_err(|cause| format!("baseline '{}': {cause}", Escaped(&path.to_string_lossy())))
    }

    /// Records what was `seen`, in place of the entries that it `replaces`. Any other only grows.
    pub fn update(&mut self, seen: &BTreeMap<Key, usize>, replaces: impl Fn(&Key) -> bool) {
        self.entries.retain(|key, _| seen.contains_key(key) || !replaces(key));
        for (key, &blocks) in seen {
            let entry = self.entries.entry(key.clone()).or_default();
            entry.blocks = if replaces(key) { blocks } else { blocks.max(entry.blocks) };
        }
    }
}

/// Its path, and what it held at the start.
pub fn baseline() -> Option<&'static (PathBuf, Baseline)> {
    LOADED.get()
}

/// Runs at start, so that a clean run notices a broken file too. It uses the global allocator.
pub fn load_baseline(options: &Options) -> Result<(), String> {
    if options.baseline.is_empty() {
        let error = "write_baseline=1 needs a file: add baseline=PATH";
        return if options.write_baseline { Err(error.to_owned()) } else { Ok(()) };
    }
    // The program may change its directory, and the file may be a link that must stay one.
    let path =
        std::fs::canonicalize(options.baseline).or_else(|_| std::path::absolute(options.baseline));
    let path = path.unwrap_or_else(|_| options.baseline.into());
    let baseline = Baseline::read(&path, options.write_baseline)?;
    let _ = LOADED.set((path, baseline));
    Ok(())
}
