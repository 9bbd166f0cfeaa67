//! Copies the graph of all the program's blocks, with the roots that point into it.
//!
//! Other threads are stopped only for the copy.

use std::ops::Range;

use super::ScanError;
use super::contents::Contents;
use super::index::{Index, Role, index_table};
use super::marker::{Marker, Memory};
use super::pointers::{LEFT_OUT, Pointers};
use super::process_memory::ProcessMemory;
use super::roots::{Caller, Roots};
use crate::base::{List, OutOfMemory};
use crate::inspect::{ThreadView, World};
use crate::sys;
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, IdRangesCopy};
use crate::{heap, stack};

pub struct Snapshot {
    pub records: List<Record>,
    pub pointers: Pointers,
    /// Each root, with its address and its target's place in `records`. Those of a stack come outermost
    /// first.
    pub roots: List<(Root, usize, u32)>,
    /// In order of their targets.
    pub pointers_to_frames: List<PointerToFrame>,
    pub contents: Contents,
    pub ranges: IdRangesCopy,
}

/// Where a pointer lies that is in no block. A thread is given by its serial.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Root {
    /// In a static, in C's heap or in some mapping.
    Memory {
        address: usize,
    },
    ThreadLocal {
        thread: u32,
        offset: usize,
    },
    /// The frame's return address, and the offset from its stack pointer, if those are known.
    Stack {
        thread: u32,
        frame: Option<(usize, usize)>,
    },
    /// The block itself is an intended leak.
    Ignored,
}

/// A word of a frame that points into an outer frame.
#[derive(Clone, Copy)]
pub struct PointerToFrame {
    pub target: usize,
    /// The return address of the frame that has the word, and the word's offset from its stack pointer.
    pub source: (usize, usize),
}

impl Snapshot {
    /// Those that point into a root's frame, at or before the root, and so may lead to its variable.
    pub fn pointers_before(&self, root: Root, address: usize) -> &[PointerToFrame] {
        let Root::Stack { frame: Some((_, offset)), .. } = root else { return &[] };
        let before = |end| self.pointers_to_frames.partition_point(|it| it.target < end);
        &self.pointers_to_frames[before(address - offset)..before(address + 1)]
    }
}

/// The stack that a frame takes, and its return address.
type Frames = List<(Range<usize>, usize)>;

pub fn snapshot(caller: &Caller) -> Result<Snapshot, ScanError> {
    if !sys::HAS_SCAN {
        return Err(ScanError::Unsupported);
    }
    let _signals = sys::defer_signals();
    let locked = heap::lock_all()?;
    let is_listed = |record: &Record| !record.flags().any(Flags::INTERNAL);
    let (most, reader) = (TABLE.most_records(&locked.busy), sys::LazyReader::default());
    let (mut records, mut places) = (List::with_capacity(most)?, List::with_capacity(most)?);
    // SAFETY: the index gets the table's blocks, which stay mapped while it is locked.
    let mut marker =
        unsafe { Marker::new(Index::with_capacity(most)?, ProcessMemory::new(&reader, &locked)?) }?;
    let threads = thread::known_threads()?;
    let roots = Roots { caller, threads: &threads, locked: &locked };

    let (mut pointers, mut frames) = (Pointers::default(), Frames::new());
    let (mut words, mut contents) = (List::new(), Contents::default());
    let mut pointers_to_frames = List::new();
    World::with(reader.get()?, false, &|id| roots.stacks_of(id), &mut |world| {
        while !world.is_final()? {}
        // SAFETY: as above.
        index_table(&locked, unsafe { marker.index_mut() }, |_| Role::Candidate)?;
        records.truncate(0);
        places.truncate(0);
        for entry in marker.index().entries.iter() {
            let record = locked.record_at(entry.range().start).filter(is_listed);
            places.push_reserved(record.map_or(LEFT_OUT, |_| records.len() as u32))?;
            record.map_or(Ok(()), |record| records.push_reserved(record))?;
        }
        marker.list_roots();
        roots.mark_from_all(&mut marker, world)?;
        frames = list_frames(&roots, marker.memory(), world)?;
        pointers = Pointers::between(&mut marker, &places, records.len())?;
        (words, contents) = (marker.take_roots(), Contents::default());
        words.sort_unstable();
        words.iter().try_for_each(|&(address, _)| contents.add_root(marker.memory(), address))?;
        pointers_to_frames = list_pointers_to_frames(&frames, marker.memory())?;
        let mut sources = &*pointers.edges;
        for (place, record) in (0..).zip(records.iter()) {
            let count = sources.iter().take_while(|edge| edge.0 == place).count();
            // SAFETY: it has a record.
            unsafe { contents.add_block(marker.memory(), record.range(), count != 0) }?;
            sources = &sources[count..];
        }
        Ok(marker.outcome()?)
    })?;

    let ranges = IdRangesCopy::now()?;
    drop(marker);
    drop(locked);
    let mut listed = List::new();
    for alike in words.chunk_by(|a, b| a == b).rev() {
        let (address, target) = (alike[0].0, places[alike[0].1 as usize]);
        if target != LEFT_OUT {
            listed.push((locate(address, &threads, &frames), address, target))?;
        }
    }
    for (at, _) in (0..).zip(records.iter()).filter(|(_, it)| it.flags().any(Flags::IGNORED)) {
        listed.push((Root::Ignored, 0, at))?;
    }
    Ok(Snapshot { records, pointers, roots: listed, pointers_to_frames, contents, ranges })
}

