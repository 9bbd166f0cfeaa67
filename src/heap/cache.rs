//! What a thread has to itself: slots to use, slots that it has freed, and its counts.
//!
//! Only a refill or a flush takes a lock. The cache lies in private memory, so it is no root.

use std::alloc::Layout;
use std::ptr::NonNull;

use allocator_api2::alloc::Allocator;

use super::counter::{self, Counter, Sums, Tally, Totals};
use super::policy::{HAS_LOW_CHUNKS, POLICY, WILL_SCAN};
use super::turns;
use crate::base::{Cell, List, Mutex, Private, Rank, mutex};
use crate::slots::{self, ARENAS, CLASSES, Freshness, Request, Taken};
use crate::sys::Word;
use crate::table::{GRANULE, Row, Slot, SlotId};
use crate::thread::{self, Busy, Local, Mode};

/// How many bytes of fresh slots a thread gets in each class, and again with each check.
const CREDIT: usize = 128 << 10;
/// No slot costs more, so that a thread's first large blocks are fresh too.
const MAX_COST: usize = 16 << 10;
/// Larger slots are cleared one by one, and only as far as they are used.
const MAX_CLEARED: usize = 1024;
const MAX_FREED: usize = 64;

pub static CACHES: Mutex<Caches> = mutex(
    Rank::ThreadCaches,
    Caches {
        sums: List::new(),
        users: [0; ARENAS],
        ended: Totals { live_bytes: 0, live_blocks: 0, bytes: 0, blocks: 0 },
    },
);
/// How many bytes a thread takes of a class at once. With many threads it is less, since an idle one
/// keeps what it has.
static BATCH_BYTES: Word = Word::new(0);
const CROWDED_BATCH: usize = 1 << 10;

pub struct Caches {
    /// Each stays until its cache is detached.
    sums: List<&'static Sums>,
    users: [usize; ARENAS],
    ended: Totals,
}

/// Zeros make a new one.
pub struct Cache {
    pub counter: Counter,
    arena: Cell<usize>,
    freed_count: Cell<usize>,
    /// How many more bytes it may hold before it flushes.
    room: Cell<usize>,
    freed: [Cell<SlotId>; MAX_FREED],
    batches: [Batch; CLASSES],
}

/// The slots of one class that the thread will use next.
struct Batch {
    bits: Cell<u64>,
    row: Cell<Row>,
    slot_size: Cell<u32>,
    /// How much of its credit has been spent, in units of 16 bytes.
    spent: Cell<u16>,
    is_zeroed: Cell<bool>,
    gap: Cell<Gap>,
}

/// Whose blocks the next fresh slots have to keep away from.
#[derive(Clone, Copy)]
#[repr(u8)]
#[allow(dead_code, reason = "zeros make the first")]
enum Gap {
    OtherThreads = 0,
    AllEarlier,
    None,
}

impl Cache {
    /// # Safety
    /// The thread has a cache, as it has inside [`super::enter`] unless its mode was `Busy`.
    #[inline(always)]
    pub unsafe fn of(local: &Local) -> &Self {
        // SAFETY: only the thread itself detaches it, and never inside such a call.
        unsafe { &*(local.heap.cache.get() as *const Self) }
    }

    /// A free slot, or [`Slot::NONE`], and whether it is zeroed.
    #[inline(always)]
    pub fn take(&self, local: &Local, busy: &Busy, class: usize) -> (Slot, bool) {
        let batch = &self.batches[class];
        if batch.bits.get() == 0 && !self.refill(local, busy, class) {
            return (Slot::NONE, false);
        }
        let bits = batch.bits.get();
        batch.bits.set(bits & bits.wrapping_sub(1));
        (
            batch.row.get().slot(bits.trailing_zeros() as usize, batch.slot_size.get() as usize),
            batch.is_zeroed.get(),
        )
    }

    /// Whether a wrapped allocator's block of this class is better off in our own memory.
    pub fn prefers_slot(&self, local: &Local, class: usize) -> bool {
        let batch = &self.batches[class.min(CLASSES - 1)];
        batch.bits.get() != 0
            || batch.freshness(local) != Freshness::Needless
            || POLICY.any(HAS_LOW_CHUNKS)
    }

