//! Sends reports and notices to where they belong.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::file::{Writes, append, replace};
use super::{HeapSnapshot, Report, Subject, journal, known, suppressed};
use crate::base::{Escaped, notice, write_stderr};
use crate::config::{self, Color, Format, Options};
use crate::scan::ScanError;
use crate::stack::StackId;
use crate::symbols::Stacks;
use crate::sys::{self, Stream};
use crate::table::Record;
use crate::thread::{self, MayAllocate, Origin};

/// A bit for each reason that has been given.
static GIVEN: AtomicU32 = AtomicU32::new(0);

pub fn has_been_incomplete() -> bool {
    GIVEN.load(Relaxed) != 0
}

/// Each reason is given once, so that a suite of checks does not flood its log.
pub fn notice_incomplete(error: ScanError) {
    let bit = 1 << error as u32;
    if GIVEN.fetch_or(bit, Relaxed) & bit == 0 && !config::is_quiet() {
        notice(format_args!("the leak check is incomplete: {error}"));
    }
}

fn has_log() -> bool {
    !matches!(config::options().log_path, "stderr" | "")
}

/// Whether findings go to the journal, for the command's summary or its page.
pub fn is_gathered() -> bool {
    config::is_quiet() || config::command_makes_page()
}

/// Whether findings go to `log_path`. The command's summary takes the place of stderr.
pub fn is_published() -> bool {
    !config::is_quiet() || has_log()
}

fn executable_name(options: &Options) -> Option<String> {
    let path = options.log_exe_name.then(std::env::current_exe)?.ok()?;
    Some(path.file_name()?.to_string_lossy().into_owned())
}

/// The `==PID==` that starts a sanitizer's banner.
pub fn prefix(options: &Options) -> String {
    let name =
        executable_name(options).map_or_else(String::new, |name| format!("=={}", Escaped(&name)));
    format!("{name}=={}==", sys::process_id())
}

/// A process may have many reports. `tag` tells a live report's file, or a check's, from the exit's.
fn log_file(options: &Options, tag: &str) -> PathBuf {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let expand = |part: &str| {
        let mut pieces = part.split('%');
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            text += &match piece.split_at_checked(1) {
                Some(("p", rest)) => format!("{}{rest}", sys::process_id()),
                Some(("H", rest)) => variable("HOME") + rest,
                Some(("t", rest)) => variable("TMPDIR") + rest,
                _ => format!("%{piece}"),
            };
        }
        text
    };
    let path = options.log_path.split("%%").map(expand).collect::<Vec<_>>().join("%");
    let name = executable_name(options).map_or_else(String::new, |name| format!(".{name}"));
    format!("{path}{name}.{}{tag}{}", sys::process_id(), options.log_suffix).into()
}

/// A program that was started by `exec`, or in a container, may have the id of an earlier one.
fn unused_log_file(options: &Options, tag: &str) -> PathBuf {
    let others = (2..1000).map(|copy| log_file(options, &format!("{tag}-{copy}")));
    let first = log_file(options, tag);
    [first.clone()].into_iter().chain(others).find(|path| !path.exists()).unwrap_or(first)
}

struct StreamWriter(Stream);

impl Write for StreamWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn wants_color(is_terminal: bool) -> bool {
    match config::options().color {
        Color::Auto => {
            is_terminal && Stream::TERMINALS_TAKE_COLOR && std::env::var_os("NO_COLOR").is_none()
        }
        choice => choice == Color::Always,
    }
}

