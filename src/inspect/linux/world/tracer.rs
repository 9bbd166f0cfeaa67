//! Stops threads with ptrace, from a helper process that shares our memory.
//!
//! This is the gentlest way. It needs none of the thread's stack and no signal that the thread
//! could block. The kernel resumes most waits by itself, and tells exactly which call any other
//! was.
//!
//! It has one side effect. The kernel drops a signal that the program ignores, such as SIGCHLD, unless
//! that is for a traced thread. Then it wakes another thread, whose wait may fail with EINTR. So
//! sleepers are traced too, without being stopped.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;

use super::{Stopped, waits};
use crate::base::List;
use crate::sys::Error;
use crate::sys::linux::procfs::{ProcFile, Syscall};
use crate::sys::linux::registers::{Registers, VECTOR_SETS};
use crate::sys::unix::errno;
use crate::sys::{ThreadId, defer_signals};

const STACK_BYTES: usize = 512 << 10;
/// Room for the largest set of registers that a CPU has.
const MAX_VECTOR_WORDS: usize = 2048;
const GENERAL_SET: usize = 1;

/// Runs `work` in a helper process, while this thread waits. A thread may not trace its own
/// process. Returns false if there can be no helper.
pub fn in_helper_process(mut work: &mut dyn FnMut()) -> bool {
    extern "C" fn run(work: *mut c_void) -> i32 {
        // SAFETY: this is the argument from below, whose owner is waiting.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() };
        0
    }
    let Ok(mut stack) = List::<u128>::with_capacity(STACK_BYTES / 16) else { return false };
    if !children_share_our_pid_namespace() {
        return false;
    }
    // The helper gets a copy of the program's signal handlers, and a terminal's Ctrl-C reaches it too. It must
    // not run them, so it starts with signals blocked.
    let _inherited = defer_signals();
    // With no signal to send when it ends, the helper is hidden from the program's own `wait`.
    let flags = libc::CLONE_VM
        | libc::CLONE_FS
        | libc::CLONE_FILES
        | libc::CLONE_VFORK
        | libc::CLONE_UNTRACED;
    // SAFETY: the stack is the helper's alone. It uses this thread's thread-locals, but
    // `CLONE_VFORK` keeps this thread from running until the helper has ended.
    unsafe {
        let top = stack.as_mut_ptr().byte_add(STACK_BYTES).cast();
        let helper = libc::clone(run, top, flags, (&raw mut work).cast());
        while helper > 0
            && libc::syscall(libc::SYS_wait4, helper, 0, libc::__WALL, 0) < 0
            && errno().get() == libc::EINTR
        {}
        helper > 0
    }
}

/// After `unshare(CLONE_NEWPID)`, the next child becomes the new namespace's first process. If that were our
/// helper, its exit would close the namespace, and the program's own `fork` would fail.
fn children_share_our_pid_namespace() -> bool {
    let namespace = |path: &CStr| {
        let mut name = [0_u8; 32];
        // SAFETY: the kernel writes at most `name.len()` bytes.
        unsafe { libc::readlink(path.as_ptr(), name.as_mut_ptr().cast(), name.len()) };
        name
    };
    let for_children = c"/proc/thread-self/ns/pid_for_children";
    // Until that first child, the link is there but leads nowhere. gVisor has no such link.
    let mut link = MaybeUninit::uninit();
    // SAFETY: the kernel writes one `stat`.
    let has_link = unsafe { libc::lstat(for_children.as_ptr(), link.as_mut_ptr()) } == 0;
    !has_link || namespace(c"/proc/thread-self/ns/pid") == namespace(for_children)
}

/// By default, the security module Yama lets no child trace its parent. This allows it while it lives.
///
/// A process can name only one tracer, and cannot ask whom it has named. So this erases the program's
/// own choice, and is only for a program that has ended.
pub struct YamaException;

impl YamaException {
    /// Fails unless Yama is what stands in the way.
    pub fn new() -> Option<Self> {
        let mut buffer = [0; 4];
        let scope = ProcFile::open(c"/proc/sys/kernel/yama/ptrace_scope")?.fill(&mut buffer)?;
        // SAFETY: it changes only who may trace this process.
        (scope.starts_with(b"1")
            && unsafe { libc::prctl(libc::PR_SET_PTRACER, std::process::id() as usize, 0, 0, 0) }
                == 0)
            .then(|| Self)
    }
}

impl Drop for YamaException {
    fn drop(&mut self) {
        // SAFETY: it changes only who may trace this process.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, 0_usize, 0, 0, 0) };
    }
}

