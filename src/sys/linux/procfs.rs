//! Reads `/proc` without allocating from the global allocator.
//!
//! It makes plain system calls. The C library's own would act on a pending `pthread_cancel`.

use std::ffi::CStr;
use std::io::Write;
use std::os::fd::RawFd;
use std::time::Duration;

use super::ThreadId;
use crate::sys::{Error, List, Progress};

/// An open file. In a debug build, dropping a `File` makes one more system call, which a sandbox
/// may forbid.
pub struct ProcFile(RawFd);

impl ProcFile {
    pub fn open(path: &CStr) -> Option<Self> {
        Self::open_in(libc::AT_FDCWD, path)
    }

    fn open_in(folder: RawFd, path: &CStr) -> Option<Self> {
        let flags = libc::O_RDONLY | libc::O_CLOEXEC;
        // SAFETY: the path is a C string.
        let descriptor = unsafe { libc::syscall(libc::SYS_openat, folder, path.as_ptr(), flags) };
        (descriptor >= 0).then(|| Self(descriptor as RawFd))
    }

    /// Returns how many bytes it has read, which is 0 at the end.
    fn read(&self, buffer: &mut [u8]) -> Option<usize> {
        let (start, length) = (buffer.as_mut_ptr(), buffer.len());
        // SAFETY: the kernel writes at most `length` bytes.
        unsafe { libc::syscall(libc::SYS_read, self.0, start, length) }.try_into().ok()
    }

    /// Returns whether all of `buffer` could be filled.
    pub fn read_at(&self, offset: usize, buffer: &mut [u8]) -> bool {
        let (start, length) = (buffer.as_mut_ptr(), buffer.len());
        // SAFETY: the kernel writes at most `length` bytes.
        unsafe { libc::syscall(libc::SYS_pread64, self.0, start, length, offset) == length as i64 }
    }

    /// Reads as much as fits.
    pub fn fill(self, buffer: &mut [u8]) -> Option<&[u8]> {
        let mut length = 0;
        loop {
            match self.read(&mut buffer[length..])? {
                0 => return Some(&buffer[..length]),
                count => length += count,
            }
        }
    }

    /// Passes on each line. Of one that is longer than `buffer`, it passes on only the start.
    pub fn visit_lines(self, buffer: &mut [u8], mut visit: impl FnMut(&[u8])) -> Option<()> {
        let (mut kept, mut is_cut) = (0, false);
        loop {
            let count = self.read(&mut buffer[kept..])?;
            let (mut start, end) = (0, kept + count);
            let mut at = kept;
            while at < end {
                if buffer[at] == b'\n' {
                    if !std::mem::take(&mut is_cut) {
                        visit(&buffer[start..at]);
                    }
                    start = at + 1;
                }
                at += 1;
            }
            if count == 0 {
                return Some(());
            } else if end - start == buffer.len() {
                if !std::mem::replace(&mut is_cut, true) {
                    visit(buffer);
                }
                start = end;
            }
            buffer.copy_within(start..end, 0);
            kept = end - start;
        }
    }
}

impl Drop for ProcFile {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { libc::syscall(libc::SYS_close, self.0) };
    }
}

/// What follows `name` in a line such as `Threads:  4`, up to the next space.
pub fn field<'a>(line: &'a [u8], name: &str) -> Option<&'a str> {
    std::str::from_utf8(line.strip_prefix(name.as_bytes())?).ok()?.split_ascii_whitespace().next()
}

/// The folder of the process's threads. Once open, it means the same to a helper process.
pub struct Tasks(ProcFile);

impl Tasks {
    pub fn open() -> Result<Self, Error> {
        ProcFile::open(c"/proc/self/task").map(Self).ok_or(Error::NoProcessInfo)
    }

    fn file(&self, id: ThreadId, name: &str) -> Option<ProcFile> {
        let mut path = [0; 32];
        write!(&mut path[..], "{id}/{name}").ok()?;
        ProcFile::open_in(self.0.0, CStr::from_bytes_until_nul(&path).ok()?)
    }

    pub fn ids(&self) -> Result<List<ThreadId>, Error> {
        numbers_in(&ProcFile::open_in(self.0.0, c".").ok_or(Error::NoProcessInfo)?)
    }

    /// `Ok(None)` for a thread that has ended, or one of the kernel's own workers.
    pub fn status(&self, id: ThreadId) -> Result<Option<Status>, Error> {
        match self.file(id, "status").and_then(Status::read) {
            Some(status) => {
                Ok(Some(status).filter(|it| it.state != State::Gone && !self.is_kernels(id, it)))
            }
            None => match std::io::Error::last_os_error().raw_os_error() {
                Some(libc::ENOENT | libc::ESRCH) => Ok(None),
                _ => Err(Error::NoProcessInfo),
            },
        }
    }

