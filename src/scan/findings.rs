//! What a scan hands to a report: blocks, and the pointers between the unreachable ones.

use super::index::{Entry, Role};
use super::marker::Marker;
use super::pointers::{LEFT_OUT, Pointers};
use super::process_memory::ProcessMemory;
use crate::base::{List, OutOfMemory};
use crate::heap::AllLocked;
use crate::table::Record;
use crate::thread::IdRangesCopy;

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
pub struct Preview(u128);

impl Preview {
    pub fn bytes(self) -> [u8; 16] {
        (!self.0).to_le_bytes()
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
    /// From one unreachable block to another.
    pub pointers: Pointers,
    pub ranges: IdRangesCopy,
}

impl Findings {
    /// # Safety
    /// The record is in the table.
    pub(super) unsafe fn add(
        &mut self,
        record: Record,
        status: Status,
        memory: &mut ProcessMemory<'_>,
    ) -> Result<(), OutOfMemory> {
        // SAFETY: the caller's promise is passed on.
        let preview = Preview(!unsafe { memory.preview(record.range()) });
        self.blocks.push(Found { record, status, preview })
    }

    /// Adds each block to which `status_of` gives a status, and passes on its place in the index.
    fn add_each(
        &mut self,
        locked: &AllLocked,
        marker: &mut Marker<ProcessMemory<'_>>,
        status_of: impl Fn(&Entry) -> Option<Status>,
        mut on_added: impl FnMut(usize),
    ) -> Result<(), OutOfMemory> {
        for at in 0..marker.index().entries.len() {
            let entry = marker.index().entries[at];
            let Some(status) = status_of(&entry) else { continue };
            let Some(record) = locked.record_at(entry.range().start) else { continue };
            // SAFETY: the record has just come from the table.
            unsafe { self.add(record, status, marker.memory()) }?;
            on_added(at);
        }
        Ok(())
    }

    pub(super) fn add_reachable(
        &mut self,
        locked: &AllLocked,
        marker: &mut Marker<ProcessMemory<'_>>,
    ) -> Result<(), OutOfMemory> {
        let is_reachable = |entry: &Entry| entry.is(Role::Candidate) && entry.is_marked();
        self.add_each(
            locked,
            marker,
            |entry| is_reachable(entry).then_some(Status::Reachable),
            drop,
        )
    }

    /// Adds every unmarked block, of which at least one is a candidate, and the edges between them.
    pub(super) fn add_unreachable(
        &mut self,
        locked: &AllLocked,
        marker: &mut Marker<ProcessMemory<'_>>,
    ) -> Result<(), OutOfMemory> {
        let entries = &marker.index().entries;
        // For each place in the index, the block's place in `blocks`.
        let (mut places, mut count) = (List::filled(LEFT_OUT, entries.len())?, 0);
        self.blocks =
            List::with_capacity(entries.iter().filter(|entry| !entry.is_marked()).count())?;
        let status_of = |entry: &Entry| {
            let status =
                if entry.is(Role::Candidate) { Status::Leaked } else { Status::OthersLeak };
            (!entry.is_marked()).then_some(status)
        };
        self.add_each(locked, marker, status_of, |at| (places[at], count) = (count, count + 1))?;

        self.pointers = Pointers::between(marker, &places, self.blocks.len())?;
        Ok(())
    }
}