/// Writes to `log_path`. If that fails, text goes to stderr, so that nothing is lost. `render` is
/// given a format, and whether to use colour. A `graph` takes its place.
fn publish(
    format: Format,
    tag: &str,
    graph: Option<&HeapSnapshot>,
    render: impl Fn(Format, bool) -> io::Result<Vec<u8>>,
) {
    let send = |is_terminal: bool, store: &dyn Fn(Writes<'_>) -> io::Result<()>| match graph {
        _ if is_terminal && !format.is_for_terminals() => Err(io::Error::other(
            "the format is binary or huge, and this is a terminal; set log_path",
        )),
        Some(graph) => store(&|out| graph.write(out)),
        None => render(format, wants_color(is_terminal)).and_then(|bytes| {
            if bytes.is_empty() { Ok(()) } else { store(&|out| out.write_all(&bytes)) }
        }),
    };
    let to_stream = |stream: Stream| {
        send(!sys::is_sandboxed() && stream.is_terminal(), &|write| {
            let mut out = BufWriter::new(StreamWriter(stream));
            write(&mut out).and_then(|()| out.flush())
        })
    };
    let (place, outcome) = match config::options().log_path {
        "stderr" | "" => ("stderr".into(), to_stream(Stream::Stderr)),
        "stdout" => ("stdout".into(), to_stream(Stream::Stdout)),
        _ if format.is_document() || !tag.is_empty() => {
            let path = unused_log_file(config::options(), tag);
            (path.clone(), send(false, &|write| replace(&path, write)))
        }
        _ => {
            let path = log_file(config::options(), tag);
            (path.clone(), send(false, &|write| append(&path, write)))
        }
    };
    if let Err(error) = outcome {
        notice(format_args!(
            "cannot write the report to {}: {error}",
            Escaped(&place.to_string_lossy())
        ));
        write_stderr(&render(format.or_plain(), false).unwrap_or_default());
    }
}

/// A document's file has no place for other text, so that goes to stderr.
pub fn publish_text(text: &str) {
    match config::options().format {
        format if format.is_document() => write_stderr(text.as_bytes()),
        format => publish(format, "", None, |_, _| Ok(text.into())),
    }
}

impl Report {
    /// A clean exit prints nothing, in any format.
    pub(crate) fn publish(&self, _: &MayAllocate) {
        if is_gathered() && self.subject == Subject::Leaks {
            self.add_to_journal();
            known::add_to_journal();
            suppressed::add_to_journal(&self.used_rules);
            if !is_published() {
                return;
            }
        }
        let options = config::options();
        let (format, tag) = match self.subject {
            Subject::Growth { .. } if options.format.is_page() => {
                return write_stderr(
                    &self.render(options, Format::Causes, false).unwrap_or_default(),
                );
            }
            Subject::Growth { number } => (options.live_format(), format!(".{number}")),
            _ => (options.format, String::new()),
        };
        let has_unused = self.unused.iter().flatten().any(|list| !list.is_empty());
        // A page is asked for by name, so it is written for a clean run too.
        let says_more = format.is_page()
            || (format == Format::Json
                && (!self.is_complete() || has_unused || options.report_clean));
        let lists_rules = !self.used_rules.is_empty() && !format.is_document();
        if !self.is_empty() || !tag.is_empty() || says_more || lists_rules {
            self.publish_as(format, &tag);
        }
        for (what, list) in ["rule", "baseline entry"].iter().zip(self.unused.iter().flatten()) {
            for item in list.iter().filter(|_| format != Format::Json && !config::is_quiet()) {
                notice(format_args!("unused {what}: {}", Escaped(item)));
            }
        }
    }

    /// A failed check's report is in its panic. Where there is a log, it goes there too.
    pub(crate) fn log_check(&self, _: &MayAllocate) {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let format = config::options().format;
        // A check has no graph.
        let format = if format == Format::HeapSnapshot { Format::Json } else { format };
        if is_gathered() && !self.is_empty() {
            self.add_to_journal();
        }
        if has_log() {
            let tag =
                format.is_document().then(|| format!(".check{}", COUNT.fetch_add(1, Relaxed) + 1));
            self.publish_as(format, &tag.unwrap_or_default());
        }
    }

    /// A clean program with no rules has nothing to add, so its exit need not open a file.
    fn add_to_journal(&self) {
        let has_rules = !config::rules().is_empty() || config::baseline().is_some();
        if !self.is_empty() || has_rules || self.error.is_some_and(ScanError::fails) {
            journal::add_line(self.render(config::options(), Format::Json, false));
        }
    }

    fn publish_as(&self, format: Format, tag: &str) {
        publish(format, tag, self.stream(format), |format, color| {
            self.render(config::options(), format, color)
        });
    }
}

/// Says that a chosen allocation has come.
pub fn print_break(may_allocate: &MayAllocate, record: &Record, origin: &Origin, stack: StackId) {
    let Origin { number, ordinal, thread, .. } = origin;
    let (size, address) = (record.size(), record.address());
    notice(format_args!(
        "break on allocation {{{number}}}, {thread}#{ordinal}: {size} bytes at {address:#x}"
    ));
    thread::on_side_stack(move || {
        write_stderr(
            Stacks::resolve(may_allocate, [stack]).get(stack).lines().to_string().as_bytes(),
        );
    });
}
