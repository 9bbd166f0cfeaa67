//! A thread's start and end.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::identity::Phase;
use super::local::{local, release_local};
use super::{
    AllocId, Busy, HOOKS, ID_RANGES, Local, MayAllocate, Mode, Origin, ThreadEntry, ThreadLabel,
    registry,
};
use crate::base::{self, Cell};
use crate::sys;

/// std's start of a thread takes fewer allocations than this.
const MAX_STARTING: u8 = 8;

/// How much of an ended thread's stack is cleared. glibc discards all but the top 16 KiB itself.
const CLEARED_BYTES: usize = 24 << 10;

static NEXT_SERIAL: AtomicU32 = AtomicU32::new(1);
static MAIN: OnceLock<ThreadLabel> = OnceLock::new();

impl Local {
    #[inline(always)]
    pub fn serial(&self) -> u32 {
        self.identity.serial.get()
    }

    pub fn label(&self) -> ThreadLabel {
        self.identity.label.get()
    }

    pub fn is_registered(&self) -> bool {
        self.identity.phase.get() != Phase::Unseen
    }

    /// Takes note of a thread that is new to us. The mode is `Busy`.
    #[inline(always)]
    pub fn register(&self) {
        if matches!(self.identity.phase.get(), Phase::Unseen) {
            super::on_side_stack(|| self.register_now());
        }
    }

    #[inline(never)]
    fn register_now(&self) {
        if sys::is_main_thread() {
            self.identity.label.set(*MAIN.get_or_init(ThreadLabel::main));
            self.identity.phase.set(Phase::Running);
        } else {
            let unknown_spawner =
                MAIN.get().map_or(ThreadLabel::UNKNOWN, ThreadLabel::without_root);
            self.identity.label.set(unknown_spawner.child(NEXT_SERIAL.fetch_add(1, Relaxed), 0));
            self.identity.phase.set(Phase::Starting { allocations: 0 });
        }
        self.add_to_registry();
        let _ = self.open_range(0, |_, _| Ok(None));
    }

    /// While std starts a thread, it frees a block of the spawner's. From that block's id the
    /// thread inherits its check and its label. The block's `stack` shows where it was spawned.
    pub fn inherit(&self, busy: &Busy, freed: AllocId, stack: u32) {
        self.register();
        if !matches!(self.identity.phase.get(), Phase::Starting { .. })
            || self.identity.spawner.get().is_some()
        {
            return;
        }
        let Origin { thread: spawner, ordinal, .. } = freed.origin(busy);
        if ordinal != 0 {
            self.identity.spawner.set(Some(spawner.serial));
            self.identity.label.set(spawner.child(self.serial(), ordinal));
            registry::change_own(|entry| (entry.label, entry.spawn_stack) = (self.label(), stack));
            let _ = self.open_range(self.next_number(), |ranges, _| Ok(ranges.origin(freed).check));
            // The next allocation has to ask again whether the start is over.
            self.ids.limit.set(0);
        }
    }

    fn add_to_registry(&self) {
        self.identity.serial.set(self.identity.label.get().serial);
        let switch = self.stack.switch();
        let here = switch.map_or_else(sys::stack_pointer, |switch| switch.stack_pointer);
        let stack = sys::stack_bounds(here).unwrap_or(0..0);
        // SAFETY: the OS gave these bounds.
        unsafe { self.stack.set_bounds(stack.clone()) };
        let position = switch.and_then(|switch| switch.position);
        // SAFETY: the frame that switched stacks is still live, and this is the thread's stack.
        let outermost = |(hooks, at): (&&super::Hooks, _)| unsafe {
            (hooks.outermost_frame)(at, stack.clone())
        };
        let of_main = sys::first_frame_of_main().filter(|it| stack.contains(it));
        registry::add(ThreadEntry {
            label: self.label(),
            spawn_stack: 0,
            id: sys::thread_id(),
            outermost_frame: of_main.or_else(|| HOOKS.get().zip(position).and_then(outermost)),
            stack,
            // The main thread gets its signal stack later than this, but its own stack is large.
            has_signal_stack: self.serial() == 0
                || sys::has_signal_stack()
                || sys::std_is_starting_thread(),
            thread_locals: sys::program_thread_locals().0,
            departure: (&raw const self.stack.departure).expose_provenance(),
            tombstone: None,
        });
        sys::notify_at_thread_end();
    }

