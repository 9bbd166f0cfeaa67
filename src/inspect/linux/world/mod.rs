//! Stops every other thread, and learns its registers.
//!
//! A tracer does that where it can, and else a signal. At first only the threads that cannot notice
//! are stopped, which with signals is none. That is enough to clear most programs. The rest are
//! stopped only if blocks still seem leaked, and one that cannot be stopped without harm makes the
//! scan incomplete.

mod handler;
mod reserved;
mod signal_choice;
mod signal_stacks;
mod tracer;
mod waits;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use handler::{Mailbox, Session};
use signal_choice::{Chooser, may_lose_its_signal_stack};
use tracer::{Tracee, YamaException};
use waits::Effect;

use crate::base::{List, OutOfMemory};
use crate::inspect::view::{KnownStacks, STOP_TIMEOUT, ThreadView};
use crate::sys::linux::IS_GLIBC;
use crate::sys::linux::procfs::{self, Activity, State, Status, Syscall, Tasks};
use crate::sys::linux::registers::{RED_ZONE, is_replayed};
use crate::sys::linux::sandbox::Filter;
use crate::sys::{Backoff, Context, Error, Frame, Reader, ThreadId, thread_id};

/// How often marking may be repeated because a thread that was left asleep woke.
const MAX_ROUNDS: u32 = 8;
/// How long to wait for a thread to leave a wait that must not be interrupted.
const SLEEPER_TIMEOUT: Duration = Duration::from_millis(250);
/// How much of a stack's top holds the return address of a function that makes a system call. In
/// musl, `syscall` has a large frame. Other threads may write further up, so no more is
/// compared.
const CALLER_WORDS: usize = if IS_GLIBC { 8 } else { 32 };

/// The registers of the threads whose waits scans have made again. Only a scan locks it, and
/// neither another scan nor a fork runs meanwhile, so no thread ever waits for it.
static REPLAYED: Mutex<List<(ThreadId, Stopped)>> = Mutex::new(List::new());

/// All the registers of a thread.
pub struct Stopped {
    context: Context,
    vectors: List<usize>,
    /// Whether the stop interrupted a wait, which the thread will make again.
    is_replayed: bool,
    /// Its signal stack, if nothing but our handler runs there.
    signal_stack: Option<Range<usize>>,
}

impl Stopped {
    fn new(context: Context) -> Self {
        Self { context, vectors: List::new(), is_replayed: false, signal_stack: None }
    }

    fn add_vectors(&mut self, words: impl Iterator<Item = usize>) -> Result<(), OutOfMemory> {
        words.filter(|&word| word != 0).try_for_each(|word| self.vectors.push(word))
    }
}

/// What `/proc` said of a thread at one moment.
struct Snapshot {
    status: Status,
    activity: Activity,
}

impl Snapshot {
    fn call(&self) -> Option<Syscall> {
        if let Activity::Waiting(call) = self.activity { Some(call) } else { None }
    }
}

/// A call that a thread was asleep in.
#[derive(Clone, Copy)]
struct Sleep {
    call: Syscall,
    /// While [`Status::sleeps`] stays at this, the thread has not woken.
    sleeps: Option<u64>,
    /// The top of its stack, which tells apart the callers of a function that can make any call.
    callers: [usize; CALLER_WORDS],
}

enum StopHandle {
    Traced(Tracee),
    Signalled(&'static Mailbox),
}

enum Thread {
    New,
    /// Left alone in the first round. If it was asleep, `/proc` gave a part of its context.
    Undisturbed(Option<Context>),
    Asked(StopHandle, Option<Sleep>),
    Stopped(#[allow(dead_code, reason = "it holds the thread still")] StopHandle, Stopped),
    /// Asleep in a wait that an earlier scan made again, so with the registers that it had then.
    StillAsleep(Sleep, Stopped),
    Gone,
}

enum Method {
    /// There is no other thread.
    None,
    Tracer,
    /// The handler is installed once the first thread has to be asked.
    Signals(Option<Session>),
}

/// What stays the same while a scan tries one way after another.
struct Shared<'a> {
    tasks: Option<Tasks>,
    reader: &'a Reader,
    stacks_of: &'a dyn Fn(ThreadId) -> KnownStacks,
    own_id: ThreadId,
    filter: Filter,
    is_emulated: bool,
}

impl Shared<'_> {
    fn callers(&self, call: &Syscall) -> [usize; CALLER_WORDS] {
        let mut words = [0; CALLER_WORDS];
        self.reader.read(call.stack_pointer, &mut words);
        words
    }
}

