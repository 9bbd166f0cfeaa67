//! A thread's start and end.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::{Life, Local, Mode};
use crate::thread::spans::SPANS;
use crate::thread::{Origin, Stamp, ThreadEntry, ThreadLabel, local, registry};
use crate::{stack, sys};

/// std's start of a thread takes fewer allocations than this.
const MAX_STARTING: u8 = 8;

/// How much of an ended thread's stack is cleared. glibc discards all but the top 16 KiB itself.
const LEFTOVER_BYTES: usize = 24 << 10;

static NEXT_SERIAL: AtomicU32 = AtomicU32::new(1);
static MAIN: OnceLock<ThreadLabel> = OnceLock::new();

impl Local {
    /// Takes note of a thread that is new to us. The mode is `Busy`.
    pub fn register(&self) {
        if self.life.get() == Life::Unseen {
            stack::on_side_stack(|| self.introduce());
        }
    }

    #[inline(never)]
    fn introduce(&self) {
        if sys::is_main_thread() {
            self.label.set(*MAIN.get_or_init(ThreadLabel::main));
            self.life.set(Life::Running);
        } else {
            let unknown_spawner =
                MAIN.get().map_or(ThreadLabel::UNKNOWN, ThreadLabel::without_root);
            self.label.set(unknown_spawner.child(NEXT_SERIAL.fetch_add(1, Relaxed), 0));
            self.life.set(Life::Starting { allocations: 0 });
        }
        self.enlist();
        let _ = self.open_span(0, |_, _| Ok(None));
    }

    /// While std starts a thread, it frees a block of the spawner's. From that block's stamp the
    /// thread inherits its check and its label. The mode is `Busy`.
    pub fn inherit(&self, freed: Stamp) {
        self.register();
        if !matches!(self.life.get(), Life::Starting { .. }) || self.spawner.get().is_some() {
            return;
        }
        let Origin { thread: spawner, ordinal, .. } = freed.origin();
        if ordinal != 0 {
            self.spawner.set(Some(spawner.serial));
            self.label.set(spawner.child(self.serial(), ordinal));
            let _ = self.open_span(self.next_number(), |spans, _| Ok(spans.origin(freed).check));
            // The next allocation has to ask again whether the start is over.
            self.limit.set(0);
        }
    }

    fn enlist(&self) {
        self.serial.set(self.label.get().serial);
        let switch = self.room.switch();
        let here = switch.map_or_else(sys::stack_pointer, |switch| switch.stack_pointer);
        let stack = sys::stack_bounds(here).unwrap_or(0..0);
        self.stack.set((stack.start, stack.end));
        self.room.set_own_stack(stack.clone());
        let position = switch.and_then(|switch| switch.position);
        registry::add(ThreadEntry {
            serial: self.serial(),
            id: sys::thread_id(),
            outermost_frame: position.and_then(|at| stack::outermost_of(at, stack.clone())),
            stack,
            // The main thread's comes later than this, but its own stack is large.
            has_signal_stack: self.serial() == 0
                || sys::has_signal_stack()
                || sys::std_is_starting_thread(),
            tombstone: None,
        });
        sys::notify_at_thread_end();
    }

    /// Ends the start, unless this allocation is still part of it.
    pub(super) fn count_starting_allocation(&self) {
        if let Life::Starting { allocations } = self.life.get() {
            if allocations < MAX_STARTING && sys::std_is_starting_thread() {
                self.life.set(Life::Starting { allocations: allocations + 1 });
            } else {
                self.started_by_std.set((1..MAX_STARTING).contains(&allocations));
                self.finish_starting();
            }
        }
    }

    pub(super) fn finish_starting(&self) {
        if !sys::has_signal_stack() {
            registry::note_no_signal_stack();
        }
        let mut label = self.label.get();
        label.take_current_name(self.spawner.get() == Some(0));
        self.label.set(label);
        self.life.set(Life::Running);
        // The starting span has no ordinals, so it must not be extended.
        self.epoch.set(u64::MAX);
    }

    /// Called once the thread's destructors have run.
    #[allow(dead_code, reason = "not every platform can tell")]
    #[inline(always)]
    pub fn end(&self) {
        self.retire();
        if sys::HAS_SCAN && self.stack_left() > 2 * LEFTOVER_BYTES {
            clear_leftovers();
        }
    }

    /// 0 on any stack but the thread's own.
    fn stack_left(&self) -> usize {
        let (stack, here) = (self.stack(), sys::stack_pointer());
        if stack.contains(&here) { here - stack.start } else { 0 }
    }

    #[inline(never)]
    fn retire(&self) {
        self.busy(|| {
            self.life.set(Life::Ended);
            self.balance.publish();
            self.limit.set(self.next.get().offset);
            SPANS.lock().close(self.next.get().span);
            let tombstone =
                if sys::stack_holds_thread_locals() { inscribe(&self.tombstone) } else { bury() };
            registry::end(sys::dead_stack(self.stack(), self.started_by_std.get()), tombstone);
        });
    }
}

/// The next thread to be given this stack would find stale pointers in its frames' unused slots.
/// Only here is it certain that no frame below is live: the thread has returned from them all.
#[inline(never)]
fn clear_leftovers() {
    std::hint::black_box(&mut [0_u8; LEFTOVER_BYTES]);
}

/// Makes `word` a [`ThreadEntry::tombstone`], and returns its address.
fn inscribe(word: &Cell<usize>) -> usize {
    let address = word.as_ptr().expose_provenance();
    std::hint::black_box(word).set(!address);
    address
}

/// Leaves a tombstone deeper in the stack than the thread's last calls, or a wipe, will reach.
fn bury() -> usize {
    const DEPTH: usize = 48 << 10;

    #[inline(never)]
    fn dig() -> usize {
        let grave = [const { Cell::new(0) }; DEPTH / size_of::<usize>()];
        let address = inscribe(&grave[0]);
        std::hint::black_box(&grave);
        address
    }

    if local().stack_left() > 3 * DEPTH { dig() } else { 0 }
}

/// Starts a thread of our own, unknown to std. Returns whether it could be started.
pub fn spawn_helper(work: impl FnOnce() + Send + 'static) -> bool {
    fn prepare() {
        let local = local();
        local.life.set(Life::Running);
        local.started_by_std.set(true);
        local.busy(|| local.enlist());
        local.mode.set(Mode::Internal);
    }
    sys::spawn(prepare, Box::new(work))
}
