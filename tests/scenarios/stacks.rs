//! Stacks that are nearly full, or that are not the thread's own.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain calls of the C library")]

use std::hint::black_box;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use crate::harness::Need::{Glibc, Native, Scan};
use crate::harness::{Program, Test, block, leak, leak_once, run, spawn_known};
use crate::sandboxes::run_both_ways;
use crate::waits::wait_for_sleepers;

/// Calls `then` with about `left` bytes of the thread's stack unused.
fn with_stack_left(left: usize, then: &dyn Fn()) {
    #[inline(never)]
    fn descend(floor: usize, then: &dyn Fn()) {
        let frame = [0_u8; 32];
        if black_box(&frame).as_ptr().addr() > floor {
            descend(floor, then)
        } else {
            then()
        }
        black_box(&frame);
    }
    let (mut bottom, mut size) = (null_mut(), 0);
    unsafe {
        let mut attributes = std::mem::zeroed();
        libc::pthread_getattr_np(libc::pthread_self(), &raw mut attributes);
        libc::pthread_attr_getstack(&raw const attributes, &raw mut bottom, &raw mut size);
        libc::pthread_attr_destroy(&raw mut attributes);
    }
    descend(bottom.addr() + left, then);
}

fn number(name: &str) -> usize {
    std::env::var(name).unwrap().parse().unwrap()
}

fn pause_for_ever() {
    loop {
        unsafe { libc::pause() };
    }
}

/// Runs `body` as a signal handler on a local array of `BYTES`, above a live frame. That frame has
/// the only pointer to a block, and must not change.
fn on_a_local_array<const BYTES: usize>(body: extern "C" fn(i32)) {
    #[inline(never)]
    fn enter(stack: &mut [u8], body: extern "C" fn(i32)) {
        let inverted = thread::spawn(|| !block(444).addr()).join().unwrap();
        let mut frame = [0xAA_usize; 5000];
        black_box(&mut frame)[2500] = !inverted;
        unsafe {
            let ours = libc::stack_t {
                ss_sp: stack.as_mut_ptr().cast(),
                ss_size: stack.len(),
                ss_flags: 0,
            };
            let (mut before, mut action): (_, libc::sigaction) =
                (std::mem::zeroed(), std::mem::zeroed());
            assert_eq!(libc::sigaltstack(&raw const ours, &raw mut before), 0);
            (action.sa_sigaction, action.sa_flags) = (body as usize, libc::SA_ONSTACK);
            libc::sigaction(libc::SIGUSR1, &raw const action, null_mut());
            libc::raise(libc::SIGUSR1);
            libc::sigaltstack(&raw const before, null_mut());
        }
        assert_eq!(black_box(&frame).iter().filter(|&&word| word != 0xAA).count(), 1);
        leakhound::ignore(frame[2500] as *const u8);
    }
    enter(&mut [0; BYTES], body);
}

pub const TESTS: &[Test] = &[
    test!(allocating_checking_and_exiting_with_little_stack_left, Scan, Native),
    test!(stopping_a_thread_with_little_stack_left, Scan, Native),
    test!(a_c_thread_with_little_stack_left_gets_no_signal, Scan, Native),
    test!(the_frames_below_a_local_stack_are_unchanged_and_are_roots, Scan, Native),
    test!(allocating_on_a_local_array_of_10_kib_stays_inside_it, Scan, Native, Glibc),
    test!(the_frames_below_another_threads_local_stack_are_roots, Scan, Native),
    test!(a_stop_spares_the_frames_of_a_handler_that_allocates, Scan, Native),
];

/// A WebAssembly runtime's handler of traps is one such.
fn a_stop_spares_the_frames_of_a_handler_that_allocates() {
    static IS_HANDLING: AtomicBool = AtomicBool::new(false);
    extern "C" fn handler(_: i32) {
        let (frame, held) = ([0xAA_u8; 4000], black_box(vec![1_u8; 70]));
        black_box(&frame);
        IS_HANDLING.store(true, SeqCst);
        while IS_HANDLING.load(SeqCst) {
            drop(black_box(Vec::<u8>::with_capacity(40 << 20)));
        }
        assert!(black_box(&frame).iter().all(|&byte| byte == 0xAA) && held.len() == 70);
    }
    let runs = run_both_ways(|| {
        let worker = thread::spawn(|| on_a_local_array::<100_000>(handler));
        while !IS_HANDLING.load(SeqCst) {
            thread::yield_now();
        }
        for _ in 0..10 {
            assert_eq!(leakhound::find_leaks(|| leak(33)).1.bytes(), 33);
        }
        IS_HANDLING.store(false, SeqCst);
        worker.join().unwrap();
    });
    let _ = runs.map(|run| run.runs_clean());
}

