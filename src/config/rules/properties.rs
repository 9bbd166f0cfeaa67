//! What holds for any suppression file. `cargo fuzz` and a seeded test both try it.

use super::parse::parse;

/// Rules that are written out again read the same, and each matches its own literal text.
#[doc(hidden)]
pub fn fuzz_suppressions(input: &[u8]) {
    let rules = match parse(input) {
        Ok(rules) => rules,
        Err(error) => return assert!(!error.to_string().contains(char::is_control)),
    };
    let written = String::from_iter(rules.iter().map(|rule| format!("leak:{}\r\n", rule.text())));
    assert_eq!(parse(written.as_bytes()).as_ref(), Ok(&rules));
    for rule in &rules {
        let text = rule.text().strip_prefix('^').unwrap_or(rule.text());
        assert!(rule.matches(&text.split('$').next().unwrap_or_default().replace('*', "é")));
        rule.matches(&written);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn hold_for_random_files() {
        let pieces = [
            "\nleak:a", "\rLEAK: ", "\n#", "\u{FEFF}", "*", "^", "$", " ", "é", "b", "\x1b", "\r\n",
        ];
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..20_000 {
            let text = String::from_iter(
                (0..random.usize(..8)).map(|_| pieces[random.usize(..pieces.len())]),
            );
            super::fuzz_suppressions(format!("leak:{text}").as_bytes());
        }
    }
}
