//! Counts the live bytes of one thread's family, by stack, for a growth check.
//!
//! Only changes are entered. So a check never reads the table, however many blocks that has.

use hashbrown::HashTable;

use crate::base::{List, Mutex, OutOfMemory, Private, Rank, RawLock, mutex};
use crate::stack::StackId;
use crate::sys::Backoff;
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, Busy, ID_RANGES, Local, MAX_WATCHES};

struct Changes {
    bytes: HashTable<(StackId, i64), Private>,
    is_whole: bool,
}

static CHANGES: [Mutex<Changes>; MAX_WATCHES] =
    [const { mutex(Rank::Ledger, Changes { bytes: HashTable::new_in(Private), is_whole: true }) };
        MAX_WATCHES];

pub fn locks() -> impl Iterator<Item = &'static RawLock> {
    CHANGES.iter().map(RawLock::of)
}

/// Enters a block that has come, with the `sign` 1, or has gone, with -1. The mode is `Busy`.
#[cold]
#[inline(never)]
pub fn enter(local: &Local, record: &Record, sign: i64) {
    if record.flags().any(Flags::IGNORED) {
        return;
    }
    let (id, stack, bytes) = (record.id, record.stack(), sign * record.size() as i64);
    let enter = || {
        let mut watches = thread::watches_of(id);
        while watches != 0 {
            CHANGES[watches.trailing_zeros() as usize].lock().add(stack, bytes);
            watches &= watches - 1;
        }
    };
    if local.stack.has_room() { enter() } else { thread::on_side_stack(enter) }
}

/// Makes a block an intended leak, which no ledger counts.
pub fn ignore(local: &Local, busy: &Busy, record: &Record) {
    TABLE.add_flags(busy, record, Flags::IGNORED);
    if thread::is_any_watched() {
        enter(local, record, -1);
    }
}

impl Changes {
    fn add(&mut self, stack: StackId, bytes: i64) {
        let hash =
            |entry: &(StackId, i64)| u64::from(entry.0.bits()).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        if let Some(entry) = self.bytes.find_mut(hash(&(stack, 0)), |entry| entry.0 == stack) {
            entry.1 += bytes;
        } else if self.bytes.try_reserve(1, hash).is_ok() {
            self.bytes.insert_unique(hash(&(stack, 0)), (stack, bytes), hash);
        } else {
            self.is_whole = false;
        }
    }
}

pub struct Ledger {
    watch: usize,
    taken: List<(StackId, i64)>,
}

impl Ledger {
    /// For the thread `head` and all that descend from it. It waits while all watches are taken.
    pub fn open(head: u32) -> Result<Self, OutOfMemory> {
        let mut backoff = Backoff::default();
        loop {
            let Some(watch) = thread::local().busy(|_| ID_RANGES.lock().begin_watch(head))? else {
                backoff.wait();
                continue;
            };
            let mut this = Self { watch, taken: List::new() };
            // The watch's last user may have left some.
            let _ = this.take_changes();
            return Ok(this);
        }
    }

    /// By how many bytes each stack has changed since the last call.
    pub fn take_changes(&mut self) -> Result<&[(StackId, i64)], OutOfMemory> {
        self.taken.truncate(0);
        thread::local().busy(|_| {
            let mut changes = CHANGES[self.watch].lock();
            changes.bytes.drain().filter(|it| it.1 != 0).try_for_each(|it| self.taken.push(it))?;
            std::mem::replace(&mut changes.is_whole, true).then_some(()).ok_or(OutOfMemory)
        })?;
        Ok(&self.taken)
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        thread::local().busy(|_| ID_RANGES.lock().end_watch(self.watch));
    }
}
