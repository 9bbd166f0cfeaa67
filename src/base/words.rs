//! Arrays of atomic words that are never freed, so that readers need no lock.

use std::sync::atomic::AtomicU64;

use super::mappings::{self, Purpose};
use crate::sys::Word;

/// `N` words, all zero at first, which are mapped on first use.
pub struct LazyWords<const N: usize>(Word);

impl<const N: usize> LazyWords<N> {
    pub const fn new() -> Self {
        Self(Word::new(0))
    }

    /// Where the words are, or 0 if there is no memory for them.
    #[inline(always)]
    pub fn address(&self) -> usize {
        match self.0.get() {
            0 => self.map(),
            address => address,
        }
    }

    /// The same, for a caller who has seen that it is not 0.
    #[inline(always)]
    pub fn known_address(&self) -> usize {
        self.0.get()
    }

    #[inline(always)]
    pub fn get(&self) -> Option<&'static [AtomicU64; N]> {
        match self.address() {
            0 => None,
            // SAFETY: the mapping holds `N` words, for which zero is valid, and stays for ever.
            address => Some(unsafe { &*(address as *const [AtomicU64; N]) }),
        }
    }

    #[cold]
    fn map(&self) -> usize {
        if let Some(fresh) = mappings::map(size_of::<[AtomicU64; N]>(), Purpose::Data) {
            if !self.0.exchange(0, fresh.as_ptr().expose_provenance()) {
                // SAFETY: the loser's mapping was never published.
                unsafe { mappings::unmap(fresh) };
            }
        }
        self.0.get()
    }
}

const PAGE_WORDS: usize = 1 << 14;

/// Up to 16 million words, mapped piece by piece.
pub struct Words([LazyWords<PAGE_WORDS>; 1024]);

impl Words {
    pub const fn new() -> Self {
        Self([const { LazyWords::new() }; 1024])
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&'static AtomicU64> {
        Some(&self.0.get(index / PAGE_WORDS)?.get()?[index % PAGE_WORDS])
    }
}
