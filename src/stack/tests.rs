//! The fast unwinder must give what the platform's own unwinder gives.

use std::hint::black_box;

use super::*;

thread_local! {
    /// How often this thread has used the platform's unwinder.
    pub static TRACES: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Whether the fast unwinder can follow the current stack, or has to hand it to the platform's.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Unwinder {
    Fast,
    Platform,
}

/// Captures the stack both ways, twice, since the second capture may come from a cache.
#[inline(never)]
pub fn compare(expected: Unwinder) {
    let local = crate::thread::local();
    local.busy(|_| local.register());
    for _ in 0..black_box(2) {
        let traces_before = TRACES.get();
        let fast = frames_of(capture(&Busy::vouched_for(), &local.stack, MAX_CONTEXT));
        let used = if TRACES.get() == traces_before { Unwinder::Fast } else { Unwinder::Platform };
        assert_eq!(used, if sys::HAS_RULES { expected } else { Unwinder::Platform });
        // The two are in different places in this function, so only its callers can match.
        let mut callers = Vec::new();
        let here = std::ptr::from_ref(&callers).addr();
        let mut has_left = false;
        backtrace::trace(|frame| {
            has_left |= frame.sp().addr() > here;
            callers.extend(
                Some(sys::code_address(frame.ip().addr()))
                    .filter(|&address| has_left && address != 0),
            );
            true
        });
        // LLVM's unwinder leaves out a last frame that has no unwind data, such as musl's `__clone`.
        let is_left_out = |&last: &usize| {
            sys::read_rule(last) == sys::Rule::Outermost && callers.last() != Some(&last)
        };
        let fast = &fast
            [..fast.len() - usize::from(sys::HAS_RULES && fast.last().is_some_and(is_left_out))];
        assert!(!callers.is_empty() && fast.len() > callers.len());
        assert_eq!(fast[fast.len() - callers.len()..], callers);
    }
}

#[inline(never)]
fn descend(path: u64, depth: u32) {
    #[repr(align(256))]
    struct Aligned(#[allow(dead_code)] u8);

    #[inline(never)]
    fn realigned(path: u64, depth: u32) {
        let local = Aligned(0);
        descend(path, depth);
        black_box(&local);
    }

    /// Two of these have frames of one size, so their callees run at the same depth.
    #[inline(never)]
    fn through<const ID: u8, const SIZE: usize>(path: u64, depth: u32) {
        let local = [ID; SIZE];
        descend(path, depth);
        black_box(&local);
    }

    let Some(depth) = depth.checked_sub(1) else { return compare(Unwinder::Fast) };
    [through::<0, 8>, through::<1, 8>, through::<2, 40_000>, realigned][path as usize % 4](
        path / 4,
        depth,
    );
    black_box(());
}

#[test]
fn recursion_through_varied_and_realigned_frames() {
    sys::test_stacks::prepare();
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..3000 {
        descend(random.u64(..), random.u32(..7));
    }
    descend(random.u64(..), 30);
}

#[test]
fn signal_handlers_coroutines_and_libraries_that_are_unloaded() {
    extern "C" fn usual() {
        compare(Unwinder::Fast);
        black_box(());
    }
    extern "C" fn unusual() {
        compare(Unwinder::Platform);
        black_box(());
    }
    sys::test_stacks::prepare();
    sys::test_stacks::visit(usual, unusual);
}