    /// The workers of io_uring and vhost are listed as threads, but run none of the program's code.
    fn is_kernels(&self, id: ThreadId, status: &Status) -> bool {
        const PF_IO_WORKER: u64 = 0x10;
        const PF_USER_WORKER: u64 = 0x4000;
        let has_flag = || {
            let mut buffer = [0; 256];
            // The name is in brackets, and may have anything in it.
            let rest =
                self.file(id, "stat")?.fill(&mut buffer)?.rsplit(|&byte| byte == b')').next()?;
            let flags: u64 =
                std::str::from_utf8(rest).ok()?.split_ascii_whitespace().nth(6)?.parse().ok()?;
            Some(flags & (PF_IO_WORKER | PF_USER_WORKER) != 0)
        };
        // They block every signal that can be. Old kernels give these flags other meanings.
        status.blocked_signals.is_some_and(|set| set.count_zeros() <= 2) && has_flag() == Some(true)
    }

    pub fn activity(&self, id: ThreadId) -> Activity {
        Activity::read(self.file(id, "syscall"))
    }

    /// Whether the kernel says that the thread sleeps on a futex.
    pub fn waits_on_futex(&self, id: ThreadId) -> bool {
        let mut buffer = [0; 64];
        let function = self.file(id, "wchan").and_then(|file| file.fill(&mut buffer));
        function.is_some_and(|name| name.windows(5).any(|part| part == b"futex"))
    }
}

