//! Maps, lists and reads the process's memory.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::{NonNull, null, null_mut};

use windows_sys::Win32::System::Diagnostics::Debug::ReadProcessMemory;
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_PRIVATE, MEM_RELEASE, MEM_RESERVE, MEMORY_BASIC_INFORMATION,
    PAGE_EXECUTE_READWRITE, PAGE_EXECUTE_WRITECOPY, PAGE_GUARD, PAGE_NOACCESS, PAGE_NOCACHE,
    PAGE_READONLY, PAGE_READWRITE, PAGE_WRITECOMBINE, PAGE_WRITECOPY, VirtualAlloc, VirtualFree,
    VirtualQuery,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use crate::sys::Error;

/// It is fixed on x86-64.
pub fn page_size() -> usize {
    4096
}

pub fn map(length: usize) -> Option<NonNull<u8>> {
    // SAFETY: a new allocation replaces nothing.
    NonNull::new(
        unsafe { VirtualAlloc(null(), length, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE) }.cast(),
    )
}

pub unsafe fn unmap(start: NonNull<u8>, _: usize) {
    // SAFETY: the caller gives the mapping up.
    unsafe { VirtualFree(start.as_ptr().cast(), 0, MEM_RELEASE) };
}

pub fn prefer_huge_pages(_: NonNull<u8>, _: usize) {}

/// Pages that are alike in state and protection.
pub struct Region(pub MEMORY_BASIC_INFORMATION);

impl Region {
    pub fn at(address: usize) -> Option<Self> {
        let mut info = MEMORY_BASIC_INFORMATION::default();
        // SAFETY: `info` has this size.
        (unsafe { VirtualQuery(address as *const _, &raw mut info, size_of_val(&info)) } != 0)
            .then_some(Self(info))
    }

    pub fn all_from(address: usize) -> impl Iterator<Item = Self> {
        std::iter::successors(Self::at(address), |region| Self::at(region.range().end))
    }

    pub fn range(&self) -> Range<usize> {
        self.0.BaseAddress.addr()..self.0.BaseAddress.addr() + self.0.RegionSize
    }

    /// The start of the stack, image or other allocation that it is a part of.
    pub fn allocation(&self) -> usize {
        self.0.AllocationBase.addr()
    }

    /// A read would disarm a guard page, and may have effects on a device.
    fn is_readable(&self) -> bool {
        self.0.State == MEM_COMMIT
            && self.0.Protect & (PAGE_NOACCESS | PAGE_GUARD | PAGE_NOCACHE | PAGE_WRITECOMBINE) == 0
    }

    pub fn may_hold_pointers(&self) -> bool {
        let writable =
            PAGE_READWRITE | PAGE_WRITECOPY | PAGE_EXECUTE_READWRITE | PAGE_EXECUTE_WRITECOPY;
        // Private memory may have been written before it was made read-only.
        let once_writable = if self.0.Type == MEM_PRIVATE { PAGE_READONLY } else { 0 };
        self.is_readable() && self.0.Protect & (writable | once_writable) != 0
    }
}

pub fn is_readable(address: usize) -> bool {
    Region::at(address).is_some_and(|region| region.is_readable())
}

pub struct Reader {
    last_readable: Cell<(usize, usize)>,
}

impl Reader {
    pub fn open() -> Result<Self, Error> {
        Ok(Self { last_readable: Cell::new((0, 0)) })
    }

    /// Returns whether all of `words` could be filled.
    pub fn read(&self, address: usize, words: &mut [usize]) -> bool {
        let length = size_of_val(words);
        let fits = |(start, end)| start <= address && address.saturating_add(length) <= end;
        if !fits(self.last_readable.get()) {
            let range = Region::at(address)
                .filter(Region::is_readable)
                .map_or(0..0, |region| region.range());
            self.last_readable.set((range.start, range.end));
        }
        // SAFETY: it writes only to `words`, and checks the source.
        fits(self.last_readable.get())
            && unsafe {
                ReadProcessMemory(
                    GetCurrentProcess(),
                    address as *const _,
                    words.as_mut_ptr().cast(),
                    length,
                    null_mut(),
                )
            } != 0
    }

    pub fn visit_written(&self, range: Range<usize>, visit: &mut dyn FnMut(Range<usize>)) {
        visit(range);
    }
}