pub struct World<'a> {
    shared: &'a Shared<'a>,
    /// In order of id.
    threads: List<(ThreadId, Thread)>,
    method: Method,
    rounds: u32,
    was_refused: bool,
}

impl<'a> World<'a> {
    /// Stops the threads that cannot notice, and runs `work`, perhaps in a helper process and
    /// perhaps more than once. The table must be locked. `is_exiting` says that the program has ended.
    pub fn with(
        reader: &Reader,
        is_exiting: bool,
        stacks_of: &dyn Fn(ThreadId) -> KnownStacks,
        work: &mut dyn FnMut(&mut World<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let status = Status::current().ok_or(Error::NoProcessInfo)?;
        let (filter, is_alone) = (Filter::of(&status), status.threads == Some(1));
        if filter == Filter::Own && !is_alone {
            return Err(Error::Sandboxed);
        }
        let shared = Shared {
            tasks: (!is_alone).then(Tasks::open).transpose()?,
            reader,
            stacks_of,
            own_id: thread_id(),
            filter,
            is_emulated: !is_alone && procfs::is_emulated(),
        };
        let mut run = |method| {
            let threads = List::new();
            let mut world =
                World { shared: &shared, threads, method, rounds: 0, was_refused: false };
            let outcome = world.settle().and_then(|()| work(&mut world));
            (!world.was_refused).then_some(outcome)
        };
        let mut trace = || {
            // This stands if the helper is killed.
            let mut outcome = Some(Err(Error::ThreadWouldNotStop));
            tracer::in_helper_process(&mut || outcome = run(Method::Tracer)).then_some(outcome)?
        };
        let may_trace = !is_alone
            && filter == Filter::None
            && status.is_traced != Some(true)
            && !shared.is_emulated;
        let with_exception = || is_exiting.then(YamaException::new).flatten();
        let traced =
            may_trace.then(|| trace().or_else(|| with_exception().and_then(|_on| trace())));
        let fallback = if is_alone { Method::None } else { Method::Signals(None) };
        traced.flatten().or_else(|| run(fallback)).unwrap_or(Err(Error::ThreadWouldNotStop))
    }

    pub fn threads(&self) -> impl Iterator<Item = (ThreadId, ThreadView<'_>)> {
        self.threads.iter().filter_map(|(id, thread)| match thread {
            Thread::Stopped(_, stopped) | Thread::StillAsleep(_, stopped) => {
                let Stopped { context, vectors, .. } = stopped;
                Some((*id, ThreadView::Stopped { context, vectors }))
            }
            Thread::Undisturbed(context) => Some((*id, ThreadView::Undisturbed(context.as_ref()))),
            _ => None,
        })
    }

    /// Whether what marking saw is final. It is not if a thread was left alone, or has woken. Then
    /// that thread is stopped, and marking must be repeated.
    pub fn is_final(&mut self) -> Result<bool, Error> {
        let mut is_final = true;
        for at in 0..self.threads.len() {
            let is_loose = match &self.threads[at] {
                (_, Thread::Undisturbed(_)) => true,
                (id, Thread::StillAsleep(sleep, _)) => !self.is_still_in(*id, sleep)?,
                _ => false,
            };
            if is_loose {
                (self.threads[at].1, is_final) = (Thread::New, false);
            }
        }
        self.rounds += 1;
        if self.rounds > MAX_ROUNDS {
            return Err(Error::ThreadWouldNotStop);
        } else if !is_final {
            self.settle()?;
        }
        Ok(is_final)
    }

    fn tasks(&self) -> Result<&'a Tasks, Error> {
        self.shared.tasks.as_ref().ok_or(Error::NoProcessInfo)
    }

    /// Goes on until every thread is accounted for, and no new one has appeared.
    fn settle(&mut self) -> Result<(), Error> {
        let (started, mut backoff, mut outcome) = (Instant::now(), Backoff::default(), Ok(()));
        while !matches!(self.method, Method::None) {
            let waited = started.elapsed();
            let (mut has_new, mut has_asked) = (false, false);
            for at in 0..self.threads.len() {
                // After a failure, those that were asked still need their waits seen to.
                let id = self.threads[at].0;
                let next = match std::mem::replace(&mut self.threads[at].1, Thread::Gone) {
                    Thread::New if outcome.is_ok() => self.approach(id, waited),
                    Thread::Asked(handle, sleep) => self.poll(id, handle, sleep),
                    other => Ok(other),
                };
                match next {
                    Ok(next) => self.threads[at].1 = next,
                    Err(error) => outcome = Err(error),
                }
                has_new |= matches!(self.threads[at].1, Thread::New) && outcome.is_ok();
                has_asked |= matches!(self.threads[at].1, Thread::Asked(..));
            }
            if has_new || has_asked {
                if waited > STOP_TIMEOUT {
                    return Err(Error::ThreadWouldNotStop);
                }
                backoff.wait();
            } else if outcome.is_err() || !self.add_new_threads()? {
                break;
            }
        }
        outcome
    }

