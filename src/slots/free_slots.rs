//! The free slots of one span.
//!
//! The first `used` have been handed out before, and a bit says whether each is free again. The rest
//! are *fresh*: no block has had their addresses.

/// Some slots, all within one 64 of the span's: a bit for each, from `first` on.
#[derive(Clone, Copy)]
pub struct Group {
    pub first: usize,
    pub bits: u64,
}

#[derive(Clone, Copy)]
pub struct FreeSlots {
    bitmap: *mut u64,
    count: usize,
    used: usize,
    /// How many bits are set.
    free: usize,
    /// The search for free slots goes round, so that it comes first to those that have been free longest.
    cursor: u32,
    /// How many slots before the cursor have been freed since it passed.
    behind: u32,
}

impl FreeSlots {
    /// # Safety
    /// `bitmap` has `count` bits, all clear, which only this value and its copies use from now on.
    pub unsafe fn new(bitmap: *mut u64, count: usize) -> Self {
        Self { bitmap, count, used: 0, free: 0, cursor: 0, behind: 0 }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    #[inline(always)]
    pub fn free(&self) -> usize {
        self.free
    }

    pub fn fresh(&self) -> usize {
        self.count - self.used
    }

    #[inline(always)]
    pub fn is_all_free(&self) -> bool {
        self.free == self.used
    }

    /// # Safety
    /// `slot` is below the count.
    #[inline(always)]
    unsafe fn word_of(&mut self, slot: usize) -> &mut u64 {
        // SAFETY: the bitmap has that bit.
        unsafe { &mut *((self.bitmap as usize).wrapping_add(slot >> 6 << 3) as *mut u64) }
    }

    /// Takes at least one fresh slot, if there is one, and at most `most`.
    pub fn take_fresh(&mut self, most: usize) -> Group {
        let (first, skipped) = (self.used & !63, self.used % 64);
        let length = most.min(self.fresh()).min(64 - skipped);
        self.used += length;
        Group { first, bits: (((1_u128 << length) - 1) << skipped) as u64 }
    }

    /// The same for used slots that are free. Returns how many it has taken, too.
    pub fn take_used(&mut self, most: usize) -> (Group, usize) {
        let (mut first, mut found) = (0, 0);
        while found == 0 && self.free != 0 {
            if self.has_gone_round() {
                (self.cursor, self.behind) = (0, 0);
            }
            let from = self.cursor as usize;
            // SAFETY: it is a used slot.
            (first, found) = (from & !63, *unsafe { self.word_of(from) } & u64::MAX << (from % 64));
            self.cursor = first as u32 + 64;
        }
        let (mut left, mut count) = (found, 0);
        while left != 0 && count < most {
            (left, count) = (left & left.wrapping_sub(1), count + 1);
        }
        let bits = found ^ left;
        if count != 0 {
            // SAFETY: it is a used slot.
            *unsafe { self.word_of(first) } ^= bits;
            (self.cursor, self.free) =
                (first as u32 + 64 - bits.leading_zeros(), self.free - count);
        }
        (Group { first, bits }, count)
    }

    /// Whether the search has come to the span's end, so that it is the next span's turn.
    pub fn has_gone_round(&self) -> bool {
        self.cursor as usize >= self.used
    }

    /// Starts the search anew if most slots before it, and `at_least` so many, are free again. A thread
    /// that went on through all that it has ever used would keep missing the CPU's cache.
    pub fn keep_close(&mut self, at_least: usize) {
        if self.behind as usize >= at_least && self.behind >= self.cursor / 2 {
            (self.cursor, self.behind) = (0, 0);
        }
    }

    /// Returns false if the slot was not in use, as when two threads free one block at once.
    #[inline(always)]
    pub fn give_back(&mut self, slot: usize) -> bool {
        let bit = 1 << (slot & 63);
        // SAFETY: it is a used slot.
        unsafe {
            if slot >= self.used || *self.word_of(slot) & bit != 0 {
                return false;
            }
            *self.word_of(slot) |= bit;
        }
        self.free = self.free.wrapping_add(1);
        self.behind = self.behind.wrapping_add((slot < self.cursor as usize) as u32);
        true
    }
}

#[test]
fn it_behaves_like_a_list_of_states() {
    #[derive(Clone, Copy, PartialEq, Debug)]
    enum State {
        Fresh,
        Taken,
        Free,
    }
    let mut random = fastrand::Rng::with_seed(9);
    for _ in 0..200 {
        let mut model = vec![State::Fresh; random.usize(1..300)];
        let mut bitmap = vec![0; model.len().div_ceil(64)];
        // SAFETY: the bitmap outlives it.
        let mut slots = unsafe { FreeSlots::new(bitmap.as_mut_ptr(), model.len()) };
        let mut last_reused = usize::MAX;
        for _ in 0..500 {
            let (most, slot) = (random.usize(1..=64), random.usize(..model.len()));
            let (Group { first, bits }, wanted) = match random.u8(..20) {
                0 => (slots.take_fresh(most), State::Fresh),
                1 => (slots.take_used(most).0, State::Free),
                _ => {
                    assert_eq!(slots.give_back(slot), model[slot] == State::Taken);
                    model[slot] =
                        if model[slot] == State::Fresh { State::Fresh } else { State::Free };
                    continue;
                }
            };
            let taken =
                Vec::from_iter((0..64).filter(|at| bits >> at & 1 != 0).map(|at| first + at));
            let start = if wanted == State::Free { last_reused.wrapping_add(1) } else { 0 };
            let next = (start..model.len()).chain(0..start).find(|&at| model[at] == wanted);
            assert!(taken.first() == next.as_ref() && taken.len() <= most);
            for slot in taken {
                assert_eq!(std::mem::replace(&mut model[slot], State::Taken), wanted);
                last_reused = if wanted == State::Free { slot } else { last_reused };
            }
            let count = |state| model.iter().filter(|&&it| it == state).count();
            assert_eq!((slots.free, slots.fresh()), (count(State::Free), count(State::Fresh)));
        }
    }
}
