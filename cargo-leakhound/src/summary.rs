//! Gathers the reports of a whole run into one.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::launch::{LAUNCH_FILE, Launch};

/// The parts of leakhound's JSON that are needed here.
#[derive(Deserialize)]
struct Report {
    subject: String,
    program: Option<PathBuf>,
    incomplete_reason: Option<String>,
    heap_errors: u32,
    causes: Vec<Value>,
    unused_rules: Option<BTreeSet<String>>,
    unused_entries: Option<BTreeSet<String>>,
}

#[derive(Serialize)]
struct Cause {
    /// In all the tests together.
    bytes: u64,
    blocks: u64,
    tests: BTreeSet<String>,
    /// As one program reported it.
    example: Value,
}

#[derive(Serialize, Default)]
pub struct Summary {
    version: u32,
    checked: BTreeSet<String>,
    /// Each program, and why.
    not_checked: BTreeMap<String, String>,
    causes: Vec<Cause>,
    with_heap_errors: BTreeSet<String>,
    /// `None` until some program has told.
    unused_rules: Option<BTreeSet<String>>,
    unused_entries: BTreeSet<String>,
}

impl Summary {
    pub fn read(logs: &Path) -> anyhow::Result<Self> {
        let (mut this, mut causes) = (Self { version: 1, ..Self::default() }, BTreeMap::new());
        for folder in logs.read_dir()? {
            let folder = folder?.path();
            let launch: Launch = parse(&folder.join(LAUNCH_FILE))?;
            let mut not_checked =
                Some("it left no report: it was killed, or ended without `exit`".to_owned());
            for file in folder.read_dir()? {
                let file = file?.path();
                if file.extension().is_some_and(|extension| extension == "json") {
                    let report: Report = parse(&file)?;
                    let is_at_exit = !file
                        .to_string_lossy()
                        .rsplit('/')
                        .next()
                        .is_some_and(|it| it.contains("check"));
                    not_checked.take_if(|_| {
                        is_at_exit && report.program.as_ref() == Some(&launch.program)
                    });
                    this.add(report, &launch, &mut causes);
                }
            }
            if let Some(reason) = launch.not_checked.or(not_checked) {
                this.not_checked.insert(name_of(&launch.program), reason);
            }
        }
        this.checked.retain(|program| !this.not_checked.contains_key(program));
        this.causes = causes.into_values().collect();
        this.causes.sort_by_key(|cause| std::cmp::Reverse(cause.bytes));
        Ok(this)
    }

    fn add(&mut self, report: Report, launch: &Launch, causes: &mut BTreeMap<String, Cause>) {
        let program = name_of(report.program.as_deref().unwrap_or(&launch.program));
        if report.subject != "leaks" {
            return;
        } else if let Some(reason) = report.incomplete_reason {
            self.not_checked.insert(program.clone(), reason);
        } else if report.heap_errors != 0 {
            self.with_heap_errors.insert(program.clone());
        }
        if let Some(unused) = report.unused_rules {
            self.unused_rules
                .get_or_insert_with(|| unused.clone())
                .retain(|rule| unused.contains(rule));
        }
        self.unused_entries.extend(report.unused_entries.unwrap_or_default());
        for example in report.causes {
            let test = test_of(&example, launch)
                .map_or(program.clone(), |test| format!("{test} ({program})"));
            let [bytes, blocks] =
                ["bytes", "blocks"].map(|name| example[name].as_u64().unwrap_or(0));
            let cause = causes.entry(identity(&example, &test)).or_insert(Cause {
                bytes: 0,
                blocks: 0,
                tests: BTreeSet::new(),
                example,
            });
            (cause.bytes, cause.blocks) = (cause.bytes + bytes, cause.blocks + blocks);
            cause.tests.insert(test);
        }
        self.checked.insert(program);
    }

    pub fn add_not_checked(&mut self, what: &str, reason: &str) {
        self.not_checked.insert(what.to_owned(), reason.to_owned());
    }

    pub fn has_findings(&self) -> bool {
        !self.causes.is_empty() || !self.with_heap_errors.is_empty()
    }

    /// A command of GitHub Actions for each cause. Paths are from `root`.
    pub fn annotations(&self, root: &Path) -> impl Iterator<Item = String> {
        let data = |text: &str| text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A");
        self.causes.iter().map(move |cause| {
            let site = &cause.example["members"][0]["site"];
            let place = site["file"].as_str().zip(site["line"].as_u64()).map(|(file, line)| {
                let file =
                    Path::new(file).strip_prefix(root).unwrap_or(file.as_ref()).to_string_lossy();
                format!(
                    "file={},line={line},",
                    data(&plain(&file)).replace(':', "%3A").replace(',', "%2C")
                )
            });
            format!(
                "::error {}title=Memory leak::{}",
                place.unwrap_or_default(),
                data(&cause.to_string())
            )
        })
    }
}

fn parse<T: serde::de::DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    serde_json::from_slice(&std::fs::read(path)?).with_context(|| format!("cannot read {path:?}"))
}

fn name_of(program: &Path) -> String {
    match program.file_name().unwrap_or_default().to_string_lossy() {
        name if name == "rust_out" => "doc tests".to_owned(),
        name => name.into_owned(),
    }
}

