//! The process's memory, less the free blocks of its heap.

use std::ops::Range;

use windows_sys::Win32::System::Memory::{
    GetProcessHeap, HeapWalk, MEM_COMMIT, MEM_PRIVATE, MEMORY_BASIC_INFORMATION, PAGE_GUARD,
    PAGE_NOACCESS, PROCESS_HEAP_ENTRY,
};
use windows_sys::Win32::System::SystemServices::{
    PROCESS_HEAP_ENTRY_BUSY, PROCESS_HEAP_REGION, PROCESS_HEAP_UNCOMMITTED_RANGE,
};

use crate::base::List;
use crate::inspect::view::{AreaVisitor, visit_gaps};
use crate::sys::windows::memory::Region;
use crate::sys::{Error, Reader};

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
