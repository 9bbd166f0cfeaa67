//! Retainers: who holds the memory that is live.

use std::fmt;

use super::path::{Edge, PathWriter, Site, describe};
use crate::base::{Change, Count, Escaped, Size};
use crate::trend::Course;

/// A block, or many alike ones, with all that only they keep alive.
///
/// A struct is divided among its fields, and a collection holds its elements. So each byte counts
/// towards one retainer. It displays as in a report; that wording may improve between releases.
#[derive(Clone, Debug)]
pub struct Retainer {
    pub(super) root: String,
    pub(super) path: Vec<Edge>,
    /// How many edges are missing from the middle of the path.
    pub(super) omitted: usize,
    pub(super) count: usize,
    pub(super) bytes: usize,
    pub(super) blocks: usize,
    /// Of its buffers' capacity, the part that holds nothing.
    pub(super) spare_bytes: usize,
    /// It is the same in the next report.
    pub(super) class: u64,
    /// In a live report after the first.
    pub(super) course: Option<Course>,
    /// The lines that allocated most of its bytes, or of its growth.
    pub(super) sites: Vec<Site>,
}

/// How some bytes have gone since the first live report.
pub struct Trend(pub Course);

impl fmt::Display for Trend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, last) = (Change(self.0.since_first), Change(self.0.since_last));
        write!(f, "{first} since the first report, {last} since the last, {}", state_of(self.0))
    }
}

pub fn state_of(course: Course) -> &'static str {
    match course.is_rising() {
        true if course.keeps_rising() => "still rising",
        true => "has risen once",
        false => "levelled off",
    }
}

impl Retainer {
    /// The bytes that it keeps alive, with its own.
    #[must_use]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The blocks that it keeps alive, with itself.
    #[must_use]
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// How many alike blocks it stands for.
    #[must_use]
    pub fn count(&self) -> usize {
        self.count
    }

    /// Where its path starts, in words: a static, a thread-local, a task, or a thread and a function.
    #[must_use]
    pub fn root(&self) -> &str {
        &self.root
    }

    /// The shortest way from that root to the largest of those blocks. Of a long one, only the
    /// first and the last 16 edges are listed.
    #[must_use]
    pub fn path(&self) -> &[Edge] {
        &self.path
    }
}

impl fmt::Display for Retainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.course.iter().try_for_each(|&course| write!(f, "{}: ", Trend(course)))?;
        write!(f, "{} in {}", Size(self.bytes), Count(self.blocks, "block"))?;
        if 2 * self.spare_bytes > self.bytes {
            write!(
                f,
                ", {}% of it spare capacity",
                100 * self.spare_bytes as u64 / self.bytes as u64
            )?;
        }
        if self.count > 1 {
            write!(f, ", held by {} like this one", self.count)?;
        }
        write!(f, "\n     {}", Escaped(&self.root))?;
        PathWriter::new(self.path.iter().map(Edge::target)).edges(
            f,
            &self.path,
            self.omitted,
            false,
        )?;
        let is_shown = |site: &&Site| {
            self.blocks > self.count
                || self
                    .path
                    .last()
                    .is_none_or(|it| it.target.stack.likeness() != site.stack.likeness())
        };
        for (at, site) in self.sites.iter().filter(is_shown).enumerate() {
            write!(f, "\n     {}: {site}", if at == 0 { "above all" } else { "and" })?;
            site.users_caller()
                .iter()
                .try_for_each(|it| write!(f, "\n         called from {}", describe(it)))?;
        }
        Ok(())
    }
}

impl Retainer {
    /// Its fields in a row, as in `server.db.sessions`, or else its root.
    pub(super) fn label(&self) -> String {
        let fields = String::from_iter(self.path.iter().filter_map(Edge::field));
        match self.root.strip_prefix("the static ") {
            Some(name) => format!("{}{fields}", name.rsplit("::").next().unwrap_or(name)),
            None if fields.is_empty() => self
                .path
                .last()
                .and_then(|it| it.target.type_name())
                .unwrap_or(&self.root)
                .to_owned(),
            None => fields,
        }
    }
}
