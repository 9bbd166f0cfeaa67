//! The threads that have used the allocator, and the stacks that ended ones left behind.

use std::ops::Range;

use super::label::ThreadLabel;
use crate::base::{List, Mutex, OutOfMemory, Rank, mutex};
use crate::sys;

/// C libraries keep only so many stacks for reuse.
const MAX_ENDED: usize = 1024;

pub static THREADS: Mutex<Threads> =
    mutex(Rank::Threads, Threads { running: List::new(), ended: List::new() });

pub struct Threads {
    running: List<ThreadEntry>,
    ended: List<ThreadEntry>,
}

#[derive(Clone)]
pub struct ThreadEntry {
    /// As it was before the thread had a name.
    pub label: ThreadLabel,
    /// The bits of the id of the stack that spawned it, or 0.
    pub spawn_stack: u32,
    pub id: sys::ThreadId,
    pub stack: Range<usize>,
    /// The stack pointer of its first frame, if that could be reached when it was first seen.
    pub outermost_frame: Option<usize>,
    pub has_signal_stack: bool,
    pub thread_locals: Range<usize>,
    /// The address of its `departure`.
    pub(super) departure: usize,
    /// Once the thread has ended: a word in its stack's mapping that holds its own address,
    /// inverted, until the memory is put to another use.
    pub tombstone: Option<usize>,
}

impl ThreadEntry {
    /// The frame from which a stopped thread has left its own stack for a side stack, if it has.
    pub fn departure(&self, word: &mut dyn FnMut(usize) -> Option<usize>) -> Option<sys::Frame> {
        let at = word(self.departure).filter(|at| self.stack.contains(at))?;
        let [address, stack_pointer, slot] = [0, 1, 2].map(|it| word(at + it * size_of::<usize>()));
        Some(sys::Frame {
            address: address?,
            stack_pointer: stack_pointer?,
            frame_pointer: word(slot?)?,
            link: 0,
        })
    }

    /// Our own threads hold none of the program's blocks.
    pub fn is_helper(&self) -> bool {
        self.label.serial == ThreadLabel::UNKNOWN.serial
    }
}

pub fn add(entry: ThreadEntry) {
    let mut threads = THREADS.lock();
    let is_apart = |old: &ThreadEntry| {
        old.id != entry.id
            && (old.stack.end <= entry.stack.start || entry.stack.end <= old.stack.start)
    };
    threads.ended.retain(is_apart);
    // A thread whose first allocation came in its last destructor was never seen to end.
    threads.running.retain(|old| old.id != entry.id);
    // An unlisted thread's stack is scanned whole, which can only hide a leak.
    let _ = threads.running.push(entry);
}

/// Changes the current thread's entry.
pub fn change_own(change: impl FnOnce(&mut ThreadEntry)) {
    let id = sys::thread_id();
    THREADS.lock().running.iter_mut().find(|entry| entry.id == id).map(change);
}

/// Moves the current thread to the ended ones. `dead_stack` is the part that owns nothing now.
pub fn end(dead_stack: Range<usize>, tombstone: usize) {
    let id = sys::thread_id();
    let mut threads = THREADS.lock();
    let Some(index) = threads.running.iter().position(|entry| entry.id == id) else { return };
    let entry = threads.running.remove(index);
    if threads.ended.len() == MAX_ENDED {
        threads.ended.remove(0);
    }
    let _ =
        threads.ended.push(ThreadEntry { stack: dead_stack, tombstone: Some(tombstone), ..entry });
}

/// The OS's id of the thread `serial`, unless it has ended.
pub fn is_running(serial: u32) -> Option<sys::ThreadId> {
    THREADS.lock().running.iter().find(|entry| entry.label.serial == serial).map(|entry| entry.id)
}

/// The program's threads that are running. The mode is `Busy`.
pub fn running_threads() -> Result<List<ThreadEntry>, OutOfMemory> {
    let mut all = List::new();
    let threads = THREADS.lock();
    threads.running.iter().filter(|it| !it.is_helper()).try_for_each(|it| all.push(it.clone()))?;
    Ok(all)
}

pub fn known_threads() -> Result<List<ThreadEntry>, OutOfMemory> {
    let threads = THREADS.lock();
    let mut all = List::with_capacity(threads.running.len() + threads.ended.len())?;
    threads.running.iter().chain(&*threads.ended).try_for_each(|entry| all.push(entry.clone()))?;
    Ok(all)
}

/// In a forked child, only the thread that forked is left, and it has a new id. Returns
/// whether there were others.
pub fn forget_other_threads() -> bool {
    let stack = super::local().stack.bounds();
    let mut threads = THREADS.lock();
    let before = threads.running.len();
    threads.running.retain(|entry| entry.stack == stack);
    threads.running.iter_mut().for_each(|entry| entry.id = sys::thread_id());
    threads.running.len() < before
}

/// Whether any thread but our own helpers is still running.
pub fn has_user_threads() -> bool {
    THREADS.lock().running.iter().any(|entry| !entry.is_helper())
}

/// Whether the program has, or has had, more than one thread.
pub fn has_had_others() -> bool {
    let threads = THREADS.lock();
    threads.running.iter().chain(&*threads.ended).filter(|entry| !entry.is_helper()).count() > 1
}
