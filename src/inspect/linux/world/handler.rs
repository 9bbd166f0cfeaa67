//! Stops threads with a signal, whose handler answers through a mailbox and then waits.
//!
//! The handler may have little stack, so the scanning thread does all the work on its frame.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};
use std::time::Instant;

use super::reserved::{Loan, RESERVED};
use super::{Stopped, waits};
use crate::base::{List, OutOfMemory};
use crate::inspect::view::STOP_TIMEOUT;
use crate::sys::linux::procfs::Syscall;
use crate::sys::linux::registers::Interrupted;
use crate::sys::unix::{Handler, HandlerFn, errno, range_of_signal_stack};
use crate::sys::{self, Backoff, Error, ThreadId, thread_id};

/// Debuggers pass it on silently, and by default it is ignored.
pub const SIGNAL: i32 = libc::SIGURG;
/// Sent in `si_errno` with [`RESERVED`], to tell ours from glibc's.
const OURS: i32 = 0x1EA4;

// A mailbox's state. It is `FREE`, or a thread's id plus one of the others.
const FREE: u32 = 0;
const ASKED: u32 = 1 << 30;
const ANSWERING: u32 = 2 << 30;
const ANSWERED: u32 = 3 << 30;

/// The newest mailbox. None is ever freed, since a signal may arrive after its scan has given up.
static MAILBOXES: AtomicPtr<Mailbox> = AtomicPtr::new(null_mut());
/// Odd while a scan holds threads still.
static SESSION: AtomicU32 = AtomicU32::new(0);
/// The program's own handler of the signal, or 0.
static PREVIOUS: AtomicUsize = AtomicUsize::new(0);
static PREVIOUS_TAKES_INFO: AtomicBool = AtomicBool::new(false);
/// glibc's handler of [`RESERVED`].
static RESERVED_OWNER: AtomicUsize = AtomicUsize::new(0);

pub struct Mailbox {
    state: AtomicU32,
    /// The handler's frame. The scan may use it in `ANSWERED`, until the session ends.
    frame: AtomicPtr<libc::ucontext_t>,
    /// The call to make again. The scan writes it, and the handler reads it once the session ends.
    replay: UnsafeCell<Option<Syscall>>,
    older: *mut Mailbox,
}

fn mailboxes() -> impl Iterator<Item = &'static Mailbox> {
    // SAFETY: mailboxes are published whole, and never freed.
    let follow = |link: *mut Mailbox| unsafe { link.as_ref() };
    std::iter::successors(follow(MAILBOXES.load(Acquire)), move |mailbox| follow(mailbox.older))
}

impl Mailbox {
    fn change(&self, from: u32, to: u32) -> bool {
        self.state.load(Relaxed) == from
            && self.state.compare_exchange(from, to, AcqRel, Acquire).is_ok()
    }

    /// Fails if the thread has begun to answer.
    pub fn withdraw(&self) -> bool {
        self.change(self.state.load(Relaxed) & !ANSWERED | ASKED, FREE)
    }
}

fn futex(operation: i32, value: u32) {
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the word is a static, and there is no timeout.
    unsafe { libc::syscall(libc::SYS_futex, SESSION.as_ptr(), operation, value, 0_usize) };
}

/// Threads stay stopped until this is dropped. A `lock_all` ensures that there is one at a time.
pub struct Session {
    handler: Handler,
    loan: Option<Loan>,
}

impl Session {
    pub fn begin() -> Self {
        SESSION.fetch_add(1, AcqRel);
        let previous = Handler::current(SIGNAL);
        PREVIOUS_TAKES_INFO.store(previous.sa_flags & libc::SA_SIGINFO != 0, Relaxed);
        let function = previous.sa_sigaction;
        PREVIOUS.store(if function == libc::SIG_IGN { 0 } else { function }, Release);
        Self { handler: Handler::install(SIGNAL, on_signal, libc::SA_ONSTACK), loan: None }
    }

    /// Whether the program handles our signal itself, on a signal stack.
    pub fn program_uses_signal_stack(&self) -> bool {
        self.handler.previous.sa_flags & libc::SA_ONSTACK != 0
    }

    /// Returns whether [`RESERVED`] can be sent from now on.
    pub fn borrow_reserved(&mut self) -> bool {
        if let Some(loan) = self.loan.is_none().then(Loan::new).flatten() {
            RESERVED_OWNER.store(loan.owner(), Release);
            self.loan.insert(loan).handle_like(SIGNAL);
        }
        self.loan.is_some()
    }

