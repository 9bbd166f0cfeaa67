//! Keeps other processes from replacing a file while this one does. All of this allocates.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(60);

/// The lock lasts until the result is dropped, or the process ends. It leaves no file behind.
pub fn lock_for_replacing(path: &Path) -> io::Result<File> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match try_lock(path) {
            Err(error)
                if error.kind() == io::ErrorKind::WouldBlock && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(2));
            }
            outcome => return outcome,
        }
    }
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

    use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION};
    use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_DELETE_ON_CLOSE;

    let mut options = File::options();
    options.write(true).create(true).share_mode(0).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
    // Access is denied for a moment while the last holder's file is being deleted.
    options.open(path.with_extension("leakhound-lock")).map_err(|error| {
        match error.raw_os_error().map(|code| code as u32) {
            Some(ERROR_SHARING_VIOLATION | ERROR_ACCESS_DENIED) => {
                io::Error::new(io::ErrorKind::WouldBlock, error)
            }
            _ => error,
        }
    })
}

#[cfg(not(any(all(unix, not(target_os = "solaris")), windows)))]
fn try_lock(_: &Path) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}
