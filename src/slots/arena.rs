//! An arena has the spans of one thread, or of a few once there are many.
//!
//! Most missed leaks are hidden by a word that is older than the block: it pointed at an earlier block
//! at the same address. No such word points at a fresh slot. So slots are reused only when a thread has
//! had its share of fresh ones, or when those waste too much memory.

use super::class::{CLASSES, slot_size};
use super::free_slots::{FreeSlots, Group};
use super::spare;
use super::usage::{Usage, usage};
use crate::base::{Mutex, Rank, RawLock, mutex};
use crate::sys::Word;
use crate::table::{GRANULE, MAX_SPANS, Row, SlotId, Span, SpanId, TABLE};
use crate::thread::{self, Busy};

pub const ARENAS: usize = 32;
/// With less than this free in a class, reuse would give small batches, and come very soon.
const PLENTY: usize = 8 << 10;

static ALL: [Shared; ARENAS] = [const {
    let classes = [Class { open: 0, ring: 0, used: 0, free: 0 }; CLASSES];
    Shared { waste: Word::new(0), arena: mutex(Rank::Arena, Arena { classes, waste: 0 }) }
}; ARENAS];

#[repr(align(64))]
struct Shared {
    /// A copy of the arena's, for others to read.
    waste: Word,
    arena: Mutex<Arena>,
}

struct Arena {
    classes: [Class; CLASSES],
    /// The bytes of the free slots in spans that were mapped for fresh addresses.
    waste: usize,
}

#[derive(Clone, Copy)]
struct Class {
    /// The span that fresh slots come from, or 0.
    open: u16,
    /// The span whose free slots are next, or 0.
    ring: u16,
    /// Sums over its spans.
    used: usize,
    free: usize,
}

/// How much fresh slots are worth to a thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    Needless,
    /// So many threads want them that even filling the spans that are open would waste much.
    Rationed,
    Wanted,
    /// A check answers for the blocks.
    Needed,
}

pub struct Request {
    pub class: usize,
    pub most: usize,
    pub freshness: Freshness,
    /// How many bytes fresh slots have to keep from earlier ones. A stale pointer whose low bytes have been
    /// overwritten points near its block.
    pub gap: usize,
}

pub struct Taken {
    pub row: Row,
    /// A bit for each of the row's slots.
    pub bits: u64,
    /// If so, they are zeroed.
    pub is_fresh: bool,
}

pub fn locks() -> impl Iterator<Item = &'static RawLock> {
    ALL.iter().map(|shared| RawLock::of(&shared.arena))
}

/// Takes at least one slot, unless no span can be had.
pub fn take(busy: &Busy, arena: usize, request: &Request) -> Option<Taken> {
    let mut locked = ALL[arena].arena.lock();
    // SAFETY: the lock is held, and the arena names only its own spans.
    let taken = unsafe { locked.take(busy, arena, request) };
    ALL[arena].waste.set(locked.waste);
    taken
}

/// # Safety
/// These slots have been taken, and are not used again.
pub unsafe fn give_back(busy: &Busy, mut slots: &[SlotId]) {
    while let [first, ..] = *slots {
        // SAFETY: a taken slot keeps its span mapped and in its arena, whose lock is then held.
        unsafe {
            let number = (*usage(TABLE.spans.id_of(first))).arena;
            let shared = &ALL[number as usize];
            let arena = &mut *shared.arena.lock();
            while let [slot, ref rest @ ..] = *slots {
                let id = TABLE.spans.id_of(slot);
                if (*usage(id)).arena != number {
                    break;
                }
                arena.give_back(busy, id, TABLE.spans.get(id).index_of(slot));
                slots = rest;
            }
            shared.waste.set(arena.waste);
        }
    }
}

/// Whether more memory may be used for the sake of fresh addresses.
fn can_afford(freshness: Freshness) -> bool {
    let waste: usize = ALL.iter().map(|shared| shared.waste.get()).sum();
    let limit = spare::memory_to_spare() / if freshness == Freshness::Needed { 1 } else { 3 };
    waste < limit
}

