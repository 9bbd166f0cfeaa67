//! Recognises a whole stack without unwinding it.
//!
//! An unwind is a series of reads from the stack, and where each one reads follows from what the
//! earlier ones found. So a stack on which all the reads of a remembered unwind find the same again
//! *is* that stack. Checking that needs no rule, and no read has to wait for another.
//!
//! Remembered unwinds form a tree. A root is found by the stack's depth. Where a probe finds
//! something else, that probe and the value found lead to the node that has the rest of the unwind.
//! Probes are relative to the stack pointer, so all threads share one cache, which is emptied when
//! it is full.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::unwind::{Read, Stack};
use super::{MAX_FRAMES, StackId};
use crate::base::{LazyWords, List, Mutex, Rank, RawLock, mutex};
use crate::sys::{self, Word};

const BUCKET_BITS: u32 = 16;
const BUCKETS: usize = 1 << BUCKET_BITS;
const PLACE_BITS: u32 = 20;
const PLACES: usize = 1 << PLACE_BITS;
const LENGTH_BITS: u32 = 10;
const MAX_PROBES: usize = 2 * MAX_FRAMES;
const _: () = assert!(MAX_PROBES < 1 << LENGTH_BITS);
/// A node is its two words of key, then its stack, length and next node in one, then its probes.
const HEADER: usize = 3;
/// A reader may see a node that is half written. With this many words, even such a node's place and
/// length cannot lead past the end.
const WORDS: usize = PLACES + HEADER + (1 << LENGTH_BITS);

/// The heads of the buckets, then the nodes.
static CACHE: LazyWords<WORDS> = LazyWords::new();
/// Changes whenever the cache is emptied, which spoils any search under way.
static GENERATION: Word = Word::new(0);
static IS_NEVER_EMPTIED: Word = Word::new(0);
static FIRST_UNUSED: Mutex<usize> = mutex(Rank::StackCache, BUCKETS);

pub fn lock() -> &'static RawLock {
    RawLock::of(&FIRST_UNUSED)
}

/// While the cache is refilled, a search may meet probes that are not its own. On a stack with no known
/// end, those could fault. Returns false if it has to be tried again.
pub fn stop_emptying() -> bool {
    IS_NEVER_EMPTIED.get() != 0
        || FIRST_UNUSED.try_lock().map(|_held| IS_NEVER_EMPTIED.set(1)).is_some()
}

// A probe is a flag, the value expected, and the offset to read, in words.
const IS_FRAME_POINTER: u64 = 1 << 63;
const VALUE_SHIFT: u32 = 16;
const OFFSET_MASK: u64 = (1 << VALUE_SHIFT) - 1;

/// The reads of one unwind, unless it cannot be remembered.
pub struct Probes {
    words: List<u64>,
    is_whole: bool,
}

impl Probes {
    pub fn new() -> Option<Self> {
        Some(Self { words: List::with_capacity(MAX_PROBES).ok()?, is_whole: true })
    }

    #[inline(always)]
    pub fn add(&mut self, read: Read) {
        let (offset, value, flag, is_lasting) = match read {
            Read::FramePointer { offset, value } => {
                (offset as u64, value as u64, IS_FRAME_POINTER, true)
            }
            // A library may be unloaded, and other code loaded at its address. So a stack through
            // such a library is not remembered.
            Read::ReturnAddress { offset, value } => {
                (offset as u64, value as u64, 0, value == 0 || sys::is_permanent_code(value))
            }
        };
        let fits = offset % 8 == 0 && offset / 8 <= OFFSET_MASK && value >> (63 - VALUE_SHIFT) == 0;
        self.is_whole &= is_lasting
            && fits
            && self.words.push_reserved(value << VALUE_SHIFT | flag | (offset / 8)).is_ok();
    }
}

/// Where the tree lacks a node for this stack.
pub struct Miss {
    key: (u64, u64),
    probes_passed: usize,
    generation: usize,
}

#[inline(always)]
fn bucket(link: u64, value: u64) -> usize {
    ((link << 17 ^ value).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - BUCKET_BITS)) as usize
}

