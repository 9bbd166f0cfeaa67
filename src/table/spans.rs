//! Maps spans at ever higher addresses, and finds the one that an address is in.

use std::ops::Range;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::record::{REGION_BITS, Record};
use super::span::{GRANULE, Slot, SlotId, Span};
use crate::base::{LazyWords, List, Mutex, Rank, mutex};
use crate::sys::{self, Word, placed};
use crate::thread::Busy;

/// Each may be a mapping of its own, of which Linux allows 65,530.
pub const MAX_SPANS: usize = 1 << 14;
/// That is 64 GiB. At their end, the addresses wrap around.
const MAX_GRANULES: usize = 1 << 20;
/// A struct's padding often keeps a stale pointer whose three low bytes have become flags or zeros. Such a word
/// points just past a multiple of 16 MiB, and would hide a leak there. So spans avoid those addresses if they can.
const STRETCH: usize = (1 << 24) / GRANULE;
const AVOIDED: usize = 4;

/// No span has the id 0.
pub type SpanId = usize;

pub struct Spans {
    start: Word,
    granules: Word,
    /// The id of each granule's span, in 16 bits.
    directory: LazyWords<{ MAX_GRANULES / 4 }>,
    headers: LazyWords<{ MAX_SPANS * size_of::<Span>() / 8 }>,
    /// While it is held, no span comes or goes.
    pub(super) places: Mutex<Places>,
    /// These three change under that lock. No id has reached the first yet.
    id_end: Word,
    count: Word,
    bytes: Word,
}

pub(super) struct Places {
    next_granule: usize,
    unused_ids: List<u16>,
    max_count: usize,
}

impl Spans {
    pub const fn new() -> Self {
        Self {
            start: Word::new(0),
            granules: Word::new(0),
            directory: LazyWords::new(),
            headers: LazyWords::new(),
            places: mutex(
                Rank::Spans,
                Places { next_granule: 0, unused_ids: List::new(), max_count: 0 },
            ),
            id_end: Word::new(0),
            count: Word::new(0),
            bytes: Word::new(0),
        }
    }

    /// Lets spans lie at these addresses. It is called once, and returns whether there can be any.
    pub fn configure(&self, addresses: Range<usize>) -> bool {
        if addresses.is_empty() || self.directory.address() == 0 || self.headers.address() == 0 {
            return false;
        }
        // Most mappings are left to the program.
        self.places.lock().max_count = (sys::max_mappings() / 4).min(MAX_SPANS - 1);
        self.id_end.set(1);
        self.start.set(addresses.start.next_multiple_of(GRANULE));
        self.granules.set(((addresses.end - self.start.get()) / GRANULE).min(MAX_GRANULES));
        true
    }

    pub fn count(&self) -> usize {
        self.count.get()
    }

    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    pub(super) fn id_end(&self) -> SpanId {
        self.id_end.get()
    }

    /// Whether a span may lie at this address, or may have lain there.
    #[inline(always)]
    pub fn covers(&self, address: usize) -> bool {
        address.wrapping_sub(self.start.get()) >> REGION_BITS < self.granules.get()
    }