    pub fn ask(&mut self, id: ThreadId, signal: i32) -> Result<&'static Mailbox, OutOfMemory> {
        let mailbox = match mailboxes().find(|mailbox| mailbox.state.load(Acquire) == FREE) {
            Some(mailbox) => mailbox,
            None => {
                let (mut fresh, older) = (List::<_>::new(), MAILBOXES.load(Relaxed));
                let (state, frame) = (FREE.into(), AtomicPtr::default());
                fresh.push(Mailbox { state, frame, replay: None.into(), older })?;
                let fresh = &fresh.leak()[0];
                MAILBOXES.store(std::ptr::from_ref(fresh).cast_mut(), Release);
                fresh
            }
        };
        // SAFETY: the mailbox is free. Zero is a valid `siginfo_t`, which outlives the call.
        unsafe {
            *mailbox.replay.get() = None;
            mailbox.state.store(id as u32 | ASKED, Release);
            if signal == SIGNAL {
                // It is the call that `abort` makes, so containers allow it.
                libc::syscall(libc::SYS_tgkill, libc::getpid(), id, signal);
            } else {
                let mut info: libc::siginfo_t = std::mem::zeroed();
                (info.si_signo, info.si_code, info.si_errno) = (signal, libc::SI_QUEUE, OURS);
                libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), id, signal, &info);
            }
        }
        Ok(mailbox)
    }

    /// The same, but the handler runs on the thread's own stack. That is chosen for the whole process,
    /// so this waits until the signal has arrived.
    pub fn ask_on_own_stack(
        &mut self,
        id: ThreadId,
        signal: i32,
    ) -> Result<&'static Mailbox, Error> {
        let handler = Handler::install(SIGNAL, on_signal, 0);
        self.loan.as_ref().inspect(|loan| loan.handle_like(SIGNAL));
        let (mailbox, mut backoff) = (self.ask(id, signal)?, Backoff::default());
        let deadline = Instant::now() + STOP_TIMEOUT;
        while mailbox.state.load(Acquire) < ANSWERING {
            if Instant::now() > deadline {
                // The signal may yet arrive. The end of the session puts the program's handler back.
                std::mem::forget(handler);
                return Err(Error::ThreadWouldNotStop);
            }
            backoff.wait();
        }
        drop(handler);
        self.loan.as_ref().inspect(|loan| loan.handle_like(SIGNAL));
        Ok(mailbox)
    }

    /// `None` until the thread has answered. `seen` gives the call that it was asleep in, if
    /// nothing says that it has left that.
    pub fn poll(
        &mut self,
        mailbox: &Mailbox,
        seen: impl FnOnce() -> Option<Syscall>,
    ) -> Result<Option<Stopped>, OutOfMemory> {
        if mailbox.state.load(Acquire) < ANSWERED {
            return Ok(None);
        }
        // SAFETY: the handler leaves its frame and the mailbox alone until this session ends.
        let (frame, replay) =
            unsafe { (Interrupted(&mut *mailbox.frame.load(Relaxed)), &mut *mailbox.replay.get()) };
        let registers = frame.registers();
        *replay = registers.interrupted_call(seen().as_ref()).filter(waits::can_be_replayed);
        let (mut stopped, mut outcome) = (Stopped::new(registers.context()), Ok(()));
        stopped.is_replayed = replay.is_some();
        stopped.signal_stack = range_of_signal_stack(&frame.0.uc_stack).filter(|stack| {
            stack.contains(&mailbox.frame.load(Relaxed).addr())
                && !stack.contains(&stopped.context.frame.stack_pointer)
        });
        frame.visit_vectors(|bytes| {
            // SAFETY: these bytes are in that frame.
            let words = bytes.step_by(8).map(|address| unsafe { sys::load_word(address) });
            outcome = outcome.and(stopped.add_vectors(words));
        });
        outcome.map(|()| Some(stopped))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        for mailbox in mailboxes() {
            mailbox.withdraw();
        }
        SESSION.fetch_add(1, AcqRel);
        futex(libc::FUTEX_WAKE, i32::MAX as u32);
    }
}

extern "C" fn on_signal(signal: i32, info: *mut libc::siginfo_t, frame: *mut c_void) {
    let (error, id) = (errno().get(), thread_id() as u32);
    // The program's signal can absorb ours, so any of them may have to answer.
    let mailbox = mailboxes().find(|mailbox| mailbox.change(id | ASKED, id | ANSWERING));
    // SAFETY: the kernel passes valid pointers, and `PREVIOUS` is a handler of the kind noted.
    unsafe {
        let is_ours = match signal {
            RESERVED => (*info).si_code == libc::SI_QUEUE && (*info).si_errno == OURS,
            _ => (*info).si_code == libc::SI_TKILL && mailbox.is_some(),
        };
        let call = mailbox.and_then(|mailbox| hold_still(mailbox, id, frame.cast()));
        let mut thread = Interrupted(&mut *frame.cast());
        // A wait that one of the program's own signals would have ended has to end.
        if let Some(call) = call.filter(|_| is_ours && !has_deliverable_signal(&thread)) {
            thread.replay(&call);
        }
        errno().set(error);
        match if signal == RESERVED { &RESERVED_OWNER } else { &PREVIOUS }.load(Acquire) {
            previous if is_ours || previous == 0 => {}
            previous if signal == RESERVED || PREVIOUS_TAKES_INFO.load(Relaxed) => {
                std::mem::transmute::<usize, HandlerFn>(previous)(signal, info, frame);
            }
            previous => std::mem::transmute::<usize, extern "C" fn(i32)>(previous)(signal),
        }
    }
}

/// Waits for the end of the scan, and returns the call that has to be made again.
fn hold_still(mailbox: &Mailbox, id: u32, frame: *mut libc::ucontext_t) -> Option<Syscall> {
    let session = SESSION.load(Acquire);
    mailbox.frame.store(frame, Relaxed);
    mailbox.state.store(id | ANSWERED, Release);
    while session % 2 == 1 && SESSION.load(Acquire) == session {
        futex(libc::FUTEX_WAIT, session);
    }
    // SAFETY: the session has ended, and the mailbox is not yet free for another.
    let call = unsafe { *mailbox.replay.get() };
    mailbox.state.store(FREE, Release);
    call
}

/// Whether a signal is waiting that would run one of the program's handlers on this thread.
fn has_deliverable_signal(thread: &Interrupted<'_>) -> bool {
    // SAFETY: both sets are valid.
    unsafe {
        let mut pending = std::mem::zeroed();
        libc::sigpending(&raw mut pending);
        let is_deliverable = |signal| {
            libc::sigismember(&raw const pending, signal) == 1
                && libc::sigismember(&raw const thread.0.uc_sigmask, signal) == 0
                && Handler::current(signal).sa_sigaction > libc::SIG_IGN
        };
        (1..=64).filter(|&signal| signal != SIGNAL).any(is_deliverable)
    }
}
