//! What a scan hands to a report: blocks, and the pointers between the unreachable ones.

use super::Obstacle;
use super::index::Role;
use super::marker::{Marker, Memory};
use super::process_memory::ProcessMemory;
use crate::memory::{List, OutOfMemory};
use crate::sys;
use crate::table::{Record, TABLE};
use crate::thread::SpanCopy;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Status {
    Leaked,
    /// Unreachable, but not this scan's to report. A suppression can still make it a root.
    OthersLeak,
    Reachable,
    /// No scan was made.
    Live,
}

/// A block's first bytes. They are kept inverted, since they may be a pointer to another leak.
#[derive(Clone, Copy, Debug)]
pub struct Preview([u8; 16]);

impl Preview {
    pub fn bytes(self) -> [u8; 16] {
        self.0.map(|byte| !byte)
    }
}

#[derive(Clone, Copy)]
pub struct Found {
    pub record: Record,
    pub status: Status,
    pub preview: Preview,
}

#[derive(Default)]
pub struct Findings {
    pub blocks: List<Found>,
    /// From one unreachable block to another, as places in `blocks`, in order and each once.
    pub edges: List<(u32, u32)>,
    pub spans: SpanCopy,
}

impl Findings {
    pub(super) fn add(
        &mut self,
        record: Record,
        status: Status,
        memory: &mut ProcessMemory<'_>,
    ) -> Result<(), OutOfMemory> {
        let preview = Preview(memory.preview(record.range()).map(|byte| !byte));
        self.blocks.push(Found { record, status, preview })
    }

    /// Adds every unmarked block, of which at least one is a candidate.
    pub(super) fn add_unreachable(
        &mut self,
        marker: &mut Marker,
        memory: &mut ProcessMemory<'_>,
    ) -> Result<(), Obstacle> {
        let index = &mut marker.index;
        let mut places = List::filled(u32::MAX, index.entries.len())?;
        self.blocks =
            List::with_capacity(index.entries.iter().filter(|entry| !entry.is_marked()).count())?;
        for (entry, place) in
            index.entries.iter().zip(&mut *places).filter(|(entry, _)| !entry.is_marked())
        {
            let Some(record) = TABLE.get(entry.range().start) else { continue };
            *place = self.blocks.len() as u32;
            self.add(
                record,
                if entry.is(Role::Candidate) { Status::Leaked } else { Status::OthersLeak },
                memory,
            )?;
        }
        // The block from which each was last reached, so that an edge is listed once.
        let mut last_source = List::filled(u32::MAX, self.blocks.len())?;
        let mut outcome = Ok(());
        for (from, found) in (0..).zip(self.blocks.iter()) {
            memory.read_block(found.record.range(), &mut |words| {
                let mut finder = index.finder();
                for &word in words {
                    let to = finder.find(sys::untagged(word)).map_or(u32::MAX, |at| places[at]);
                    if last_source
                        .get_mut(to as usize)
                        .is_some_and(|last| std::mem::replace(last, from) != from)
                    {
                        outcome = outcome.and(self.edges.push((from, to)));
                    }
                }
            });
        }
        Ok(outcome?)
    }
}
