//! The summary for people.

use std::collections::BTreeSet;
use std::fmt;

use super::{Cause, HeapError, Summary};

/// Longer lists are cut.
const MAX_LISTED: usize = 10;
/// How many causes are shown, unless `max_leaks` says.
const SHOWN: usize = 20;

/// Escapes what a terminal would act on.
pub fn plain(text: &str) -> String {
    let escape =
        |it: char| if it.is_control() { it.escape_default().to_string() } else { it.to_string() };
    text.chars().map(escape).collect()
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn write_tests(f: &mut fmt::Formatter<'_>, tests: &BTreeSet<String>) -> fmt::Result {
    let listed = Vec::from_iter(tests.iter().take(MAX_LISTED).map(|test| plain(test)));
    write!(f, "   in:       {}", listed.join("\n             "))?;
    if tests.len() > MAX_LISTED {
        write!(f, "\n             and {} more", tests.len() - MAX_LISTED)?;
    }
    Ok(())
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in self.example["description"].as_str().unwrap_or_default().lines() {
            writeln!(f, "{}", plain(line))?;
        }
        if self.example["bytes"].as_u64().is_some_and(|bytes| bytes != self.bytes) {
            let [bytes, blocks] = [self.bytes, self.blocks].map(|it| it as usize);
            writeln!(f, "   in all:   {} in {}", count(bytes, "byte"), count(blocks, "block"))?;
        }
        write_tests(f, &self.tests)
    }
}

impl fmt::Display for HeapError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.report.lines().try_for_each(|line| writeln!(f, "{}", plain(line)))?;
        write_tests(f, &self.tests)
    }
}

impl Summary {
    /// The programs that were not checked, and what can be done about each.
    pub fn gaps(&self) -> String {
        let line = |(program, reason): (&String, &String)| {
            let (heading, way_out) = match self.to_allow.get(program) {
                Some(target) => {
                    ("NOT CHECKED", format!(". To let it pass: --allow-unchecked {target}"))
                }
                None => ("not checked, which is allowed", String::new()),
            };
            plain(&format!("leakhound: {heading}: {program}: {reason}{way_out}")) + "\n"
        };
        self.not_checked.iter().map(line).collect()
    }

    /// What grew in the programs that were watched.
    pub fn growth(&self) -> String {
        let lines = self.watches.iter().flat_map(|it| it["summary"].as_str()).flat_map(str::lines);
        lines.map(|line| plain(line) + "\n").collect()
    }

    fn write_causes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let most =
            Some(self.max_leaks.unwrap_or(SHOWN)).filter(|&it| it != 0).unwrap_or(usize::MAX);
        let (shown, rest) = self.causes.split_at(most.min(self.causes.len()));
        (1..).zip(shown).try_for_each(|(place, cause)| writeln!(f, "{place}. {cause}"))?;
        if !rest.is_empty() {
            let sum = |of: fn(&Cause) -> u64| rest.iter().map(of).sum::<u64>() as usize;
            let (bytes, blocks) =
                (count(sum(|it| it.bytes), "byte"), count(sum(|it| it.blocks), "block"));
            let causes = count(rest.len(), "more cause");
            writeln!(
                f,
                "Omitting {causes}: {bytes} in {blocks}. LEAKHOUND_OPTIONS=max_leaks=0 shows all."
            )?;
        }
        if self.causes.iter().any(|it| it.example["lacks_debug_information"] == true) {
            writeln!(
                f,
                "For full names and types, build with `debug = true` and `strip = false`."
            )?;
        }
        Ok(())
    }

    fn verdict(&self) -> Vec<String> {
        let bytes = self.leaked_bytes() as usize;
        let known = match &self.recorded_in {
            Some(path) => (self.failures.is_empty()).then(|| {
                format!(
                    "recorded {} in {}",
                    count(self.known, "known leak"),
                    plain(&path.to_string_lossy())
                )
            }),
            None => (self.known != 0)
                .then(|| format!("passed over {}", count(self.known, "known leak"))),
        };
        let found = [
            (!self.causes.is_empty()).then(|| {
                format!("{} of {}", count(self.causes.len(), "cause"), count(bytes, "leaked byte"))
            }),
            (!self.with_heap_errors.is_empty()).then(|| {
                format!("heap errors in {}", count(self.with_heap_errors.len(), "program"))
            }),
            known,
        ];
        let mut parts = Vec::from_iter(found.into_iter().flatten());
        if parts.is_empty() && self.failures.is_empty() && !self.checked.is_empty() {
            parts.push("no leaks in the checked programs".to_owned());
        }
        parts.extend(
            (!self.to_allow.is_empty())
                .then(|| format!("{} not checked", count(self.to_allow.len(), "program"))),
        );
        parts
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "leakhound: checked {}", count(self.checked.len(), "program"))?;
        if (1..=MAX_LISTED).contains(&self.checked.len()) {
            write!(
                f,
                ": {}",
                Vec::from_iter(self.checked.iter().map(|name| plain(name))).join("; ")
            )?;
        }
        writeln!(f)?;
        self.write_causes(f)?;
        self.heap_errors.iter().try_for_each(|error| writeln!(f, "{error}"))?;
        for program in &self.with_heap_errors {
            writeln!(f, "leakhound: {} misused the heap", plain(program))?;
        }
        f.write_str(&self.gaps())?;
        self.failures
            .iter()
            .try_for_each(|failure| writeln!(f, "leakhound: {}", plain(failure)))?;
        for rule in self.unused_rules.iter().flatten() {
            writeln!(f, "leakhound: unused rule: {}", plain(rule))?;
        }
        for entry in &self.unused_entries {
            writeln!(f, "leakhound: unused baseline entry: {}", plain(entry))?;
        }
        match self.verdict() {
            parts if parts.is_empty() => Ok(()),
            parts => writeln!(f, "leakhound: {}", parts.join("; ")),
        }
    }
}
