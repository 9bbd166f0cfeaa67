//! Reads `.eh_frame`. In a library that may be unloaded, the C runtime's unwinder finds it for us.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EhFrameOffset, NativeEndian, Register,
    RegisterRule,
};
use gimli::{UnwindContext, UnwindContextStorage, UnwindSection, UnwindTableRow};

use super::modules;
use crate::sys::Rule;
use crate::sys::{self, Context, Frame};

pub const HAS_RULES: bool = true;

/// DWARF's numbers for registers.
#[cfg(target_arch = "x86_64")]
mod dwarf {
    pub const VENDOR: gimli::Vendor = gimli::Vendor::Default;
    pub const STACK_POINTER: u16 = 7;
    pub const FRAME_POINTER: u16 = 6;
    pub const RETURN_ADDRESS: u16 = 16;
    pub const CALLEE_SAVED: [u16; 6] = [3, 6, 12, 13, 14, 15];
}

#[cfg(target_arch = "aarch64")]
mod dwarf {
    pub const VENDOR: gimli::Vendor = gimli::Vendor::AArch64;
    pub const STACK_POINTER: u16 = 31;
    pub const FRAME_POINTER: u16 = 29;
    pub const RETURN_ADDRESS: u16 = 30;
    /// Those from 72 are the vector registers `d8` to `d15`.
    pub const CALLEE_SAVED: [u16; 19] =
        [19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 72, 73, 74, 75, 76, 77, 78, 79];
}

type Bytes = gimli::EndianSlice<'static, NativeEndian>;
type Trace = unsafe extern "C" fn(*mut c_void, *mut c_void) -> i32;

unsafe extern "C" {
    fn _Unwind_Find_FDE(address: usize, bases: *mut [usize; 3]) -> *const u8;
    fn _Unwind_Backtrace(each: Trace, argument: *mut c_void) -> i32;
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
    fn _Unwind_GetGR(frame: *mut c_void, register: i32) -> usize;
    fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
}

/// Whether the C runtime's unwinder can be called. A fork may have left behind the thread that held
/// the loader's lock.
pub fn may_unwind() -> bool {
    !(sys::unix::HAS_LOST_THREADS.load(Relaxed) && modules::unwinder_takes_loaders_lock())
}

/// The FDE for the code at `address`. If that has none, it may be a neighbour's.
fn find_fde(address: usize) -> Option<*const u8> {
    let in_own_search = |index: &[u8]| {
        let bases = BaseAddresses::default().set_eh_frame_hdr(index.as_ptr().addr() as u64);
        let index = EhFrameHdr::new(index, NativeEndian).parse(&bases, 8).ok()?;
        let fde = index.table()?.lookup(address as u64, &bases).ok()?.direct().ok()?;
        Some(std::ptr::with_exposed_provenance(fde as usize))
    };
    // SAFETY: it takes any address, and fills the bases.
    let ask_unwinder = || may_unwind().then(|| unsafe { _Unwind_Find_FDE(address, &mut [0; 3]) });
    modules::unwind_index(address).and_then(in_own_search).or_else(ask_unwinder)
}

/// The unwind data of one function: from its CIE, the part that many share, to the end of its FDE.
struct Entry {
    bytes: &'static [u8],
    fde_offset: usize,
}

impl Entry {
    /// The function must be on the stack, which keeps its library loaded.
    fn of(return_address: usize) -> Option<Self> {
        // SAFETY: an FDE starts with its length, and then the distance from there back to its CIE.
        // Both lie in one section, which is never written.
        unsafe {
            let fde = find_fde(return_address - 1).filter(|fde| !fde.is_null())?;
            let [length, back] = fde.cast::<[u32; 2]>().read_unaligned();
            let fde_offset = (back as usize).checked_sub(4).filter(|_| length != u32::MAX)?;
            let bytes =
                std::slice::from_raw_parts(fde.sub(fde_offset), fde_offset + 4 + length as usize);
            Some(Self { bytes, fde_offset })
        }
    }

    fn parse(
        &self,
    ) -> Option<(EhFrame<Bytes>, BaseAddresses, gimli::FrameDescriptionEntry<Bytes>)> {
        let mut section = EhFrame::new(self.bytes, NativeEndian);
        section.set_vendor(dwarf::VENDOR);
        let bases = BaseAddresses::default().set_eh_frame(self.bytes.as_ptr().addr() as u64);
        let offset = EhFrameOffset(self.fde_offset);
        let fde = section.fde_from_offset(&bases, offset, EhFrame::cie_from_offset).ok()?;
        Some((section, bases, fde))
    }
}

