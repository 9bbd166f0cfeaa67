//! Gathers the launches of a whole run into one verdict.

mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Serialize;
use serde_json::Value;
pub use text::plain;

use crate::arguments::Arguments;
use crate::launch::{Launch, Outcome};
use crate::program::Program;
use crate::record::is_same_target;
use crate::workspace::Workspace;
use crate::{LEAK_STATUS, UNCHECKED_STATUS};

#[derive(Serialize)]
pub struct Cause {
    /// In all the tests together.
    bytes: u64,
    blocks: u64,
    tests: BTreeSet<String>,
    /// As one program reported it.
    example: Value,
}

#[derive(Serialize)]
pub struct HeapError {
    tests: BTreeSet<String>,
    /// As one program printed it.
    report: String,
}

/// `docs/command.md` describes its JSON. Within a version, fields are only added.
#[derive(Serialize, Default)]
pub struct Summary {
    version: u32,
    checked: BTreeSet<String>,
    /// Each program, and why.
    not_checked: BTreeMap<String, String>,
    /// Those of them that do not fail the run.
    allowed: BTreeSet<String>,
    pub causes: Vec<Cause>,
    with_heap_errors: BTreeSet<String>,
    pub heap_errors: Vec<HeapError>,
    /// How many leaks a baseline or a rule has covered.
    known: usize,
    /// Where this run's leaks were recorded.
    recorded_in: Option<PathBuf>,
    /// What went wrong with that.
    failures: BTreeSet<String>,
    /// `None` until some program has told.
    unused_rules: Option<BTreeSet<String>>,
    unused_entries: BTreeSet<String>,
    /// What the page shows of each process that was watched.
    #[serde(skip)]
    pub watches: Vec<Value>,
    #[serde(skip)]
    allow_unchecked: Vec<String>,
    /// For each program that fails the run by not being checked, what would allow that.
    #[serde(skip)]
    to_allow: BTreeMap<String, String>,
    #[serde(skip)]
    leak_status: u8,
    /// The option of that name, if a program had it set.
    #[serde(skip)]
    max_leaks: Option<usize>,
}

/// What is added up over the launches.
#[derive(Default)]
struct Tally<'a> {
    causes: BTreeMap<String, Cause>,
    heap_errors: BTreeMap<String, HeapError>,
    known: BTreeSet<(&'a str, &'a str)>,
    used_entries: BTreeSet<&'a str>,
}

impl Summary {
    pub fn of(launches: &[Launch], workspace: &Workspace, arguments: &Arguments) -> Self {
        let mut this = Self {
            version: 1,
            recorded_in: arguments.baseline.clone().filter(|_| arguments.write_baseline),
            allow_unchecked: arguments.allow_unchecked.clone(),
            ..Self::default()
        };
        // nextest starts one file for each of its tests.
        let mut programs = BTreeMap::new();
        for launch in launches {
            programs.entry(&launch.program).or_insert_with(|| Program::of(launch, workspace));
        }
        let (names, mut tally) = (Program::names(&programs.values().collect()), Tally::default());
        for launch in launches {
            let program = &programs[&launch.program];
            this.add(launch, program, &names[program], &mut tally);
        }
        this.checked.retain(|program| !this.not_checked.contains_key(program));
        this.unused_entries.retain(|entry| !tally.used_entries.contains(&**entry));
        this.known = tally.known.len();
        this.heap_errors = tally.heap_errors.into_values().collect();
        this.causes = tally.causes.into_values().collect();
        this.causes.sort_by_key(|cause| std::cmp::Reverse(cause.bytes));
        this
    }

