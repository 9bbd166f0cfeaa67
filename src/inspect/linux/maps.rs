//! The process's mappings.

use std::ops::Range;

use super::c_caches::cached_chunks;
use super::c_heap::CHeap;
use crate::base::List;
use crate::inspect::view::AreaVisitor;
use crate::sys;
use crate::sys::Error;
use crate::sys::Reader;
use crate::sys::linux::IS_GLIBC;
use crate::sys::linux::procfs::{self, ProcFile, field};
use crate::sys::linux::sandbox::Filter;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
enum Backing {
    Anonymous,
    BrkHeap,
    InitialStack,
    /// A file that lives in memory. A page that is neither there nor in swap was never written.
    SharedMemory,
    File,
    /// A ring or a buffer that the kernel shares with us.
    Kernel,
    /// Reading it can have effects, or it is a file of `cargo leakhound`'s.
    Device,
}

impl Backing {
    fn of(name: &[u8]) -> Self {
        let starts_with = |starts: &[&str]| starts.iter().any(|at| name.starts_with(at.as_bytes()));
        match name {
            b"[heap]" => Self::BrkHeap,
            b"[stack]" => Self::InitialStack,
            _ if name.ends_with(b".leakhound") => Self::Device,
            _ if name.is_empty() || starts_with(&["[anon:"]) => Self::Anonymous,
            _ if starts_with(&["/dev/zero", "/dev/shm/", "/memfd:", "/SYSV", "[anon_shmem:"])
                || starts_with(&["/anon_hugepage", "/dev/hugepages/", "/secretmem"]) =>
            {
                Self::SharedMemory
            }
            _ if starts_with(&["/dev/"]) => Self::Device,
            _ if starts_with(&["/[aio]"]) || !starts_with(&["/"]) => Self::Kernel,
            _ => Self::File,
        }
    }
}

#[derive(Debug)]
struct Mapping {
    range: Range<usize>,
    backing: Backing,
    is_readable: bool,
    is_writable: bool,
    is_shared: bool,
    /// The program has written to a private copy of some page, whatever the access is now.
    has_private_pages: bool,
    has_swapped_pages: bool,
    /// A server fills its pages on demand, through userfaultfd.
    is_served: bool,
}

