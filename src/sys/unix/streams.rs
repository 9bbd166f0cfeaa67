//! Standard output and standard error.

use std::io;

use super::signals::{SignalMask, discard_sigpipe};
use crate::sys::Stream;

impl Stream {
    pub const TERMINALS_TAKE_COLOR: bool = true;

    fn descriptor(self) -> i32 {
        match self {
            Self::Stdout => libc::STDOUT_FILENO,
            Self::Stderr => libc::STDERR_FILENO,
        }
    }

    /// Asking std would make it allocate stdout's buffer, which the program then would not.
    pub fn is_terminal(self) -> bool {
        // SAFETY: it has no preconditions.
        unsafe { libc::isatty(self.descriptor()) == 1 }
    }

    /// Writes past std's lock, which another thread may hold for ever, and past the test harness.
    /// It gives up on a stream that is closed or broken, or that takes nothing for ten seconds.
    pub fn write(self, mut bytes: &[u8]) -> io::Result<()> {
        let descriptor = self.descriptor();
        // A pipe takes this much without blocking once it is ready for any.
        const PIECE: usize = 512;
        // SAFETY: `set` points at a set.
        let _mask = SignalMask::block(|set| unsafe { libc::sigaddset(set, libc::SIGPIPE) });
        while !bytes.is_empty() {
            let mut request = libc::pollfd { fd: descriptor, events: libc::POLLOUT, revents: 0 };
            // SAFETY: the request and the bytes are valid for these lengths.
            let written = unsafe {
                match libc::poll(&raw mut request, 1, 10_000) {
                    0 => return Err(io::ErrorKind::TimedOut.into()),
                    _ => libc::write(descriptor, bytes.as_ptr().cast(), bytes.len().min(PIECE)),
                }
            };
            let error = io::Error::last_os_error();
            match (usize::try_from(written), error.raw_os_error()) {
                (Ok(written @ 1..), _) => bytes = &bytes[written..],
                (Err(_), Some(libc::EINTR | libc::EAGAIN)) => {}
                _ => {
                    discard_sigpipe();
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}