    fn add<'a>(
        &mut self,
        launch: &'a Launch,
        program: &Program,
        name: &'a str,
        tally: &mut Tally<'a>,
    ) {
        let started_by = |reason: &str| match &launch.test {
            Some(test) if program.is_doc_test => format!("in {test}, {reason}"),
            Some(test) => format!("as started by {test}, {reason}"),
            None => reason.to_owned(),
        };
        match &launch.outcome {
            Outcome::Checked => _ = self.checked.insert(name.to_owned()),
            Outcome::Unchecked(reason) => {
                self.add_gap(name, &program.target, &started_by(reason), launch.leak_status == 0)
            }
            Outcome::Excused(reason) => self.add_gap(name, &program.target, reason, true),
        }
        let place = |thread: Option<&str>| match (&launch.test, thread.filter(|&it| it != "main")) {
            (Some(test), _) if !program.is_doc_test => format!("{name}, started by {test}"),
            (Some(test), _) => format!("{test} ({name})"),
            (None, Some(test)) => format!("{test} ({name})"),
            (None, None) => name.to_owned(),
        };
        let mut has_failed = launch.has_heap_errors;
        self.with_heap_errors.extend(launch.has_heap_errors.then(|| name.to_owned()));
        for line in &launch.journal {
            if let Some(unused) = &line.unused_rules {
                self.unused_rules
                    .get_or_insert_with(|| unused.clone())
                    .retain(|rule| unused.contains(rule));
            }
            self.unused_entries.extend(line.unused_entries.iter().flatten().cloned());
            self.failures.extend(line.failure.clone());
            self.watches.extend(line.watch.clone());
            self.max_leaks = self.max_leaks.or(line.max_leaks);
            tally.used_entries.extend(line.used_entries.iter().map(String::as_str));
            tally.known.extend(line.known.iter().map(|leak| (name, &**leak)));
            if let Some(report) = &line.heap_error {
                let headline =
                    report.lines().find(|it| it.starts_with("SUMMARY: ")).unwrap_or(report);
                let new = || HeapError { tests: BTreeSet::new(), report: report.clone() };
                tally
                    .heap_errors
                    .entry(headline.to_owned())
                    .or_insert_with(new)
                    .tests
                    .insert(place(None));
            }
            for example in line.causes.iter().filter(|_| line.subject == "leaks") {
                let test = place(example["thread"].as_str());
                let [bytes, blocks] =
                    ["bytes", "blocks"].map(|name| example[name].as_u64().unwrap_or(0));
                let new = || Cause {
                    bytes: 0,
                    blocks: 0,
                    tests: BTreeSet::new(),
                    example: example.clone(),
                };
                let cause = tally.causes.entry(identity(example, &test)).or_insert_with(new);
                (cause.bytes, cause.blocks, has_failed) =
                    (cause.bytes + bytes, cause.blocks + blocks, true);
                cause.tests.insert(test);
            }
        }
        if has_failed && self.leak_status == 0 {
            self.leak_status = launch.leak_status;
        }
    }

    pub fn add_not_checked(&mut self, target: &str, reason: &str) {
        self.checked.remove(target);
        self.add_gap(target, target, reason, false);
    }

    fn add_gap(&mut self, name: &str, target: &str, reason: &str, is_excused: bool) {
        let is_named = |allowed: &String| is_same_target(allowed.as_bytes(), target.as_bytes());
        if self.to_allow.contains_key(name) {
            return;
        } else if is_excused || self.allow_unchecked.iter().any(is_named) {
            self.allowed.insert(name.to_owned());
        } else {
            self.allowed.remove(name);
            self.to_allow.insert(name.to_owned(), target.to_owned());
        }
        self.not_checked.insert(name.to_owned(), reason.to_owned());
    }

    pub fn leaked_bytes(&self) -> u64 {
        self.causes.iter().map(|cause| cause.bytes).sum()
    }

    /// What replaces a status of 0.
    pub fn status(&self) -> u8 {
        match self.leak_status {
            0 if !self.failures.is_empty() => LEAK_STATUS,
            0 if !self.to_allow.is_empty() => UNCHECKED_STATUS,
            status => status,
        }
    }
}

impl Cause {
    pub fn place(&self) -> Option<(&str, u64)> {
        let site = &self.example["members"][0]["site"];
        site["file"].as_str().zip(site["line"].as_u64())
    }
}

