//! Finds the signal stacks on which our handler has left a thread's registers.
//!
//! The kernel's frame for a handler stays there after the thread has gone on. As a root, it would hide
//! whatever the thread had in its registers then.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::{Thread, World};
use crate::base::{List, OutOfMemory};
use crate::sys::ThreadId;
use crate::sys::unix::{range_of_signal_stack, signal_stack_setting};

/// Where each thread last ran our handler. Only a scan locks it, so no thread ever waits for it.
static USED: Mutex<List<(ThreadId, Range<usize>)>> = Mutex::new(List::new());

impl World<'_> {
    fn thread(&self, id: ThreadId) -> Option<&Thread> {
        let at = self.threads.binary_search_by_key(&id, |thread| thread.0).ok()?;
        Some(&self.threads[at].1)
    }

    fn signal_stacks_of_stopped(&self) -> impl Iterator<Item = (ThreadId, Range<usize>)> {
        self.threads.iter().filter_map(|(id, thread)| match thread {
            Thread::Stopped(_, stopped) | Thread::StillAsleep(_, stopped) => {
                Some((*id, stopped.signal_stack.clone()?))
            }
            _ => None,
        })
    }

    /// Adds those that are no roots to `dead`, which has room for one for each thread. The scanning
    /// thread's may hold live frames, unless that thread `was_on_own_stack`.
    pub fn add_dead_signal_stacks(
        &self,
        was_on_own_stack: bool,
        dead: &mut List<Range<usize>>,
    ) -> Result<(), OutOfMemory> {
        let is_dead = |(id, stack): &&(ThreadId, Range<usize>)| match self.thread(*id) {
            // The memory may have another use by now, but this round cannot end in a leak.
            Some(thread) => matches!(thread, Thread::Undisturbed(_)),
            None => {
                *id == self.shared.own_id
                    && was_on_own_stack
                    && range_of_signal_stack(&signal_stack_setting()).as_ref() == Some(stack)
            }
        };
        let used = USED.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = used.iter().filter(is_dead).cloned();
        earlier
            .chain(self.signal_stacks_of_stopped())
            .try_for_each(|(_, stack)| dead.push_reserved(stack))
    }

    pub(super) fn remember_signal_stacks(&self) {
        let mut used = USED.lock().unwrap_or_else(PoisonError::into_inner);
        used.retain(|(id, _)| match self.thread(*id) {
            Some(thread) => !matches!(thread, Thread::Stopped(..) | Thread::StillAsleep(..)),
            None => *id == self.shared.own_id,
        });
        // Without its entry, a stack is only taken for a root.
        let _ = self.signal_stacks_of_stopped().try_for_each(|entry| used.push(entry));
    }
}
