//! The text of a suppression file: `leak:PATTERN` on each line.

use std::fmt;

use super::Pattern;
use crate::base::Escaped;

pub const MAX_BYTES: usize = 4 << 20;

#[derive(Debug, PartialEq, Eq)]
pub enum ParseError {
    TooLarge,
    NotText { line: usize },
    NoRule { line: usize, start: String },
    EmptyPattern { line: usize },
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge => write!(f, "larger than the limit of {} MiB", MAX_BYTES >> 20),
            Self::NotText { line } => write!(f, "line {line}: not UTF-8; save the file as UTF-8"),
            Self::NoRule { line, start } => {
                write!(
                    f,
                    "line {line}: expected leak:PATTERN or a # comment, found '{}'",
                    Escaped(start)
                )
            }
            Self::EmptyPattern { line } => {
                write!(f, "line {line}: an empty pattern would hide every leak")
            }
        }
    }
}

/// Lines end in LF, CRLF or CR.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'))
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Pattern>, ParseError> {
    if bytes.len() > MAX_BYTES {
        return Err(ParseError::TooLarge);
    }
    let text = std::str::from_utf8(bytes).map_err(|error| ParseError::NotText {
        line: lines(&String::from_utf8_lossy(&bytes[..error.valid_up_to()])).count(),
    })?;
    // Files that were joined together have a byte order mark in the middle.
    let trimmed = lines(text).map(|text| text.trim_start_matches('\u{FEFF}').trim());
    let rules = (1..).zip(trimmed).filter(|(_, text)| !text.is_empty() && !text.starts_with('#'));
    rules
        .map(|(line, text)| match text.split_once(':') {
            Some((kind, pattern)) if kind.trim().eq_ignore_ascii_case("leak") => {
                Pattern::new(pattern.trim()).ok_or(ParseError::EmptyPattern { line })
            }
            _ => Err(ParseError::NoRule { line, start: text.chars().take(60).collect() }),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_save_it_reads_like_the_clean_one() {
        let clean = parse(b"leak:a::b\nleak:<c as d>\n").unwrap();
        assert_eq!(clean.len(), 2);
        for saved in [
            "\u{FEFF}leak:a::b\r\n\r\n# d\u{e9}j\u{e0} vu\r\nleak:<c as d>",
            " \tLEAK: a::b \t\n\n\u{FEFF}Leak :<c as d>\u{a0}\n",
            "#\rleak:a::b\rleak:<c as d>\r",
        ] {
            assert_eq!(parse(saved.as_bytes()).unwrap(), clean, "{saved:?}");
        }
    }

    #[test]
    fn errors_name_their_line() {
        assert_eq!(parse(b"\r\n# \xE9\r\n"), Err(ParseError::NotText { line: 2 }));
        assert_eq!(
            parse(b"leak:a\nrace:b"),
            Err(ParseError::NoRule { line: 2, start: "race:b".into() })
        );
        for empty in ["leak:", "leak: \t", "leak:^", "leak:$x"] {
            assert_eq!(parse(empty.as_bytes()), Err(ParseError::EmptyPattern { line: 1 }));
        }
        assert_eq!(parse(&vec![b'\n'; MAX_BYTES + 1]), Err(ParseError::TooLarge));
    }
}
