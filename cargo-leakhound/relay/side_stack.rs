//! Moves work off the program's stack, which may have only 16 KiB. Our paths and texts would not fit there.

use std::ptr::null_mut;

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, ucontext_t};

const SIZE: usize = 256 << 10;

type Work<'a> = &'a mut dyn FnMut();

extern "C" fn enter(work: &mut Work<'_>) {
    work();
}

/// Runs `work` on a stack that is unmapped afterwards, or here if there is no memory for one.
#[inline(never)]
pub fn run(mut work: Work<'_>) {
    // SAFETY: the two contexts lie at the start of a new mapping, and the stack is the rest of it. On the targets
    // that have the relay, glibc passes a whole pointer to `enter`, which returns to the first context.
    unsafe {
        let mapping = libc::mmap(
            null_mut(),
            SIZE,
            PROT_READ | PROT_WRITE,
            MAP_PRIVATE | MAP_ANONYMOUS,
            -1,
            0,
        );
        if mapping == MAP_FAILED {
            return work();
        }
        let [outer, inner, end] = [0, 1, 2].map(|at| mapping.cast::<ucontext_t>().add(at));
        libc::getcontext(inner);
        (*inner).uc_stack.ss_sp = end.cast();
        (*inner).uc_stack.ss_size = SIZE - 2 * size_of::<ucontext_t>();
        (*inner).uc_link = outer;
        let enter = std::mem::transmute::<extern "C" fn(&mut Work<'_>), extern "C" fn()>(enter);
        libc::makecontext(inner, enter, 1, &raw mut work);
        libc::swapcontext(outer, inner);
        libc::munmap(mapping, SIZE);
    }
}