    /// # Safety
    /// It has been configured.
    #[inline(always)]
    pub unsafe fn get(&self, id: SpanId) -> &'static Span {
        let address = self.headers.known_address() + (id & (MAX_SPANS - 1)) * size_of::<Span>();
        // SAFETY: the headers stay mapped, and zeros make a span with no slot.
        unsafe { &*(address as *const Span) }
    }

    #[inline(always)]
    pub fn id_at(&self, address: usize) -> SpanId {
        let granule = address.wrapping_sub(self.start.get()) >> REGION_BITS;
        if granule >= self.granules.get() {
            return 0;
        }
        // SAFETY: the directory has all the granules. An atomic load is two calls in a debug build.
        unsafe { sys::load_short(self.directory.known_address() + 2 * granule) }
    }

    #[inline(always)]
    pub fn id_of(&self, slot: SlotId) -> SpanId {
        self.id_at(slot.0)
    }

    #[inline(always)]
    pub fn slot_at(&self, address: usize) -> Slot {
        match self.id_at(address) {
            0 => Slot::NONE,
            // SAFETY: there is a span.
            id => unsafe { self.get(id) }.slot_at(address),
        }
    }

    fn directory(&self) -> &[AtomicU16] {
        match self.granules.get() {
            0 => &[],
            // SAFETY: the words stay mapped, and are only ever used 16 bits at a time.
            length => unsafe {
                std::slice::from_raw_parts(self.directory.known_address() as *const _, length)
            },
        }
    }

    /// Maps a span of about `wanted` bytes.
    pub fn map(
        &self,
        _: &Busy,
        slot_size: usize,
        wanted: usize,
        will_be_filled: bool,
    ) -> Option<SpanId> {
        const ATTEMPTS: usize = 3;
        /// How many granules to pass over if the OS has put something else there.
        const LEAP: usize = 1024;
        let (mut places, length) = (self.places.lock(), Span::length_for(slot_size, wanted));
        (self.count() < places.max_count).then_some(())?;
        for _ in 0..ATTEMPTS {
            let granules =
                places.find(self.directory(), self.start.get() / GRANULE, length / GRANULE)?;
            let start = self.start.get() + granules.start * GRANULE;
            if !placed::map(start..start + length, length, will_be_filled) {
                places.next_granule += LEAP;
                continue;
            }
            let id = places.unused_ids.pop().map_or_else(|| self.id_end.add(1), usize::from);
            // SAFETY: the mapping is new, and only `unmap` ends it.
            unsafe { self.get(id).lay_out(start..start + length, slot_size) };
            self.directory()[granules].iter().for_each(|it| it.store(id as u16, Release));
            (_, _) = (self.count.add(1), self.bytes.add(length));
            return Some(id);
        }
        None
    }

    /// # Safety
    /// The span is mapped, and none of its slots is used again.
    pub unsafe fn unmap(&self, _: &Busy, id: SpanId) {
        // SAFETY: there is a span.
        let (mut places, span) = (self.places.lock(), unsafe { self.get(id) });
        let (mapping, first) =
            (span.mapping(), (span.mapping().start - self.start.get()) / GRANULE);
        self.directory()[first..][..mapping.len() / GRANULE]
            .iter()
            .for_each(|it| it.store(0, Release));
        span.clear();
        (_, _) = (self.count.add(usize::MAX), self.bytes.add(mapping.len().wrapping_neg()));
        // An id that is lost still counts, so that the ids keep within their bits.
        places.max_count -= usize::from(places.unused_ids.push(id as u16).is_err());
        // SAFETY: the caller gives it up.
        unsafe { placed::unmap(mapping) };
    }

    pub(super) fn visit(
        &self,
        _: &Busy,
        id: SpanId,
        with_freed: bool,
        visit: &mut dyn FnMut(&Record),
    ) {
        let _held = self.places.lock();
        if id < self.id_end() {
            // SAFETY: there have been spans, and the lock keeps this one as it is.
            unsafe { self.get(id).visit(with_freed, visit) };
        }
    }

    pub fn visit_spans(&self, _: &Busy, mut visit: impl FnMut(&Span)) {
        let _held = self.places.lock();
        // SAFETY: there have been spans.
        (1..self.id_end())
            .map(|id| unsafe { self.get(id) })
            .filter(|it| it.count() != 0)
            .for_each(&mut visit);
    }
}

impl Places {
    /// The next `length` granules that have no span. It gives up soon, and goes on from there next time.
    /// The directory begins at the granule `origin` of all addresses.
    fn find(
        &mut self,
        directory: &[AtomicU16],
        origin: usize,
        length: usize,
    ) -> Option<Range<usize>> {
        for _ in 0..4096 {
            let phase = (origin + self.next_granule) % STRETCH;
            if AVOIDED + length <= STRETCH && !(AVOIDED..=STRETCH - length).contains(&phase) {
                self.next_granule += (STRETCH + AVOIDED - phase) % STRETCH;
            }
            let wanted = self.next_granule..self.next_granule + length;
            let Some(granules) = directory.get(wanted.clone()) else {
                self.next_granule = 0;
                continue;
            };
            match granules.iter().rposition(|id| id.load(Acquire) != 0) {
                Some(taken) => self.next_granule += taken + 1,
                None => {
                    self.next_granule = wanted.end;
                    return Some(wanted);
                }
            }
        }
        None
    }
}

#[test]
fn addresses_wrap_around_and_pass_over_the_spans_that_are_left() {
    let directory = [0, 1, 0, 0, 0, 2, 0, 0].map(AtomicU16::new);
    let mut places = Places { next_granule: 6, unused_ids: List::new(), max_count: 0 };
    let found = [2, 2, 1, 3, 4].map(|length| places.find(&directory, AVOIDED, length));
    assert_eq!(found, [Some(6..8), Some(2..4), Some(4..5), Some(2..5), None]);
}

#[test]
fn spans_that_fit_between_multiples_of_16_mib_keep_clear_of_them() {
    let (mut random, directory) = (fastrand::Rng::with_seed(3), [0; 4000].map(AtomicU16::new));
    let mut places = Places { next_granule: 0, unused_ids: List::new(), max_count: 0 };
    for _ in 0..2000 {
        let (origin, length) = (random.usize(..1000), random.usize(1..=260));
        let found = places.find(&directory, origin, length).unwrap();
        assert_eq!(found.len(), length);
        let is_clear = |granule: usize| (origin + granule) * GRANULE % (16 << 20) >= 256 << 10;
        assert_eq!(found.into_iter().all(is_clear), length <= 252);
    }
}
