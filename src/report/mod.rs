//! A report as data, and one file for each format that it can be written in.

mod amount;
mod build;
mod cause;
mod causes;
mod crt;
mod heap_error;
mod json;
mod lsan;
mod output;
#[cfg(feature = "profile")]
mod profile;
mod suppressed;

use std::sync::Arc;
use std::{fmt, io};

pub use amount::Amount;
pub use cause::Cause;
pub use heap_error::print_heap_error;
pub use output::{notice_incomplete, print_break};
use suppressed::UsedRule;

use crate::base::{BoundedBuffer, can_allocate};
use crate::config::{self, Format, Options};
use crate::scan::{Preview, ScanError};
use crate::symbols::{Frame, Stack};
use crate::table::Record;
use crate::thread;

/// A generous guess at the memory that a document takes for each frame in it.
const BYTES_PER_FRAME: usize = 1024;

/// A list of blocks, grouped by the stack that allocated them.
///
/// It displays in the format that the `format` option sets, or as `lsan` in place of a profile.
/// A report keeps none of its blocks alive, and its own memory shows in no other report.
#[derive(Clone, Debug)]
#[must_use]
pub struct Report {
    subject: Subject,
    groups: Vec<Group>,
    causes: Vec<Cause>,
    used_rules: Vec<UsedRule>,
    error: Option<ScanError>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Leaks,
    /// What a check left allocated.
    Unfreed,
    Live,
    /// What is live of all that was allocated since a checkpoint.
    Since,
    /// The stacks that have grown, in the live report with this number, counted from 1.
    Growth {
        number: u64,
    },
}

impl Subject {
    fn takes_suppressions(self) -> bool {
        matches!(self, Self::Leaks | Self::Unfreed)
    }
}

/// The blocks of a [`Report`] that have the same stack and the same [`Kind`].
#[derive(Clone, Debug)]
pub struct Group {
    kind: Kind,
    amount: Amount,
    /// In a live report: by how many bytes it has grown.
    growth: Option<usize>,
    stack: Arc<Stack>,
    /// In order of number. A live report does not list them.
    members: Vec<Block>,
}

/// What is known about the blocks of a [`Group`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// Leaked, and no other leaked block points at it.
    Direct,
    /// Leaked, and another leaked block points at it.
    Indirect,
    /// Not leaked. These are listed under `show_reachable=1`.
    Reachable,
    /// Allocated, in a report that made no scan.
    Live,
}

impl Kind {
    fn is_leak(self) -> bool {
        matches!(self, Self::Direct | Self::Indirect)
    }
}

#[derive(Clone, Copy, Debug)]
struct Block {
    record: Record,
    number: u64,
    preview: Preview,
}

impl Report {
    /// The size of all its blocks.
    #[must_use]
    pub fn bytes(&self) -> usize {
        self.groups.iter().map(Group::bytes).sum()
    }

    /// How many blocks it lists.
    #[must_use]
    pub fn blocks(&self) -> usize {
        self.groups.iter().map(Group::blocks).sum()
    }

    /// Whether it lists no block. An incomplete report lists none.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Whether the tracker could see everything. If it could not, it gives no verdict, since any
    /// might be a false alarm, and prints a notice that says why.
    #[must_use]
    pub fn is_complete(&self) -> bool {
        self.error.is_none()
    }

    /// Its groups, in the order of their kinds, and then largest first.
    #[must_use]
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// What a person has to fix, largest first. Only a report of leaks has causes.
    #[must_use]
    pub fn causes(&self) -> &[Cause] {
        &self.causes
    }

    /// Writes the report in `format`, without colour.
    ///
    /// ```
    /// # #[global_allocator] static ALLOC: leakhound::Tracker = leakhound::Tracker::new();
    /// # fn main() -> std::io::Result<()> {
    /// leakhound::live().write(leakhound::Format::Crt, std::io::stdout())?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// Those of `out`.
    pub fn write(&self, format: Format, mut out: impl io::Write) -> io::Result<()> {
        out.write_all(&self.render_for_program(format)?)
    }

