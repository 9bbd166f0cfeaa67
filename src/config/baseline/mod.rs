//! A baseline: the leaks that a project has today, and that do not fail a run.

mod key;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod text;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub use key::{DOC_TESTS, Key, MAIN, Target, doc_test_name};
use once_cell::sync::OnceCell;

use crate::base::Escaped;
use crate::config::Options;
use crate::sys;

static LOADED: OnceCell<(PathBuf, Baseline)> = OnceCell::new();

/// How much has leaked, or may.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
pub struct Allowance {
    pub blocks: usize,
    pub bytes: usize,
}

impl Allowance {
    /// The bytes of an entry from version 1, which had no bound.
    pub const ANY_BYTES: usize = usize::MAX;

    /// A leaked path or message is longer on another machine, and a buffer grows by doubling.
    pub fn with_room(self) -> Self {
        Self { bytes: self.bytes.saturating_mul(2).saturating_add(1024), ..self }
    }

    pub fn covers(self, other: Self) -> bool {
        self.blocks >= other.blocks && self.bytes >= other.bytes
    }

    /// Combines the blocks of both, and their bytes.
    pub fn zip(self, other: Self, combine: fn(usize, usize) -> usize) -> Self {
        Self { blocks: combine(self.blocks, other.blocks), bytes: combine(self.bytes, other.bytes) }
    }

    pub fn sum(all: impl IntoIterator<Item = Self>) -> Self {
        all.into_iter().fold(Self::default(), |sum, it| sum.zip(it, usize::saturating_add))
    }
}

#[derive(Default, PartialEq, Eq, Debug)]
pub struct Entry {
    pub amount: Allowance,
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
    pub fn update(&mut self, seen: &BTreeMap<Key, Allowance>, replaces: impl Fn(&Key) -> bool) {
        let is_vaguer = |old: &Key| {
            seen.keys()
                .any(|new| new.refines(old) && new.size == old.size && new.group() != old.group())
        };
        let mut dropped = self.take(|key| replaces(key) || is_vaguer(key));
        let seen = Vec::from_iter(seen);
        for group in seen.chunk_by(|a, b| a.0.group() == b.0.group()) {
            // Each run of a program has the allowance to itself, so the largest run's is enough.
            let is_rival = |key: &Key| key.group() == group[0].0.group();
            let rivals = self.entries.iter().filter(|it| is_rival(it.0));
            let (old, new) = (
                Allowance::sum(rivals.map(|it| it.1.amount)),
                Allowance::sum(group.iter().map(|it| *it.1)),
            );
            if old.covers(new) {
                continue;
            } else if new.covers(old) {
                dropped.extend(self.take(is_rival));
            }
            for &(key, &amount) in group {
                let entry = self.entries.entry(key.clone()).or_default();
                entry.amount = entry.amount.zip(amount, usize::max);
            }
        }
        for (old, comments) in dropped {
            let heirs = self.entries.iter_mut().filter(|it| it.0.refines(&old));
            heirs
                .min_by_key(|it| it.0.size != old.size)
                .into_iter()
                .for_each(|it| it.1.comments.extend(comments.clone()));
        }
    }

    /// Removes entries, and returns their comments.
    fn take(&mut self, is_taken: impl Fn(&Key) -> bool) -> Vec<(Key, Vec<String>)> {
        let keys = Vec::from_iter(self.entries.keys().filter(|key| is_taken(key)).cloned());
        keys.into_iter()
            .filter_map(|key| self.entries.remove_entry(&key))
            .map(|it| (it.0, it.1.comments))
            .collect()
    }

    pub fn amounts(&self) -> BTreeMap<Key, Allowance> {
        self.entries.iter().map(|(key, entry)| (key.clone(), entry.amount)).collect()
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

#[test]
fn many_runs_of_one_program_leave_the_entry_of_the_largest() {
    let mut baseline = Baseline::default();
    for (test, size) in [("main 1", 9), ("main 2", 30), ("main 3", 12)] {
        let key = Key::new(&Target::new("p", "p (bin)"), test, false, "f", size);
        baseline
            .update(&[(key, Allowance { blocks: 1, bytes: size })].into(), |old| old.test == test);
    }
    assert_eq!(
        Vec::from_iter(baseline.entries.keys().map(|it| (&*it.test, it.size))),
        [("main 2", 30)]
    );
    baseline.update(&BTreeMap::new(), |old| old.test == "main 2");
    assert!(baseline.entries.is_empty());
}
