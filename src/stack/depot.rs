//! Stores each distinct stack once, for the life of the process.

use hashbrown::HashTable;

use crate::base::{List, Mutex, Private, Rank, RawLock, mutex};
use crate::thread::Busy;

const SHARDS: usize = 16;
/// Recursion can make stacks without end. Past this, a block with a new stack gets none.
const MAX_BYTES: usize = 512 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug)]
pub struct StackId(u32);

impl StackId {
    pub const BITS: u32 = 24;
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn bits(self) -> u32 {
        self.0
    }

    #[inline(always)]
    pub fn from_low_bits(word: u64) -> Self {
        Self(word as u32 & ((1 << Self::BITS) - 1))
    }
}

struct Shard {
    /// Each stack's hash, cut to 32 bits, and its place in `stacks`.
    index: HashTable<(u32, u32), Private>,
    stacks: List<&'static [usize]>,
    bytes: usize,
}

static DEPOT: [Mutex<Shard>; SHARDS] = [const {
    mutex(
        Rank::StackDepot,
        Shard { index: HashTable::new_in(Private), stacks: List::new(), bytes: 0 },
    )
}; SHARDS];

pub fn locks() -> impl Iterator<Item = &'static RawLock> {
    DEPOT.iter().map(RawLock::of)
}

fn spread(short_hash: u32) -> u64 {
    u64::from(short_hash) << 32 | u64::from(short_hash)
}

pub fn intern(_: &Busy, frames: &[usize]) -> StackId {
    let mut hash = 0_u64;
    for &frame in frames {
        hash = (hash.rotate_left(23) ^ frame as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }
    let shard = (hash >> 28) as usize % SHARDS;
    let place = DEPOT[shard].lock().place_of(frames, (hash >> 32) as u32);
    place.map_or(StackId::NONE, |place| StackId((place + 1) * SHARDS as u32 + shard as u32))
}

impl Shard {
    fn place_of(&mut self, frames: &[usize], hash: u32) -> Option<u32> {
        let is_same =
            |&(other, place): &(u32, u32)| other == hash && self.stacks[place as usize] == frames;
        if let Some(&(_, place)) = self.index.find(spread(hash), is_same) {
            return Some(place);
        }
        if frames.is_empty() || self.bytes > MAX_BYTES / SHARDS {
            return None;
        }
        self.index.try_reserve(1, |entry| spread(entry.0)).ok()?;
        self.stacks.push(List::copy_of(frames).ok()?.leak()).ok()?;
        // Counting the pool's smallest block also keeps ids within their bits.
        const { assert!(MAX_BYTES / 128 < 1 << (StackId::BITS - 1)) };
        self.bytes += size_of_val(frames).max(128);
        let place = self.stacks.len() as u32 - 1;
        self.index.insert_unique(spread(hash), (hash, place), |entry| spread(entry.0));
        Some(place)
    }
}

/// The return addresses of a stack, innermost first.
pub fn frames_of(id: StackId) -> &'static [usize] {
    let Some(place) = (id.0 as usize / SHARDS).checked_sub(1) else { return &[] };
    let shard = &DEPOT[id.0 as usize % SHARDS];
    crate::thread::local().busy(|_| shard.lock().stacks.get(place).copied().unwrap_or_default())
}

/// How many distinct stacks there are.
pub fn count() -> usize {
    crate::thread::local().busy(|_| DEPOT.iter().map(|shard| shard.lock().stacks.len()).sum())
}
