//! Decides what owns memory.
//!
//! All memory that the process can have written is a root, unless it is known not to be one: a
//! recorded block, a span, the tracker's own memory, the dead part of a stack, or a free chunk of the C
//! heap. So an owner that we know nothing about can never cause a false alarm.

use std::ops::Range;

use super::ScanError;
use super::marker::Marker;
use super::process_memory::{BUFFER_BYTES, ProcessMemory};
use crate::base::{self, List, Purpose};
use crate::heap::AllLocked;
use crate::inspect::{self, KnownStacks, ThreadView, World};
use crate::stack;
use crate::sys::{self, Context, Frame, RootFrame, ThreadId};
use crate::table::{REGIONS, TABLE};
use crate::thread::{self, ThreadEntry};

/// The thread that asked for the scan.
pub struct Caller {
    pub(super) id: ThreadId,
    pub(super) context: Context,
    /// How far its stack can be unwound.
    outermost_frame: Option<usize>,
}

impl Caller {
    /// The thread is on a side stack. This may take the loader's lock, so it comes before
    /// `lock_all`.
    pub fn new(roots: Option<RootFrame>) -> Result<Self, ScanError> {
        /// More than the switch of stacks pushes, with the registers that it saves.
        const SWITCH_BYTES: usize = 1024;
        let local = thread::local();
        let switch = local.stack.switch().ok_or(ScanError::Unsupported)?;
        let unwound = roots.and_then(RootFrame::context);
        let frame = Frame { stack_pointer: switch.stack_pointer, ..Frame::default() };
        let context = unwound.unwrap_or_else(|| Context::new(frame, SWITCH_BYTES, []));
        let stack = local.stack.bounds();
        let live = context.frame.stack_pointer..stack.end;
        // SAFETY: all of a thread's stack above its stack pointer is mapped.
        let mut word = |at| live.contains(&at).then(|| unsafe { sys::load_word(at) });
        let outermost_frame =
            local.busy(|_| stack::outermost(context.frame, stack, |_| true, &mut word));
        Ok(Self { id: sys::thread_id(), context, outermost_frame })
    }
}

pub struct Roots<'a> {
    pub caller: &'a Caller,
    pub threads: &'a [ThreadEntry],
    pub locked: &'a AllLocked,
}