/// The same for causes that one change would fix.
fn identity(cause: &Value, test: &str) -> String {
    let members = cause["members"].as_array().into_iter().flatten();
    let parts = members.map(|member| match &member["site"] {
        site if site["function"].is_null() => format!("{test} {}", cause["break_alloc"]),
        site if site["line"].is_null() => {
            format!("{} {} {}", site["module"], site["function"], site["offset"])
        }
        site => format!("{} {} {}", site["file"], site["line"], member["type"]),
    });
    String::from_iter(BTreeSet::from_iter(parts))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(line: &str, launches: &[(&str, Outcome, &str)]) -> Summary {
        let launch = |(program, outcome, journal): &(&str, Outcome, &str)| Launch {
            program: program.into(),
            package: "p".into(),
            test: None,
            outcome: outcome.clone(),
            has_heap_errors: journal.contains("heap_error"),
            leak_status: LEAK_STATUS,
            journal: journal.lines().map(|line| serde_json::from_str(line).unwrap()).collect(),
        };
        let arguments = Arguments::split(line.split(' ').map(Into::into)).unwrap();
        Summary::of(&Vec::from_iter(launches.iter().map(launch)), &Workspace::default(), &arguments)
    }

    #[test]
    fn one_run_that_was_not_checked_fails_its_program_unless_that_is_allowed() {
        let killed = Outcome::Unchecked("killed".into());
        let runs = [
            ("a_b", Outcome::Checked, ""),
            ("a_b", killed.clone(), ""),
            ("a_b", Outcome::Excused("off".into()), ""),
        ];
        assert_eq!(summary("test", &runs).status(), 24);
        assert!(summary("test", &runs).to_string().contains("NOT CHECKED: a_b: killed"));
        assert_eq!(summary("test --allow-unchecked a-b", &runs).status(), 0);
        assert_eq!(summary("test --allow-unchecked a", &runs).status(), 24);
        assert_eq!(
            summary("test --allow-unchecked a", &[("a", killed, r#"{"heap_error":"twice"}"#)])
                .status(),
            23
        );
    }

    #[test]
    fn an_entry_is_unused_only_if_no_run_used_it() {
        let runs = [
            ("a", Outcome::Checked, r#"{"unused_entries":["x","y"]}"#),
            ("a", Outcome::Checked, r#"{"used_entries":["x"],"known":["k"]}"#),
            ("a", Outcome::Checked, r#"{"known":["k"]}"#),
        ];
        let summary = summary("test", &runs);
        assert_eq!(
            (Vec::from_iter(&summary.unused_entries), summary.known),
            (vec![&"y".to_owned()], 1)
        );
    }

    #[test]
    fn the_largest_causes_are_shown_and_the_rest_are_a_total() {
        let text = |more: &str| {
            let cause = |bytes| {
                serde_json::json!({"description": "A", "bytes": bytes, "blocks": 1, "lacks_debug_information": bytes == 1,
                "members": [{"site": {"function": "f", "line": bytes}}]})
            };
            let line = format!(
                r#"{{"subject":"leaks",{more}"causes":{}}}"#,
                Value::from_iter((1..=23).map(cause))
            );
            summary("test", &[("a", Outcome::Checked, &line)]).to_string()
        };
        let by_default = text("");
        assert!(by_default.contains("\n20. A") && !by_default.contains("\n21. A"), "{by_default}");
        assert!(
            by_default.contains("Omitting 3 more causes: 6 bytes in 3 blocks."),
            "{by_default}"
        );
        assert!(by_default.contains("build with `debug = true`"), "{by_default}");
        assert!(text(r#""max_leaks":1,"#).contains("Omitting 22 more"));
        assert!(text(r#""max_leaks":0,"#).contains("\n23. A"));
    }

    #[test]
    fn many_programs_are_a_count_and_a_cause_that_was_seen_again_gives_its_total() {
        let leak =
            r#"{"subject":"leaks","causes":[{"description":"A\u001b","bytes":8,"blocks":1}]}"#;
        let names = Vec::from_iter((0..300).map(|n| format!("program{n}")));
        let text = summary(
            "test",
            &Vec::from_iter(names.iter().map(|it| (&**it, Outcome::Checked, leak))),
        )
        .to_string();
        assert!(text.starts_with("leakhound: checked 300 programs\n1. A\\u{1b}\n   in all:   2400 bytes in 300 blocks"), "{text}");
        assert!(text.len() < 600, "{text}");
    }
}
