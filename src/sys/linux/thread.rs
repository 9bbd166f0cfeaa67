//! Facts about the current thread.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::OnceLock;

use super::modules;
use crate::sys::List;
use crate::sys::{self, HoldBlock, ShortName};

pub type ThreadId = i32;

const MAX_NAME: usize = 64 << 10;

pub fn thread_id() -> ThreadId {
    // SAFETY: it has no preconditions.
    unsafe { libc::syscall(libc::SYS_gettid) as ThreadId }
}

pub fn is_main_thread() -> bool {
    // Asked once, at start: a sandbox that comes later may forbid it.
    static PROCESS: OnceLock<u32> = OnceLock::new();
    thread_id() as u32 == *PROCESS.get_or_init(std::process::id)
}

/// The current thread's own stack. `here` is an address in the one that the program is using.
pub fn stack_bounds(here: usize) -> Option<Range<usize>> {
    let initial = is_main_thread().then(initial_stack).filter(|stack| stack.contains(&here));
    initial.or_else(pthread_stack)
}

/// For this stack glibc would read `/proc`, and musl would give only what is in use so far.
fn initial_stack() -> Range<usize> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for writing. The kernel puts these random bytes above all frames.
    let top = unsafe {
        libc::getrlimit(libc::RLIMIT_STACK, &raw mut limit);
        libc::getauxval(libc::AT_RANDOM) as usize & !15
    };
    // The limit also counts the arguments and the environment, which may take a quarter of it.
    top.saturating_sub(limit.rlim_cur.min(1 << 30) as usize / 4 * 3)..top
}

/// An address that only the main thread's first frame lies above. Unwinding from a library's
/// constructor does not lead to that frame, since the loader has called it.
pub fn first_frame_of_main() -> Option<usize> {
    #[cfg(target_env = "gnu")]
    {
        /// `_start` aligns the stack and pushes two words.
        const FIRST_FRAME: usize = 32;
        unsafe extern "C" {
            static __libc_stack_end: usize;
        }
        // SAFETY: glibc sets it before any code of ours runs.
        unsafe { __libc_stack_end }.checked_sub(FIRST_FRAME)
    }
    #[cfg(not(target_env = "gnu"))]
    None
}

fn pthread_stack() -> Option<Range<usize>> {
    let mut attributes = MaybeUninit::uninit();
    let (mut start, mut size) = (std::ptr::null_mut(), 0);
    // SAFETY: the attributes are read only once `pthread_getattr_np` has filled them.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &raw mut start, &raw mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some(start.addr()..start.addr() + size)
}

/// Whether a thread's thread-locals lie in its stack's mapping, and are reset when that is reused.
/// A library's may come from `malloc`.
pub fn stack_holds_thread_locals() -> bool {
    modules::has_static_thread_locals()
}

/// The part of the current thread's `stack` that owns nothing once the thread has ended. A C
/// thread's descriptor, at the top, keeps its result until it is joined.
pub fn dead_stack(stack: Range<usize>, started_by_std: bool) -> Range<usize> {
    let descriptor = sys::unix::thread_handle();
    if !started_by_std && stack.contains(&descriptor) {
        return stack.start..descriptor;
    }
    // musl does not count the thread-locals and the descriptor, just above, as stack.
    let is_just_above =
        |locals: &Range<usize>| locals.start.wrapping_sub(stack.end) < sys::page_size();
    stack.start
        ..Some(modules::thread_locals())
            .filter(is_just_above)
            .map_or(stack.end, |locals| locals.end)
}

pub fn short_thread_name() -> ShortName {
    let mut name = [0; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name
}

/// The name that the kernel has cut to `short`.
///
/// Some thread-local of std's points at the thread's handle, which holds the name as a pointer and
/// a length. We search for such a pair, so a std that is laid out differently only leaves us with
/// the short name.
///
/// # Safety
/// The thread has only just started, so no other unmaps what its thread-locals point at. Those at the
/// `skipped` addresses may point anywhere.
pub unsafe fn full_thread_name(
    short: &ShortName,
    hold_block: HoldBlock,
    skipped: Range<usize>,
) -> Option<List<u8>> {
    const WORD: usize = size_of::<usize>();
    const HANDLE_WORDS: usize = 6;
    let prefix = short.get(..15).filter(|prefix| !prefix.contains(&0))?;
    let is_pointer = |word: &usize| (1 << 16..1 << 48).contains(&sys::untagged(*word));
    let name_in = |bytes: Range<usize>| {
        let offset = bytes.start % WORD;
        let mut words = List::<usize>::filled(0, (offset + bytes.len()).div_ceil(WORD)).ok()?;
        // SAFETY: the block is held, so no thread unmaps it.
        let mut name =
            unsafe { sys::read_if_readable(bytes.start - offset, &mut words) }.then(List::new)?;
        let copies = words.iter().flat_map(|word| word.to_ne_bytes());
        copies.skip(offset).take(bytes.len()).try_for_each(|byte| name.push(byte)).ok()?;
        (name.starts_with(prefix) && name.pop() == Some(0)).then_some(name)
    };
    // Most pairs are no name, and may point at memory that another thread is about to unmap.
    let name_at = |pair: &[usize]| {
        let (start, length) = (sys::untagged(Some(pair[0]).filter(is_pointer)?), pair[1]);
        let (bytes, mut name) =
            ((16..MAX_NAME).contains(&length).then(|| start..start + length)?, None);
        hold_block(bytes.clone(), &mut || name = name_in(bytes.clone()));
        name
    };
    let search = |may_cross_pages: bool| {
        let (locals, _) = modules::program_thread_locals();
        let slots = locals.start.next_multiple_of(WORD)..locals.end.saturating_sub(WORD - 1);
        // SAFETY: these words are the current thread's own thread-locals.
        let pointers = slots
            .step_by(WORD)
            .filter(|slot| !skipped.contains(slot))
            .map(|slot| unsafe { sys::load_word(slot) });
        pointers.filter(|word| is_pointer(word) && word % WORD == 0).take(256).find_map(|pointer| {
            let in_page = (sys::page_size() - pointer % sys::page_size()) / WORD;
            let length = if may_cross_pages { HANDLE_WORDS } else { HANDLE_WORDS.min(in_page) };
            let handle = &mut [0; HANDLE_WORDS][..length];
            // SAFETY: the caller promises that what a thread-local points at stays mapped.
            unsafe { sys::read_if_readable(pointer, handle) }
                .then(|| handle.windows(2).find_map(name_at))?
        })
    };
    // The next page need not belong to what is pointed at, so it is read only as a last resort.
    search(false).or_else(|| search(true))
}
