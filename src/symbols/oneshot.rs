//! Passes a result from a helper thread to the thread that waits for it.
//!
//! A channel would use `std::thread::current`, which panics in a thread's last destructors.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

pub struct Oneshot<T> {
    value: Mutex<Option<T>>,
    sent: Condvar,
}

impl<T> Oneshot<T> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { value: Mutex::new(None), sent: Condvar::new() })
    }

    pub fn send(&self, value: T) {
        if let Ok(mut slot) = self.value.lock() {
            *slot = Some(value);
        }
        self.sent.notify_one();
    }

    pub fn receive(&self, timeout: Duration) -> Option<T> {
        let slot = self.value.lock().ok()?;
        self.sent.wait_timeout_while(slot, timeout, |slot| slot.is_none()).ok()?.0.take()
    }
}
