//! Options from code, `LSAN_OPTIONS` and `LEAKHOUND_OPTIONS`.
//!
//! They are read at the first allocation, whose padding depends on them, so nothing here keeps a
//! block of the global allocator's.

mod grammar;
mod include;
mod lsan;
mod numbers;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod table;
mod value;

use std::ffi::CStr;
use std::fmt;
use std::sync::OnceLock;

use grammar::{Settings, SyntaxError};
pub use numbers::Numbers;
use table::SetError;
pub use table::{Help, Options};
use value::Value;
pub use value::{Color, Format};

use crate::base::{Escaped, notice};
use crate::sys;

const LSAN: &CStr = c"LSAN_OPTIONS";
const LEAKHOUND: &CStr = c"LEAKHOUND_OPTIONS";
const MAX_LENGTH: usize = 64 << 10;
const MAX_DEPTH: usize = 8;
/// The most frames that `malloc_context_size` can ask for.
pub const MAX_CONTEXT: usize = 256;

static OPTIONS: OnceLock<Options> = OnceLock::new();
static DEFAULTS: Options = Options::new();

#[inline(always)]
pub fn options() -> &'static Options {
    OPTIONS.get().unwrap_or(&DEFAULTS)
}

pub fn has_options() -> bool {
    OPTIONS.get().is_some()
}

pub fn set_options(options: Options) {
    let _ = OPTIONS.set(options);
}

#[derive(Debug)]
pub struct OptionError {
    source: &'static str,
    problem: Problem,
}

#[derive(Debug)]
enum Problem {
    NotText,
    TooLong,
    Syntax(SyntaxError<'static>),
    UnknownName(&'static str),
    BadValue { name: &'static str, value: &'static str, expected: &'static str },
    OutOfRange { name: &'static str, expected: &'static str },
    Include { path: &'static str, error: std::io::ErrorKind },
    IncludedTooDeeply,
}

impl fmt::Display for OptionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.source)?;
        match self.problem {
            Problem::NotText => f.write_str("not UTF-8"),
            Problem::TooLong => write!(f, "longer than {MAX_LENGTH} bytes"),
            Problem::Syntax(SyntaxError::Unterminated { name }) => {
                write!(f, "unterminated string in option '{}'", Escaped(name))
            }
            Problem::Syntax(SyntaxError::ExpectedEquals { word, after }) => {
                write!(f, "expected '=' after '{}'", Escaped(word))?;
                after.map_or(Ok(()), |(name, _)| {
                    let name = Escaped(name);
                    write!(f, "; if that is part of {name}'s value, quote the value: {name}='...'")
                })
            }
            Problem::UnknownName(name) => {
                write!(f, "unknown option '{}'; help=1 lists the options", Escaped(name))
            }
            Problem::BadValue { name, value, expected } => {
                write!(
                    f,
                    "invalid value '{}' for option '{name}': expected {expected}",
                    Escaped(value)
                )
            }
            Problem::Include { path, error } => {
                write!(f, "cannot read the included file '{}': {error}", Escaped(path))
            }
            Problem::IncludedTooDeeply => {
                write!(f, "files include each other more than {MAX_DEPTH} deep")
            }
            Problem::OutOfRange { name, expected } => {
                write!(f, "invalid value for option '{name}': expected {expected}")
            }
        }
    }
}

/// Whose variable a text comes from.
enum Dialect<'a> {
    /// Any mistake is an error.
    Own,
    /// It may have been set for another tool, so it never stops the program. A setting that cannot
    /// be used is passed to this function, and skipped.
    Lsan(&'a mut dyn FnMut(Problem)),
}

impl Options {
    /// Whether only some blocks get a stack.
    pub(crate) fn samples(&self) -> bool {
        (self.stacks || !self.record_all) && (self.sample_every != 1 || self.sample_bytes != 0)
    }

    /// How many blocks a sampled one of this size stands for. The inverse of its chance leaves no bias.
    pub(crate) fn weight_of(&self, size: usize) -> f64 {
        let chance = match self.sample_bytes {
            0 => 1.0,
            mean => -(-(size.max(1) as f64) / mean as f64).exp_m1(),
        };
        self.sample_every as f64 / chance
    }

    pub(crate) fn reads_types(&self) -> bool {
        self.types && self.symbolize
    }

    /// The format of live reports.
    pub(crate) fn live_format(&self) -> Format {
        let is_for_people = self.format.is_page() || (self.watches() && !self.format.is_document());
        if is_for_people { Format::Causes } else { self.format }
    }

    pub(crate) fn watches(&self) -> bool {
        !self.watch.is_zero()
    }

    /// Whether a report on live memory needs the graph of all blocks.
    pub(crate) fn wants_snapshot(&self) -> bool {
        self.retainers || self.format == Format::HeapSnapshot
    }

    pub(crate) fn status_if_unable_to_go_on(&self) -> i32 {
        if self.exitcode == 0 { 1 } else { self.exitcode.into() }
    }

    /// How many of `count` entries `max_leaks` lets a report show.
    pub(crate) fn shown_of(&self, count: usize, by_default: usize) -> usize {
        match self.max_leaks.unwrap_or(by_default) {
            0 => count,
            most => most.min(count),
        }
    }

