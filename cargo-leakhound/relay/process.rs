//! What the relay learns when it is loaded.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use crate::record::{self, HEADER};
use crate::text::{self, Path, Strings};
use crate::thread_name::ThreadLocals;

/// How a process came by the relay. It is the first byte of [`record::VARIABLE`].
pub mod arrival {
    /// It is the program of its launch, and has the tracker.
    pub const LAUNCHED: u8 = b'+';
    pub const PASSED_ON: u8 = b'=';
    /// Through a program with no relay, which could not look at this one.
    pub const BLIND: u8 = b'?';
}

pub struct Process {
    /// The run's folder, with its last slash.
    pub folder: &'static [u8],
    pub plan: Shared,
    pub arrival: u8,
    /// The innermost launch that this process is part of, or nothing.
    pub launch: &'static [u8],
    /// That launch's program, and the test that started it.
    pub program: &'static [u8],
    pub test: &'static [u8],
    /// Only the launch's program has its record.
    pub record: Option<Shared>,
    pub executable: Path,
    /// The path of this process's dynamic loader.
    pub loader: &'static [u8],
    pub thread_locals: ThreadLocals,
}

impl Process {
    /// `None` if the run is over, or is not this user's.
    pub fn current() -> Option<&'static Self> {
        static CURRENT: OnceLock<Option<Process>> = OnceLock::new();
        CURRENT.get_or_init(Self::learn).as_ref()
    }

    fn learn() -> Option<Self> {
        let own_path = module_at(Self::learn as *const () as usize);
        let folder = own_path.strip_suffix(record::RELAY.as_bytes())?;
        let (&arrival, rest) = leave_the_environment(own_path)?.split_first()?;
        let mut parts = rest.splitn(3, |&byte| byte == b'\n');
        let (launch, test, program) = (parts.next()?, parts.next()?, parts.next()?);
        let open = |name: &[u8], suffix: &str| {
            text::open(Path::of(&[folder, name, suffix.as_bytes()])?.c_str(), libc::O_RDWR)
        };
        let own = (arrival == arrival::LAUNCHED).then(|| open(launch, record::SUFFIX)).flatten();
        let record = own.and_then(|file| {
            // The mapping keeps the lock, so the command can tell whether the process still runs.
            // SAFETY: the descriptor is open.
            unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_SH) };
            let record = Shared::map(&file)?;
            (record::PID..)
                .zip(std::process::id().to_ne_bytes())
                .for_each(|(at, byte)| record.set(at, byte));
            Some(record)
        });
        Some(Self {
            folder,
            plan: Shared::map(&open(record::PLAN.as_bytes(), "")?)?,
            arrival,
            launch,
            program,
            test,
            record,
            executable: Path::read_link(c"/proc/self/exe")?,
            // SAFETY: it has no preconditions.
            loader: module_at(unsafe { libc::getauxval(libc::AT_BASE) } as usize),
            thread_locals: ThreadLocals::learn(),
        })
    }
}

fn module_at(address: usize) -> &'static [u8] {
    // SAFETY: `dladdr` fills the zeroed structure, with the name of a module that stays loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address as *const _, &raw mut info);
        if info.dli_fname.is_null() { b"" } else { CStr::from_ptr(info.dli_fname).to_bytes() }
    }
}

unsafe extern "C" {
    pub static mut environ: *mut *const libc::c_char;
}

/// Removes our two variables, and returns the value of [`record::VARIABLE`]. The program's own
/// `LD_PRELOAD` is a separate entry, which stays. A shell has its own `unsetenv`, so that is not used.
fn leave_the_environment(own_path: &[u8]) -> Option<&'static [u8]> {
    // SAFETY: `main` has not begun, so the list is the kernel's, whose strings last for ever.
    unsafe {
        let (list, mut kept) = (environ, 0);
        let (value, length) =
            (Strings::new(list).variable(record::VARIABLE)?, Strings::new(list).0.len());
        for at in 0..length {
            let entry = CStr::from_ptr(list.add(at).read()).to_bytes();
            let is_ours = entry.split(|&byte| byte == b'=').next()
                == Some(record::VARIABLE.as_bytes())
                || (entry.starts_with(b"LD_PRELOAD=") && entry.ends_with(own_path));
            if !is_ours {
                list.add(kept).write(list.add(at).read());
                kept += 1;
            }
        }
        (kept..length).for_each(|at| list.add(at).write(std::ptr::null()));
        Some(value)
    }
}

/// A file that is mapped for good. It can still be written once the process has lost its rights.
#[derive(Clone, Copy)]
pub struct Shared(&'static [AtomicU8]);

impl Shared {
    fn map(file: &File) -> Option<Self> {
        let length = usize::try_from(file.metadata().ok()?.len()).ok().filter(|&it| it > HEADER)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping replaces nothing. It is never unmapped, and the file never shrinks.
        unsafe {
            let start = libc::mmap(
                std::ptr::null_mut(),
                length,
                access,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            );
            (start != libc::MAP_FAILED)
                .then(|| Self(std::slice::from_raw_parts(start.cast(), length)))
        }
    }

    pub fn start(self) -> *const u8 {
        self.0.as_ptr().cast()
    }

    pub fn set(self, at: usize, byte: u8) {
        self.0[at].store(byte, Relaxed);
    }

    /// Changes the first byte of a value that [`Self::values`] gave.
    pub fn mark(self, value: *const u8, byte: u8) {
        self.set(value.addr() - self.start().addr(), byte);
    }

    pub fn values(self, name: &'static str) -> impl Iterator<Item = &'static [u8]> {
        // SAFETY: the fields lie in the mapping. Only marks change, and no decision rests on one.
        let fields =
            unsafe { std::slice::from_raw_parts(self.start().add(HEADER), self.0.len() - HEADER) };
        record::values(fields, name)
    }
}
