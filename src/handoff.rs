//! Passes a result from a helper thread to the thread that waits for it.
//!
//! A channel would use `std::thread::current`, which panics in a thread's last destructors.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

pub struct Handoff<T> {
    value: Mutex<Option<T>>,
    given: Condvar,
}

impl<T> Handoff<T> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { value: Mutex::new(None), given: Condvar::new() })
    }

    pub fn give(&self, value: T) {
        if let Ok(mut slot) = self.value.lock() {
            *slot = Some(value);
        }
        self.given.notify_one();
    }

    pub fn take(&self, timeout: Duration) -> Option<T> {
        let slot = self.value.lock().ok()?;
        self.given.wait_timeout_while(slot, timeout, |slot| slot.is_none()).ok()?.0.take()
    }
}
