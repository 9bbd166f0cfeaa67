//! Notices, and small pieces of text that need no allocation.

use std::fmt::{self, Arguments, Write};

use crate::sys;

/// Shows text from outside with its control characters escaped, so a terminal does not act on them.
pub struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if c.is_control() { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
        })
    }
}

/// A count and its noun, as in "1 block" and "2 blocks".
pub struct Count(pub usize, pub &'static str);

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.0, self.1, if self.0 == 1 { "" } else { "s" })
    }
}

/// A number of bytes, in the unit that reads best.
pub struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (bits, unit) = match self.0 {
            ..10_000 => return Count(self.0, "byte").fmt(f),
            10_000..0x10_0000 => (10, "KiB"),
            0x10_0000..0x4000_0000 => (20, "MiB"),
            _ => (30, "GiB"),
        };
        write!(f, "{:.1} {unit}", self.0 as f64 / f64::from(1 << bits))
    }
}

/// The same, with a sign.
pub struct Change(pub i64);

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.0 < 0 { '-' } else { '+' }, Size(self.0.unsigned_abs() as usize))
    }
}

/// If stderr fails, there is nowhere left to say so.
pub fn write_stderr(bytes: &[u8]) {
    let _ = sys::Stream::Stderr.write(bytes);
}

/// Prints a line on stderr that the test harness does not capture. It does not allocate.
pub fn notice(message: Arguments<'_>) {
    struct Buffered([u8; 512], usize);

    impl Write for Buffered {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            for &byte in text.as_bytes() {
                if self.1 == self.0.len() {
                    write_stderr(&self.0);
                    self.1 = 0;
                }
                self.0[self.1] = byte;
                self.1 += 1;
            }
            Ok(())
        }
    }

    let mut line = Buffered([0; 512], 0);
    let _ = fmt::write(&mut line, format_args!("leakhound: {message}\n"));
    write_stderr(&line.0[..line.1]);
}