impl Roots<'_> {
    pub fn running(&self) -> impl Iterator<Item = &ThreadEntry> {
        self.threads.iter().filter(|entry| entry.tombstone.is_none())
    }

    pub fn entry_of(&self, id: ThreadId) -> Option<&ThreadEntry> {
        self.running().find(|entry| entry.id == id)
    }

    pub fn stacks_of(&self, id: ThreadId) -> KnownStacks {
        self.entry_of(id).map_or_else(KnownStacks::default, |entry| KnownStacks {
            own: entry.stack.clone(),
            has_signal_stack: entry.has_signal_stack,
        })
    }

    /// Marks from the roots that can be read while other threads run. That clears most programs.
    pub fn mark_from_nearby(&self, marker: &mut Marker<ProcessMemory<'_>>) {
        let Caller { id, context, .. } = self.caller;
        let is_alone = self.running().all(|entry| entry.id == *id || entry.is_helper());
        // A sandbox may forbid opening `/proc`. With plain loads, a clean program exits without
        // that.
        // SAFETY: no other thread of the program is there to protect its statics or this stack.
        unsafe { marker.memory().set_direct(is_alone) };
        marker.mark_from_registers(context.frame.stack_pointer, context.registers());
        if let Some(entry) = self.entry_of(*id).filter(|own| own.stack.contains(&context.live_from))
        {
            marker.mark_from_range(context.live_from..entry.stack.end);
        }
        sys::visit_nearby_roots(&mut |range| marker.mark_from_range(range));
        // SAFETY: reading through the kernel is always safe.
        unsafe { marker.memory().set_direct(false) };
        for region in REGIONS.lock().iter() {
            marker.mark_from_region(region.clone());
        }
    }

    /// Marks from every root. Returns false if some memory that may hold one could not be read.
    pub fn mark_from_all(
        &self,
        marker: &mut Marker<ProcessMemory<'_>>,
        world: &World<'_>,
    ) -> Result<bool, sys::Error> {
        self.mark_from_nearby(marker);
        let reader = marker.memory().reader()?;
        // From reading the map to listing our own mappings, none of those may be unmapped.
        let mappings = base::mapping_count() + 16;
        let mut own = List::with_capacity(mappings)?;
        let mut dead = List::with_capacity(
            mappings + TABLE.spans.count() + self.threads.len() + 2 * world.threads().count(),
        )?;
        let map = inspect::MemoryMap::read(reader)?;
        let mut outcome = Ok(());
        base::visit_mappings(|range, purpose| {
            outcome = outcome.and(own.push_reserved((range, purpose)))
        });
        TABLE.spans.visit_spans(&self.locked.busy, |span| {
            outcome = outcome.and(dead.push_reserved(span.mapping()))
        });
        outcome?;
        own.iter().try_for_each(|(range, _)| dead.push_reserved(range.clone()))?;

        let dead_part = |id, context: &Context| {
            let stack_pointer = context.frame.stack_pointer;
            let known = self.entry_of(id).map(|entry| entry.stack.clone());
            let stack = map.stack_around(stack_pointer).or(known);
            let stack = stack.filter(|stack| stack.contains(&stack_pointer));
            stack.map_or(0..0, |stack| stack.start..context.live_from)
        };
        let is_on_own_chain = self.is_on_own_chain(self.caller.id, self.caller.outermost_frame);
        let own_part = dead_part(self.caller.id, &self.caller.context);
        world.add_dead_signal_stacks(is_on_own_chain && !own_part.is_empty(), &mut dead)?;
        if is_on_own_chain {
            dead.push_reserved(own_part)?;
        }
        for (id, view) in world.threads() {
            let entry = self.entry_of(id);
            let stack = entry.map_or(0..0, |entry| entry.stack.clone());
            let dead_range = match view {
                _ if entry.is_some_and(ThreadEntry::is_helper) => stack,
                // Leaving a root out is safe here, since this round cannot end in a leak.
                ThreadView::Undisturbed(None) => stack,
                ThreadView::Undisturbed(Some(context)) => {
                    marker.mark_from_registers(context.frame.stack_pointer, context.registers());
                    Some(dead_part(id, context)).filter(|part| !part.is_empty()).unwrap_or(stack)
                }
                ThreadView::Stopped { context, vectors } => {
                    let side = own.iter().find(|own| own.0.contains(&context.frame.stack_pointer));
                    // A thread that is making a report has left its own registers on its own stack.
                    if side.is_none_or(|side| side.1 == Purpose::AllocatorStack) {
                        marker
                            .mark_from_registers(context.frame.stack_pointer, context.registers());
                        marker.mark_from_registers(context.frame.stack_pointer, vectors);
                        let side_end = side.map_or(0, |side| side.0.end);
                        marker.mark_from_range(context.live_from..side_end);
                    }
                    // Looking up another library's rules could wait for a thread that is stopped.
                    let word = &mut |at| marker.memory().word(at);
                    let reached =
                        stack::outermost(context.frame, stack, sys::is_permanent_code, word);
                    if self.is_on_own_chain(id, reached) { dead_part(id, context) } else { 0..0 }
                }
            };
            dead.push_reserved(dead_range)?;
        }
        for entry in
            self.threads.iter().filter(|entry| self.is_left_behind(entry, marker.memory(), world))
        {
            dead.push_reserved(entry.stack.clone())?;
        }
        dead.retain(|range| !range.is_empty());
        dead.sort_unstable_by_key(|range| range.start);
        // Ranges may nest, and the search below needs their ends in order too.
        for at in 1..dead.len() {
            dead[at].end = dead[at].end.max(dead[at - 1].end);
        }
        let saw_all = map.visit_areas(reader, &mut LiveAreas { marker, dead: &dead });
        if !marker.is_done() {
            inspect::visit_words_in_kernel(&mut |word| marker.mark_from_registers(0, &[word]))?;
        }
        Ok(saw_all)
    }

    /// Whether unwinding has `reached` the thread's first frame, so that all below its stack
    /// pointer is dead. Where frames cannot be followed, the OS keeps track of which stack is in
    /// use.
    fn is_on_own_chain(&self, id: ThreadId, reached: Option<usize>) -> bool {
        let first = self.entry_of(id).and_then(|entry| entry.outermost_frame);
        !sys::HAS_RULES || first.zip(reached).is_some_and(|(first, reached)| reached >= first)
    }

    /// Whether this is the stack of a thread that has ended, and no other has been given it since.
    fn is_left_behind(
        &self,
        entry: &ThreadEntry,
        memory: &mut ProcessMemory<'_>,
        world: &World<'_>,
    ) -> bool {
        let uses_it = |id, context: Option<&Context>| {
            id == entry.id
                || context.is_some_and(|at| entry.stack.contains(&at.frame.stack_pointer))
        };
        // The thread may still be on its way out, or one that has never allocated may be there now.
        let is_in_use = || {
            uses_it(self.caller.id, Some(&self.caller.context))
                || world.threads().any(|(id, view)| match view {
                    ThreadView::Stopped { context, .. } => uses_it(id, Some(context)),
                    ThreadView::Undisturbed(_) => false,
                })
        };
        entry.tombstone.is_some_and(|at| memory.word(at) == Some(!at) && !is_in_use())
    }
}

/// Marks from each area that the memory map visits, less the `dead` ranges.
struct LiveAreas<'a, 'b> {
    marker: &'a mut Marker<ProcessMemory<'b>>,
    dead: &'a [Range<usize>],
}

impl inspect::AreaVisitor for LiveAreas<'_, '_> {
    fn area(&mut self, range: Range<usize>) {
        inspect::visit_gaps(range, self.dead, |live| self.marker.mark_from_range(live));
    }

    fn resident_pages(&mut self, range: Range<usize>) {
        // A piece this small is read without asking whether its pages are mapped.
        for start in range.clone().step_by(BUFFER_BYTES) {
            self.area(start..range.end.min(start + BUFFER_BYTES));
        }
    }

    fn chunk(&mut self, range: Range<usize>) {
        // The rest of a chunk that holds a block of ours is padding.
        if self.marker.index().next_block(range.start).is_none_or(|block| block.start >= range.end)
        {
            self.area(range);
        }
    }

    fn word(&mut self, address: usize) -> Option<usize> {
        if self.marker.is_done() { None } else { self.marker.memory().word(address) }
    }
}
