//! What holds for any option string. `cargo fuzz` and a seeded test both try it.

use super::{Dialect, Options};

/// Any input is accepted or refused, and a refusal is one line of plain text.
#[doc(hidden)]
pub fn fuzz_options(input: &[u8]) {
    // SAFETY: all that borrows the input is dropped here. Lists of numbers are leaked, but unread.
    let input = unsafe { &*std::ptr::from_ref(input) };
    let mut options = Options::new();
    // Whatever another tool's variable holds, the options that result can be used.
    let _ = options.apply(input, &mut Dialect::Lsan(&mut drop), super::MAX_DEPTH);
    assert!(options.check_ranges().is_ok());
    match options.apply(input, &mut Dialect::Own, super::MAX_DEPTH) {
        Ok(()) => assert!(options.sample_every != 0),
        Err(problem) => assert!(
            !super::OptionError { source: "", problem }.to_string().contains(char::is_control)
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Help;

    #[test]
    fn hold_for_random_strings() {
        let pieces = [
            "break_alloc=",
            "format=",
            "report_interval=",
            "sample_every=",
            "crt",
            "'",
            "\"",
            "=",
            ":",
            ",",
            "#",
            "0",
            "7",
            "é",
            "\x1b",
            "-",
        ];
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..20_000 {
            let text = String::from_iter(
                (0..random.usize(..8)).map(|_| pieces[random.usize(..pieces.len())]),
            );
            super::fuzz_options(text.as_bytes());
        }
        let too_long = " ".repeat(super::super::MAX_LENGTH + 1).leak();
        assert!(
            super::Options::new().apply(too_long.as_bytes(), &mut super::Dialect::Own, 0).is_err()
        );
    }

    #[test]
    fn the_manual_lists_exactly_the_options_in_the_table() {
        let help = Help.to_string();
        let lines = Vec::from_iter(help.lines().skip(1));
        let expected = lines.chunks(2).map(|option| {
            let (name, default) = option[0].split_once('=').unwrap();
            format!("| `{name}` | {default} | {} |", option[1].trim())
        });
        let listed =
            include_str!("../../../docs/options.md").lines().filter(|line| line.starts_with("| `"));
        let (mut listed, mut expected) = (Vec::from_iter(listed), Vec::from_iter(expected));
        listed.sort_unstable();
        expected.sort_unstable();
        assert_eq!(listed, expected);
    }
}
