//! Keeps a report from using up the program's memory. Running out would abort the program, so large
//! work asks first, and gives up if the answer is no.

use std::io;

/// What has to be left for the program, and for the small allocations that are not counted.
const HEADROOM: usize = 8 << 20;

/// Tries the global allocator, and touches no page.
pub fn can_allocate(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    std::hint::black_box(&mut trial).try_reserve_exact(bytes.saturating_add(HEADROOM)).is_ok()
}

/// A text that fails to grow before it would take the last of the memory.
#[derive(Default)]
pub struct BoundedBuffer(pub Vec<u8>);

impl io::Write for BoundedBuffer {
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
