//! Walks glibc's heaps, whose free chunks are full of stale pointers.
//!
//! A chunk is a word that its predecessor may use, a size word, and data. The size's lowest bit
//! says whether the predecessor is in use. A heap counts only if its chunks lead exactly to its
//! end; any other memory, another `malloc`'s too, is scanned whole.

use std::ops::Range;

use crate::base::List;

pub const HEADER: usize = 16;
pub const TCACHE_BINS: usize = 64;
pub const TCACHE_CHUNK: usize = HEADER + TCACHE_BINS * (2 + 8);
const PREVIOUS_IN_USE: usize = 1;
/// The heaps of threads' arenas are aligned to their greatest size.
const THREAD_HEAP_ALIGN: usize = 64 << 20;
/// The sizes that glibc's `heap_info` has had.
const HEAP_INFO_SIZES: [usize; 2] = [48, 32];
/// The sizes that its `malloc_state` has had, rounded up to a chunk's alignment. Any other offset
/// could take a field of the arena for the size of a chunk.
const ARENA_SIZES: [usize; 3] = [2208, 2192, 2112];

pub type Word<'a> = &'a mut dyn FnMut(usize) -> Option<usize>;

pub struct CHeap {
    extent: Range<usize>,
    next_chunk: usize,
    pub arena: Arena,
    /// The chunks that have the size of a thread's cache.
    pub possible_tcaches: List<usize>,
}

#[derive(Clone, Copy)]
pub enum Arena {
    /// It lies among glibc's statics, and points at the heap's last chunk.
    Main {
        top: usize,
    },
    At(usize),
    /// An earlier heap holds it.
    Elsewhere,
}

impl CHeap {
    pub fn main(area: Range<usize>, word: Word<'_>) -> Option<Self> {
        Self::verify(area.clone(), area.start, word)
    }

    pub fn of_a_thread(area: Range<usize>, word: Word<'_>) -> Option<Self> {
        (area.start.next_multiple_of(THREAD_HEAP_ALIGN)..area.end)
            .step_by(THREAD_HEAP_ALIGN)
            .find_map(|start| {
                let (arena, size) = (word(start)?, word(start + 16)?);
                if size == 0 || size > THREAD_HEAP_ALIGN.min(area.end - start) {
                    return None;
                }
                let is_first = HEAP_INFO_SIZES.contains(&arena.wrapping_sub(start));
                let mut starting_at = |chunk| Self::verify(start..start + size, chunk, word);
                if is_first {
                    let heap =
                        ARENA_SIZES.into_iter().find_map(|size| starting_at(arena + size))?;
                    Some(Self { arena: Arena::At(arena), ..heap })
                } else {
                    let heap =
                        HEAP_INFO_SIZES.into_iter().find_map(|size| starting_at(start + size))?;
                    Some(Self { arena: Arena::Elsewhere, ..heap })
                }
            })
    }

    fn verify(extent: Range<usize>, first_chunk: usize, word: Word<'_>) -> Option<Self> {
        let (mut chunk, mut top, mut possible_tcaches) = (first_chunk, 0, List::new());
        // Nothing comes before the first chunk, and glibc marks that as in use.
        word(chunk + 8).filter(|size| size & PREVIOUS_IN_USE != 0)?;
        while chunk < extent.end {
            let size = word(chunk + 8)? & !7;
            if size == TCACHE_CHUNK {
                // The chunks of a cache that is left out count as in use, which can only hide a
                // leak.
                let _ = possible_tcaches.push(chunk);
            }
            // A full heap ends with a header of size 0.
            let size = if size == 0 && chunk + HEADER == extent.end { HEADER } else { size };
            top = chunk;
            chunk = chunk.checked_add(size).filter(|_| size >= HEADER && size % HEADER == 0)?;
        }
        let arena = Arena::Main { top };
        (chunk == extent.end).then_some(Self {
            extent,
            next_chunk: first_chunk,
            arena,
            possible_tcaches,
        })
    }

    pub fn extent(&self) -> Range<usize> {
        self.extent.clone()
    }

    /// The data of the next chunk that is in use. The last chunk never is.
    pub fn next_used_chunk(&mut self, word: Word<'_>) -> Option<Range<usize>> {
        loop {
            let chunk = self.next_chunk;
            let next = chunk.checked_add(word(chunk + 8)? & !7)?;
            self.next_chunk = Some(next).filter(|&next| chunk < next && next < self.extent.end)?;
            if word(next + 8)? & PREVIOUS_IN_USE != 0 {
                return Some(chunk + HEADER..next + 8);
            }
        }
    }
}