/// A hash of the unwind data for `return_address`, which tells one library from the next.
pub fn code_version(return_address: usize) -> u64 {
    let Some(Entry { bytes, fde_offset }) = Entry::of(return_address) else { return 0 };
    let cie_length = bytes.first_chunk().map_or(0, |length| u32::from_ne_bytes(*length) as usize);
    let parts = bytes.iter().take(cie_length + 4).chain(&bytes[fde_offset..]);
    parts.fold(fde_offset as u64, |hash, &byte| {
        (hash.rotate_left(23) ^ u64::from(byte)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    })
}

struct OnStack;

impl UnwindContextStorage<usize> for OnStack {
    type Rules = [(Register, RegisterRule<usize>); 24];
    type Stack = [UnwindTableRow<usize, Self>; 3];
}

#[cold]
#[inline(never)]
pub fn read_rule(return_address: usize) -> Rule {
    match Entry::of(return_address) {
        Some(entry) => simple_rule(&entry, return_address).unwrap_or(Rule::Unusual),
        // The platform's unwinder stops there too, unless it is the kernel's signal trampoline.
        None if super::is_permanent_code(return_address) => Rule::Outermost,
        None => Rule::Unusual,
    }
}

/// Whether no unwinder can get past this frame. Only permanent code is looked at, since the function
/// is no longer on the stack.
pub fn lacks_unwind_table(return_address: usize) -> bool {
    let covers = |entry: Entry| Some(entry.parse()?.2.contains(return_address as u64 - 1));
    super::is_permanent_code(return_address)
        && Entry::of(return_address).and_then(covers) != Some(true)
}

/// Whether this is where a signal's handler returns to. Unwind data cannot tell, since coroutines
/// mark their first frames in the same way.
pub fn is_signal_return(return_address: usize) -> bool {
    /// The start of the code that calls `rt_sigreturn`, in any C library.
    const CODE: usize =
        if cfg!(target_arch = "x86_64") { 0x0F00_0000_0FC0_C748 } else { 0xD400_0001_D280_1168 };
    let is_readable = [0, 7].into_iter().all(|at| sys::is_readable((return_address + at) & !7));
    // SAFETY: both ends of the word have been tried, and the function is running, so it stays mapped.
    !is_readable || unsafe { sys::load_word(return_address) } == CODE
}

fn simple_rule(entry: &Entry, return_address: usize) -> Option<Rule> {
    let (section, bases, fde) = entry.parse()?;
    if !fde.contains(return_address as u64 - 1) {
        return Some(Rule::Outermost);
    } else if fde.is_signal_trampoline() {
        return None;
    }
    let mut context = UnwindContext::<usize, OnStack>::new_in();
    let row = fde
        .unwind_info_for_address(&section, &bases, &mut context, return_address as u64 - 1)
        .ok()?;
    let below = |offset: i64| u16::try_from(-offset).ok().filter(|&below| below != 0);
    // Newer versions of gimli give an `Option` here.
    let rule_of = |register| {
        Option::from(row.register(Register(register))).unwrap_or(RegisterRule::<usize>::Undefined)
    };
    let return_address_below = match rule_of(dwarf::RETURN_ADDRESS) {
        RegisterRule::Offset(offset) => below(offset)?,
        RegisterRule::Undefined => return Some(Rule::Outermost),
        _ => return None,
    };
    let frame_pointer_below = match rule_of(dwarf::FRAME_POINTER) {
        RegisterRule::Offset(offset) => below(offset)?,
        RegisterRule::Undefined | RegisterRule::SameValue => 0,
        _ => return None,
    };
    let CfaRule::RegisterAndOffset { register, offset } = *row.cfa() else { return None };
    let from_frame_pointer = match register.0 {
        dwarf::FRAME_POINTER => true,
        dwarf::STACK_POINTER => false,
        _ => return None,
    };
    Some(Rule::Step {
        from_frame_pointer,
        base_offset: offset.try_into().ok()?,
        return_address_below,
        frame_pointer_below,
    })
}

/// Passes on each frame's context, and the start of its function, while `visit` returns true.
pub fn visit_frames(mut visit: &mut dyn FnMut(Context, usize) -> bool) {
    unsafe extern "C" fn each(frame: *mut c_void, visit: *mut c_void) -> i32 {
        const END_OF_STACK: i32 = 5;
        // SAFETY: the unwinder passes a live frame, whose callee-saved registers it knows, and the
        // argument from below. Here a frame's "CFA" is its own stack pointer.
        unsafe {
            let registers =
                dwarf::CALLEE_SAVED.map(|register| _Unwind_GetGR(frame, register.into()));
            let position = Frame {
                address: sys::code_address(_Unwind_GetIP(frame)),
                stack_pointer: _Unwind_GetCFA(frame),
                frame_pointer: _Unwind_GetGR(frame, dwarf::FRAME_POINTER.into()),
                link: 0,
            };
            let context = Context::new(position, 0, registers);
            let visit = &mut *visit.cast::<&mut dyn FnMut(Context, usize) -> bool>();
            if visit(context, _Unwind_GetRegionStart(frame)) { 0 } else { END_OF_STACK }
        }
    }
    if may_unwind() {
        // SAFETY: `visit` outlives the call.
        unsafe { _Unwind_Backtrace(each, (&raw mut visit).cast()) };
    }
}
