//! Time, also where std has no clock.

use std::time::{Duration, Instant};

/// On the web std has neither a clock nor processes, and panics if it is asked. Nor has it threads to
/// wait for.
const IS_BARE: bool = cfg!(all(target_family = "wasm", target_os = "unknown"));

#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    pub fn after(time: Duration) -> Self {
        Self((!IS_BARE).then(|| Instant::now() + time))
    }

    pub fn has_passed(self) -> bool {
        self.0.is_some_and(|deadline| Instant::now() > deadline)
    }
}

/// It is 0 where there are no processes.
pub fn process_id() -> u32 {
    if cfg!(target_family = "wasm") { 0 } else { std::process::id() }
}
