//! The text of a baseline. `docs/baseline.md` describes it.

use std::fmt;

use super::key::UNKNOWN;
use super::{Allowance, Baseline, DOC_TESTS, Key, Target};
use crate::base::{Count, Escaped};
use crate::config::rules::lines;

pub const MAX_BYTES: usize = 16 << 20;
const VERSION: u64 = 2;
const VERSION_LINE: &str = "leakhound baseline version ";
const LEGEND: &str =
    "# package | target | test | kind | site | size of the first block | blocks | size of all";
const LEGEND_1: &str = "# program | test | kind | site | size of the first block | blocks";

#[derive(Debug, PartialEq, Eq)]
pub enum ParseError {
    TooLarge,
    At(usize, Fault),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Fault {
    NotText,
    Conflict,
    Version(u64),
    NoVersion,
    NoEntry(String),
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::At(line, fault) = self else {
            return write!(f, "larger than the limit of {} MiB", MAX_BYTES >> 20);
        };
        write!(f, "line {line}: ")?;
        match fault {
            Fault::NotText => f.write_str("not UTF-8; save the file as UTF-8"),
            Fault::Conflict => {
                f.write_str("the marker of a merge conflict; keep the lines of both sides")
            }
            Fault::Version(version) => {
                write!(
                    f,
                    "version {version}, but this leakhound reads up to version {VERSION}; update leakhound"
                )
            }
            Fault::NoVersion => {
                write!(f, "an entry, but the line '{VERSION_LINE}{VERSION}' is missing")
            }
            Fault::NoEntry(start) => {
                write!(f, "expected '{}', found '{}'", &LEGEND[2..], Escaped(start))
            }
        }
    }
}

impl Baseline {
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        if bytes.len() > MAX_BYTES {
            return Err(ParseError::TooLarge);
        }
        let text = std::str::from_utf8(bytes).map_err(|error| {
            let line = lines(&String::from_utf8_lossy(&bytes[..error.valid_up_to()])).count();
            ParseError::At(line, Fault::NotText)
        })?;
        let numbered =
            || (1..).zip(lines(text).map(|text| text.trim_start_matches('\u{FEFF}').trim()));
        // A sorted file has its version anywhere, and a newer one's entries cannot be judged.
        let version_of = |text: &str| text.strip_prefix(VERSION_LINE)?.parse::<u64>().ok();
        let mut versions =
            numbered().filter_map(|(line, text)| Some((line, version_of(text)?))).peekable();
        let has_version = versions.peek().is_some();
        if let Some((line, version)) =
            versions.find(|&(_, version)| !(1..=VERSION).contains(&version))
        {
            return Err(ParseError::At(line, Fault::Version(version)));
        }
        let mut this = Self::default();
        for (line, text) in numbered().filter(|&(_, it)| {
            !it.is_empty() && ![LEGEND, LEGEND_1].contains(&it) && version_of(it).is_none()
        }) {
            let fail = |fault| ParseError::At(line, fault);
            if ["<<<<<<<", "=======", ">>>>>>>", "|||||||"].iter().any(|it| text.starts_with(it)) {
                return Err(fail(Fault::Conflict));
            } else if text.starts_with('#') {
                this.comments.push(text.to_owned());
                continue;
            }
            let (key, amount) = parse_entry(text)
                .ok_or_else(|| fail(Fault::NoEntry(text.chars().take(60).collect())))?;
            has_version.then_some(()).ok_or_else(|| fail(Fault::NoVersion))?;
            let entry = this.entries.entry(key).or_default();
            entry.amount = entry.amount.zip(amount, usize::max);
            for comment in std::mem::take(&mut this.comments) {
                if entry.comments.last() != Some(&comment) {
                    entry.comments.push(comment);
                }
            }
        }
        Ok(this)
    }
}

/// A merge may leave lines of both versions in one file, so the number of fields tells which one has.
fn parse_entry(text: &str) -> Option<(Key, Allowance)> {
    let mut fields = Vec::from_iter(text.split('|').map(str::trim));
    if let &[program, _, _, _, _, _] = fields.as_slice() {
        fields.splice(..1, [UNKNOWN, if program == "rust_out" { DOC_TESTS } else { program }]);
        fields.push("? bytes");
    }
    let &[package, target, test, kind @ ("direct" | "cycle"), site, size, blocks, bytes] =
        fields.as_slice()
    else {
        return None;
    };
    let number = |text: &str, unit| {
        let (number, rest) = text.split_once(char::is_whitespace)?;
        let number =
            if number == UNKNOWN { Some(Allowance::ANY_BYTES) } else { number.parse().ok() };
        number.filter(|_| rest.trim().trim_end_matches('s') == unit)
    };
    let key =
        Key::new(&Target::new(package, target), test, kind == "cycle", site, number(size, "byte")?);
    Some((key, Allowance { blocks: number(blocks, "block")?, bytes: number(bytes, "byte")? }))
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_cycle { "cycle" } else { "direct" };
        let Self { target: Target { package, name }, test, site, size, .. } = self;
        write!(f, "{package} | {name} | {test} | {kind} | {site} | {size} bytes")
    }
}