/// The names in a folder that are numbers.
pub fn numbers_in(folder: &ProcFile) -> Result<List<i32>, Error> {
    const NAME_OFFSET: usize = 19;
    let (mut ids, mut buffer) = (List::new(), [0_u8; 4096]);
    loop {
        // SAFETY: the kernel writes at most `buffer.len()` bytes.
        let length = unsafe {
            libc::syscall(libc::SYS_getdents64, folder.0, buffer.as_mut_ptr(), buffer.len())
        };
        let mut entries = &buffer[..usize::try_from(length).map_err(|_| Error::NoProcessInfo)?];
        if entries.is_empty() {
            return Ok(ids);
        }
        while entries.len() > NAME_OFFSET {
            let name = CStr::from_bytes_until_nul(&entries[NAME_OFFSET..]).ok();
            if let Some(id) = name.and_then(|name| name.to_str().ok()?.parse().ok()) {
                ids.push(id)?;
            }
            entries = &entries[u16::from_ne_bytes([entries[16], entries[17]]).into()..];
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Debug, Default)]
pub enum State {
    Running,
    /// In a wait that a signal would interrupt.
    Sleeping,
    Gone,
    #[default]
    Other,
}

/// Some kernels, such as gVisor, leave lines out. Then the field is `None`.
#[derive(Default, Debug, PartialEq, Eq)]
pub struct Status {
    pub state: State,
    pub blocked_signals: Option<u64>,
    /// How often the thread has gone to sleep.
    pub sleeps: Option<u64>,
    /// How many threads the process has.
    pub threads: Option<usize>,
    pub is_traced: Option<bool>,
    /// How many seccomp filters the thread has. A kernel that does not count them gives 1 for any.
    pub filters: u32,
}

impl Status {
    pub fn current() -> Option<Self> {
        Self::read(ProcFile::open(c"/proc/thread-self/status")?)
    }

    fn read(file: ProcFile) -> Option<Self> {
        let mut status = Self::default();
        file.visit_lines(&mut [0; 512], |line| status.take(line))?;
        Some(status)
    }

    fn take(&mut self, line: &[u8]) {
        // The first letter spares a debug build most of the comparisons.
        if !matches!(line, [b'S' | b'T' | b'v', ..]) {
        } else if let Some(state) = field(line, "State:") {
            self.state = match state {
                "R" => State::Running,
                "S" => State::Sleeping,
                "Z" | "X" => State::Gone,
                _ => State::Other,
            };
        } else if let Some(mask) = field(line, "SigBlk:") {
            self.blocked_signals = u64::from_str_radix(mask, 16).ok();
        } else if let Some(count) = field(line, "voluntary_ctxt_switches:") {
            self.sleeps = count.parse().ok();
        } else if let Some(count) = field(line, "Threads:") {
            self.threads = count.parse().ok();
        } else if let Some(tracer) = field(line, "TracerPid:") {
            self.is_traced = Some(tracer != "0");
        } else if let Some(mode) = field(line, "Seccomp:") {
            self.filters = u32::from(mode != "0");
        } else if let Some(count) = field(line, "Seccomp_filters:") {
            self.filters = self.filters.max(count.parse().unwrap_or(u32::MAX));
        }
    }
}

/// `libc` lacks this call's number for some targets.
pub const SENDFILE: libc::c_long = if cfg!(target_arch = "x86_64") { 40 } else { 71 };
/// Newer CPUs do not have this call.
pub const EPOLL_WAIT: libc::c_long = if cfg!(target_arch = "x86_64") { 232 } else { -1 };
/// The numbers of `poll`, `select` and `pause`, which newer CPUs do not have.
pub const OLD_WAITS: &[libc::c_long] =
    if cfg!(target_arch = "x86_64") { &[7, 23, 34] } else { &[] };

/// A system call, and where it was made.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Syscall {
    pub number: libc::c_long,
    pub arguments: [usize; 6],
    pub stack_pointer: usize,
    /// The instruction after the call.
    pub address: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Activity {
    /// In no system call, or at least not asleep in one.
    Running,
    Waiting(Syscall),
    /// The kernel does not tell: it is gVisor, or the process has changed its user.
    Unknown,
}

impl Activity {
    fn read(file: Option<ProcFile>) -> Self {
        let mut buffer = [0; 256];
        let text = file.and_then(|file| std::str::from_utf8(file.fill(&mut buffer)?).ok());
        text.map_or(Self::Unknown, Self::parse)
    }

    fn parse(text: &str) -> Self {
        let mut fields = text.split_ascii_whitespace();
        let number = match fields.next() {
            Some("running" | "-1") => return Self::Running,
            number => number,
        };
        let mut next = || usize::from_str_radix(fields.next()?.strip_prefix("0x")?, 16).ok();
        let mut call = || {
            let arguments = [next()?, next()?, next()?, next()?, next()?, next()?];
            let number = number?.parse().ok()?;
            Some(Syscall { number, arguments, stack_pointer: next()?, address: next()? })
        };
        call().map_or(Self::Unknown, Self::Waiting)
    }
}

/// Under a user-mode emulator, `/proc` tells of the emulator's own stacks and system calls.
pub fn is_emulated() -> bool {
    match Activity::read(ProcFile::open(c"/proc/thread-self/syscall")) {
        Activity::Waiting(call) => {
            call.number != libc::SYS_read
                || call.stack_pointer.abs_diff(crate::sys::stack_pointer()) > 64 << 10
        }
        _ => false,
    }
}

pub fn progress_of(id: ThreadId) -> Progress {
    match Tasks::open().and_then(|tasks| tasks.status(id)) {
        Ok(None) => Progress::Gone,
        Ok(Some(status)) if status.state != State::Sleeping => {
            cpu_time_of(id).map_or(Progress::Asleep, Progress::Awake)
        }
        _ => Progress::Asleep,
    }
}

/// Without `/proc`, a debugger may be attached.
pub fn is_traced() -> bool {
    Status::current().and_then(|status| status.is_traced).unwrap_or(true)
}

pub fn cpu_time_of(id: ThreadId) -> Option<Duration> {
    // This is the clock that `pthread_getcpuclockid` gives.
    let (clock, mut time) = (!id << 3 | 6, [0_u64; 2]);
    // SAFETY: the kernel writes the two words of a `timespec`.
    let is_read = unsafe { libc::syscall(libc::SYS_clock_gettime, clock, &mut time) } == 0;
    is_read.then(|| Duration::new(time[0], time[1] as u32))
}

#[cfg(test)]
mod tests {
    use std::io::Seek;
    use std::os::fd::IntoRawFd;

    use super::*;

    fn file_of(text: &str) -> ProcFile {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(text.as_bytes()).and_then(|()| file.rewind()).unwrap();
        ProcFile(file.into_raw_fd())
    }

    #[test]
    fn a_missing_line_or_file_is_unknown() {
        let status = Status::read(file_of("Name:\tx\nState:\tS (sleeping)\nSeccomp:\t0\n"));
        assert_eq!(status, Some(Status { state: State::Sleeping, ..Status::default() }));
        assert_eq!(Activity::read(None), Activity::Unknown);
        assert_eq!(Activity::read(Some(file_of(""))), Activity::Unknown);
        assert_eq!(Activity::read(Some(file_of("running\n"))), Activity::Running);
    }

    #[test]
    fn a_long_line_hides_no_later_one() {
        let groups = "1000 ".repeat(400);
        let text = format!("Groups:\t{groups}\nSigBlk:\t0010\nSeccomp:\t2\nSeccomp_filters:\t3\n");
        let status = Status::read(file_of(&text)).unwrap();
        assert_eq!((status.blocked_signals, status.filters), (Some(16), 3));
    }
}
