//! Gives each program the name that cargo has for it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::launch::Launch;
use crate::record::{is_same_target, target_of};
use crate::workspace::Workspace;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Program {
    /// What `--allow-unchecked` takes.
    pub target: String,
    package: String,
    /// For a test binary, what it was built from.
    source: Option<String>,
    pub is_doc_test: bool,
}

impl Program {
    pub fn of(launch: &Launch, workspace: &Workspace) -> Self {
        let (name, has_hash) =
            target_of(launch.program.file_name().unwrap_or_default().as_encoded_bytes());
        let is_doc_test = name == b"rust_out";
        let package = workspace.packages.iter().find(|it| it.name == launch.package);
        let target =
            package.into_iter().flat_map(|it| &it.targets).find(|target| match is_doc_test {
                true => !target.is(&["bin", "example", "test", "bench", "custom-build"]),
                false => is_same_target(target.name.as_bytes(), name),
            });
        let unlisted = || {
            if is_doc_test {
                launch.package.clone()
            } else {
                String::from_utf8_lossy(name).into_owned()
            }
        };
        Self {
            target: target.map_or_else(unlisted, |it| it.name.clone()),
            package: launch.package.clone(),
            source: has_hash.then(|| root_source(&launch.program)).flatten(),
            is_doc_test,
        }
    }

    /// A target's own name, unless others of the run have it too.
    pub fn names(all: &BTreeSet<&Self>) -> BTreeMap<Self, String> {
        let mut counts = BTreeMap::<_, usize>::new();
        all.iter().for_each(|it| *counts.entry((&it.target, it.is_doc_test)).or_default() += 1);
        let name = |it: &Self| match &it.source {
            _ if it.is_doc_test => format!("doc tests of {}", it.target),
            Some(source) if counts[&(&it.target, false)] > 1 => format!("{}, {source}", it.target),
            _ => it.target.clone(),
        };
        all.iter().map(|&it| (it.clone(), name(it))).collect()
    }
}

/// The file in which rustc lists an executable's sources begins with the target's own.
fn root_source(executable: &Path) -> Option<String> {
    let text = std::fs::read_to_string(executable.with_extension("d")).ok()?;
    let sources = text.lines().next()?.split_once(": ")?.1.replace("\\ ", "\0");
    Some(sources.split(' ').next()?.replace('\0', " "))
}
