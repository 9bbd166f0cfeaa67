//! Waits for another thread without parking.

use std::time::Duration;

/// Spins at first, then yields, and then sleeps a little longer each time.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    pub fn wait(&mut self) {
        self.0 = self.0.saturating_add(1);
        match self.0 {
            ..64 => std::hint::spin_loop(),
            64..96 => std::thread::yield_now(),
            rounds => std::thread::sleep(Duration::from_micros(rounds.min(1000).into())),
        }
    }
}
