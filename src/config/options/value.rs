//! The types of option values, and how each is written.

use std::fmt;

pub trait Value: Sized {
    /// Completes "expected …" in an error.
    const EXPECTED: &'static str;
    fn parse(text: &'static str) -> Option<Self>;
    fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result;
}

impl Value for bool {
    const EXPECTED: &'static str = "0, no, false, 1, yes or true";

    fn parse(text: &'static str) -> Option<Self> {
        match text {
            "0" | "no" | "false" => Some(false),
            "1" | "yes" | "true" => Some(true),
            _ => None,
        }
    }

    fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", u8::from(*self))
    }
}

/// `None` is a default that depends on other options.
impl<T: Value> Value for Option<T> {
    const EXPECTED: &'static str = T::EXPECTED;

    fn parse(text: &'static str) -> Option<Self> {
        T::parse(text).map(Some)
    }

    fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_ref().map_or(Ok(()), |value| value.show(f))
    }
}

impl Value for &'static str {
    const EXPECTED: &'static str = "text";

    fn parse(text: &'static str) -> Option<Self> {
        Some(text)
    }

    fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

impl Value for std::time::Duration {
    const EXPECTED: &'static str = "a number of seconds";

    fn parse(text: &'static str) -> Option<Self> {
        Self::try_from_secs_f64(text.parse().ok()?).ok()
    }

    fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.as_secs_f64())
    }
}

macro_rules! integers {
    ($($integer:ty: $expected:literal),*) => {$(
        impl Value for $integer {
            const EXPECTED: &'static str = $expected;

            fn parse(text: &'static str) -> Option<Self> {
                // LeakSanitizer reads an empty integer as 0.
                if text.is_empty() { Some(0) } else { text.parse().ok() }
            }

            fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{self}")
            }
        }
    )*};
}

integers!(u8: "a number from 0 to 255", u64: "a whole number", usize: "a whole number");

macro_rules! words {
    ($name:ty, $expected:literal, $($(#[$only:meta])* $variant:ident = $word:literal),*) => {
        impl Value for $name {
            const EXPECTED: &'static str = $expected;

            fn parse(text: &'static str) -> Option<Self> {
                match text {
                    $($(#[$only])* $word => Some(Self::$variant),)*
                    _ => None,
                }
            }

            fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $($(#[$only])* Self::$variant => $word,)* })
            }
        }
    };
}

/// How a [`Report`](crate::Report) is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// LeakSanitizer's report: blocks grouped by stack.
    Lsan,
    /// The Microsoft CRT's dump: each block with its number and its first bytes.
    Crt,
    /// Only the [`Cause`](crate::Cause)s: what a person has to fix.
    Causes,
    /// One JSON object, for other programs to read.
    Json,
    /// The graph of all live blocks, for Chrome's DevTools. Only a report from
    /// [`retainers`](crate::retainers) has that graph.
    HeapSnapshot,
    /// A gzipped profile for `pprof`. It needs the cargo feature `profile`.
    #[cfg(feature = "profile")]
    Pprof,
    /// A flame graph. It needs the cargo feature `profile`.
    #[cfg(feature = "profile")]
    Svg,
    /// One page, for a browser. It needs the cargo feature `profile`.
    #[cfg(feature = "profile")]
    Html,
}

impl Format {
    /// Whether a report is a whole file, which no other text may share.
    pub(crate) fn is_document(self) -> bool {
        !matches!(self, Self::Lsan | Self::Crt | Self::Causes)
    }

    pub(crate) fn is_page(self) -> bool {
        #[cfg(feature = "profile")]
        if self == Self::Html {
            return true;
        }
        false
    }

    pub(crate) fn is_for_terminals(self) -> bool {
        #[cfg(feature = "profile")]
        if self == Self::Pprof {
            return false;
        }
        self != Self::HeapSnapshot && !self.is_page()
    }

    /// This one if it is for people to read, and else the default.
    pub(crate) fn or_plain(self) -> Self {
        if self.is_document() { Self::Lsan } else { self }
    }
}

words!(
    Format,
    "lsan, crt, causes, json or heapsnapshot; or, with the cargo feature `profile`, pprof, svg or html",
    Lsan = "lsan",
    Crt = "crt",
    Causes = "causes",
    Json = "json",
    HeapSnapshot = "heapsnapshot",
    #[cfg(feature = "profile")]
    Pprof = "pprof",
    #[cfg(feature = "profile")]
    Svg = "svg",
    #[cfg(feature = "profile")]
    Html = "html"
);

/// When a report uses colour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Color {
    /// When it goes to a terminal.
    Auto,
    /// Wherever it goes.
    Always,
    /// Never.
    Never,
}

words!(Color, "auto, always or never", Auto = "auto", Always = "always", Never = "never");
