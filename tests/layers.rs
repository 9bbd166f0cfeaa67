//! Each folder of `src` imports only the layers above it.
// The source is the same for every target, and an emulator is slow to read it.
#![cfg(all(target_arch = "x86_64", unix))]

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

const LAYERS: [&str; 13] = [
    "sys", "base", "config", "thread", "stack", "table", "heap", "scan", "graph", "symbols",
    "report", "runtime", "api",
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
    let asks = r"cfg(!|_attr)?\(.*\b(target_\w+|unix|windows|miri|leakhound_portable)\b|libc::|windows_sys::";
    let asks = Regex::new(asks).unwrap();
    for (path, code) in files(&source()).iter().filter(|(path, _)| !path.starts_with("sys")) {
        assert!(!asks.is_match(code), "in {}", path.display());
    }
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
