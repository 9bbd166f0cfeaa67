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
            rounds => sleep(Duration::from_micros(rounds.min(1000).into())),
        }
    }
}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", not(miri))))]
pub use std::thread::sleep;

/// The C library's sleep would act on a pending `pthread_cancel`, and could change `errno`. `malloc`,
/// `free` and `fork` do neither. A signal cuts this sleep short.
#[cfg(all(target_os = "linux", target_pointer_width = "64", not(miri)))]
pub fn sleep(time: Duration) {
    let (errno, time) = (super::unix::errno().get(), [time.as_secs(), time.subsec_nanos().into()]);
    // SAFETY: the kernel reads the two words of a `timespec`, and writes nothing.
    unsafe { libc::syscall(libc::SYS_nanosleep, &time, 0_usize) };
    super::unix::errno().set(errno);
}
