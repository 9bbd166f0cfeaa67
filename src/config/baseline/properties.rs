//! What holds for any baseline. `cargo fuzz` and a seeded test both try it.

use super::{Baseline, Key, Target};

/// A file is refused in one line of text, or reads the same once it is written out again. So does an
/// entry with any names.
#[doc(hidden)]
pub fn fuzz_baseline(input: &[u8]) {
    let mut baseline = Baseline::parse(input).unwrap_or_else(|error| {
        assert!(!error.to_string().contains(char::is_control));
        Baseline::default()
    });
    let name = String::from_utf8_lossy(&input[..input.len().min(200)]);
    baseline
        .entries
        .entry(Key::new(&Target::new(&name, &name), &name, true, &name, 1))
        .or_default();
    assert_eq!(Baseline::parse(baseline.to_string().as_bytes()), Ok(baseline));
}

#[test]
fn hold_for_random_files() {
    let pieces = [
        "\nleakhound baseline version 1\n",
        "\na | b | direct | c | 1 bytes | 2 blocks\n",
        "| b | cycle | c | 1 byte | 3 block\r",
        "\np | doc tests | t (line 1) - | direct | c::__doctest_1 | 1 bytes | 2 blocks | ? bytes\n",
        "#",
        "|",
        "<<<<<<<",
        "=======",
        " ",
        "\n",
        "\u{FEFF}",
        "\u{a0}",
        "é",
        "\x1b",
        "\\u{7c}",
    ];
    let mut random = fastrand::Rng::with_seed(9);
    for _ in 0..10_000 {
        let text = (0..random.usize(..8)).map(|_| pieces[random.usize(..pieces.len())]);
        fuzz_baseline(String::from_iter(text).as_bytes());
    }
}