    /// Ends the start, unless this allocation is still part of it.
    pub(super) fn count_starting_allocation(&self) {
        if let Phase::Starting { allocations } = self.identity.phase.get() {
            if allocations < MAX_STARTING && sys::std_is_starting_thread() {
                self.identity.phase.set(Phase::Starting { allocations: allocations + 1 });
            } else {
                self.identity.started_by_std.set((1..MAX_STARTING).contains(&allocations));
                self.finish_starting();
            }
        }
    }

    pub(super) fn finish_starting(&self) {
        if !sys::has_signal_stack() {
            // It seemed to be one of std's, which would have been given such a stack.
            registry::change_own(|entry| entry.has_signal_stack = false);
        }
        let mut label = self.identity.label.get();
        let hold_block =
            HOOKS.get().map_or::<sys::HoldBlock, _>(|_, _| (), |hooks| hooks.hold_block);
        // Our own state has the ends of stacks, which are the starts of other mappings.
        let ours = std::ptr::from_ref(self).addr();
        // SAFETY: this is the end of the thread's start.
        unsafe {
            label.take_current_name(
                self.identity.spawner.get() == Some(0),
                hold_block,
                ours..ours + size_of::<Self>(),
            )
        };
        self.identity.label.set(label);
        self.identity.phase.set(Phase::Running);
        // The starting id range has no ordinals, so it must not be extended.
        self.ids.epoch.set(u64::MAX);
    }

    /// 0 on any stack but the thread's own.
    fn stack_left(&self) -> usize {
        let (stack, here) = (self.stack.bounds(), sys::stack_pointer());
        if stack.contains(&here) { here - stack.start } else { 0 }
    }

    #[inline(never)]
    fn retire(&self) {
        self.busy(|_| {
            self.identity.phase.set(Phase::Ended);
            self.ids.limit.set(self.ids.next.get().offset);
            ID_RANGES.lock().close(self.ids.next.get().range);
            let tombstone = if sys::stack_holds_thread_locals() {
                write_tombstone(&self.identity.tombstone)
            } else {
                write_tombstone_deep()
            };
            registry::end(
                sys::dead_stack(self.stack.bounds(), self.identity.started_by_std.get()),
                tombstone,
            );
        });
    }
}

/// # Safety
/// The thread's destructors have run, and no code of ours is on its stack.
pub unsafe fn end_thread() {
    local().retire();
    if sys::HAS_SCAN && local().stack_left() > 2 * CLEARED_BYTES {
        clear_dead_stack();
    }
    // SAFETY: no caller holds a reference to either.
    unsafe {
        release_local();
        base::release_thread_state();
    }
}

/// The next thread to be given this stack would find stale pointers in its frames' unused slots.
/// Only here is it certain that no frame below is live: the thread has returned from them all.
#[inline(never)]
fn clear_dead_stack() {
    std::hint::black_box(&mut [0_u8; CLEARED_BYTES]);
}

/// Makes `word` a [`ThreadEntry::tombstone`], and returns its address.
fn write_tombstone(word: &Cell<usize>) -> usize {
    let address = std::ptr::from_ref(word).expose_provenance();
    std::hint::black_box(word).set(!address);
    address
}

/// Leaves a tombstone deeper in the stack than the thread's last calls will reach, or than is
/// cleared.
fn write_tombstone_deep() -> usize {
    const DEPTH: usize = 48 << 10;

    #[inline(never)]
    fn write_in_a_large_frame() -> usize {
        let frame = [const { Cell::new(0) }; DEPTH / size_of::<usize>()];
        let address = write_tombstone(&frame[0]);
        std::hint::black_box(&frame);
        address
    }

    if local().stack_left() > 3 * DEPTH { write_in_a_large_frame() } else { 0 }
}

/// Starts a thread of our own, unknown to std. Returns whether it could be started.
pub fn spawn_helper(_: &MayAllocate, work: impl FnOnce(&MayAllocate) + Send + 'static) -> bool {
    fn prepare() {
        let local = local();
        local.identity.phase.set(Phase::Running);
        local.identity.started_by_std.set(true);
        local.busy(|_| local.add_to_registry());
        local.mode.set(Mode::Internal);
    }
    sys::spawn(prepare, Box::new(|| super::internally(work)))
}