impl fmt::Display for Baseline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{VERSION_LINE}{VERSION}\n{LEGEND}")?;
        for (key, entry) in &self.entries {
            entry.comments.iter().try_for_each(|comment| writeln!(f, "{comment}"))?;
            write!(f, "{key} | {} | ", Count(entry.amount.blocks, "block"))?;
            match entry.amount.bytes {
                Allowance::ANY_BYTES => writeln!(f, "{UNKNOWN} bytes")?,
                bytes => writeln!(f, "{}", Count(bytes, "byte"))?,
            }
        }
        self.comments.iter().try_for_each(|comment| writeln!(f, "{comment}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../../../tests/samples/baseline-v2.txt");
    const SAMPLE_1: &str = include_str!("../../../tests/samples/baseline-v1.txt");
    const VIEW: &str = "<app::View as core::default::Default>::default";

    #[test]
    fn the_second_version_reads_and_is_written_as_it_was() {
        let baseline = Baseline::parse(SAMPLE.as_bytes()).unwrap();
        let key = Key::new(&Target::new("app", "app (src/lib.rs)"), "tests::views", true, VIEW, 56);
        assert_eq!(baseline.entries[&key].amount, Allowance { blocks: 12, bytes: 480 });
        assert_eq!(baseline.to_string(), SAMPLE);
    }

    #[test]
    fn the_first_version_opens_whole_and_a_new_run_takes_over_its_entries() {
        let doc_test = "rust_out | main | direct | rust_out::main::_doctest_main_src_lib_rs_9_0 | 8 bytes | 1 block";
        let mut baseline = Baseline::parse(format!("{SAMPLE_1}{doc_test}").as_bytes()).unwrap();
        let migrated = [
            "? | app | main | direct | app::config::load | 64 bytes | 1 block | ? bytes",
            "# The view and its document hold each other.",
            &format!("? | app | tests::views | cycle | {VIEW} | 56 bytes | 12 blocks | ? bytes"),
            "? | cli | main 5f3a09c1 | direct | cli::main::{{closure}} | 4096 bytes | 2 blocks | ? bytes",
            "? | doc tests | main | direct | rust_out::main | 8 bytes | 1 block | ? bytes",
        ];
        assert_eq!(Vec::from_iter(baseline.to_string().lines().skip(2)), migrated);
        baseline.update(&Baseline::parse(SAMPLE.as_bytes()).unwrap().amounts(), |_| false);
        assert_eq!(baseline.to_string(), SAMPLE);
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_the_clean_one() {
        let blocks = |text: &str| {
            Vec::from_iter(
                Baseline::parse(text.as_bytes())
                    .unwrap()
                    .entries
                    .into_iter()
                    .map(|it| (it.0, it.1.amount)),
            )
        };
        for saved in [
            format!("\u{FEFF}{}", SAMPLE.replace('\n', " \r\n\r\n")),
            SAMPLE.replace('\n', "\r").replace(" | ", "\t|  "),
            Vec::from_iter(SAMPLE.lines().rev()).join("\n"),
            format!("{SAMPLE}\u{FEFF}{SAMPLE}"),
        ] {
            assert_eq!(blocks(&saved), blocks(SAMPLE), "{saved:?}");
        }
    }

    #[test]
    fn errors_name_their_line() {
        let error = |text: String| Baseline::parse(text.as_bytes()).unwrap_err();
        assert_eq!(error(format!("\n<<<<<<< HEAD\n{SAMPLE}")), ParseError::At(2, Fault::Conflict));
        assert_eq!(
            error(format!("new syntax\n{VERSION_LINE}3")),
            ParseError::At(2, Fault::Version(3))
        );
        assert_eq!(error(SAMPLE.replace(VERSION_LINE, "#")), ParseError::At(3, Fault::NoVersion));
        assert_eq!(error("leak:a".into()), ParseError::At(1, Fault::NoEntry("leak:a".into())));
        assert_eq!(error("\n".repeat(MAX_BYTES + 1)), ParseError::TooLarge);
        assert_eq!(Baseline::parse(b"\n\xFF").unwrap_err(), ParseError::At(2, Fault::NotText));
    }
}