    fn apply(
        &mut self,
        text: &'static [u8],
        dialect: &mut Dialect<'_>,
        depth: usize,
    ) -> Result<(), Problem> {
        if text.len() > MAX_LENGTH {
            return Err(Problem::TooLong);
        }
        for setting in Settings::new(std::str::from_utf8(text).map_err(|_| Problem::NotText)?) {
            let (name, value) = setting.map_err(Problem::Syntax)?;
            let before = *self;
            let outcome = self.apply_one(name, value, dialect, depth);
            match (outcome, &mut *dialect) {
                (Err(Problem::UnknownName(_)), Dialect::Lsan(_)) => {}
                (outcome, Dialect::Lsan(complain)) => {
                    if let Err(problem) = outcome.and_then(|()| self.check_ranges()) {
                        *self = before;
                        complain(problem);
                    }
                }
                (outcome, Dialect::Own) => outcome?,
            }
        }
        self.check_ranges()
    }

    fn apply_one(
        &mut self,
        name: &'static str,
        value: &'static str,
        dialect: &mut Dialect<'_>,
        depth: usize,
    ) -> Result<(), Problem> {
        if matches!(name, "include" | "include_if_exists") {
            (depth < MAX_DEPTH).then_some(()).ok_or(Problem::IncludedTooDeeply)?;
            return match include::read(value) {
                Ok(text) => self.apply(text, dialect, depth + 1),
                Err(_) if name == "include_if_exists" => Ok(()),
                Err(error) => Err(Problem::Include { path: value, error: error.kind() }),
            };
        }
        if matches!(dialect, Dialect::Lsan(_)) && lsan::set_leniently(self, name, value) {
            return Ok(());
        }
        self.set(name, value).map_err(|error| match error {
            SetError::UnknownName => Problem::UnknownName(name),
            SetError::Expected(expected) => Problem::BadValue { name, value, expected },
        })
    }

    fn check_ranges(&self) -> Result<(), Problem> {
        let (name, expected) = if self.sample_every == 0 {
            ("sample_every", "1 or more")
        } else if self.malloc_context_size > MAX_CONTEXT {
            ("malloc_context_size", "at most 256")
        } else if !self.report_signal.is_empty() && !sys::knows_signal(self.report_signal) {
            ("report_signal", "USR1, USR2, HUP, QUIT or WINCH, on Unix")
        } else if (1..100_000_000).contains(&self.report_interval.as_nanos()) {
            ("report_interval", "at least 0.1 seconds, or 0")
        } else if (1..100_000_000).contains(&self.watch.as_nanos()) {
            ("watch", "at least 0.1 seconds, or 0")
        } else if self.guard_pages != 0 && !sys::HAS_SCAN {
            ("guard_pages", "0, since this platform has no guard pages")
        } else {
            return Ok(());
        };
        Err(Problem::OutOfRange { name, expected })
    }

    /// Checks what a `const fn` could not.
    fn check_code(&mut self) -> Result<(), Problem> {
        for (name, list) in
            [("break_alloc", &mut self.break_alloc), ("fail_alloc", &mut self.fail_alloc)]
        {
            let value = list.text();
            *list = Numbers::parse(value).ok_or(Problem::BadValue {
                name,
                value,
                expected: Numbers::EXPECTED,
            })?;
        }
        self.check_ranges()
    }

    /// Applies a field of the launch record, if `cargo leakhound` has started this process.
    fn apply_commands(&mut self, field: &str) -> Result<(), OptionError> {
        let text = super::launch().and_then(|launch| launch.value(field)).unwrap_or_default();
        self.apply(text.as_bytes(), &mut Dialect::Own, 0)
            .map_err(|problem| OptionError { source: "cargo leakhound", problem })
    }

    /// Applies the environment to these defaults. On an error, they hold what was read before it.
    pub(crate) fn resolve(&mut self) -> Result<(), OptionError> {
        self.check_code()
            .map_err(|problem| OptionError { source: "options set in code", problem })?;
        self.apply_commands("defaults")?;
        self.apply_commands("project")
            .map_err(|error| OptionError { source: "`options` in Cargo.toml", ..error })?;
        if let Some(text) = sys::trusted_variable(LSAN) {
            let mut complain = |problem| {
                let error = OptionError { source: "LSAN_OPTIONS", problem };
                notice(format_args!("{error}; going on without it"));
            };
            let in_code = self.suppressions;
            if let Err(problem) = self.apply(text.leak(), &mut Dialect::Lsan(&mut complain), 0) {
                complain(problem);
            }
            self.lsan_suppressions =
                if self.suppressions == in_code { "" } else { self.suppressions };
        }
        if let Some(text) = sys::trusted_variable(LEAKHOUND) {
            self.apply(text.leak(), &mut Dialect::Own, 0)
                .map_err(|problem| OptionError { source: "LEAKHOUND_OPTIONS", problem })?;
        }
        self.apply_commands("options")?;
        if !self.record_all {
            let has_lists = !self.break_alloc.is_empty() || !self.fail_alloc.is_empty();
            if self.debug_heap || self.guard_pages != 0 || has_lists || self.sample_every != 1 {
                let expected = "1, since debug_heap, guard_pages, break_alloc, fail_alloc and sample_every need every block";
                return Err(OptionError {
                    source: "options",
                    problem: Problem::OutOfRange { name: "record_all", expected },
                });
            }
            self.sample_bytes = if self.sample_bytes == 0 { 512 << 10 } else { self.sample_bytes };
        }
        if self.watches() {
            (self.report_interval, self.report_on_interrupt) = (self.watch, true);
            self.retainers |= self.record_all && sys::HAS_SCAN;
        }
        self.fill.get_or_insert(self.format == Format::Crt || self.debug_heap);
        self.stacks &= self.malloc_context_size != 0;
        Ok(())
    }
}
