//! LeakSanitizer's patterns: a substring, with `*` for any text, and `^` and `$` as anchors.

#[derive(Debug, PartialEq, Eq)]
pub struct Pattern {
    text: String,
    /// The literal text between the stars. An empty piece at either end stands for no anchor.
    pieces: Vec<String>,
}

impl Pattern {
    /// Fails if there is nothing to match, since that would hide every leak.
    pub fn new(text: &str) -> Option<Self> {
        let (start, rest) = text.strip_prefix('^').map_or(("*", text), |rest| ("", rest));
        let (body, end) = rest.split_once('$').map_or((rest, "*"), |(body, _)| (body, ""));
        let pieces = format!("{start}{body}{end}").split('*').map(str::to_owned).collect();
        (!body.is_empty()).then(|| Self { text: text.to_owned(), pieces })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The name in a site rule, `@NAME`.
    pub fn site(&self) -> Option<&str> {
        self.text.strip_prefix('@')
    }

    /// With both ends fixed first, each piece can take its first place, so the time is linear.
    pub fn matches(&self, subject: &str) -> bool {
        let [first, middle @ .., last] = self.pieces.as_slice() else {
            return self.pieces == [subject];
        };
        let inner = subject.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
        let after_all = inner.and_then(|inner| {
            middle.iter().try_fold(inner, |rest, piece| Some(rest.split_once(piece)?.1))
        });
        after_all.is_some() && !subject.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_as_a_regular_expression_would() {
        let mut random = fastrand::Rng::with_seed(4);
        let mut outcomes = [0, 0];
        for _ in 0..5000 {
            let mut word = |letters: &[char], length| {
                String::from_iter(
                    (0..random.usize(1..length)).map(|_| letters[random.usize(..letters.len())]),
                )
            };
            let (body, subject) = (word(&['a', 'é', '*'], 6), word(&['a', 'é'], 8));
            let text =
                format!("{}{body}{}", ["", "^"][random.usize(..2)], ["", "$"][random.usize(..2)]);
            let expected =
                regex_lite::Regex::new(&text.replace('*', ".*")).unwrap().is_match(&subject);
            assert_eq!(
                Pattern::new(&text).unwrap().matches(&subject),
                expected,
                "{text} {subject}"
            );
            outcomes[usize::from(expected)] += 1;
        }
        assert!(outcomes.iter().all(|&count| count > 1000));
    }

    #[test]
    fn only_three_characters_are_special() {
        let matches = |text, subject| Pattern::new(text).unwrap().matches(subject);
        assert!(
            matches("foo$", "foo_foo")
                && matches("foo$ignored", "a_foo")
                && matches("a^?", "xa^?x")
        );
        assert!(!matches("a?", "ab") && !matches("Foo", "foo") && !matches("*", ""));
        assert!(!matches(&("a*".repeat(5000) + "b"), &"a".repeat(100_000)));
    }
}