/// The same for causes that one change would fix.
fn identity(cause: &Value, test: &str) -> String {
    let members = cause["members"].as_array().into_iter().flatten();
    let parts = members.map(|member| match &member["site"] {
        site if site["function"].is_null() => format!("{test} {}", cause["break_alloc"]),
        site if site["line"].is_null() => format!("{} {}", site["function"], site["offset"]),
        site => format!("{} {} {}", site["file"], site["line"], member["type"]),
    });
    String::from_iter(BTreeSet::from_iter(parts))
}

/// A doc test runs on a main thread, so its name comes from the function that rustdoc made of it.
fn test_of(cause: &Value, launch: &Launch) -> Option<String> {
    let mut functions =
        cause["frames"].as_array()?.iter().filter_map(|frame| frame["function"].as_str());
    let doc_test = functions.find_map(|function| match function.split_once("::__doctest_") {
        Some((_, rest)) => {
            launch.doc_tests.get(rest.split(':').next()?.parse::<usize>().ok()?).cloned()
        }
        None => {
            let mut parts =
                function.split_once("_doctest_main_")?.1.split(':').next()?.rsplitn(3, '_').skip(1);
            let (line, file) = (parts.next()?, parts.next()?);
            let path = launch.folder.ancestors().find_map(|root| file_named(root, file));
            Some(format!("{} (line {line})", path.as_deref().unwrap_or(file)))
        }
    });
    doc_test.or_else(|| Some(cause["thread"].as_str().filter(|&name| name != "main")?.to_owned()))
}

/// The path below `folder` that rustdoc has made `name` of, with `_` for all but letters and digits.
fn file_named(folder: &Path, name: &str) -> Option<String> {
    folder.read_dir().ok()?.flatten().find_map(|entry| {
        let part = entry.file_name().into_string().ok()?;
        match name.strip_prefix(&part.replace(|it: char| !it.is_ascii_alphanumeric(), "_"))? {
            "" => Some(part),
            rest => Some(format!("{part}/{}", file_named(&entry.path(), rest.strip_prefix('_')?)?)),
        }
    })
}

/// Escapes what a terminal would act on.
fn plain(text: &str) -> String {
    let escape =
        |it: char| if it.is_control() { it.escape_default().to_string() } else { it.to_string() };
    text.chars().map(escape).collect()
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_TESTS: usize = 10;
        for line in self.example["description"].as_str().unwrap_or_default().lines() {
            writeln!(f, "{}", plain(line))?;
        }
        if self.example["bytes"].as_u64().is_some_and(|bytes| bytes != self.bytes) {
            let [bytes, blocks] = [self.bytes, self.blocks].map(|it| it as usize);
            writeln!(f, "   in all:   {} in {}", count(bytes, "byte"), count(blocks, "block"))?;
        }
        let tests = Vec::from_iter(self.tests.iter().take(MAX_TESTS).map(|test| plain(test)));
        write!(f, "   in:       {}", tests.join("\n             "))?;
        if self.tests.len() > MAX_TESTS {
            write!(f, "\n             and {} more", self.tests.len() - MAX_TESTS)?;
        }
        Ok(())
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(self.checked.iter().map(|name| plain(name)));
        let colon = if names.is_empty() { "" } else { ": " };
        writeln!(
            f,
            "leakhound: checked {}{colon}{}",
            count(names.len(), "program"),
            names.join(", ")
        )?;
        (1..).zip(&self.causes).try_for_each(|(place, cause)| writeln!(f, "{place}. {cause}"))?;
        for program in &self.with_heap_errors {
            writeln!(f, "leakhound: {} misused the heap; its report is above", plain(program))?;
        }
        for (program, reason) in &self.not_checked {
            writeln!(f, "leakhound: NOT CHECKED: {}: {}", plain(program), plain(reason))?;
        }
        for rule in self.unused_rules.iter().flatten() {
            writeln!(f, "leakhound: unused rule: {}", plain(rule))?;
        }
        for entry in &self.unused_entries {
            writeln!(f, "leakhound: unused baseline entry: {}", plain(entry))?;
        }
        let bytes = self.causes.iter().map(|cause| cause.bytes).sum::<u64>();
        match self.causes.len() {
            0 if names.is_empty() => Ok(()),
            0 => writeln!(f, "leakhound: no leaks in the checked programs"),
            causes => writeln!(
                f,
                "leakhound: {} of {}",
                count(causes, "cause"),
                count(bytes as usize, "leaked byte")
            ),
        }
    }
}

#[test]
fn a_name_in_an_annotation_stays_text() {
    let site = serde_json::json!({"file": "/repo/a,b::c\n.rs", "line": 7});
    let example =
        serde_json::json!({"description": "100%\n::stop\u{1b}", "members": [{"site": site}]});
    let cause = Cause { bytes: 1, blocks: 1, tests: ["t\r::x".to_owned()].into(), example };
    let summary = Summary { causes: vec![cause], ..Summary::default() };
    let expected = r"::error file=a%2Cb%3A%3Ac\n.rs,line=7,title=Memory leak::100%25%0A::stop\u{1b}%0A   in:       t\r::x";
    assert_eq!(Vec::from_iter(summary.annotations("/repo".as_ref())), [expected]);
}

#[test]
fn a_cause_that_was_seen_again_gives_its_total() {
    let example = serde_json::json!({"description": "A block (8 bytes)", "bytes": 8});
    let cause =
        |bytes| Cause { bytes, blocks: 2, tests: BTreeSet::new(), example: example.clone() };
    assert!(cause(24).to_string().contains("in all:   24 bytes in 2 blocks"));
    assert!(!cause(8).to_string().contains("in all"));
}
