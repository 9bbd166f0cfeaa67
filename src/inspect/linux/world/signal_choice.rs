//! Decides whether a signal can stop a thread without harm, and which signal.

use super::handler::{SIGNAL, Session};
use super::reserved::RESERVED;
use super::{Snapshot, waits};
use crate::inspect::view::KnownStacks;
use crate::sys::linux::procfs::{Activity, State, Syscall, Tasks};
use crate::sys::linux::registers::number_at;
use crate::sys::linux::sandbox::Filter;
use crate::sys::linux::{is_readable, modules};
use crate::sys::{self, Reader, ThreadId};

/// The kernel's frame for a handler, which holds every register, and our handler's own frames.
const HANDLER_ROOM: usize = 24 << 10;

pub struct Chooser<'a> {
    pub tasks: &'a Tasks,
    pub reader: &'a Reader,
    pub filter: Filter,
    pub is_emulated: bool,
}

impl Chooser<'_> {
    /// `None` if the thread has to be left alone for now.
    pub fn signal_for(
        &self,
        id: ThreadId,
        thread: &Snapshot,
        stacks: &KnownStacks,
        session: &mut Session,
    ) -> Option<i32> {
        let call = thread.call();
        let has_stack = || match may_lose_its_signal_stack(id, session) {
            // The main thread's own stack is large.
            true => call.is_none_or(|call| has_room(&call, stacks)),
            false => stacks.has_signal_stack || call.is_some_and(|call| has_room(&call, stacks)),
        };
        // An emulator shows neither the program's calls nor its stack pointers.
        let is_harmless = self.is_emulated || (self.wait_would_survive(id, thread) && has_stack());
        let deaf_to = thread.status.blocked_signals? | call.map_or(0, |call| self.awaited(&call));
        let hears = |signal: i32| deaf_to >> (signal - 1) & 1 == 0;
        if !is_harmless {
            None
        } else if hears(SIGNAL) {
            Some(SIGNAL)
        } else {
            // An emulator's own thread would never answer.
            let may_be_emulators = self.is_emulated && stacks.own.is_empty();
            let may_borrow = self.filter == Filter::None && !may_be_emulators;
            (hears(RESERVED) && may_borrow && session.borrow_reserved()).then_some(RESERVED)
        }
    }

    fn wait_would_survive(&self, id: ThreadId, thread: &Snapshot) -> bool {
        match thread.activity {
            Activity::Running => true,
            Activity::Waiting(call) => {
                waits::can_be_replayed(&call)
                    || number_at(call.address, call.stack_pointer).is_some()
            }
            // Whoever waits on a futex has to expect to be woken for nothing.
            Activity::Unknown => {
                thread.status.state == State::Running || self.tasks.waits_on_futex(id)
            }
        }
    }

    /// The signals that `sigwait` would take as the program's own. The kernel lists them as
    /// unblocked.
    fn awaited(&self, call: &Syscall) -> u64 {
        let mut set = [0];
        match call.number {
            libc::SYS_rt_sigtimedwait if self.reader.read(call.arguments[0], &mut set) => {
                set[0] as u64
            }
            libc::SYS_rt_sigtimedwait => u64::MAX,
            _ => 0,
        }
    }
}

/// Whether a handler fits on the stack that the thread is asleep on.
fn has_room(call: &Syscall, stacks: &KnownStacks) -> bool {
    let needed = call.stack_pointer.saturating_sub(HANDLER_ROOM) & !7..call.stack_pointer;
    if stacks.own.is_empty() {
        // A thread that we do not know has a guard page below its stack.
        return needed.step_by(sys::page_size()).all(is_readable);
    }
    stacks.own.contains(&needed.start) && stacks.own.contains(&needed.end)
}

/// When another thread calls `process::exit`, std unmaps the main thread's signal stack, and the kernel
/// is not told. A handler that ran there would crash the process. The executable may be Rust's though
/// we are in a library. Only a host such as Go, whose own handler needs a signal stack, is not.
pub fn may_lose_its_signal_stack(id: ThreadId, session: &Session) -> bool {
    id as u32 == std::process::id()
        && !(modules::is_library() && session.program_uses_signal_stack())
}
