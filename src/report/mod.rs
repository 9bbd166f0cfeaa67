//! A report as data, and one file for each format that it can be written in.

mod amount;
mod build;
mod cause;
mod causes;
mod census;
mod crt;
mod file;
mod growth;
mod heap_error;
mod heap_snapshot;
mod history;
mod holders;
mod host;
pub mod journal;
mod json;
mod known;
mod live;
mod live_graph;
mod live_text;
mod lsan;
mod output;
#[cfg(feature = "profile")]
mod page;
mod path;
mod possible_leaks;
#[cfg(feature = "profile")]
mod profile;
mod retainer;
mod run;
mod suppressed;
mod tasks;
mod timeline;
mod typer;
mod watch;

use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;

pub use amount::{Amount, ByStack};
pub use cause::Cause;
pub use census::{Census, Item, Resource};
pub use growth::{GrowthReport, Rising, Suspects, excused_stacks};
pub use heap_error::{forget_printed_errors, print_heap_error};
use heap_snapshot::HeapSnapshot;
pub use history::History;
pub use known::write_baseline;
pub use live::stuck_tasks;
pub use output::{has_been_incomplete, notice_incomplete, print_break};
pub use path::{Edge, Member};
pub use possible_leaks::{find_possible_leaks, print_possible_leaks};
pub use retainer::Retainer;
use suppressed::UsedRule;
pub use tasks::{NotExamined, TaskGroup};
pub use watch::notice_if_no_fields;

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
    /// Only a live report has them.
    levels: Option<live::Levels>,
    tasks: tasks::TaskList,
    /// `None` if they were not looked for.
    retainers: Option<Vec<Retainer>>,
    graph: Option<Arc<HeapSnapshot>>,
    /// The leaks that the baseline hides.
    known: Vec<Record>,
    /// The rules, and the entries of the baseline, that matched nothing in the whole run.
    unused: Option<[Vec<String>; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Leaks,
    /// What a check left allocated.
    Unfreed,
    Live,
    /// What is live, and who holds it.
    Held,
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
    /// The size of all its blocks. Under `record_all=0`, this and all its other sums are estimates.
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
    /// might be a false alarm, and a notice says why.
    #[must_use]
    pub fn is_complete(&self) -> bool {
        self.error.is_none()
    }

    /// Why it is not [complete](Self::is_complete), in words that may improve between releases.
    #[must_use]
    pub fn incomplete_reason(&self) -> Option<&'static str> {
        self.error.map(ScanError::reason)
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

    /// Who holds the memory, largest first. Only a report from [`retainers`](crate::retainers) has any.
    #[must_use]
    pub fn retainers(&self) -> &[Retainer] {
        self.retainers.as_deref().unwrap_or_default()
    }

    /// The async tasks that have not ended, stuck ones first. Only a report from
    /// [`retainers`](crate::retainers) has any.
    #[must_use]
    pub fn tasks(&self) -> &[TaskGroup] {
        &self.tasks.groups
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
    /// Those of `out`; and for [`Format::HeapSnapshot`], if this report has no graph.
    pub fn write(&self, format: Format, mut out: impl io::Write) -> io::Result<()> {
        match self.stream(format) {
            Some(graph) => {
                let mut out = thread::internally(|_| io::BufWriter::new(out));
                graph.write(&mut out).and_then(|()| out.flush())
            }
            None => out.write_all(&self.render_for_program(format)?),
        }
    }

    /// What is written piece by piece, since it may be larger than the memory that is left.
    fn stream(&self, format: Format) -> Option<&HeapSnapshot> {
        self.graph.as_deref().filter(|_| format == Format::HeapSnapshot)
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
        let has_only_leaks = self.groups.iter().all(|group| group.kind.is_leak());
        match (format, self.subject) {
            (Format::Lsan | Format::Crt | Format::Causes, Subject::Held) => {}
            (Format::Causes, Subject::Growth { number }) => {
                live_text::write_heading(self, number, &mut out)?
            }
            (Format::Causes, _) if has_only_leaks || self.retainers.is_some() => {
                suppressed::write_table(&self.used_rules, options, &mut out)?;
                causes::write(self, options, &mut out)?;
            }
            // A live report has no single blocks, and only leaks have causes.
            (Format::Lsan | Format::Causes, _) | (Format::Crt, Subject::Growth { .. }) => {
                lsan::write(self, options, color, &mut out)?
            }
            (Format::Crt, _) => crt::write(self, &mut out)?,
            (Format::HeapSnapshot, _) => {
                return Err(io::Error::other(
                    "this report has no graph; `leakhound::retainers` makes one",
                ));
            }
            (Format::Json, _) => json::write(self, options, &mut out)?,
            #[cfg(feature = "profile")]
            (Format::Pprof, _) => profile::pprof::write(self, options, &mut out)?,
            #[cfg(feature = "profile")]
            (Format::Svg, _) => profile::svg::write(self, options, &mut out)?,
            #[cfg(feature = "profile")]
            (Format::Html, _) => page::write(self, &mut out)?,
        }
        if !format.is_document() {
            self.levels.iter().try_for_each(|levels| live_text::write_levels(levels, &mut out))?;
            live_text::write_retainers(self.retainers(), options, &mut out)?;
            live_text::write_tasks(self, options, &mut out)?;
            if !options.record_all && !out.0.is_empty() {
                let mean = options.sample_bytes;
                writeln!(
                    out,
                    "leakhound: these are estimates, from one sample in about {mean} bytes."
                )?;
            }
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
        self.groups
            .iter()
            .flat_map(|group| &group.members)
            .map(|block| &block.record)
            .chain(&self.known)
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
            true => {
                (self.stack.depth() != 0 || !options.record_all).then(|| self.amount.estimate())
            }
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
