//! What an entry of a baseline is for.

use std::fmt::Write;

/// A package or a site that is not known.
pub const UNKNOWN: &str = "?";
/// The target of a package's doc tests.
pub const DOC_TESTS: &str = "doc tests";
/// The test of what no test allocated.
pub const MAIN: &str = "main";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct Target {
    pub package: String,
    /// Cargo's name for it. Where that is known, what it was built from follows in brackets.
    pub name: String,
}

impl Target {
    pub fn new(package: &str, name: &str) -> Self {
        Self { package: plain(package), name: plain(name) }
    }

    /// What is not known of either is taken to agree.
    pub fn may_be(&self, other: &Self) -> bool {
        let is_short_for = |a: &Self, b: &Self| b.name.split(" (").next() == Some(&a.name);
        (self.package == other.package || [&*self.package, &other.package].contains(&UNKNOWN))
            && (self.name == other.name || is_short_for(self, other) || is_short_for(other, self))
    }

    pub fn is_doc_tests(&self) -> bool {
        self.name == DOC_TESTS
    }
}

/// It has no line and no whole path, so that it outlasts edits and is the same in any checkout.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct Key {
    pub target: Target,
    pub test: String,
    pub is_cycle: bool,
    pub site: String,
    /// The size of the first block. It only tells apart the causes of one site.
    pub size: usize,
}

impl Key {
    pub fn new(target: &Target, test: &str, is_cycle: bool, site: &str, size: usize) -> Self {
        let (test, site) = match target.is_doc_tests() {
            true => (doc_test_name(&plain(test)), doc_test_site(&plain(site))),
            false => (test.to_owned(), site.to_owned()),
        };
        Self { target: target.clone(), test: plain(&test), is_cycle, site: plain(&site), size }
    }

    /// Whether no test allocated it. A hash of the arguments may follow the word.
    pub fn is_mains(&self) -> bool {
        self.test.split(' ').next() == Some(MAIN)
    }

    /// The same for the causes of one site in one test, whatever their sizes.
    pub fn group(&self) -> (&Target, &str, bool, &str) {
        (&self.target, if self.is_mains() { MAIN } else { &self.test }, self.is_cycle, &self.site)
    }

    /// Whether this is `older`, told more exactly.
    pub fn refines(&self, older: &Self) -> bool {
        let is_unnamed = older.is_mains() && (self.is_mains() || self.target.is_doc_tests());
        self.target.may_be(&older.target)
            && (self.test == older.test || is_unnamed)
            && (self.is_cycle, &self.site) == (older.is_cycle, &older.site)
    }
}

/// Replaces what would end a field or a line, or hide one. A name that has been through this stays.
fn plain(name: &str) -> String {
    let mut text = String::new();
    for (at, character) in name.char_indices() {
        let is_at_end = at == 0 || at + character.len_utf8() == name.len();
        let is_special = character.is_control()
            || "|\u{FEFF}\u{2028}\u{2029}".contains(character)
            || (is_at_end && character.is_whitespace())
            || (at == 0 && ("#=>".contains(character) || name.starts_with("<<")));
        let _ = if is_special {
            write!(text, "{}", character.escape_unicode())
        } else {
            text.write_char(character)
        };
    }
    if text.is_empty() { "?".to_owned() } else { text }
}

/// rustdoc's name for a doc test, less its line. Signs go as they do from a thread's name.
pub fn doc_test_name(name: &str) -> String {
    let name = name.split(" (line ").next().unwrap_or(name).trim_end_matches([' ', '-']);
    name.replace(|it: char| !it.is_alphanumeric() && !" :_-./<>?".contains(it), "_")
}

/// rustdoc wraps a doc test in a function that is named by its line, or in a numbered module.
fn doc_test_site(site: &str) -> String {
    let is_wrapper =
        |part: &&str| part.starts_with("_doctest_main_") || part.starts_with("__doctest_");
    let parts = Vec::from_iter(site.split("::").filter(|part| !is_wrapper(part)));
    parts.join("::").replace("doctest_bundle_2024", "rust_out")
}

#[test]
fn a_doc_test_has_one_key_wherever_it_stands_and_however_it_is_built() {
    let key = |test, site| Key::new(&Target::new("app", DOC_TESTS), test, false, site, 8);
    let alone =
        key("src/lib.rs - A<T,U>::f (line 10)", "rust_out::main::_doctest_main_src_lib_rs_10_0");
    assert_eq!(
        alone,
        key("src/lib.rs - A<T_U>::f (line 71)", "doctest_bundle_2024::__doctest_3::main")
    );
    assert_eq!((&*alone.test, &*alone.site), ("src/lib.rs - A<T_U>::f", "rust_out::main"));
    assert_ne!(alone, key("src/lib.rs - A<T,U>::g (line 10)", "rust_out::main"));
}

#[test]
fn targets_differ_only_in_what_is_known_of_both() {
    let may_be =
        |a: [&str; 2], b: [&str; 2]| Target::new(a[0], a[1]).may_be(&Target::new(b[0], b[1]));
    assert!(may_be(["?", "it"], ["a", "it (tests/it.rs)"]));
    assert!(!may_be(["b", "it (tests/it.rs)"], ["a", "it (tests/it.rs)"]));
    assert!(!may_be(["a", "a (src/lib.rs)"], ["a", "a (src/main.rs)"]));
    assert!(!may_be(["?", "i"], ["a", "it (tests/it.rs)"]));
}
