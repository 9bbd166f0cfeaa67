//! Arrays of atomic words that are never freed, so that readers need no lock.

use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::mappings::{self, Purpose};

/// `N` words, all zero at first, which are mapped on first use.
pub struct LazyWords<const N: usize>(AtomicPtr<[AtomicU64; N]>);

impl<const N: usize> LazyWords<N> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    #[inline(always)]
    pub fn get(&self) -> Option<&'static [AtomicU64; N]> {
        let mut words = self.0.load(Acquire);
        if words.is_null() {
            words = self.map()?;
        }
        // SAFETY: a published mapping holds `N` words, for which zero is valid, and stays for ever.
        Some(unsafe { &*words })
    }

    #[cold]
    fn map(&self) -> Option<*mut [AtomicU64; N]> {
        let fresh: NonNull<u8> = mappings::map(size_of::<[AtomicU64; N]>(), Purpose::Data)?;
        match self.0.compare_exchange(null_mut(), fresh.cast().as_ptr(), AcqRel, Acquire) {
            Ok(_) => Some(fresh.cast().as_ptr()),
            Err(winner) => {
                // SAFETY: the loser's mapping was never published.
                unsafe { mappings::unmap(fresh) };
                Some(winner)
            }
        }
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
