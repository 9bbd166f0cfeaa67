//! Retainers: who holds the memory that is live.

use std::fmt;

use super::path::{Edge, PathWriter, Site};
use crate::base::{Count, Escaped};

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
    pub(super) growth: Option<Growth>,
    /// The stack that allocated most of its bytes.
    pub(super) contents: Site,
}

/// By how many bytes something has grown, in a live report after the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Growth {
    pub since_first: i64,
    pub since_last: i64,
}

impl Growth {
    pub fn new([first, last, now]: [usize; 3]) -> Self {
        Self { since_first: now as i64 - first as i64, since_last: now as i64 - last as i64 }
    }
}

impl fmt::Display for Growth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:+} bytes since the first report, {:+} since the last",
            self.since_first, self.since_last
        )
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

    /// Where its path starts, in words: a static, a thread-local, or a thread and a function.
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
        self.growth.iter().try_for_each(|growth| write!(f, "{growth}: "))?;
        write!(f, "{} in {}", Count(self.bytes, "byte"), Count(self.blocks, "block"))?;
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
        if self.blocks > self.count {
            write!(f, "\n     above all: {}", self.contents)?;
        }
        Ok(())
    }
}
