//! Every option: its name, type, default and help.

use std::fmt;
use std::time::Duration;

use super::numbers::Numbers;
use super::value::Value;
use super::{Color, Format};

pub enum SetError {
    UnknownName,
    Expected(&'static str),
}

/// Each row is `name: stored type = default`, then, if code passes another type, `, from |value:
/// that type| conversion`. Its doc comment is also its help.
macro_rules! options {
    ($($(#[doc = $help:literal])+ $name:ident: $stored:ty = $default:expr
        $(, from |$value:ident: $given:ty| $convert:expr)?;)*) => {
        /// Defaults for a [`Tracker`](crate::Tracker), set in code.
        ///
        /// `LSAN_OPTIONS` overrides them, and `LEAKHOUND_OPTIONS` overrides both. There, each
        /// option has the name of its method here.
        ///
        /// ```
        /// use leakhound::{Format, Options, Tracker};
        ///
        /// #[global_allocator]
        /// static ALLOC: Tracker =
        ///     Tracker::new().with_options(Options::new().format(Format::Crt).sample_every(10));
        /// # fn main() {}
        /// ```
        #[derive(Clone, Copy, Debug)]
        #[must_use]
        pub struct Options {
            $(pub(crate) $name: $stored,)*
            /// The file that `LSAN_OPTIONS` names, whose faults must not stop the program.
            pub(crate) lsan_suppressions: &'static str,
        }

        impl Options {
            /// Every option at its default.
            pub const fn new() -> Self {
                Self { $($name: $default,)* lsan_suppressions: "" }
            }

            $(options!(@setter $(#[doc = $help])+ $name: $stored $(, $value: $given, $convert)?);)*

            pub(super) fn set(&mut self, name: &str, text: &'static str) -> Result<(), SetError> {
                match name {
                    $(stringify!($name) => {
                        let expected = SetError::Expected(<$stored>::EXPECTED);
                        self.$name = <$stored as Value>::parse(text).ok_or(expected)?;
                    })*
                    _ => return Err(SetError::UnknownName),
                }
                Ok(())
            }
        }

        /// Displays as the text that `help=1` prints.
        pub struct Help;

        impl fmt::Display for Help {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("options, with their defaults:")?;
                $(
                    write!(f, "\n{}=", stringify!($name))?;
                    Options::new().$name.show(f)?;
                    f.write_str(concat!("\n   ", $($help),+))?;
                )*
                Ok(())
            }
        }
    };
    (@setter $(#[$doc:meta])+ $name:ident: $stored:ty) => {
        options!(@setter $(#[$doc])+ $name: $stored, value: $stored, value);
    };
    (@setter $(#[$doc:meta])+ $name:ident: $stored:ty, $value:ident: $given:ty, $convert:expr) => {
        $(#[$doc])+
        pub const fn $name(mut self, $value: $given) -> Self {
            self.$name = $convert;
            self
        }
    };
}

options! {
    /// 0 passes every call straight to the inner allocator.
    enabled: bool = true;
    /// 0 turns off all leak checking, at exit and in checks.
    detect_leaks: bool = true;
    /// 0 turns off the report at exit only.
    leak_check_at_exit: bool = true;
    /// 1 also reports when SIGINT, SIGTERM or a console's Ctrl-C is about to end the process.
    report_on_interrupt: bool = false;
    /// 1 writes a `json` report for a clean exit too, to show that the check ran.
    report_clean: bool = false;
    /// 0 lets a run or a check pass whose scan is incomplete.
    strict: bool = true;
    /// The status that replaces 0 for a leak or a heap error. 0 always keeps the program's status.
    exitcode: u8 = 23;
    /// 1 aborts after the report of a failed run.
    abort_on_error: bool = false;

    /// The report's format: `lsan`, `crt`, `causes`, `json` or `heapsnapshot`; with the cargo feature
    /// `profile` also `pprof`, `svg` or `html`.
    format: Format = Format::Lsan;
    /// 1 lists every live block at exit. Only leaks change the exit status.
    show_reachable: bool = false;
    /// 1 says who holds the memory, in a live report and under `show_reachable=1`.
    retainers: bool = false;
    /// 0 reads no types and no fields from the debug information.
    types: bool = true;
    /// How many groups, and how many causes, a report shows. 0 shows all. By default, it shows the 50 largest groups and the 20 largest causes.
    max_leaks: Option<usize> = None, from |value: usize| Some(value);
    /// 1 lists each group's addresses in an `lsan` report.
    report_objects: bool = false;
    /// 0 leaves out the `SUMMARY` line.
    print_summary: bool = true;
    /// 0 leaves out the causes that follow the `SUMMARY` line.
    print_causes: bool = true;
    /// When to use colour: `auto`, `always` or `never`.
    color: Color = Color::Auto;
    /// Writes reports to the file `PATH.PID`, or to `stdout` or `stderr`. In the path, `%p` is the
    /// process id, `%H` is `$HOME`, `%t` is `$TMPDIR` and `%%` is `%`.
    log_path: &'static str = "stderr";
    /// 1 puts the executable's name in the log file's name and the report's banner.
    log_exe_name: bool = false;
    /// Added to the end of the log file's name.
    log_suffix: &'static str = "";

    /// The path of a file with a `leak:PATTERN` on each line, as LeakSanitizer reads it.
    suppressions: &'static str = "";
    /// More suppressions, written as in that file.
    suppression_rules: &'static str = "";
    /// 0 leaves out the table of the suppressions that were used.
    print_suppressions: bool = true;
    /// The path of a file of known leaks. Only a new one, or a known one that has grown, fails.
    baseline: &'static str = "";
    /// 1 records this run's leaks in that file, and passes.
    write_baseline: bool = false;
    /// 1 lists, at exit, the rules and the entries of the baseline that matched nothing.
    report_unused: bool = false;
    /// Crates, or parts of paths with a `/`, that are your own code, or after a `!` are not:
    /// `'my_lib,!generated/'`.
    own_code: &'static str = "";

    /// Reports who holds what has grown every so many seconds, from 0.1 up, and sums the run up at its end
    /// or on Ctrl-C. Reports come less often where they would take over 5% of the time. 0 is off.
    watch: Duration = Duration::ZERO;
    /// Reports what has grown when the process gets this signal: `USR1`, `USR2`, `HUP`, `QUIT` or
    /// `WINCH`. Unix only.
    report_signal: &'static str = "";
    /// Reports what has grown every so many seconds, from 0.1 up. 0 is off.
    report_interval: Duration = Duration::ZERO;

    /// 0 is the production mode: only the blocks that `sample_bytes` chooses have a record. Live reports
    /// give estimates, and there is no verdict on leaks.
    record_all: bool = true;
    /// 0 records no stacks.
    stacks: bool = true;
    /// Records a stack for one allocation in N.
    sample_every: u64 = 1;
    /// Records a stack for one allocated byte in N, at random. 0 is off, or under `record_all=0`
    /// is 524288.
    sample_bytes: u64 = 0;
    /// How many frames of a stack are kept, up to 256.
    malloc_context_size: usize = 64;
    /// 1 also shows the frames of the tracker, of std's allocation code and of the runtime.
    full_stacks: bool = false;
    /// 0 shows frames as a module and an offset.
    symbolize: bool = true;
    /// Paths in reports lose all up to and including this text.
    strip_path_prefix: &'static str = "";

    /// Prints these allocations, and traps if a debugger is attached: `3949`, `'12,40'` or
    /// `'tests::parse#7'`.
    break_alloc: Numbers = Numbers::unparsed(""), from |list: &'static str| Numbers::unparsed(list);
    /// 1 aborts at a break.
    abort_on_break: bool = false;
    /// These allocations return null. They are written as for `break_alloc`.
    fail_alloc: Numbers = Numbers::unparsed(""), from |list: &'static str| Numbers::unparsed(list);

    /// 1 also guards the front of each block, and keeps freed blocks to notice writes to them.
    debug_heap: bool = false;
    /// How many MiB of freed blocks `debug_heap` keeps.
    quarantine_size_mb: usize = 16;
    /// Puts one block in N against an inaccessible page, so that a stray access faults. 0 is off.
    guard_pages: u64 = 0;
    /// 1 aborts at the first heap error.
    halt_on_error: bool = false;
    /// 1 fills new memory with 0xCD. It is on by default under `format=crt` or `debug_heap=1`.
    fill: Option<bool> = None, from |value: bool| Some(value);

    /// 1 prints this list at start.
    help: bool = false;
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
