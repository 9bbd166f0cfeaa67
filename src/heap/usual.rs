//! The short way through `alloc` and `dealloc`, under the default options. It is shortest for a small
//! block outside any check. It does what the general way does, and hands anything else over to that.
//!
//! A debug build copies each struct at each step, and checks each of std's pointer functions. So this
//! is written out over plain numbers.

use std::alloc::Layout;
use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::ptr::null_mut;

use super::block::{self, Block, INTACT_TAIL, REDZONE, TAIL_PADDING};
use super::free::EARLY_FREES;
use super::{ALWAYS_MOVED, Call, Heap, Policy, fresh_block, policy, recent, watch};
use crate::stack::{self, StackId};
use crate::table::{Flags, Record, TABLE};
use crate::thread::{Local, Mode};
use crate::{config, sys};

/// No more than the front padding, so that the padding keeps the alignment.
const MAX_ALIGN: usize = block::FRONT;

unsafe extern "C" {
    fn memset(start: *mut c_void, byte: c_int, length: usize) -> *mut c_void;
}

#[repr(C, packed)]
struct Tail(u64);

impl Heap<'_> {
    #[inline(never)]
    pub fn allocate(self, local: &Local, layout: Layout) -> *mut u8 {
        if !matches!(local.mode.get(), Mode::User) || !Policy::is_usual() {
            return self.allocate_any(local, layout, false);
        }
        let (size, align, mut flags) = (layout.size(), layout.align(), Flags::NONE);
        let start = if size <= ALWAYS_MOVED && align <= MAX_ALIGN && !fresh_block::is_wanted(local)
        {
            let front = block::usual_front();
            // SAFETY: the size is small and not 0, and the writes lie in the chunk.
            unsafe {
                local.enter_inner();
                let padded = Layout::from_size_align_unchecked(front + size + TAIL_PADDING, align);
                let base = self.0.alloc(padded);
                local.leave_inner();
                if base as usize == 0 {
                    return base;
                }
                // A scan may stop the thread here, and `base` owns nothing. `black_box` makes it
                // hold `start`.
                let start = black_box(base.wrapping_add(front));
                if front != 0 {
                    memset(base as *mut c_void, REDZONE as c_int, block::FRONT);
                }
                memset(start as *mut c_void, 0, size);
                (*(start.wrapping_add(size) as *mut Tail)).0 = INTACT_TAIL;
                fresh_block::avoid_if_low(local, sys::untagged(start as usize));
                start
            }
        } else {
            let Some(block) = self.obtain_cleared(local, layout) else { return null_mut() };
            flags = block.flags;
            block.start
        };

        // Every size comes to this one capture, so that one call in the program has one stack.
        local.mode.set(Mode::Busy);
        // A new id range may have a check, as a thread's first has.
        let (id, number) = local.next_id();
        let stack = match policy::takes_every_stack()
            || local.sampler.wants_stack(config::options(), size, number)
        {
            true => stack::capture(&local.stack, Policy::USUAL.context_size),
            false => StackId::NONE,
        };
        let address = sys::untagged(start as usize);
        let state = Flags::CHECKED.when(local.is_checked())
            | Flags::IGNORED.when(local.heap.is_ignoring.get());
        let record = Record::pack(address, size, align, flags | state, stack, id);
        // SAFETY: its record is removed before it is freed.
        let is_recorded =
            number != 0 && Record::can_hold(address, size) && unsafe { TABLE.insert(record) };
        if is_recorded {
            local.bytes.add(size);
        }
        local.mode.set(Mode::User);
        if !is_recorded {
            // SAFETY: the block is new.
            return unsafe { self.leave_untracked(start, layout, flags) };
        } else if watch::is_set_break(number) {
            watch::break_if_chosen(&record, number, config::options());
        }
        start
    }

    #[inline(never)]
    fn obtain_cleared(self, local: &Local, layout: Layout) -> Option<Block> {
        let call = Call::new(local, &Policy::USUAL, layout.size());
        let block = self.obtain(call, layout, Flags::NONE, false)?;
        // SAFETY: the block is new.
        unsafe { block.prepare(0, false) };
        Some(block)
    }

    /// # Safety
    /// As for [`std::alloc::GlobalAlloc::dealloc`], though most breaches are reported and survived.
    #[inline(never)]
    pub unsafe fn free(self, local: &Local, start: *mut u8, layout: Layout) {
        let mode = local.mode.get();
        if matches!(mode, Mode::Busy) {
            // SAFETY: the caller's contract is passed on.
            return unsafe { self.free_without_locks(start, layout) };
        }
        // The record goes first: once the block is free, another thread can be given its address.
        local.mode.set(Mode::Busy);
        let removed = TABLE.remove(sys::untagged(start as usize));
        let Some(record) = &removed else {
            local.mode.set(mode);
            // SAFETY: the caller's contract is passed on.
            return unsafe { self.free_unknown(start, layout) };
        };
        let (size, align, frees) = (layout.size(), layout.align(), local.heap.frees.get());
        let is_usual = record.is_plain(size, align)
            && size <= ALWAYS_MOVED
            && align <= MAX_ALIGN
            && frees >= EARLY_FREES
            && Policy::is_usual()
            // SAFETY: the record shows that the block is ours, and has this size.
            && unsafe { (*(start.wrapping_add(size) as *const Tail)).0 } == INTACT_TAIL;
        if !is_usual {
            super::count_removal(local, record);
            local.mode.set(mode);
            // SAFETY: that was its record.
            return unsafe { self.free_any(local, start, layout, *record) };
        }
        local.bytes.subtract(size);
        local.mode.set(mode);
        recent::remember(local, record);
        local.heap.frees.set(frees + 1);
        let front = block::usual_front();
        // SAFETY: this undoes the allocation. The optimiser drops writes that come just before a free,
        // unless the block seems used.
        unsafe {
            black_box(memset(start as *mut c_void, 0, size));
            local.enter_inner();
            self.0.dealloc(
                start.wrapping_sub(front),
                Layout::from_size_align_unchecked(front + size + TAIL_PADDING, align),
            );
            local.leave_inner();
        }
    }
}
