//! Lists of allocations, as `break_alloc` takes them: `12,40` or `tests::parse#7`.

use std::fmt;

use super::value::Value;
use crate::base::List;

const MAX_ENTRIES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Entry {
    /// Makes `number` relative to this thread.
    thread: Option<&'static str>,
    number: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Numbers {
    text: &'static str,
    entries: &'static [Entry],
}

impl Numbers {
    /// `text` is not looked at until it is parsed, when the tracker starts.
    pub const fn unparsed(text: &'static str) -> Self {
        Self { text, entries: &[] }
    }

    pub fn text(&self) -> &'static str {
        self.text
    }

    #[inline(always)]
    pub const fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// `is_relative` says whether the allocation is the one that a `NAME` and a `K` stand for.
    pub fn contains(&self, number: u64, mut is_relative: impl FnMut(&str, u64) -> bool) -> bool {
        self.entries.iter().any(|entry| match entry.thread {
            None => entry.number == number,
            Some(name) => is_relative(name, entry.number),
        })
    }
}

fn parse_entry(text: &'static str) -> Option<Entry> {
    let (thread, number) = match text.trim().rsplit_once('#') {
        Some(("", _)) => return None,
        Some((thread, number)) => (Some(thread), number),
        None => (None, text.trim()),
    };
    Some(Entry { thread, number: number.parse().ok().filter(|&number| number != 0)? })
}

impl Value for Numbers {
    const EXPECTED: &'static str =
        "up to 1024 allocation numbers from 1 up, such as 3949, '12,40' or 'tests::parse#7'";

    fn parse(text: &'static str) -> Option<Self> {
        // -1 is how the CRT says "none".
        if matches!(text, "" | "-1") {
            return Some(Self::unparsed(""));
        }
        let mut entries = List::new();
        for (count, entry) in text.split(',').enumerate() {
            entries.push(parse_entry(entry).filter(|_| count < MAX_ENTRIES)?).ok()?;
        }
        Some(Self { text, entries: entries.leak() })
    }

    fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_plain_and_thread_relative_numbers() {
        let entries = Numbers::parse("12, a::b#c#7").unwrap().entries;
        assert_eq!(
            entries,
            [Entry { thread: None, number: 12 }, Entry { thread: Some("a::b#c"), number: 7 }]
        );
    }

    #[test]
    fn refuses_what_could_never_match() {
        for text in ["0", "-2", "x", "1,", "#3", "main#", "main#0", "0x10", "99999999999999999999"]
        {
            assert!(Numbers::parse(text).is_none(), "{text}");
        }
        assert!(Numbers::parse(vec!["1"; MAX_ENTRIES].join(",").leak()).is_some());
        assert!(Numbers::parse(vec!["1"; MAX_ENTRIES + 1].join(",").leak()).is_none());
    }
}
