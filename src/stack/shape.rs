//! Recognises a whole stack without unwinding it.
//!
//! An unwind is a series of reads from the stack, and where each one reads follows from what the
//! earlier ones found. So a stack on which all the reads of an earlier unwind find the same again *is*
//! that stack. Where those reads go is the stack's *shape*, which all the stacks of a recursion may
//! share. Its *fingerprint* is a hash of what they find.
//!
//! So a capture guesses the shape, takes the fingerprint and looks that up. No read waits for another.
//! A wrong guess gives a fingerprint that no stack has.

use super::memo::{MIXER, Memo};
use crate::base::{LazyWords, List};
use crate::sys::{self, Word};

const WORD: usize = size_of::<usize>();
/// A probe has its place, in words above the stack pointer, in its low bits.
const PLACE_MASK: usize = 0xFFFF;
/// Past this, a stack with a new shape is unwound each time.
const MAX_BYTES: usize = 64 << 20;
const GUESS_BITS: u32 = 16;

static SHAPES: Shapes =
    Shapes { by_hash: Memo::new(), guesses: LazyWords::new(), bytes: Word::new(0) };

struct Shapes {
    by_hash: Memo<{ 1 << 16 }>,
    guesses: LazyWords<{ 1 << GUESS_BITS }>,
    bytes: Word,
}

/// The weight of the word at `offset` in a fingerprint. Its high bits look random, so two stacks have
/// one fingerprint with a chance of about one in 2^48.
#[inline(always)]
pub fn probe(offset: usize) -> usize {
    let mixed = (offset | 1).wrapping_mul(MIXER);
    let mixed = (mixed ^ mixed >> (usize::BITS / 2)).wrapping_mul(MIXER);
    (mixed ^ mixed >> (usize::BITS / 2 - 3)) & !PLACE_MASK | offset >> 3 & PLACE_MASK
}

/// What an unwind adds up of its reads.
#[derive(Clone, Copy)]
pub struct Outline {
    /// The greatest offset of a read, and all their low bits.
    pub reach: usize,
    /// The sum of the probes that read a frame pointer. Such a word counts from the stack pointer, so
    /// that all threads share their stacks.
    pub relative: usize,
    /// The sum of all the probes.
    pub hash: usize,
}

/// Its probes follow it in memory. It is never freed.
#[repr(C)]
struct Shape {
    reach: usize,
    relative: usize,
    /// The address after its last probe.
    end: usize,
}

/// A shape's address, or 0.
#[derive(Clone, Copy)]
pub struct ShapeRef(usize);

/// Where a shape is kept for the next time.
#[repr(transparent)]
pub struct Guess(Word);

impl Guess {
    #[inline(always)]
    pub fn get(&self) -> ShapeRef {
        ShapeRef(self.0.get())
    }

    pub fn set(&self, shape: ShapeRef) {
        self.0.set(shape.0);
    }
}

impl Outline {
    /// How many words a shape has before its probes.
    pub const HEADER: usize = size_of::<Shape>() / WORD;

    pub fn known_shape(&self) -> ShapeRef {
        ShapeRef(SHAPES.by_hash.get(self.hash))
    }

    pub fn can_have_shape(&self) -> bool {
        self.reach % WORD == 0 && self.reach / WORD <= PLACE_MASK && SHAPES.bytes.get() < MAX_BYTES
    }

    /// # Safety
    /// `words` is room for the header, its probes, and zeros up to a multiple of four probes.
    pub unsafe fn add_shape(&self, words: &[usize]) -> ShapeRef {
        let Ok(copy) = List::copy_of(words).map(List::leak) else { return ShapeRef::NONE };
        let address = copy.as_mut_ptr().expose_provenance();
        (copy[0], copy[1], copy[2]) = (self.reach, self.relative, address + size_of_val(words));
        SHAPES.bytes.add(size_of_val(words));
        SHAPES.by_hash.put(self.hash, address);
        ShapeRef(address)
    }
}

impl ShapeRef {
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn id(self) -> usize {
        self.0
    }

    /// Adds up the words of a stack that its probes read.
    ///
    /// # Safety
    /// The stack can be read up to the word at `last_offset`.
    #[inline(always)]
    pub unsafe fn weigh(self, stack_pointer: usize, last_offset: usize) -> Option<usize> {
        let shape = self.0;
        // SAFETY: no probe of a shape reads beyond its reach.
        unsafe {
            if shape == 0 || (*(shape as *const Shape)).reach > last_offset {
                return None;
            }
            let Shape { relative, end, .. } = *(shape as *const Shape);
            let sum = sys::weigh_stack(shape.wrapping_add(size_of::<Shape>())..end, stack_pointer);
            Some(sum.wrapping_sub(relative.wrapping_mul(stack_pointer)))
        }
    }
}

/// Where the shape is kept that came last after `last_shape`, at this depth. Programs repeat themselves.
#[inline(always)]
pub fn guess(last_shape: usize, depth: usize) -> &'static Guess {
    static NONE: Guess = Guess(Word::new(0));
    let words @ 1.. = SHAPES.guesses.address() else { return &NONE };
    let at = (last_shape ^ depth << 20).wrapping_mul(MIXER) >> (usize::BITS - GUESS_BITS);
    // SAFETY: it is one of the words, which stay mapped.
    unsafe { &*(words.wrapping_add(at.wrapping_mul(WORD)) as *const Guess) }
}