    fn render_for_program(&self, format: Format) -> io::Result<Vec<u8>> {
        let render = || thread::internally(|_| self.render(config::options(), format, false));
        thread::on_new_stack(render).unwrap_or(Err(io::ErrorKind::OutOfMemory.into()))
    }

    fn render(&self, options: &Options, format: Format, color: bool) -> io::Result<Vec<u8>> {
        // The libraries that make documents build them whole, and abort if they cannot.
        let frames = || self.groups.iter().map(|group| group.stack.depth()).sum::<usize>();
        if format.is_document() && !self.is_empty() && !can_allocate(frames() * BYTES_PER_FRAME) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let mut out = BoundedBuffer::default();
        let is_growth = matches!(self.subject, Subject::Growth { .. });
        match format {
            Format::Crt if !is_growth => crt::write(self, &mut out)?,
            Format::Causes
                if !is_growth && self.groups.iter().all(|group| group.kind.is_leak()) =>
            {
                suppressed::write_table(&self.used_rules, options, &mut out)?;
                causes::write(self, options, &mut out)?;
            }
            // A live report has no single blocks, and only leaks have causes.
            Format::Lsan | Format::Crt | Format::Causes => {
                lsan::write(self, options, color, &mut out)?
            }
            Format::Json => json::write(self, options, &mut out)?,
            #[cfg(feature = "profile")]
            Format::Pprof => profile::pprof::write(self, options, &mut out)?,
            #[cfg(feature = "profile")]
            Format::Svg => profile::svg::write(self, options, &mut out)?,
        }
        Ok(out.0)
    }

    /// The text of a failed check, which shows the causes in any format.
    pub(crate) fn with_causes(&self) -> String {
        let options = config::options();
        let format = options.format.or_plain();
        let mut text = self.render_for_program(format).unwrap_or_else(|error| {
            format!("leakhound: cannot write the report: {error}\n").into_bytes()
        });
        if format == Format::Crt || (format == Format::Lsan && !options.print_causes) {
            let _ = causes::write(self, options, &mut text);
        }
        String::from_utf8_lossy(&text).into_owned()
    }

    pub(crate) fn has_leaks(&self) -> bool {
        self.groups.iter().any(|group| group.kind.is_leak())
    }

    pub(crate) fn error(&self) -> Option<ScanError> {
        self.error
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &Record> {
        self.groups.iter().flat_map(|group| &group.members).map(|block| &block.record)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format = config::options().format;
        let format = if format == Format::Json { format } else { format.or_plain() };
        match self.render_for_program(format) {
            Ok(text) => f.write_str(&String::from_utf8_lossy(&text)),
            // An error here would make `to_string` and `println!` panic.
            Err(error) => writeln!(f, "leakhound: cannot write the report: {error}"),
        }
    }
}

impl Group {
    /// The bytes and blocks that it stands for. Under sampling, other groups' estimates cover the
    /// blocks that have no stack.
    fn estimate(&self, options: &Options) -> Option<(u64, u64)> {
        match options.samples() {
            true => (self.stack.depth() != 0).then(|| self.amount.estimate()),
            false => Some((self.bytes() as u64, self.blocks() as u64)),
        }
    }

    /// Whether its blocks are leaked, and how.
    #[must_use]
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The size of all its blocks.
    #[must_use]
    pub fn bytes(&self) -> usize {
        self.amount.bytes
    }

    /// How many blocks it has.
    #[must_use]
    pub fn blocks(&self) -> usize {
        self.amount.blocks
    }

    /// The stack that allocated them, innermost frame first. It is empty if none was recorded.
    #[must_use]
    pub fn frames(&self) -> &[Frame] {
        self.stack.shown_as_slice()
    }
}