/// Plain loops and loads throughout: this is the hottest code, and debug builds run it too.
#[cfg_attr(debug_assertions, inline)]
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn find(stack: Stack) -> Result<StackId, Option<Miss>> {
    let words @ 1.. = CACHE.address() else { return Err(None) };
    macro_rules! word {
        ($index:expr) => {{
            let address = words + 8 * $index;
            // SAFETY: each index is a bucket, or a masked place plus a header and a masked length.
            (unsafe { sys::load_word(address) } as u64)
        }};
    }
    let (start, last_offset) = (stack.start(), stack.last_offset());
    let generation = GENERATION.get();
    let mut key = (start.address as u64, last_offset as u64);
    let mut probes_passed = 0;
    'nodes: loop {
        let (mut node, mut newer) = (word!(bucket(key.0, key.1)) as usize % PLACES, PLACES);
        sys::order_loads();
        while node != 0 && node < newer && (word!(node) != key.0 || word!(node + 1) != key.1) {
            newer = node;
            node = (word!(node + 2) >> (64 - PLACE_BITS)) as usize;
        }
        if node == 0 || node >= newer || probes_passed > MAX_PROBES {
            return Err(Some(Miss { key, probes_passed, generation }));
        }
        let summary = word!(node + 2);
        let mut at = node + HEADER;
        let end = at + (summary >> StackId::BITS) as usize % (1 << LENGTH_BITS);
        while at < end {
            // SAFETY: `at..end` lies in the cache, and the stack can be read up to its last offset.
            at = unsafe {
                sys::skip_matching_probes(words, at..end, start.stack_pointer, last_offset / 8)
            };
            if at == end {
                break;
            }
            let probe = word!(at);
            at += 1;
            let Some(found) = stack.word((probe & OFFSET_MASK) as usize * 8) else {
                return Err(None);
            };
            let value = match probe & IS_FRAME_POINTER {
                0 => sys::code_address(found),
                _ => found.wrapping_sub(start.stack_pointer),
            } as u64;
            if value != (probe & !IS_FRAME_POINTER) >> VALUE_SHIFT {
                // A root's key is a code address. The place is inverted so that it cannot equal
                // one.
                key = (!(at as u64), value);
                probes_passed += at - node - HEADER;
                continue 'nodes;
            }
        }
        sys::order_loads();
        return if GENERATION.get() == generation {
            Ok(StackId::from_low_bits(summary))
        } else {
            Err(None)
        };
    }
}

impl Miss {
    /// `probes` are those of the stack that missed. If another thread is writing, it is not added.
    pub fn fill(self, probes: &Probes, id: StackId) -> Option<()> {
        let rest = probes.words.get(self.probes_passed..).filter(|_| probes.is_whole)?;
        let cache = CACHE.get()?;
        let mut first_unused = FIRST_UNUSED.try_lock()?;
        if GENERATION.get() != self.generation {
            return None;
        }
        let node = *first_unused;
        if node + HEADER + rest.len() > PLACES {
            if IS_NEVER_EMPTIED.get() == 0 {
                empty(cache);
                *first_unused = BUCKETS;
            }
            return None;
        }
        *first_unused += HEADER + rest.len();
        let head = &cache[bucket(self.key.0, self.key.1)];
        let summary = head.load(Relaxed) << (64 - PLACE_BITS)
            | (rest.len() as u64) << StackId::BITS
            | u64::from(id.bits());
        store(&cache[node..], &[self.key.0, self.key.1, summary]);
        store(&cache[node + HEADER..], rest);
        head.store(node as u64, Release);
        Some(())
    }
}

/// It has no iterator, which would take several calls a word in a debug build.
fn store(mut slots: &[AtomicU64], mut words: &[u64]) {
    while let ([slot, other_slots @ ..], [word, other_words @ ..]) = (slots, words) {
        slot.store(*word, Relaxed);
        (slots, words) = (other_slots, other_words);
    }
}

#[cold]
fn empty(cache: &[AtomicU64]) {
    cache[..BUCKETS].iter().for_each(|head| head.store(0, Relaxed));
    // A search that began before this sees the change at its end; one that begins after it finds
    // no old node. The old nodes stay whole until then.
    GENERATION.add(1);
    fence(Release);
}