    /// Charges a block that is too large for any slot to the last class.
    pub fn spend_on_huge(&self) {
        self.batches[CLASSES - 1].spend(MAX_COST);
    }

    #[inline(never)]
    fn refill(&self, local: &Local, busy: &Busy, class: usize) -> bool {
        let (batch, slot_size) = (&self.batches[class], slots::slot_size(class));
        let most = if slot_size > MAX_CLEARED { 1 } else { (BATCH_BYTES.get() / slot_size).max(1) };
        let gap = [1, GRANULE, 0][batch.gap.replace(Gap::None) as usize];
        let request = Request { class, most, freshness: batch.freshness(local), gap };
        let Some(Taken { row, bits, is_fresh }) = slots::take(busy, self.arena.get(), &request)
        else {
            return false;
        };
        if request.freshness != Freshness::Needless {
            batch.spend(bits.count_ones() as usize * slot_size.min(MAX_COST));
        }
        // Old contents would own what they point at.
        let mut dirty = if is_fresh || slot_size > MAX_CLEARED { 0 } else { bits };
        while dirty != 0 {
            let first = dirty.trailing_zeros();
            let length = (!(dirty >> first)).trailing_zeros() as usize * slot_size;
            // SAFETY: these slots are now this thread's.
            unsafe { super::scrub::fill(row.slot(first as usize, slot_size).start, 0, length) };
            dirty &= dirty.wrapping_add(1 << first);
        }
        batch.bits.set(bits);
        batch.row.set(row);
        batch.slot_size.set(slot_size as u32);
        batch.is_zeroed.set(is_fresh || slot_size <= MAX_CLEARED);
        true
    }

    /// # Safety
    /// The slot has been taken, and is not used again.
    #[inline(always)]
    pub unsafe fn give_back(&self, busy: &Busy, slot: Slot, size: usize) {
        let count = self.freed_count.get();
        self.freed[count & (MAX_FREED - 1)].set(slot.id());
        self.freed_count.set(count.wrapping_add(1));
        if size >= self.room.get() || count == MAX_FREED - 1 {
            return self.flush(busy);
        }
        self.room.set(self.room.get().wrapping_sub(size));
    }

    #[inline(never)]
    fn flush(&self, busy: &Busy) {
        self.room.set(4 * BATCH_BYTES.get());
        // SAFETY: a cell is laid out as its value, and none is set meanwhile. These slots were given up.
        unsafe {
            let freed = std::slice::from_raw_parts(
                (&raw const self.freed).cast(),
                self.freed_count.replace(0),
            );
            slots::give_back(busy, freed);
        }
    }

    /// Gives back every slot that it has.
    pub fn empty(&self, busy: &Busy) {
        let mut class = 0;
        while class < CLASSES {
            let batch = &self.batches[class];
            while let bits @ 1.. = batch.bits.get() {
                batch.bits.set(bits & (bits - 1));
                // SAFETY: the slot was taken for the batch, and has left it.
                unsafe {
                    self.give_back(busy, batch.row.get().slot(bits.trailing_zeros() as usize, 0), 0)
                };
            }
            class += 1;
        }
        self.flush(busy);
    }
}

impl Batch {
    fn freshness(&self, local: &Local) -> Freshness {
        match POLICY.any(WILL_SCAN) {
            true if local.is_checked() => Freshness::Needed,
            false => Freshness::Needless,
            true if self.spent.get() as usize >= CREDIT / 16 => Freshness::Needless,
            true if BATCH_BYTES.get() == CROWDED_BATCH => Freshness::Rationed,
            true => Freshness::Wanted,
        }
    }

    fn spend(&self, bytes: usize) {
        self.spent.set(self.spent.get().saturating_add((bytes / 16) as u16));
    }
}

impl Caches {
    fn share_out(&self) {
        BATCH_BYTES.set(if self.sums.len() > 2 * ARENAS { CROWDED_BATCH } else { 4 << 10 });
    }
}

