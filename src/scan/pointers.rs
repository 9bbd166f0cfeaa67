//! The pointers from block to block.

use super::marker::{Marker, Memory};
use crate::base::{List, OutOfMemory};

/// The place of a block that is not listed.
pub const LEFT_OUT: u32 = u32::MAX;
/// A block may point at another both weakly and strongly, and a future has many pointers into itself. So the
/// first pointer is not enough. But an array may hold millions of copies of one.
const MAX_ALIKE: u8 = 64;

#[derive(Default)]
pub struct Pointers {
    /// The places of each one's source and target, in order of source.
    pub edges: List<(u32, u32)>,
    /// Which word of its source each one is.
    words: List<u32>,
}

impl Pointers {
    /// `places` has a place below `count`, or [`LEFT_OUT`], for each block in the marker's index.
    pub(super) fn between(
        marker: &mut Marker<impl Memory>,
        places: &[u32],
        count: usize,
    ) -> Result<Self, OutOfMemory> {
        let (mut all, mut outcome) = (Self::default(), Ok(()));
        // How often the current source points at each block.
        let mut times = List::filled(0_u8, count)?;
        for (at, &from) in places.iter().enumerate().filter(|&(_, &place)| place != LEFT_OUT) {
            let first = all.edges.len();
            marker.visit_targets(at, |offset, target| {
                let to = places[target];
                if to != LEFT_OUT && times[to as usize] < MAX_ALIKE {
                    times[to as usize] += 1;
                    let word = u32::try_from(offset / size_of::<usize>()).unwrap_or(u32::MAX);
                    outcome = outcome.and(all.edges.push((from, to))).and(all.words.push(word));
                }
            });
            all.edges[first..].iter().for_each(|&(_, to)| times[to as usize] = 0);
        }
        u32::try_from(all.edges.len()).map_err(|_| OutOfMemory)?;
        outcome.map(|()| all)
    }

    /// Where an edge lies in its source. A block that is not aligned to a word has no typed pointer.
    pub fn offset(&self, edge: usize) -> usize {
        self.words[edge] as usize * size_of::<usize>()
    }
}
