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
    /// It lies at an address that no earlier block has had.
    pub const FRESH: Self = Self(1 << 10);
    /// It has pages of its own, and ends against an inaccessible one.
    pub const PAGED: Self = Self(1 << 11);
    /// It came from C's `malloc`, and is a plain chunk of glibc's, with no redzone.
    pub const FROM_C: Self = Self(1 << 12);

    #[inline(always)]
    pub fn any(self, of: Self) -> bool {
        self.0 & of.0 != 0
    }

    #[inline(always)]
    pub fn when(self, condition: bool) -> Self {
        Self(self.0 * condition as u16)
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

const ALIGN_MASK: u64 = (1 << 6) - 1;
const ADDRESS_SHIFT: u32 = 16;
const SIZE_SHIFT: u32 = StackId::BITS;

/// The address is stored shifted, so a stray copy of a record never keeps its block alive.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Record {
    address_flags_align: u64,
    size_stack: u64,
    pub id: AllocId,
}

const _: () = assert!(size_of::<Record>() == 24);

impl Record {
    /// Fails for an address of more than 48 bits or a size of a tebibyte or more.
    #[inline(always)]
    pub fn new(
        address: usize,
        layout: Layout,
        flags: Flags,
        stack: StackId,
        id: AllocId,
    ) -> Option<Self> {
        let fits = Self::can_hold(address, layout.size());
        if fits {
            Some(Self::pack(address, layout.size(), layout.align(), flags, stack, id))
        } else {
            None
        }
    }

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
            address_flags_align: (address as u64) << ADDRESS_SHIFT
                | flags.0 as u64
                | align.trailing_zeros() as u64,
            size_stack: (size as u64) << SIZE_SHIFT | stack.bits() as u64,
            id,
        }
    }

    /// Whether it has no flag, and this layout.
    #[inline(always)]
    pub fn is_plain(&self, size: usize, align: usize) -> bool {
        self.address_flags_align as u16 == align.trailing_zeros() as u16
            && self.size_stack >> SIZE_SHIFT == size as u64
    }

    /// Makes its address 0, which no block has.
    #[inline(always)]
    pub(super) fn erase(&mut self) {
        self.address_flags_align = 0;
    }

    #[inline(always)]
    pub fn can_hold(address: usize, size: usize) -> bool {
        address as u64 >> (64 - ADDRESS_SHIFT) | size as u64 >> (64 - SIZE_SHIFT) == 0
    }

    #[inline(always)]
    pub fn words(&self) -> [u64; 3] {
        [
            self.address_flags_align,
            self.size_stack,
            (self.id.offset as u64) << 32 | self.id.range as u64,
        ]
    }

    /// Fails for words that are no record's, such as zeros.
    pub fn from_words([address_flags_align, size_stack, id]: [u64; 3]) -> Option<Self> {
        let record = Self {
            address_flags_align,
            size_stack,
            id: AllocId { range: id as u32, offset: (id >> 32) as u32 },
        };
        (record.address() != 0 && Layout::from_size_align(record.size(), record.align()).is_ok())
            .then_some(record)
    }

    #[inline(always)]
    pub fn has_layout(&self, layout: Layout) -> bool {
        self.size() == layout.size() && self.align() == layout.align()
    }

    #[inline(always)]
    pub fn address(&self) -> usize {
        (self.address_flags_align >> ADDRESS_SHIFT) as usize
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        (self.size_stack >> SIZE_SHIFT) as usize
    }

    #[inline(always)]
    pub fn align(&self) -> usize {
        1 << (self.address_flags_align & ALIGN_MASK)
    }

    #[inline(always)]
    pub fn layout(&self) -> Layout {
        Layout::from_size_align(self.size(), self.align()).unwrap_or(Layout::new::<()>())
    }

    pub fn range(&self) -> Range<usize> {
        self.address()..self.address() + self.size()
    }

    #[inline(always)]
    pub fn stack(&self) -> StackId {
        StackId::from_low_bits(self.size_stack)
    }

    #[inline(always)]
    pub fn flags(&self) -> Flags {
        Flags((self.address_flags_align & !ALIGN_MASK) as u16)
    }

    pub fn add_flags(&mut self, flags: Flags) {
        self.address_flags_align |= u64::from(flags.0);
    }
}
