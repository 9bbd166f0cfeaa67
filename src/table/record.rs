//! What the table knows about one live block.

use std::alloc::Layout;
use std::ops::{BitOr, Range};

use crate::stack::StackId;
use crate::thread::AllocId;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Flags(u16);

impl Flags {
    pub const NONE: Self = Self(0);
    /// Allocated by the tracker itself: it has no number and is never reported.
    pub const INTERNAL: Self = Self(1 << 6);
    /// An intended leak, and so a root.
    pub const IGNORED: Self = Self(1 << 7);
    /// Allocated under a check, and counted in its id range's live blocks.
    pub const CHECKED: Self = Self(1 << 8);
    /// A check has reported it.
    pub const REPORTED: Self = Self(1 << 9);
    /// It has a mapping of its own.
    pub const MAPPED: Self = Self(1 << 10);
    /// That mapping ends with an inaccessible page, against which the block lies.
    pub const GUARDED: Self = Self(1 << 11);
    /// It came from C's `malloc`.
    pub const FROM_C: Self = Self(1 << 12);
    /// It has 16 bytes of padding in front.
    pub const FRONT: Self = Self(1 << 13);
    /// It has 32, which hold the address of a wrapped allocator's chunk.
    pub const TOKEN: Self = Self(1 << 14);
    /// A span keeps the record of a freed block until the slot is used again.
    pub(super) const FREED: Self = Self(1 << 15);

    /// How many bytes lie before a block with this alignment.
    #[inline(always)]
    pub fn front(self, align: usize) -> usize {
        match self.0 as usize >> 9 & 0x30 {
            0 => 0,
            bytes => {
                if bytes < align {
                    align
                } else {
                    bytes
                }
            }
        }
    }

    #[inline(always)]
    pub const fn bits(self) -> usize {
        self.0 as usize
    }

    #[inline(always)]
    pub const fn from_bits(bits: usize) -> Self {
        Self(bits as u16 & !(ALIGN_MASK as u16))
    }

    #[inline(always)]
    pub fn any(self, of: Self) -> bool {
        self.0 & of.0 != 0
    }

    #[inline(always)]
    pub fn when(self, condition: bool) -> Self {
        Self(self.0 * condition as u16)
    }

    #[inline(always)]
    pub fn without(self, these: Self) -> Self {
        Self(self.0 & !these.0)
    }

    #[inline(always)]
    pub fn only(self, these: Self) -> Self {
        Self(self.0 & these.0)
    }
}

impl BitOr for Flags {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Blocks that start in one region of this many bits share a shard.
pub const REGION_BITS: u32 = 16;
const ALIGN_MASK: u64 = (1 << 6) - 1;
const ADDRESS_SHIFT: u32 = 16;
const STACK_SHIFT: u32 = 16;
/// How many of a size's bits are in the summary. That is all of them, for a block in a span.
const LOW_SIZE_BITS: u32 = 24;

/// The address is stored shifted, so a stray copy of a record never keeps its block alive.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Record {
    address_and_high_size: u64,
    /// From the top: the size, the stack, the flags, and the logarithm of the alignment.
    pub(super) summary: u64,
    pub id: AllocId,
}

const _: () =
    assert!(size_of::<Record>() == 24 && STACK_SHIFT + StackId::BITS + LOW_SIZE_BITS == 64);

impl Record {
    /// The result is of use only if it [can hold](Self::can_hold) the block. `align` is a layout's.
    #[inline(always)]
    pub fn pack(
        address: usize,
        size: usize,
        align: usize,
        flags: Flags,
        stack: StackId,
        id: AllocId,
    ) -> Self {
        Self {
            address_and_high_size: (address as u64) << ADDRESS_SHIFT | size as u64 >> LOW_SIZE_BITS,
            summary: (size as u64) << const { 64 - LOW_SIZE_BITS }
                | (stack.bits() as u64) << STACK_SHIFT
                | flags.0 as u64
                | align.trailing_zeros() as u64,
            id,
        }
    }

    /// False for an address of more than 48 bits, or a size of a tebibyte or more.
    #[inline(always)]
    pub fn can_hold(address: usize, size: usize) -> bool {
        address as u64 >> const { 64 - ADDRESS_SHIFT }
            | size as u64 >> const { ADDRESS_SHIFT + LOW_SIZE_BITS }
            == 0
    }

    /// Where the block with this summary starts in its slot.
    #[inline(always)]
    pub(super) fn front_of(summary: u64) -> usize {
        Flags(summary as u16).front(1 << (summary & ALIGN_MASK))
    }

    #[inline(always)]
    pub(super) fn in_slot(address: usize, summary: u64, id: u64) -> Self {
        let id = AllocId { range: id as u32, offset: (id >> 32) as u32 };
        Self { address_and_high_size: (address as u64) << ADDRESS_SHIFT, summary, id }
    }

    #[inline(always)]
    pub(super) fn id_bits(&self) -> u64 {
        (self.id.offset as u64) << 32 | self.id.range as u64
    }

    /// Makes its address 0, which no block has.
    #[inline(always)]
    pub(super) fn erase(&mut self) {
        self.address_and_high_size = 0;
    }

    #[inline(always)]
    pub fn words(&self) -> [u64; 3] {
        [self.address_and_high_size, self.summary, self.id_bits()]
    }

    /// Fails for words that are no record's, such as zeros.
    pub fn from_words([address_and_high_size, summary, id]: [u64; 3]) -> Option<Self> {
        let record = Self { address_and_high_size, ..Self::in_slot(0, summary, id) };
        (record.address() != 0 && Layout::from_size_align(record.size(), record.align()).is_ok())
            .then_some(record)
    }

    #[inline(always)]
    pub fn address(&self) -> usize {
        (self.address_and_high_size >> ADDRESS_SHIFT) as usize
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        ((self.address_and_high_size as u16 as u64) << LOW_SIZE_BITS
            | self.summary >> const { 64 - LOW_SIZE_BITS }) as usize
    }

    #[inline(always)]
    pub fn align(&self) -> usize {
        1 << (self.summary & ALIGN_MASK)
    }

    pub fn layout(&self) -> Layout {
        Layout::from_size_align(self.size(), self.align()).unwrap_or(Layout::new::<()>())
    }

    #[inline(always)]
    pub fn range(&self) -> Range<usize> {
        self.address()..self.address() + self.size()
    }

    #[inline(always)]
    pub fn stack(&self) -> StackId {
        StackId::from_low_bits(self.summary >> STACK_SHIFT)
    }

    #[inline(always)]
    pub fn flags(&self) -> Flags {
        Flags((self.summary & !ALIGN_MASK) as u16)
    }

    pub fn add_flags(&mut self, flags: Flags) {
        self.summary |= u64::from(flags.0);
    }
}

/// A block of one byte with this address and id.
#[cfg(test)]
pub fn sample(address: usize, id: AllocId) -> Record {
    Record::pack(address, 1, 1, Flags::NONE, StackId::NONE, id)
}
