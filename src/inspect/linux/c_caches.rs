//! Finds the chunks that glibc keeps in its threads' caches and in its fastbins. They have been
//! freed, but are still marked as in use.
//!
//! Taking a live chunk for a freed one would be a false alarm. So a list counts only if each chunk
//! has the size of its bin, and each link is masked with its own address, as glibc has done since
//! 2.32.

use super::c_heap::{Arena, CHeap, HEADER, TCACHE_BINS, Word};
use crate::base::List;

/// An arena's fastbins start at this offset, and the pointer to its top chunk follows them.
const FASTBINS_OFFSET: usize = 16;
const FASTBINS: usize = 10;
/// Each link may cost a system call, so only a bin's newest chunks are followed.
const MAX_FOLLOWED: usize = 20_000;

/// Their data's addresses, in order. `heaps` are in order too.
pub fn cached_chunks(heaps: &[CHeap], word: Word<'_>) -> List<usize> {
    let is_in_a_heap = &|address| {
        let next = heaps.partition_point(|heap| heap.extent().end <= address);
        heaps.get(next).is_some_and(|heap| heap.extent().contains(&address))
    };
    let mut finder = Finder { chunks: List::new(), word, is_in_a_heap };
    for heap in heaps {
        heap.possible_tcaches.iter().for_each(|&chunk| _ = finder.add_tcache(chunk + HEADER));
        match heap.arena {
            Arena::At(arena) => finder.add_fastbins(arena + FASTBINS_OFFSET),
            Arena::Main { top } => {
                for at in near_the_main_arena() {
                    if (finder.word)(at) == Some(top) {
                        finder.add_fastbins(at - 8 * FASTBINS);
                    }
                }
            }
            Arena::Elsewhere => {}
        }
    }
    finder.chunks.sort_unstable();
    finder.chunks
}

/// glibc exports no name for its main arena, but keeps it close to the standard streams.
fn near_the_main_arena() -> impl Iterator<Item = usize> {
    const DISTANCE: usize = 8 << 10;
    unsafe extern "C" {
        static mut stdin: usize;
    }
    // SAFETY: it is a word of the C library's.
    let stream = unsafe { crate::sys::load_word((&raw const stdin).expose_provenance()) } & !7;
    (stream.saturating_sub(DISTANCE).max(DISTANCE)..stream.saturating_add(DISTANCE)).step_by(8)
}

struct Finder<'a> {
    chunks: List<usize>,
    word: Word<'a>,
    /// No link is followed anywhere else, since reading there could block or have an effect.
    is_in_a_heap: &'a dyn Fn(usize) -> bool,
}

impl Finder<'_> {
    fn add_tcache(&mut self, cache: usize) -> Option<()> {
        let mut bins = [(0, 0); TCACHE_BINS];
        for (bin, (length, first)) in bins.iter_mut().enumerate() {
            *length = (self.word)(cache + bin / 4 * 8)? >> (bin % 4 * 16) & 0xFFFF;
            *first = (self.word)(cache + 2 * TCACHE_BINS + 8 * bin)?;
            // Most chunks of this size are no cache, and fail here.
            (*length != 0 || *first == 0).then_some(())?;
        }
        for (bin, (length, first)) in bins.into_iter().enumerate() {
            self.add_list(bin, first, Some(length));
        }
        Some(())
    }

    fn add_fastbins(&mut self, bins: usize) {
        for bin in 0..FASTBINS {
            let first = (self.word)(bins + 8 * bin).unwrap_or(0);
            self.add_list(bin, first, None);
        }
    }

    /// A thread's cache knows its lists' lengths, and links to data. A fastbin links to headers.
    fn add_list(&mut self, bin: usize, first: usize, tcache_length: Option<usize>) {
        let (before, mut link) = (self.chunks.len(), first);
        let mut follow = || {
            while link != 0 && self.chunks.len() - before < MAX_FOLLOWED {
                let data = link.checked_add(if tcache_length.is_some() { 0 } else { HEADER })?;
                (data % HEADER == 0 && (self.is_in_a_heap)(data - 8)).then_some(())?;
                (self.word)(data - 8).filter(|size| size & !7 == (bin + 2) * HEADER)?;
                // `malloc` leaves the link in a chunk that it takes from a cache, but clears this key.
                (self.word)(data + 8).filter(|&key| key != 0 || tcache_length.is_none())?;
                self.chunks.push(data).ok()?;
                link = (self.word)(data)? ^ data >> 12;
            }
            Some(self.chunks.len() - before)
        };
        if follow().is_none_or(|found| tcache_length.is_some_and(|length| length != found)) {
            self.chunks.truncate(before);
        }
    }
}

#[test]
fn a_list_counts_only_if_all_of_it_is_as_glibc_writes_it() {
    const CACHE: usize = 0x7000_0000;
    let (first, second) = (0x7001_0010, 0x7002_0050);
    let sound = [
        (CACHE, 2 << 16),
        (CACHE + 128 + 8, first),
        (first - 8, 0x31),
        (first, second ^ first >> 12),
        (second - 8, 0x35),
        (second, second >> 12),
        (first + 8, 77),
        (second + 8, 77),
    ];
    let found = |memory: &[(usize, usize)], heap_end| {
        let word = &mut |at| Some(memory.iter().find(|word| word.0 == at).map_or(0, |word| word.1));
        let mut finder = Finder { chunks: List::new(), word, is_in_a_heap: &|at| at < heap_end };
        finder.add_tcache(CACHE);
        finder.chunks.to_vec()
    };
    assert_eq!(found(&sound, usize::MAX), [first, second]);
    assert_eq!(found(&sound, first + 32), []);
    for (at, wrong) in [(0, 3 << 16), (2, 0x41), (3, second), (4, 0x21), (5, 0), (7, 0)] {
        let mut memory = sound;
        memory[at].1 = wrong;
        assert_eq!(found(&memory, usize::MAX), [], "word {at}");
    }
}