impl Mapping {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ').filter(|field| !field.is_empty());
        let (start, end) = std::str::from_utf8(fields.next()?).ok()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let &[read, write, _, sharing] = fields.next()? else { return None };
        Some(Self {
            range,
            backing: Backing::of(fields.nth(3).unwrap_or_default()),
            is_readable: read == b'r',
            is_writable: write == b'w',
            is_shared: sharing == b's',
            has_private_pages: false,
            has_swapped_pages: false,
            is_served: false,
        })
    }

    /// Takes one of the lines that follow a mapping's own in `smaps`.
    fn add_detail(&mut self, line: &[u8]) {
        let has = |name| field(line, name).is_some_and(|size| size != "0");
        match line {
            [b'A', b'n', b'o', b'n', b'y', ..] => self.has_private_pages |= has("Anonymous:"),
            [b'P', _, _, _, _, _, _, _, b'H', ..] => {
                self.has_private_pages |= has("Private_Hugetlb:");
            }
            [b'S', b'w', ..] => self.has_swapped_pages |= has("Swap:"),
            [b'V', b'm', ..] => {
                for flag in line.split(|&byte| byte == b' ') {
                    match flag {
                        b"um" | b"ui" => self.is_served = true,
                        b"io" | b"pf" => self.backing = Backing::Device,
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }

    fn is_anonymous(&self) -> bool {
        matches!(self.backing, Backing::Anonymous | Backing::BrkHeap | Backing::InitialStack)
    }

    fn may_hold_pointers(&self) -> bool {
        // Memory may have been written before it was protected.
        let was_written = self.has_private_pages
            || self.has_swapped_pages
            || (self.is_anonymous() && self.is_readable)
            || (self.is_shared && self.backing == Backing::SharedMemory);
        self.backing != Backing::Device && (self.is_writable || was_written)
    }
}

pub struct MemoryMap {
    mappings: List<Mapping>,
    /// Kept, since unmapping it would leave a stale entry in `mappings`.
    _buffer: List<u8>,
}

impl MemoryMap {
    pub fn read(reader: &Reader) -> Result<Self, Error> {
        // Emulators translate only the first.
        let paths: &[_] = if procfs::is_emulated() {
            &[c"/proc/self/maps"]
        } else {
            &[c"/proc/thread-self/smaps", c"/proc/thread-self/maps"]
        };
        let (mut buffer, mut capacity) = (List::filled(0, 16 << 10)?, 1024);
        loop {
            // The list must not grow, which could unmap memory that it has listed.
            let mut mappings = List::<Mapping>::with_capacity(capacity)?;
            let (mut count, mut is_understood) = (0, true);
            let file = paths.iter().find_map(|path| ProcFile::open(path));
            let read = file.and_then(|file| {
                file.visit_lines(&mut buffer, |line| match (line, mappings.last_mut()) {
                    ([b'A'..=b'Z', ..], Some(mapping)) => mapping.add_detail(line),
                    _ => {
                        count += 1;
                        let parsed = Mapping::parse(line);
                        is_understood &= parsed.is_some();
                        let _ = parsed.map(|mapping| mappings.push_reserved(mapping));
                    }
                })
            });
            if read.is_none() || !is_understood || mappings.is_empty() {
                return Err(Error::NoProcessInfo);
            } else if count > mappings.len() {
                capacity = 2 * count;
            } else if reader.can_block() && mappings.iter().any(|mapping| mapping.is_served) {
                return Err(Error::HiddenPages);
            } else {
                return Ok(Self { mappings, _buffer: buffer });
            }
        }
    }

    /// The whole of the stack that `stack_pointer` is in, if that is the process's first.
    pub fn stack_around(&self, stack_pointer: usize) -> Option<Range<usize>> {
        let at = self.mappings.partition_point(|mapping| mapping.range.end <= stack_pointer);
        let mapping = self.mappings.get(at)?;
        (mapping.backing == Backing::InitialStack && mapping.range.contains(&stack_pointer))
            .then(|| mapping.range.clone())
    }

    /// Returns false if some page that the program may have written could not be shown.
    pub fn visit_areas(&self, reader: &Reader, visitor: &mut dyn AreaVisitor) -> bool {
        // A fork, or a protected page, splits the heap into several mappings.
        let is_one_heap = |a: &Mapping, b: &Mapping| {
            [a.backing, b.backing] == [Backing::BrkHeap; 2] && a.range.end == b.range.start
        };
        let (mut is_whole, mut heaps) = (true, List::new());
        for group in self.mappings.chunk_by(is_one_heap) {
            let mapping = &group[0];
            if !group.iter().any(Mapping::may_hold_pointers) {
                continue;
            }
            let area = mapping.range.start..group[group.len() - 1].range.end;
            let mut written = group.iter().filter(|mapping| mapping.may_hold_pointers());
            is_whole &= written.all(|mapping| can_be_read(mapping, reader));
            if mapping.is_anonymous() {
                visit_anonymous(area, mapping.backing == Backing::BrkHeap, &mut heaps, visitor);
            } else {
                is_whole &= visit_file(mapping, reader, visitor);
            }
        }
        visit_heaps(&mut heaps, visitor);
        is_whole
    }
}

/// False if the kernel keeps its pages from us, or if their server may have taken some away.
fn can_be_read(mapping: &Mapping, reader: &Reader) -> bool {
    let mut written = reader.next_written(mapping.range.clone());
    let may_refuse = !mapping.is_readable || mapping.backing == Backing::SharedMemory;
    if may_refuse && !written.is_empty() && !reader.read(written.start, &mut [0]) {
        return false;
    }
    let mut end = mapping.range.start;
    while mapping.is_served && written.start == end && !written.is_empty() {
        end = written.end;
        written = reader.next_written(end..mapping.range.end);
    }
    !mapping.is_served || end == mapping.range.end
}

/// Shows all of `area` but glibc's heaps, which it adds to `heaps`.
fn visit_anonymous(
    mut area: Range<usize>,
    is_brk_heap: bool,
    heaps: &mut List<CHeap>,
    visitor: &mut dyn AreaVisitor,
) {
    while IS_GLIBC && !area.is_empty() {
        let word = &mut |address| visitor.word(address);
        let heap = match is_brk_heap {
            true => CHeap::main(area.clone(), word),
            false => CHeap::of_a_thread(area.clone(), word),
        };
        let Some(extent) =
            heap.and_then(|heap| Some(heap.extent()).filter(|_| heaps.push(heap).is_ok()))
        else {
            break;
        };
        visitor.area(area.start..extent.start);
        area.start = extent.end;
    }
    visitor.area(area);
}

/// One heap's chunks may be cached in another, so this comes once all the heaps are known.
fn visit_heaps(heaps: &mut [CHeap], visitor: &mut dyn AreaVisitor) {
    let cached = cached_chunks(heaps, &mut |address| visitor.word(address));
    for heap in heaps {
        while let Some(chunk) = heap.next_used_chunk(&mut |address| visitor.word(address)) {
            if cached.binary_search(&chunk.start).is_err() {
                visitor.chunk(chunk);
            }
        }
    }
}

/// Shows only the pages that are in memory, since a file's server may be a thread that is stopped.
/// Returns false if the program may have written to another.
fn visit_file(mapping: &Mapping, reader: &Reader, visitor: &mut dyn AreaVisitor) -> bool {
    // A private page that was written is in our page tables. A shared one need not be.
    let may_hide_writes = mapping.is_shared && mapping.backing != Backing::Kernel;
    let (mut rest, mut is_whole) = (mapping.range.clone(), true);
    while !rest.is_empty() {
        let mapped = reader.next_written(rest.clone());
        if may_hide_writes && mapped.start > rest.start {
            let holes_are_empty =
                mapping.backing == Backing::SharedMemory && !mapping.has_swapped_pages;
            let has_holes = visit_cached(rest.start..mapped.start, visitor);
            is_whole &= has_holes.is_some_and(|has_holes| !has_holes || holes_are_empty);
        }
        rest.start = mapped.end;
        visitor.area(mapped);
    }
    is_whole
}

/// Shows the pages of `range` that the kernel has in memory, and returns whether there are others.
fn visit_cached(range: Range<usize>, visitor: &mut dyn AreaVisitor) -> Option<bool> {
    const BATCH: usize = 4096;
    if Filter::current() != Filter::None {
        return None;
    }
    let (page_size, mut has_holes) = (sys::page_size(), false);
    for start in range.clone().step_by(BATCH * page_size) {
        let (mut states, length) = ([0_u8; BATCH], (range.end - start).min(BATCH * page_size));
        // SAFETY: the kernel writes one byte for each page.
        if unsafe { libc::mincore(start as *mut _, length, states.as_mut_ptr()) } != 0 {
            return None;
        }
        let mut from = start;
        for run in states[..length / page_size].chunk_by(|a, b| a & 1 == b & 1) {
            let pages = from..from + run.len() * page_size;
            from = pages.end;
            match run[0] & 1 {
                0 => has_holes = true,
                _ => visitor.resident_pages(pages),
            }
        }
    }
    Some(has_holes)
}
