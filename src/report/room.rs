//! Keeps a report from using up the program's memory. Running out would abort the program, so large
//! work asks first, and gives up if the answer is no.

use std::io;

/// What has to be left for the program, and for the small allocations that are not counted.
const HEADROOM: usize = 8 << 20;

/// Generous guesses at what a report needs for each thing in it.
pub const PER_BLOCK: usize = 256;
pub const PER_STACK: usize = 1024;
pub const PER_FRAME_IN_A_DOCUMENT: usize = 1024;

/// No page is touched.
pub fn can_allocate(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    std::hint::black_box(&mut trial).try_reserve_exact(bytes.saturating_add(HEADROOM)).is_ok()
}

/// The text of a report.
#[derive(Default)]
pub struct Buffer(pub Vec<u8>);

impl io::Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let needed = self.0.len() + bytes.len();
        let has_room = needed <= self.0.capacity().max(HEADROOM / 8) || can_allocate(2 * needed);
        if !has_room || self.0.try_reserve(bytes.len()).is_err() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