/// The frames of all threads, in order of address.
fn list_frames(
    roots: &Roots<'_>,
    memory: &mut ProcessMemory<'_>,
    world: &World<'_>,
) -> Result<Frames, OutOfMemory> {
    let (mut frames, mut outcome) = (Frames::new(), Ok(()));
    let others = world.threads().filter_map(|(id, view)| match view {
        ThreadView::Stopped { context, .. } => Some((id, context)),
        ThreadView::Undisturbed(context) => Some((id, context?)),
    });
    for (id, context) in others.chain([(roots.caller.id, &roots.caller.context)]) {
        let Some(entry) = roots.entry_of(id) else { continue };
        let is_away = !entry.stack.contains(&context.frame.stack_pointer);
        let departure = is_away.then(|| entry.departure(&mut |at| memory.word(at))).flatten();
        stack::walk_up(
            departure.unwrap_or(context.frame),
            entry.stack.clone(),
            sys::is_permanent_code,
            &mut |at| memory.word(at),
            &mut |address, taken| outcome = outcome.and(frames.push((taken, address))),
        );
    }
    frames.sort_unstable_by_key(|(taken, _)| taken.start);
    outcome.map(|()| frames)
}

fn list_pointers_to_frames(
    frames: &Frames,
    memory: &mut ProcessMemory<'_>,
) -> Result<List<PointerToFrame>, OutOfMemory> {
    let (mut found, mut outcome) = (List::new(), Ok(()));
    // The frames of one thread touch each other.
    for stack in frames.chunk_by(|inner, outer| inner.0.end == outer.0.start) {
        let (all, mut frames) = (stack[0].0.start..stack[stack.len() - 1].0.end, stack);
        memory.read(all.clone(), &mut |start, words| {
            let words = (start..).step_by(size_of::<usize>()).zip(words);
            for (address, &target) in words.filter(|it| all.contains(it.1)) {
                frames = &frames[frames.partition_point(|it| it.0.end <= address)..];
                if let Some((taken, frame)) = frames.first().filter(|it| it.0.end <= target) {
                    let source = (*frame, address - taken.start);
                    outcome = outcome.and(found.push(PointerToFrame { target, source }));
                }
            }
        });
    }
    found.sort_unstable_by_key(|it| it.target);
    outcome.map(|()| found)
}

fn locate(address: usize, threads: &[thread::ThreadEntry], frames: &Frames) -> Root {
    let frame = || {
        let (taken, frame) =
            frames.get(frames.partition_point(|(taken, _)| taken.end <= address))?;
        taken.contains(&address).then(|| (*frame, address - taken.start))
    };
    // Thread-locals may lie within the bounds of the stack, so they are tried first.
    let in_thread = |entry: &thread::ThreadEntry| match entry.label.serial {
        thread if entry.thread_locals.contains(&address) => {
            Some(Root::ThreadLocal { thread, offset: address - entry.thread_locals.start })
        }
        thread => entry.stack.contains(&address).then(|| Root::Stack { thread, frame: frame() }),
    };
    threads
        .iter()
        .filter(|it| it.tombstone.is_none())
        .find_map(in_thread)
        .unwrap_or(Root::Memory { address })
}