/// Whether a span's fresh slots may be given up. It stays mapped for as long as one block is left in it.
fn can_abandon_a_span() -> bool {
    TABLE.spans.count() < MAX_SPANS / 4
        && TABLE.spans.count() * GRANULE < spare::addresses_to_spare()
}

/// # Safety
/// The arena's lock is held, and each span that a method is given is one of its own.
impl Arena {
    unsafe fn take(&mut self, busy: &Busy, number: usize, request: &Request) -> Option<Taken> {
        let &Request { class, most, freshness, gap } = request;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if gap != 0 && freshness != Freshness::Needless {
                thread::on_side_stack_in_debug(|| self.leave_gap(busy, class, gap));
            }
            let Class { open, used, free, .. } = self.classes[class];
            let is_for_fresh = match freshness {
                Freshness::Needless => false,
                Freshness::Rationed => can_afford(freshness),
                Freshness::Wanted | Freshness::Needed => open != 0 || can_afford(freshness),
            };
            let has_plenty = free * 8 >= used && free * slot_size(class) >= PLENTY;
            let reuses = !is_for_fresh
                && (has_plenty || (open == 0 && self.adopt_spare(busy, number, class)));
            let has_fresh = || {
                open != 0
                    || thread::on_side_stack_in_debug(|| {
                        self.map(busy, number, class, is_for_fresh)
                    })
            };
            if !reuses && { has_fresh }() {
                Some(self.take_fresh(class, most))
            } else {
                self.take_used(class, most)
            }
        }
    }

    unsafe fn take_fresh(&mut self, class: usize, most: usize) -> Taken {
        let class = &mut self.classes[class];
        // SAFETY: the open span is this arena's.
        let (span, slots) =
            unsafe { (TABLE.spans.get(class.open.into()), &mut (*usage(class.open.into())).slots) };
        let Group { first, bits } = slots.take_fresh(most);
        class.used += slots.used() - span.used();
        span.set_used(slots.used());
        if slots.fresh() == 0 {
            class.open = 0;
        }
        Taken { row: span.row(first), bits, is_fresh: true }
    }

    unsafe fn take_used(&mut self, class: usize, most: usize) -> Option<Taken> {
        let id @ 1.. = self.classes[class].ring as SpanId else { return None };
        // SAFETY: the ring's spans are this arena's.
        unsafe {
            (*usage(id)).slots.keep_close((PLENTY / slot_size(class)).max(1));
            let (span, (Group { first, bits }, count)) =
                (TABLE.spans.get(id), (*usage(id)).slots.take_used(most));
            self.count_free(id, span, count.wrapping_neg());
            if (*usage(id)).slots.free() == 0 {
                self.unlink(id);
            } else if (*usage(id)).slots.has_gone_round() {
                self.classes[class].ring = (*usage(id)).next;
            }
            Some(Taken { row: span.row(first), bits, is_fresh: false })
        }
    }

    #[inline(always)]
    unsafe fn give_back(&mut self, busy: &Busy, id: SpanId, slot: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if !(*usage(id)).slots.give_back(slot) {
                return;
            }
            self.count_free(id, TABLE.spans.get(id), 1);
            if (*usage(id)).slots.free() == 1 {
                self.link(id);
            }
            if (*usage(id)).slots.is_all_free() {
                self.retire(busy, id);
            }
        }
    }

    /// `change` wraps around for fewer free slots.
    #[inline(always)]
    unsafe fn count_free(&mut self, id: SpanId, span: &Span, change: usize) {
        // SAFETY: the caller's promise is passed on.
        let Usage { class, is_for_fresh, .. } = *unsafe { &*usage(id) };
        self.classes[class].free = self.classes[class].free.wrapping_add(change);
        if is_for_fresh {
            self.waste = self.waste.wrapping_add(change.wrapping_mul(span.slot_size()));
        }
    }

    /// Gives up a span whose slots are all free, unless it is open and has hardly been used.
    #[inline(never)]
    unsafe fn retire(&mut self, busy: &Busy, id: SpanId) {
        // SAFETY: the caller's promise is passed on. Once out of the ring, the span is no one's.
        unsafe {
            let (span, Usage { slots, class, is_for_fresh, .. }) =
                (TABLE.spans.get(id), usage(id).read());
            if self.classes[class].open as SpanId == id {
                if slots.used() * span.slot_size() <= GRANULE / 2 {
                    return;
                }
                self.classes[class].open = 0;
            }
            self.unlink(id);
            self.count_free(id, span, slots.free().wrapping_neg());
            self.classes[class].used -= slots.used();
            thread::on_side_stack_in_debug(|| spare::retire(busy, id, class, !is_for_fresh));
        }
    }

    unsafe fn leave_gap(&mut self, busy: &Busy, class: usize, gap: usize) {
        let id @ 1.. = self.classes[class].open as SpanId else { return };
        // SAFETY: the open span is this arena's.
        unsafe {
            if gap >= GRANULE && can_abandon_a_span() {
                self.classes[class].open = 0;
                if (*usage(id)).slots.is_all_free() {
                    self.retire(busy, id);
                }
                return;
            }
            let mut skipped = 0;
            while skipped < 256 && slot_size(class) < 4096 && self.classes[class].open != 0 {
                let slot = (*usage(id)).slots.used();
                self.take_fresh(class, 1);
                self.give_back(busy, id, slot);
                skipped += slot_size(class);
            }
        }
    }

    /// Opens a new span. Spans grow with their class and with the heap, so that there are never too many.
    /// One that is only for fresh addresses may soon be given up, and stays small while that is safe.
    fn map(&mut self, busy: &Busy, number: usize, class: usize, is_for_fresh: bool) -> bool {
        let slot_size = slot_size(class);
        let share = if is_for_fresh && can_abandon_a_span() {
            0
        } else {
            (self.classes[class].used * slot_size / 4).min(TABLE.spans.bytes() / 1024)
        };
        // Each page of small slots is written, and a class that has filled many spans is likely to fill this one.
        let will_be_filled = !is_for_fresh
            && slot_size <= 1024
            && self.classes[class].used * slot_size > 16 * GRANULE;
        let map = || {
            TABLE.spans.map(
                busy,
                slot_size,
                share.max((4 * slot_size).min(4 * GRANULE)),
                will_be_filled,
            )
        };
        let Some(id) = map().or_else(|| spare::trim(busy).then(map)?) else { return false };
        // SAFETY: the span is new, and so is its bitmap.
        unsafe {
            let span = TABLE.spans.get(id);
            let slots = FreeSlots::new(span.bitmap() as *mut u64, span.count());
            usage(id).write(Usage {
                slots,
                class,
                previous: 0,
                next: 0,
                is_for_fresh,
                arena: number as u8,
            });
        }
        self.classes[class].open = id as u16;
        true
    }

    /// No span is open.
    fn adopt_spare(&mut self, busy: &Busy, number: usize, class: usize) -> bool {
        let Some(id) = spare::take(busy, class) else { return false };
        // SAFETY: a span that was spare is no other arena's.
        unsafe {
            (*usage(id)).arena = number as u8;
            let (slots, class) = ((*usage(id)).slots, &mut self.classes[class]);
            (class.used, class.free) = (class.used + slots.used(), class.free + slots.free());
            class.open = if slots.fresh() == 0 { 0 } else { id as u16 };
            self.link(id);
        }
        true
    }

    /// Adds a span at the end of its class's ring.
    unsafe fn link(&mut self, id: SpanId) {
        // SAFETY: so are the ring's spans.
        unsafe {
            let ring = &mut self.classes[(*usage(id)).class].ring;
            let (previous, next) = match *ring {
                0 => (id as u16, id as u16),
                first => ((*usage(first.into())).previous, first),
            };
            ((*usage(id)).previous, (*usage(id)).next, *ring) = (previous, next, next);
            ((*usage(previous.into())).next, (*usage(next.into())).previous) =
                (id as u16, id as u16);
        }
    }

    unsafe fn unlink(&mut self, id: SpanId) {
        // SAFETY: so are the ring's spans.
        unsafe {
            let Usage { class, previous, next, .. } = *usage(id);
            ((*usage(previous.into())).next, (*usage(next.into())).previous) = (next, previous);
            if self.classes[class].ring as SpanId == id {
                self.classes[class].ring = if next as SpanId == id { 0 } else { next };
            }
        }
    }
}