    fn add_new_threads(&mut self) -> Result<bool, Error> {
        let (known, own_id, ids) = (self.threads.len(), self.shared.own_id, self.tasks()?.ids()?);
        // Mounted for another PID namespace, `/proc` would list ids that mean nothing here.
        if !ids.contains(&own_id) {
            return Err(Error::NoProcessInfo);
        }
        // Threads that were left running can start others without end, so those are left alone too.
        let is_running = |thread: &(_, _)| matches!(thread.1, Thread::Undisturbed(_));
        let leaves_alone = self.threads.iter().any(is_running);
        for &id in ids.iter().filter(|&&id| id != own_id) {
            if self.threads[..known].binary_search_by_key(&id, |thread| thread.0).is_err() {
                let thread = if leaves_alone { Thread::Undisturbed(None) } else { Thread::New };
                self.threads.push((id, thread))?;
            }
        }
        self.threads.sort_unstable_by_key(|thread| thread.0);
        Ok(self.threads.len() > known && !leaves_alone)
    }

    fn snapshot_of(&self, id: ThreadId) -> Result<Option<Snapshot>, Error> {
        let tasks = self.tasks()?;
        let activity =
            || if self.shared.is_emulated { Activity::Unknown } else { tasks.activity(id) };
        Ok(tasks.status(id)?.map(|status| Snapshot { status, activity: activity() }))
    }

    fn is_still_in(&self, id: ThreadId, sleep: &Sleep) -> Result<bool, Error> {
        let tasks = self.tasks()?;
        let has_not_woken = |status: Status| {
            status.state != State::Running
                && status.sleeps.is_some()
                && status.sleeps == sleep.sleeps
        };
        Ok(tasks.activity(id) == Activity::Waiting(sleep.call)
            && tasks.status(id)?.is_some_and(has_not_woken))
    }

    /// Asks a thread to stop, if that is called for and does no harm.
    fn approach(&mut self, id: ThreadId, waited: Duration) -> Result<Thread, Error> {
        if let Some(stopped) = self.stopped_by_signal(id)? {
            return Ok(stopped);
        }
        let Some(snapshot) = self.snapshot_of(id)? else { return Ok(Thread::Gone) };
        let sleep = snapshot.call().map(|call| Sleep {
            call,
            sleeps: snapshot.status.sleeps,
            callers: self.shared.callers(&call),
        });
        // Even the call by which the kernel resumes a wait may be one that its filter forbids.
        let is_sandboxed = Filter::of(&snapshot.status) == Filter::Own;
        let is_traced = matches!(self.method, Method::Tracer);
        if is_traced
            && !is_sandboxed
            && snapshot.call().is_some_and(|call| waits::is_shielded(&call))
        {
            Tracee::new(id).attach();
        }
        if let Some(sleep) = sleep.filter(|sleep| is_replayed(sleep.call.address)) {
            let mut replayed = REPLAYED.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(at) = replayed.iter().position(|entry| entry.0 == id) {
                return Ok(Thread::StillAsleep(sleep, replayed.remove(at).1));
            }
        }
        let effect = snapshot.call().map_or(Effect::Resumed, |call| waits::effect_on(&call));
        if self.rounds == 0 && (!is_traced || is_sandboxed || effect != Effect::Resumed) {
            return Ok(Thread::Undisturbed(snapshot.call().map(|call| {
                let frame = Frame { stack_pointer: call.stack_pointer, ..Frame::default() };
                Context::new(frame, RED_ZONE, call.arguments)
            })));
        } else if is_sandboxed {
            return Err(Error::Sandboxed);
        }
        let handle = match effect {
            Effect::CutShort => None,
            _ if is_traced => return self.seize(id, sleep),
            // The callers have to be those of this very call.
            _ if sleep.map_or(Ok(false), |sleep| self.is_still_in(id, &sleep).map(|is| !is))? => {
                return Ok(Thread::New);
            }
            _ => self.signal(id, &snapshot)?,
        };
        let is_asleep = snapshot.status.state == State::Sleeping;
        match handle {
            Some(handle) => Ok(Thread::Asked(handle, sleep)),
            None if self.is_emulators_own(id, &snapshot) => Ok(Thread::Gone),
            None if is_asleep && waited > SLEEPER_TIMEOUT => Err(Error::ThreadWouldNotStop),
            // Threads block signals for a moment as they start and end, and waits do end.
            None => Ok(Thread::New),
        }
    }