/// Runs `work` with the thread's cache, which it is given if need be. There is none if memory is
/// lacking, or if a signal handler has interrupted the tracker.
pub fn with<T>(local: &Local, work: impl FnOnce(Option<&Cache>) -> T) -> T {
    if turns::is_torn() {
        local.mode.set(Mode::Busy);
    }
    if local.mode.get() == Mode::Busy {
        return work(None);
    }
    let is_new = local.heap.cache.get() == 0;
    if is_new && thread::on_side_stack(|| local.busy(|busy| attach(local, busy))).is_none() {
        return work(None);
    }
    // SAFETY: it has one now.
    let result = work(Some(unsafe { Cache::of(local) }));
    // Only a thread that has been registered, and is still running, will be seen to end.
    if is_new && (local.heap.has_ended.get() || !local.is_registered()) {
        // SAFETY: the call that made it is over.
        local.busy(|busy| unsafe { detach(local, busy) });
    }
    result
}

fn attach(local: &Local, _: &Busy) -> Option<()> {
    let mut caches = CACHES.lock();
    caches.sums.reserve_one().ok()?;
    // SAFETY: zeros make a cache, and it stays until `detach` has taken it off the list.
    let cache: &Cache =
        unsafe { Private.allocate_zeroed(Layout::new::<Cache>()).ok()?.cast().as_ref() };
    caches.sums.push_reserved(&cache.counter.sums).ok()?;
    cache.arena.set((0..ARENAS).min_by_key(|&arena| caches.users[arena])?);
    caches.users[cache.arena.get()] += 1;
    caches.share_out();
    cache.room.set(4 * BATCH_BYTES.get());
    local.heap.cache.set(std::ptr::from_ref(cache).expose_provenance());
    Some(())
}

/// # Safety
/// The thread has a cache, which is not in use.
unsafe fn detach(local: &Local, busy: &Busy) {
    // SAFETY: the caller's promise is passed on.
    let cache = unsafe { Cache::of(local) };
    cache.empty(busy);
    cache.counter.publish();
    let mut caches = CACHES.lock();
    cache.counter.sums.add_to(&mut caches.ended);
    let at = caches.sums.iter().rposition(|&sums| std::ptr::eq(sums, &cache.counter.sums));
    at.map(|at| caches.sums.remove(at));
    caches.users[cache.arena.get()] -= 1;
    caches.share_out();
    local.heap.cache.set(0);
    // SAFETY: `attach` allocated it, and nothing refers to it any more.
    unsafe { Private.deallocate(NonNull::from(cache).cast(), Layout::new::<Cache>()) };
}

/// # Safety
/// No code of ours is on the thread's stack.
pub unsafe fn end_thread() {
    let local = thread::local();
    local.heap.has_ended.set(true);
    if local.heap.cache.get() != 0 && !turns::is_torn() {
        // SAFETY: the caller's promise is passed on.
        thread::with_room(|| local.busy(|busy| unsafe { detach(local, busy) }));
    }
}

/// Has the thread's next blocks lie far from all earlier ones, at fresh addresses.
pub fn begin_check(local: &Local) {
    with(local, |cache| {
        let Some(cache) = cache else { return };
        local.busy(|busy| cache.empty(busy));
        for batch in &cache.batches {
            batch.spent.set(0);
            batch.gap.set(Gap::AllEarlier);
        }
    });
}

pub fn totals(_: &Busy) -> Totals {
    let caches = CACHES.lock();
    let mut totals = caches.ended;
    caches.sums.iter().for_each(|sums| sums.add_to(&mut totals));
    totals.settled()
}

/// The most bytes that have been live, which is at least `live_now`.
pub fn peak_bytes(live_now: i64) -> i64 {
    with(thread::local(), |cache| cache.map(|cache| cache.counter.publish()));
    counter::peak(live_now)
}

/// Counts what this thread allocates while `work` runs.
pub fn tally<T>(work: impl FnOnce() -> T) -> (T, Tally) {
    with(thread::local(), |cache| match cache {
        Some(cache) => cache.counter.tally(work),
        None => (work(), Tally::default()),
    })
}
