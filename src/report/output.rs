//! Sends reports and notices to where they belong.

use std::fmt::{self, Arguments};
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::symbols::Stacks;
use super::{Escaped, Report, Subject};
use crate::options::{self, Color, Format};
use crate::scan::Obstacle;
use crate::stack::StackId;
use crate::table::Record;
use crate::thread::Origin;
use crate::{stack, sys};

/// Prints a line on stderr that the test harness does not capture. It does not allocate.
pub fn notice(message: Arguments<'_>) {
    struct Buffered([u8; 512], usize);

    impl fmt::Write for Buffered {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            for &byte in text.as_bytes() {
                if self.1 == self.0.len() {
                    sys::write_stderr(&self.0);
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
    sys::write_stderr(&line.0[..line.1]);
}

/// Each reason is given once, so that a suite of checks does not flood its log.
pub fn notice_incomplete(obstacle: Obstacle) {
    static GIVEN: AtomicU32 = AtomicU32::new(0);
    let bit = 1 << obstacle as u32;
    if GIVEN.fetch_or(bit, Relaxed) & bit == 0 {
        notice(format_args!("the leak check is incomplete: {obstacle}"));
    }
}

fn executable_name() -> Option<String> {
    let path = options::get().log_exe_name.then(std::env::current_exe)?.ok()?;
    Some(path.file_name()?.to_string_lossy().into_owned())
}

/// The `==PID==` that starts a sanitizer's banner.
pub fn prefix() -> String {
    let name = executable_name().map_or_else(String::new, |name| format!("=={}", Escaped(&name)));
    format!("{name}=={}==", std::process::id())
}

/// A live report's file also has its `number`.
fn log_file(number: Option<u64>) -> PathBuf {
    let options = options::get();
    let variable = |name| std::env::var(name).unwrap_or_default();
    let expand = |part: &str| {
        let mut pieces = part.split('%');
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            text += &match piece.split_at_checked(1) {
                Some(("p", rest)) => format!("{}{rest}", std::process::id()),
                Some(("H", rest)) => variable("HOME") + rest,
                Some(("t", rest)) => variable("TMPDIR") + rest,
                _ => format!("%{piece}"),
            };
        }
        text
    };
    let path = options.log_path.split("%%").map(expand).collect::<Vec<_>>().join("%");
    let name = executable_name().map_or_else(String::new, |name| format!(".{name}"));
    let number = number.map_or_else(String::new, |number| format!(".{number}"));
    format!("{path}{name}.{}{number}{}", std::process::id(), options.log_suffix).into()
}

fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::options().create(true).append(true).open(path)?.write_all(bytes)
}

/// The file appears only once it is whole.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let draft = path.with_file_name(format!(".{name}.partial"));
    let _ = fs::remove_file(&draft);
    append(&draft, bytes)
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| _ = fs::remove_file(&draft))
}

fn wants_color(is_terminal: bool) -> bool {
    match options::get().color {
        Color::Auto => {
            is_terminal && sys::TERMINALS_TAKE_COLOR && std::env::var_os("NO_COLOR").is_none()
        }
        choice => choice == Color::Always,
    }
}

/// Writes to `log_path`. If that fails, text goes to stderr, so that nothing is lost. `render` is
/// given a format, and whether to use colour.
fn publish(
    format: Format,
    number: Option<u64>,
    render: impl Fn(Format, bool) -> io::Result<Vec<u8>>,
) {
    let for_stream = |is_terminal| match is_terminal && format.is_binary() {
        true => Err(io::Error::other("the format is binary, and this is a terminal; set log_path")),
        false => render(format, wants_color(is_terminal)),
    };
    let may_ask = !sys::is_sandboxed();
    let (place, outcome) = match options::get().log_path {
        "stderr" | "" => (
            "stderr".into(),
            for_stream(may_ask && io::stderr().is_terminal())
                .map(|bytes| sys::write_stderr(&bytes)),
        ),
        "stdout" => (
            "stdout".into(),
            for_stream(may_ask && sys::stdout_is_terminal())
                .and_then(|bytes| sys::write_stdout(&bytes)),
        ),
        _ => {
            let path = log_file(number);
            let store = if format.is_document() || number.is_some() { replace } else { append };
            let outcome = render(format, wants_color(false))
                .and_then(|bytes| if bytes.is_empty() { Ok(()) } else { store(&path, &bytes) });
            (path, outcome)
        }
    };
    if let Err(error) = outcome {
        notice(format_args!(
            "cannot write the report to {}: {error}",
            Escaped(&place.to_string_lossy())
        ));
        sys::write_stderr(&render(format.or_plain(), false).unwrap_or_default());
    }
}

/// A document's file has no place for other text, so that goes to stderr.
pub fn publish_text(text: &str) {
    match options::get().format {
        format if format.is_document() => sys::write_stderr(text.as_bytes()),
        format => publish(format, None, |_, _| Ok(text.into())),
    }
}

impl Report {
    /// A clean exit prints nothing, in any format. The mode must be `Internal`.
    pub(crate) fn publish(&self) {
        let format = options::get().format;
        let number =
            if let Subject::Growth { number } = self.subject { Some(number) } else { None };
        let admits_gaps = format == Format::Json && !self.is_complete();
        let lists_rules = !self.used_rules.is_empty() && !format.is_document();
        if !self.is_empty() || number.is_some() || admits_gaps || lists_rules {
            publish(format, number, |format, color| self.render(format, color));
        }
    }
}

/// Says that a chosen allocation has come. The mode must be `Internal`.
pub fn print_break(record: &Record, origin: &Origin, stack: StackId) {
    let Origin { number, ordinal, thread, .. } = origin;
    let (size, address) = (record.size(), record.address());
    notice(format_args!(
        "break on allocation {{{number}}}, {thread}#{ordinal}: {size} bytes at {address:#x}"
    ));
    stack::on_side_stack(move || {
        sys::write_stderr(Stacks::resolve([stack]).get(stack).lines().to_string().as_bytes());
    });
}
