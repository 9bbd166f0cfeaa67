//! The options that the allocation path reads. Each is one load, in a debug build too.

use crate::config::Options;
use crate::sys::{self, Word};
use crate::table::Flags;

pub static POLICY: Policy = Policy {
    switches: Word::new(0),
    slot_flags: Word::new(0),
    chunk_flags: Word::new(0),
    context_size: Word::new(0),
};

pub struct Policy {
    switches: Word,
    slot_flags: Word,
    chunk_flags: Word,
    context_size: Word,
}

pub const LACKS_SPANS: usize = 1;
pub const WRAPS: usize = 1 << 1;
pub const GUARDS: usize = 1 << 2;
pub const DEBUG_HEAP: usize = 1 << 3;
pub const FILLS: usize = 1 << 4;
/// `break_alloc` or `fail_alloc` lists some number.
pub const HAS_LISTS: usize = 1 << 5;
pub const SKIPS_STACKS: usize = 1 << 6;
pub const WILL_SCAN: usize = 1 << 7;
/// The inner allocator's heap lies below 4 GiB, where addresses look like everyday numbers.
pub const HAS_LOW_CHUNKS: usize = 1 << 8;

impl Policy {
    #[inline(always)]
    pub fn any(&self, switches: usize) -> bool {
        self.switches.get() & switches != 0
    }

    pub fn turn_on(&self, switch: usize) {
        self.switches.set(self.switches.get() | switch);
    }

    /// The padding of a block in our own memory.
    #[inline(always)]
    pub fn slot_flags(&self) -> Flags {
        Flags::from_bits(self.slot_flags.get())
    }

    /// The padding of a block in a chunk. C's has none in front, so that it can be passed on unknown.
    pub fn chunk_flags(&self, block: Flags) -> Flags {
        Flags::from_bits(self.chunk_flags.get()).when(!block.any(Flags::FROM_C))
    }

    #[inline(always)]
    pub fn context_size(&self) -> usize {
        self.context_size.get()
    }
}

pub fn configure(options: &Options, is_wrapping: bool, has_spans: bool) {
    let switches = [
        (LACKS_SPANS, !has_spans),
        (WRAPS, is_wrapping),
        (GUARDS, options.guard_pages != 0),
        (DEBUG_HEAP, options.debug_heap),
        (FILLS, options.fill == Some(true)),
        (HAS_LISTS, !options.break_alloc.is_empty() || !options.fail_alloc.is_empty()),
        (SKIPS_STACKS, !options.stacks || (options.samples() && options.record_all)),
        (WILL_SCAN, options.detect_leaks),
    ];
    switches.into_iter().filter(|it| it.1).for_each(|it| POLICY.turn_on(it.0));
    // An allocator's own bookkeeping may point at what it has handed out, and must not keep a leak alive.
    let pads_chunks = options.debug_heap || is_wrapping || sys::MALLOC_POINTS_AT_BLOCKS;
    POLICY.slot_flags.set(Flags::FRONT.when(options.debug_heap).bits());
    POLICY.chunk_flags.set(Flags::FRONT.when(pads_chunks).bits());
    POLICY.context_size.set(options.malloc_context_size);
}
