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
