//! A cache from one word to another, which any thread reads and writes with no lock.

use crate::base::LazyWords;
use crate::sys::Word;

/// An odd number whose bits look random.
pub const MIXER: usize = 0x9E37_79B9_7F4A_7C15_u64 as usize;

/// It has `WORDS / 2` entries, which is a power of two. Each is a value, and its key XOR a hash of the
/// value. So an entry that two threads have written at once matches no key.
pub struct Memo<const WORDS: usize>(LazyWords<WORDS>);

/// The two entries in which a key can be, the newer one first.
#[repr(C)]
struct Set {
    value: Word,
    sealed: Word,
    older_value: Word,
    older_sealed: Word,
}

#[inline(always)]
fn seal(value: usize) -> usize {
    value.wrapping_mul(MIXER).swap_bytes()
}

impl<const WORDS: usize> Memo<WORDS> {
    const SHIFT: u32 = usize::BITS - (WORDS / 4).ilog2();

    pub const fn new() -> Self {
        Self(LazyWords::new())
    }

    #[inline(always)]
    fn set_of(&self, key: usize) -> Option<&Set> {
        let words @ 1.. = self.0.address() else { return None };
        let at = (key.wrapping_mul(MIXER) >> Self::SHIFT).wrapping_mul(size_of::<Set>());
        // SAFETY: the set lies among the words, which stay mapped.
        Some(unsafe { &*(words.wrapping_add(at) as *const Set) })
    }

    /// Gives 0 for a key that it does not have.
    #[inline(always)]
    pub fn get(&self, key: usize) -> usize {
        let Some(set) = self.set_of(key) else { return 0 };
        let value = set.value.get();
        if set.sealed.get() == key ^ seal(value) {
            return value;
        }
        let value = set.older_value.get();
        if set.older_sealed.get() == key ^ seal(value) { value } else { 0 }
    }

    pub fn put(&self, key: usize, value: usize) {
        let Some(set) = self.set_of(key) else { return };
        set.older_value.set(set.value.get());
        set.older_sealed.set(set.sealed.get());
        set.value.set(value);
        set.sealed.set(key ^ seal(value));
    }
}

#[test]
fn racing_writers_never_give_a_key_anothers_value() {
    static MEMO: Memo<16> = Memo::new();
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let hits = (0..100_000).map(|_| random.usize(1..20)).filter(|&key| match MEMO.get(key) {
            0 => (MEMO.put(key, 3 * key), false).1,
            value => (assert_eq!(value, 3 * key), true).1,
        });
        assert!(hits.count() > 10_000);
    };
    std::thread::scope(|scope| (0..3).for_each(|seed| drop(scope.spawn(move || work(seed)))));
}
