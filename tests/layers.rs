//! Each folder of `src` imports only the layers above it.
// The source is the same for every target, and an emulator is slow to read it.
#![cfg(all(target_arch = "x86_64", unix))]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

const LAYERS: [&str; 16] = [
    "sys", "base", "inspect", "config", "thread", "stack", "table", "slots", "heap", "scan",
    "graph", "trend", "symbols", "report", "runtime", "api",
];

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

/// Each file under `folder`, with its path from there and its code, less the comments.
fn files(folder: &Path) -> Vec<(PathBuf, String)> {
    let read = |path: PathBuf| {
        let name = Path::new(path.file_name().unwrap());
        if path.is_dir() {
            return files(&path).into_iter().map(|(rest, code)| (name.join(rest), code)).collect();
        }
        let code = fs::read_to_string(&path).unwrap();
        vec![(name.to_owned(), Regex::new("//.*").unwrap().replace_all(&code, "").into_owned())]
    };
    entries(folder).flat_map(read).collect()
}

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The names that `code` takes from the crate's root. Its module is `depth` levels below that.
fn taken_from_the_root(code: &str, depth: usize) -> Vec<&str> {
    let starts = Regex::new(&format!(r"\b(crate::|(super::){{{depth},}})")).unwrap();
    let mut names = Vec::new();
    for start in starts.find_iter(code) {
        let (rest, mut nesting, mut is_first) = (&code[start.end()..], 0, true);
        for token in rest.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_') {
            let (name, end) =
                token.split_at(token.len() - token.chars().last().unwrap().len_utf8());
            if is_first && (!name.is_empty() || end == "*") {
                names.push(if name.is_empty() { end } else { name });
                is_first = false;
            }
            nesting += i32::from(end == "{") - i32::from(end == "}");
            is_first |= end == "," && nesting == 1;
            if nesting <= 0 || !rest.starts_with('{') {
                break;
            }
        }
    }
    names
}

/// What the file at `path`, under `src`, imports and may not.
fn wrong_imports<'a>(path: &Path, code: &'a str) -> Vec<&'a str> {
    let layer = LAYERS.iter().position(|layer| path.starts_with(layer)).unwrap();
    let depth = path.components().count() - usize::from(path.ends_with("mod.rs"));
    // A module of tests is one level deeper than its file.
    let (main, tests) = code.split_once("mod tests {").unwrap_or((code, ""));
    let mut names =
        [taken_from_the_root(main, depth), taken_from_the_root(tests, depth + 1)].concat();
    names.retain(|name| !LAYERS[..=layer].contains(name));
    names
}

#[test]
fn the_source_is_the_layers_and_one_file() {
    let mut names =
        Vec::from_iter(entries(&source()).map(|path| path.file_name().unwrap().to_owned()));
    names.retain(|name| !LAYERS.iter().any(|layer| name == layer));
    assert_eq!(names, ["lib.rs"]);
}

#[test]
fn no_layer_imports_a_later_one() {
    for (path, code) in files(&source()).iter().filter(|(path, _)| path != Path::new("lib.rs")) {
        assert_eq!(wrong_imports(path, code), [""; 0], "in {}", path.display());
    }
}

#[test]
fn only_sys_asks_which_platform_it_is_on() {
    let asks =
        Regex::new(r"cfg(!|_attr)?\(.*\b(target_\w+|unix|windows|miri|leakhound_portable)\b")
            .unwrap();
    let calls =
        Regex::new(r"libc::|windows_sys::|sys::(linux|unix|windows)\b|by_platform").unwrap();
    for (path, code) in files(&source()).iter().filter(|(path, _)| !path.starts_with("sys")) {
        assert!(!asks.is_match(code), "in {}", path.display());
        assert!(path.starts_with("inspect") || !calls.is_match(code), "in {}", path.display());
    }
}

/// The files beside the one at `path` that its `code` takes something from, also through their `mod.rs`.
fn siblings_used(all: &BTreeMap<PathBuf, String>, path: &Path, code: &str) -> BTreeSet<PathBuf> {
    let (names, code) = (Regex::new(r"\w+").unwrap(), code.split("#[test]").next().unwrap());
    let code = code.split("mod tests {").next().unwrap().replace("super::super::", "");
    let file_of = |name: &str| {
        let exports = Regex::new(&format!(r"use (\w+)::[^;]*\b{name}\b")).unwrap();
        let exporter =
            exports.captures(&all[&path.with_file_name("mod.rs")]).map(|it| it[1].to_owned());
        let files = [Some(name.to_owned()), exporter].into_iter().flatten();
        files
            .map(|file| path.with_file_name(file + ".rs"))
            .find(|file| all.contains_key(file) && file != path)
    };
    let imports = Regex::new(r"super::(\{[^;]*\}|\w+)").unwrap();
    let imports = imports.captures_iter(&code).map(|it| it.get(1).unwrap().as_str());
    imports
        .flat_map(|import| names.find_iter(import))
        .filter_map(|name| file_of(name.as_str()))
        .collect()
}

#[test]
fn the_files_of_a_folder_import_one_another_in_no_circle() {
    let all = BTreeMap::from_iter(files(&source()));
    let inner =
        all.iter().filter(|(path, _)| !path.ends_with("mod.rs") && !path.ends_with("lib.rs"));
    let mut left =
        BTreeMap::from_iter(inner.map(|(path, code)| (path, siblings_used(&all, path, code))));
    assert!(left[&PathBuf::from("heap/realloc.rs")].contains(Path::new("heap/allocate.rs")));
    while let Some(leaf) =
        left.iter().find(|it| it.1.iter().all(|used| !left.contains_key(used))).map(|it| *it.0)
    {
        left.remove(leaf);
    }
    assert!(left.is_empty(), "{:?}", left.keys());
}

#[test]
fn an_import_that_points_the_wrong_way_is_seen_however_it_is_written() {
    for (path, code, expected) in [
        ("heap/free.rs", "use crate::{sys, table::{Flags, Record}};\nuse super::block;", &[][..]),
        ("heap/free.rs", "use crate::report::Report;", &["report"]),
        ("heap/free.rs", "use crate::{\n    base::{A, B},\n    scan,\n};", &["scan"]),
        ("heap/free.rs", "fn f() { crate::runtime::start(); }", &["runtime"]),
        ("heap/free.rs", "use super::super::api;", &["api"]),
        ("heap/mod.rs", "use super::graph::Graph;", &["graph"]),
        ("sys/linux/mod.rs", "use crate::Report; use crate::*;", &["Report", "*"]),
    ] {
        assert_eq!(wrong_imports(Path::new(path), code), expected, "{code}");
    }
}
