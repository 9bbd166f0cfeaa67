//! Maps, lists and reads the process's memory.

use std::cell::Cell;
use std::ops::Range;
use std::ptr::{NonNull, null, null_mut};

use windows_sys::Win32::System::Diagnostics::Debug::ReadProcessMemory;
use windows_sys::Win32::System::Memory::{
    GetProcessHeap, HeapWalk, MEM_COMMIT, MEM_PRIVATE, MEM_RELEASE, MEM_RESERVE,
    MEMORY_BASIC_INFORMATION, PAGE_EXECUTE_READWRITE, PAGE_EXECUTE_WRITECOPY, PAGE_GUARD,
    PAGE_NOACCESS, PAGE_NOCACHE, PAGE_READONLY, PAGE_READWRITE, PAGE_WRITECOMBINE, PAGE_WRITECOPY,
    PROCESS_HEAP_ENTRY, VirtualAlloc, VirtualFree, VirtualQuery,
};
use windows_sys::Win32::System::SystemServices::{
    PROCESS_HEAP_ENTRY_BUSY, PROCESS_HEAP_REGION, PROCESS_HEAP_UNCOMMITTED_RANGE,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use crate::sys::AreaVisitor;
use crate::sys::List;
use crate::sys::{Error, visit_gaps};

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
pub struct Region(MEMORY_BASIC_INFORMATION);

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

/// The free blocks of the process's heap, in order. They are full of stale pointers.
fn free_blocks() -> Result<List<Range<usize>>, Error> {
    const NOT_FREE: u32 =
        PROCESS_HEAP_REGION | PROCESS_HEAP_UNCOMMITTED_RANGE | PROCESS_HEAP_ENTRY_BUSY;
    let (mut free, mut entry) = (List::new(), PROCESS_HEAP_ENTRY::default());
    // SAFETY: the world is stopped with the heap locked, and only the walk changes `entry`.
    while unsafe { HeapWalk(GetProcessHeap(), &raw mut entry) } != 0 {
        if u32::from(entry.wFlags) & NOT_FREE == 0 {
            free.push(entry.lpData.addr()..entry.lpData.addr() + entry.cbData as usize)?;
        }
    }
    free.sort_unstable_by_key(|block| block.start);
    Ok(free)
}

pub struct MemoryMap {
    areas: List<Range<usize>>,
    free: List<Range<usize>>,
}

impl MemoryMap {
    pub fn read(_: &Reader) -> Result<Self, Error> {
        let free = free_blocks()?;
        let areas =
            || Region::all_from(0).filter(Region::may_hold_pointers).map(|region| region.range());
        // Growing the list would unmap memory that it has listed.
        let mut list = List::with_capacity(areas().count() + 64)?;
        areas().try_for_each(|area| list.push_reserved(area))?;
        if list.is_empty() { Err(Error::NoProcessInfo) } else { Ok(Self { areas: list, free }) }
    }

    /// The whole of the stack that `stack_pointer` is in, if it has a thread's guard page.
    pub fn stack_around(&self, stack_pointer: usize) -> Option<Range<usize>> {
        let region = Region::at(stack_pointer)?;
        Region::all_from(region.allocation())
            .take_while(|below| below.range().end <= stack_pointer)
            .any(|below| below.0.Protect & PAGE_GUARD != 0)
            .then(|| region.allocation()..region.range().end)
    }

    /// Returns false if the program has protected some of its own memory, which may hold pointers.
    pub fn visit_areas(&self, _: &Reader, visitor: &mut dyn AreaVisitor) -> bool {
        for area in self.areas.iter() {
            visit_gaps(area.clone(), &self.free, |used| visitor.area(used));
        }
        // Wine starts each stack with such a page, just below the guard page.
        let ends_a_stack = |region: &Region| {
            Region::at(region.range().end).is_some_and(|next| next.0.Protect & PAGE_GUARD != 0)
        };
        !Region::all_from(0).any(|region| {
            let MEMORY_BASIC_INFORMATION { State, Type, Protect, .. } = region.0;
            (State, Type, Protect) == (MEM_COMMIT, MEM_PRIVATE, PAGE_NOACCESS)
                && !ends_a_stack(&region)
        })
    }
}
