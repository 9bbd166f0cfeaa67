//! Reads our own memory through the kernel, which answers a bad address with an error.

use std::ops::Range;

use super::procfs::{ProcFile, Status};
use super::sandbox::Filter;
use crate::sys::Error;
use crate::sys::unix::errno;
use crate::sys::{self, ThreadId};

enum Source {
    /// `/proc/self/mem` also reads pages that the program has protected. And where a page is served
    /// through userfaultfd it fails, and does not wait for a server that may be stopped.
    File(ProcFile),
    /// `process_vm_readv`, since a process that has changed its user may not open that file. It
    /// takes a thread's id: the process's names no memory once the main thread has ended.
    Call(ThreadId),
    /// Plain loads, from pages that have been tried. No other thread exists to unmap them.
    Direct,
}

pub struct Reader {
    source: Source,
    pagemap: Option<ProcFile>,
}

impl Reader {
    pub fn open() -> Result<Self, Error> {
        // Under an emulator the files may describe other addresses, so each has to pass a test.
        let sample = std::hint::black_box([0x5EED_usize]);
        let address = (&raw const sample).expose_provenance();
        let working = |source| {
            let (reader, mut copy) = (Self { source, pagemap: None }, [0]);
            (reader.read(address, &mut copy) && copy == sample).then_some(reader.source)
        };
        let source = ProcFile::open(c"/proc/thread-self/mem").map(Source::File).and_then(working);
        let source = source.map(Ok).unwrap_or_else(|| {
            let status = Status::current().ok_or(Error::NoProcessInfo)?;
            let call =
                (Filter::of(&status) == Filter::None).then(|| Source::Call(sys::thread_id()));
            let direct = (status.threads == Some(1)).then_some(Source::Direct);
            call.and_then(working).or(direct).ok_or(Error::Unreadable)
        })?;
        let pagemap = ProcFile::open(c"/proc/thread-self/pagemap").filter(|pagemap| {
            let mut entry = [0; 8];
            pagemap.read_at(address / sys::page_size() * 8, &mut entry) && is_backed(&entry)
        });
        Ok(Self { source, pagemap })
    }

    /// Whether a read would wait for a page that is served through userfaultfd.
    pub fn can_block(&self) -> bool {
        !matches!(self.source, Source::File(_))
    }

    /// Returns whether all of `words` could be filled.
    pub fn read(&self, address: usize, words: &mut [usize]) -> bool {
        let (start, length) = (words.as_mut_ptr().cast::<u8>(), size_of_val(words));
        match &self.source {
            Source::File(file) => {
                // SAFETY: any bytes make valid words.
                file.read_at(address, unsafe { std::slice::from_raw_parts_mut(start, length) })
            }
            &Source::Call(id) => {
                let ours = libc::iovec { iov_base: start.cast(), iov_len: length };
                let theirs = libc::iovec { iov_base: address as *mut _, iov_len: length };
                // SAFETY: the kernel writes only to `words`, and checks the source.
                let count = unsafe { libc::process_vm_readv(id, &ours, 1, &theirs, 1, 0) };
                count == length as isize
            }
            // SAFETY: no other thread exists.
            Source::Direct => unsafe { sys::read_if_readable(address, words) },
        }
    }

    /// Passes on each stretch of `range` that may have been written. A long one comes in pieces.
    pub fn visit_written(&self, range: Range<usize>, visit: &mut dyn FnMut(Range<usize>)) {
        let (page_size, mut entries) = (sys::page_size(), [0; 8 * 2048]);
        let (mut page, end_page) = (range.start / page_size, range.end.div_ceil(page_size));
        while page < end_page {
            let entries = &mut entries[..8 * (end_page - page).min(2048)];
            if !self.pagemap.as_ref().is_some_and(|pagemap| pagemap.read_at(8 * page, entries)) {
                return visit(range.start.max(page * page_size)..range.end);
            }
            let mut rest = &*entries;
            while !rest.is_empty() {
                let is_written = is_backed(&rest[..8]);
                let pages =
                    rest.chunks(8).take_while(|entry| is_backed(entry) == is_written).count();
                if is_written {
                    visit(
                        range.start.max(page * page_size)
                            ..range.end.min((page + pages) * page_size),
                    );
                }
                (page, rest) = (page + pages, &rest[8 * pages..]);
            }
        }
    }

    /// The first stretch of `range` that may have been written, or an empty one at its end.
    pub fn next_written(&self, range: Range<usize>) -> Range<usize> {
        let Some(pagemap) = &self.pagemap else { return range };
        let page_size = sys::page_size();
        let (mut page, end_page) = (range.start / page_size, range.end.div_ceil(page_size));
        let (mut entries, mut batch) = ([0; 8 * 2048], 64);
        while page < end_page {
            let entries = &mut entries[..8 * (end_page - page).min(batch)];
            // Small batches suit memory that is written here and there, and large ones a long gap.
            batch = (4 * batch).min(2048);
            if !pagemap.read_at(8 * page, entries) {
                return range.start.max(page * page_size)..range.end;
            }
            let unwritten = entries.chunks(8).take_while(|entry| !is_backed(entry)).count();
            let written =
                entries.chunks(8).skip(unwritten).take_while(|entry| is_backed(entry)).count();
            page += unwritten;
            if written != 0 {
                return range.start.max(page * page_size)
                    ..range.end.min((page + written) * page_size);
            }
        }
        range.end..range.end
    }
}

/// Whether a page is in memory or in swap.
fn is_backed(entry: &[u8]) -> bool {
    entry.try_into().is_ok_and(|entry| u64::from_ne_bytes(entry) >> 62 != 0)
}

/// Whether the aligned word at `address` can be read just now.
///
/// It asks with a call that every program makes, and so that every sandbox allows: the kernel reads
/// a set of signals before it finds that it has been told to do nothing sensible with it.
pub fn is_readable(address: usize) -> bool {
    const NONSENSE: i32 = -1;
    let error = errno().get();
    // SAFETY: the call fails either way, and changes nothing.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, NONSENSE, address, 0, 8) };
    errno().replace(error) == libc::EINVAL && address != 0
}