/// A thread that the helper process may be tracing. Once it has stopped, it is let go when this is
/// dropped.
pub struct Tracee {
    id: ThreadId,
    /// Set once it has stopped: one of the program's signals, which stopped it before we did and has
    /// to be passed on, or 0.
    signal: Option<usize>,
}

impl Tracee {
    pub fn new(id: ThreadId) -> Self {
        Self { id, signal: None }
    }

    /// From now on, the thread stops when it takes a signal. This does not wake it.
    pub fn attach(&self) {
        // SAFETY: the request takes no address.
        unsafe { self.request(libc::PTRACE_SEIZE as _, 0, 0) };
    }

    /// Asks the thread to stop. Fails if it has ended, or may not be traced.
    pub fn seize(id: ThreadId) -> Option<Self> {
        let tracee = Self::new(id);
        tracee.attach();
        // SAFETY: the request takes no address.
        unsafe { tracee.request(libc::PTRACE_INTERRUPT as _, 0, 0) }.then_some(tracee)
    }

    /// # Safety
    /// `address` and `data` are what `request` needs them to be.
    unsafe fn request(&self, request: usize, address: usize, data: usize) -> bool {
        // SAFETY: the caller vouches for the arguments.
        unsafe { libc::syscall(libc::SYS_ptrace, request, self.id, address, data) == 0 }
    }

    /// Reads or writes one set of registers, and returns its size.
    ///
    /// # Safety
    /// Any bytes make a valid `T`. Registers that are written leave the thread's work as it was.
    unsafe fn transfer<T: ?Sized>(
        &self,
        request: usize,
        set: usize,
        data: &mut T,
    ) -> Option<usize> {
        let iov_len = size_of_val(data);
        let mut buffer = libc::iovec { iov_base: std::ptr::from_mut(data).cast(), iov_len };
        // SAFETY: the kernel keeps to the buffer.
        unsafe { self.request(request, set, (&raw mut buffer).expose_provenance()) }
            .then_some(buffer.iov_len)
    }

    /// `None` until the thread has stopped. `seen` gives the call that it was asleep in.
    pub fn poll(
        &mut self,
        seen: impl FnOnce() -> Option<Syscall>,
    ) -> Result<Option<Stopped>, Error> {
        let (mut status, mut registers) = (0, Registers::default());
        let options = libc::WNOHANG | libc::__WALL;
        // SAFETY: `status` is valid for writing. The C library's `waitpid` could cancel the thread.
        let id = unsafe { libc::syscall(libc::SYS_wait4, self.id, &raw mut status, options, 0) };
        if id <= 0 || !libc::WIFSTOPPED(status) {
            return Ok(None);
        }
        let is_event = status >> 16 != 0;
        self.signal = Some(if is_event { 0 } else { libc::WSTOPSIG(status) as usize });
        let get = libc::PTRACE_GETREGSET as _;
        // SAFETY: registers are plain numbers.
        unsafe { self.transfer(get, GENERAL_SET, &mut registers) }
            .ok_or(Error::ThreadWouldNotStop)?;
        let mut stopped = Stopped::new(registers.context());
        if let Some(call) =
            registers.interrupted_call(seen().as_ref()).filter(waits::can_be_replayed)
        {
            let store = registers.replay(&call);
            // SAFETY: the kernel says that this call has done nothing. The words go below all that
            // the thread uses of its stack.
            stopped.is_replayed = unsafe {
                let poke = |at, word| self.request(libc::PTRACE_POKEDATA as _, at, word);
                store.is_none_or(|(at, [first, second])| poke(at, first) && poke(at + 8, second))
                    && self
                        .transfer(libc::PTRACE_SETREGSET as _, GENERAL_SET, &mut registers)
                        .is_some()
            };
        }
        let mut words = [0_usize; MAX_VECTOR_WORDS];
        // SAFETY: as above.
        let bytes =
            VECTOR_SETS.iter().find_map(|&set| unsafe { self.transfer(get, set, &mut words) });
        stopped
            .add_vectors(words[..bytes.ok_or(Error::ThreadWouldNotStop)? / 8].iter().copied())?;
        Ok(Some(stopped))
    }
}

impl Drop for Tracee {
    /// A thread that was not seen to stop may have just taken a signal, which detaching would discard.
    /// The kernel releases that one when the helper exits.
    fn drop(&mut self) {
        if let Some(signal) = self.signal {
            // SAFETY: the request takes no address.
            unsafe { self.request(libc::PTRACE_DETACH as _, 0, signal) };
        }
    }
}