fn allocating_checking_and_exiting_with_little_stack_left() {
    const WORK: [(usize, fn()); 4] = [
        (4000, || black_box(vec![1_u8; 10]).reserve(5000)),
        (5000, || assert_eq!(leakhound::leaks().bytes(), 33)),
        (7000, || assert_eq!(leakhound::find_leaks(|| leak(20)).1.bytes(), 20)),
        (5000, || std::process::exit(0)),
    ];
    for which in 0..WORK.len() {
        let program = Program::new(|| {
            leak_once();
            let (left, work) = WORK[number("WHICH")];
            thread::spawn(move || with_stack_left(left, &work)).join().unwrap();
        });
        let run = program.env("WHICH", which.to_string()).run();
        assert_eq!(run.status.code(), Some(23), "case {which}: {}", run.stderr);
        run.leaks(33, 1);
    }
}

fn stopping_a_thread_with_little_stack_left() {
    let runs = run_both_ways(|| {
        leak_once();
        spawn_known(|| with_stack_left(600, &pause_for_ever));
        wait_for_sleepers(1);
    });
    let _ = runs.map(|run| run.leaks(33, 1));
}

fn a_c_thread_with_little_stack_left_gets_no_signal() {
    extern "C" fn work(_: *mut libc::c_void) -> *mut libc::c_void {
        with_stack_left(600, &pause_for_ever);
        null_mut()
    }
    let [traced, signalled] = run_both_ways(|| {
        leak_once();
        assert_eq!(
            unsafe { libc::pthread_create(&mut std::mem::zeroed(), null_mut(), work, null_mut()) },
            0
        );
        wait_for_sleepers(1);
    });
    traced.leaks(33, 1);
    signalled.says("incomplete").exits(24);
}

fn the_frames_below_a_local_stack_are_unchanged_and_are_roots() {
    extern "C" fn body(_: i32) {
        black_box(vec![1_u8; 10]).reserve(5000);
        assert_eq!(leakhound::leaks().bytes(), 33);
        leakhound::check(|| black_box(Box::new(1)));
        assert_eq!(crate::forks::in_a_child(|| unsafe { libc::_exit(0) }), 0);
    }
    run(|| {
        leak_once();
        on_a_local_array::<{ 24 << 10 }>(body);
    })
    .leaks(33, 1);
}

fn allocating_on_a_local_array_of_10_kib_stays_inside_it() {
    run(|| {
        #[cfg(target_env = "gnu")]
        unsafe {
            extern "C" fn coroutine() {
                let mut bytes = black_box(vec![1_u8; 10]);
                [5000, 5001, 3 << 20]
                    .into_iter()
                    .for_each(|more| black_box(&mut bytes).reserve_exact(more));
            }
            let mut array = [0xAA_u8; 26 << 10];
            let [mut here, mut there]: [libc::ucontext_t; 2] = std::mem::zeroed();
            libc::getcontext(&raw mut there);
            (there.uc_stack.ss_sp, there.uc_stack.ss_size) =
                (array[16 << 10..].as_mut_ptr().cast(), 10 << 10);
            there.uc_link = &raw mut here;
            libc::makecontext(&raw mut there, coroutine, 0);
            libc::swapcontext(&raw mut here, &raw const there);
            print!("{}", black_box(&array).iter().take_while(|&&byte| byte == 0xAA).count());
        }
    })
    .runs_clean()
    .stdout
    .parse()
    .map(|untouched: usize| assert!((16 << 10..26 << 10).contains(&untouched), "{untouched}"))
    .unwrap();
}

fn the_frames_below_another_threads_local_stack_are_roots() {
    extern "C" fn body(_: i32) {
        pause_for_ever();
    }
    let runs = run_both_ways(|| {
        thread::spawn(|| on_a_local_array::<{ 64 << 10 }>(body));
        wait_for_sleepers(1);
        leak_once();
    });
    let _ = runs.map(|run| run.leaks(33, 1));
}