    /// A sleeper that the tracer has attached to stops when it takes a signal. This sees to its wait.
    fn stopped_by_signal(&self, id: ThreadId) -> Result<Option<Thread>, Error> {
        let Method::Tracer = self.method else { return Ok(None) };
        let mut tracee = Tracee::new(id);
        Ok(tracee.poll(|| None)?.map(|it| Thread::Stopped(StopHandle::Traced(tracee), it)))
    }

    /// An emulator has a thread of its own, which sleeps with every signal blocked.
    fn is_emulators_own(&self, id: ThreadId, thread: &Snapshot) -> bool {
        self.shared.is_emulated
            && thread.status.state == State::Sleeping
            && (self.shared.stacks_of)(id).own.is_empty()
    }

    fn seize(&mut self, id: ThreadId, sleep: Option<Sleep>) -> Result<Thread, Error> {
        match Tracee::seize(id) {
            Some(tracee) => Ok(Thread::Asked(StopHandle::Traced(tracee), sleep)),
            None if self.snapshot_of(id)?.is_none() => Ok(Thread::Gone),
            None => {
                self.was_refused = true;
                Err(Error::ThreadWouldNotStop)
            }
        }
    }

    fn signal(&mut self, id: ThreadId, thread: &Snapshot) -> Result<Option<StopHandle>, Error> {
        let Shared { reader, stacks_of, filter, is_emulated, .. } = *self.shared;
        let chooser = Chooser { tasks: self.tasks()?, reader, filter, is_emulated };
        let Method::Signals(session) = &mut self.method else { return Ok(None) };
        let session = session.get_or_insert_with(Session::begin);
        let signal = chooser.signal_for(id, thread, &stacks_of(id), session);
        let mailbox = match signal {
            Some(signal) if may_lose_its_signal_stack(id, session) => {
                session.ask_on_own_stack(id, signal)?
            }
            Some(signal) => session.ask(id, signal)?,
            None => return Ok(None),
        };
        Ok(Some(StopHandle::Signalled(mailbox)))
    }

    fn poll(
        &mut self,
        id: ThreadId,
        mut handle: StopHandle,
        sleep: Option<Sleep>,
    ) -> Result<Thread, Error> {
        let shared = self.shared;
        // Asked only once the thread has stopped, when its stack can no longer change.
        let seen = || {
            sleep
                .filter(|sleep| sleep.callers == shared.callers(&sleep.call))
                .map(|sleep| sleep.call)
        };
        let stopped = match (&mut handle, &mut self.method) {
            (StopHandle::Traced(tracee), _) => tracee.poll(seen)?,
            (StopHandle::Signalled(mailbox), Method::Signals(Some(session))) => {
                session.poll(mailbox, seen)?
            }
            _ => None,
        };
        Ok(match stopped {
            Some(stopped) => Thread::Stopped(handle, stopped),
            None if self.tasks()?.status(id)?.is_none() => Thread::Gone,
            None => Thread::Asked(handle, sleep),
        })
    }
}

impl Drop for World<'_> {
    fn drop(&mut self) {
        for at in 0..self.threads.len() {
            if let (id, Thread::Undisturbed(_) | Thread::StillAsleep(..) | Thread::New) =
                self.threads[at]
            {
                if let Ok(Some(stopped)) = self.stopped_by_signal(id) {
                    self.threads[at].1 = stopped;
                }
            }
        }
        self.remember_signal_stacks();
        let mut replayed = REPLAYED.lock().unwrap_or_else(PoisonError::into_inner);
        replayed.truncate(0);
        while let Some((id, thread)) = self.threads.pop() {
            match thread {
                Thread::Stopped(_, stopped) | Thread::StillAsleep(_, stopped)
                    if stopped.is_replayed =>
                {
                    // Without its entry, the thread is only stopped again.
                    let _ = replayed.push((id, stopped));
                }
                _ => {}
            }
        }
    }
}
