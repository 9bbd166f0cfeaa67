//! Waits for threads that are about to end.
//!
//! `thread::scope` returns before its threads are gone. Until they are, their stacks and registers are
//! roots, and are full of stale pointers.

use std::time::{Duration, Instant};

use super::id_ranges::{self, CheckId};
use super::local::local;
use super::registry;
use crate::base::List;
use crate::sys::{self, Progress};

/// A thread needs far less of a CPU than this to end. One that takes more is at work. Counting its own
/// time keeps that true on a busy machine.
const MAX_CPU_TIME: Duration = Duration::from_millis(3);
/// How often in a row a thread has to be seen asleep. One that is ending may wait a moment for a lock.
const MAX_NAPS: u32 = 3;
const PAUSE: Duration = Duration::from_micros(200);
const TIMEOUT: Duration = Duration::from_secs(2);

struct Watched {
    id: sys::ThreadId,
    first_cpu_time: Option<Duration>,
    naps: u32,
}

impl Watched {
    fn may_be_ending(&mut self) -> bool {
        match sys::progress_of(self.id) {
            Progress::Gone => return false,
            Progress::Asleep => self.naps += 1,
            Progress::Awake(now)
                if now.saturating_sub(*self.first_cpu_time.get_or_insert(now)) > MAX_CPU_TIME =>
            {
                return false;
            }
            Progress::Awake(_) => self.naps = 0,
        }
        self.naps < MAX_NAPS
    }
}

/// Waits until each other thread is gone, asleep or plainly at work. With a `check`, it waits only for
/// those that were spawned under it, and those that have begun to end.
pub fn wait_for_ending_threads(check: Option<CheckId>) {
    let list = |_: &_| {
        let (serials, mut watched) =
            (check.map(|it| id_ranges::check_threads(it, false)).transpose()?, List::new());
        for entry in registry::known_threads()?
            .iter()
            .filter(|it| !it.is_helper() && it.id != sys::thread_id())
        {
            if entry.tombstone.is_some()
                || serials.as_ref().is_none_or(|it| it.binary_search(&entry.label.serial).is_ok())
            {
                watched.push(Watched { id: entry.id, first_cpu_time: None, naps: 0 })?;
            }
        }
        Ok::<_, sys::OutOfMemory>(watched)
    };
    // Under the program's own filter, no other thread can be looked at anyway.
    let Some(mut watched) =
        local().busy(list).ok().filter(|it| !it.is_empty() && !sys::is_sandboxed())
    else {
        return;
    };
    let start = Instant::now();
    loop {
        watched.retain_mut(Watched::may_be_ending);
        if watched.is_empty() || start.elapsed() > TIMEOUT {
            return;
        }
        sys::sleep(PAUSE);
    }
}
