//! LeakSanitizer's grammar for option strings: `name=value`, separated by spaces, commas or colons.

fn is_separator(character: char) -> bool {
    matches!(character, ' ' | ',' | ':' | '\t' | '\r' | '\n')
}

#[derive(Debug, PartialEq, Eq)]
pub enum SyntaxError<'a> {
    /// A word with no `=`, and the setting before it.
    ExpectedEquals {
        word: &'a str,
        after: Option<(&'a str, &'a str)>,
    },
    Unterminated {
        name: &'a str,
    },
}

/// Yields each name and value. It ends after the first error.
pub struct Settings<'a> {
    rest: &'a str,
    previous: Option<(&'a str, &'a str)>,
}

impl<'a> Settings<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, previous: None }
    }
}

impl<'a> Iterator for Settings<'a> {
    type Item = Result<(&'a str, &'a str), SyntaxError<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        let text = std::mem::take(&mut self.rest).trim_start_matches(is_separator);
        let word = text.split(is_separator).next().filter(|word| !word.is_empty())?;
        let Some((name, bare)) = word.split_once('=') else {
            return Some(Err(SyntaxError::ExpectedEquals { word, after: self.previous }));
        };
        let (value, rest) = match bare.chars().next() {
            Some(quote @ ('\'' | '"')) => match text[name.len() + 2..].split_once(quote) {
                Some(parts) => parts,
                None => return Some(Err(SyntaxError::Unterminated { name })),
            },
            _ => (bare, &text[word.len()..]),
        };
        self.rest = rest;
        self.previous = Some((name, value));
        Some(Ok((name, value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_on_any_run_of_separators_but_not_inside_quotes() {
        let settings: Result<Vec<_>, _> =
            Settings::new(" a=1:,b='x: y'\r\nc=\"'\"\td= e=f;g=h").collect();
        assert_eq!(
            settings.unwrap(),
            [("a", "1"), ("b", "x: y"), ("c", "'"), ("d", ""), ("e", "f;g=h")]
        );
    }

    #[test]
    fn ends_at_the_first_error() {
        let last = |text| Settings::new(text).last().unwrap().unwrap_err();
        assert_eq!(last("a='1 b=2"), SyntaxError::Unterminated { name: "a" });
        let after = Some(("log_path", "C"));
        assert_eq!(
            last(r"log_path=C:\logs x=1"),
            SyntaxError::ExpectedEquals { word: r"\logs", after }
        );
    }
}
