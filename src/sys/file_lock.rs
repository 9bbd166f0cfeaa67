//! Shares a file with other processes that read or replace it. All of this allocates.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
/// A lasting lack of permission looks the same as a file in use, so this wait is short.
const USE_TIMEOUT: Duration = Duration::from_secs(2);

/// The lock lasts until the result is dropped, or the process ends. It leaves no file behind.
pub fn lock_for_replacing(path: &Path) -> io::Result<File> {
    wait_for(LOCK_TIMEOUT, || try_lock(path))
}

/// Windows refuses to replace a file that any process has open, or to open one that is being
/// replaced. This waits for the other process to finish.
pub fn when_not_in_use<T>(operation: impl Fn() -> io::Result<T>) -> io::Result<T> {
    wait_for(USE_TIMEOUT, operation)
}

fn wait_for<T>(timeout: Duration, operation: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + timeout;
    loop {
        match operation() {
            Err(error) if is_in_use(&error) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2));
            }
            outcome => return outcome,
        }
    }
}

#[cfg(not(windows))]
fn is_in_use(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

#[cfg(windows)]
fn is_in_use(error: &io::Error) -> bool {
    use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION};

    let code = error.raw_os_error().map(|code| code as u32);
    matches!(code, Some(ERROR_SHARING_VIOLATION | ERROR_ACCESS_DENIED))
}

/// The file itself is about to be replaced, so its folder is locked.
#[cfg(all(unix, not(target_os = "solaris")))]
fn try_lock(path: &Path) -> io::Result<File> {
    let folder = File::open(path.parent().unwrap_or(path))?;
    // SAFETY: the descriptor is open.
    match unsafe {
        libc::flock(std::os::fd::AsRawFd::as_raw_fd(&folder), libc::LOCK_EX | libc::LOCK_NB)
    } {
        0 => Ok(folder),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(windows)]
fn try_lock(path: &Path) -> io::Result<File> {
    use std::os::windows::fs::OpenOptionsExt;

    use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_DELETE_ON_CLOSE;

    let mut options = File::options();
    options.write(true).create(true).share_mode(0).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
    options.open(path.with_extension("leakhound-lock"))
}

#[cfg(not(any(all(unix, not(target_os = "solaris")), windows)))]
fn try_lock(_: &Path) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}
