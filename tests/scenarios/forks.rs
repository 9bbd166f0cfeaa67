//! Programs that fork at awkward moments.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain calls of the C library")]

use std::hint::black_box;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::thread::{self, sleep};

use crate::harness::Need::{Fixtures, Native, Scan};
use crate::harness::{Test, leak, leak_once, on_a_thread, run};
use crate::hazards::{MOMENT, churn};

/// Runs `child` in a forked process, and returns its exit status.
pub fn in_a_child(child: impl FnOnce()) -> i32 {
    unsafe {
        let id = libc::fork();
        if id == 0 {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            child();
            std::process::exit(0);
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(id, &raw mut status, 0), id);
        assert!(libc::WIFEXITED(status));
        libc::WEXITSTATUS(status)
    }
}

/// A handler for the finaliser below to register, if it is not null.
static LATE: AtomicPtr<libc::c_void> = AtomicPtr::new(null_mut());

#[cfg(target_env = "gnu")]
#[used]
#[unsafe(link_section = ".fini_array")]
static REGISTER_LATE: extern "C" fn() = {
    unsafe extern "C" {
        fn on_exit(handler: *mut libc::c_void, argument: *mut libc::c_void) -> i32;
    }
    extern "C" fn register() {
        if !LATE.load(SeqCst).is_null() {
            unsafe { on_exit(LATE.load(SeqCst), null_mut()) };
        }
    }
    register
};

/// A library's fork handler, older than the tracker's, that takes a lock.
static OLDER_LOCK: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array.00150")]
static REGISTER_EARLY: extern "C" fn() = {
    extern "C" fn wait_for_lock() {
        while OLDER_LOCK.load(SeqCst) {
            thread::yield_now();
        }
    }
    extern "C" fn register() {
        unsafe { libc::pthread_atfork(Some(wait_for_lock), None, None) };
    }
    register
};

pub const TESTS: &[Test] = &[
    test!(an_older_fork_handler_waits_for_a_thread_that_allocates, Scan, Native),
    test!(forking_while_others_allocate, Scan, Native),
    test!(forking_late_in_the_exit, Scan, Fixtures),
    test!(a_child_answers_only_for_its_own_leaks, Scan, Native),
    test!(a_child_counts_only_its_own_heap_errors, Scan, Native),
    test!(forking_while_another_thread_holds_the_loaders_lock, Scan, Native),
    test!(forking_while_a_report_reads_symbols, Scan, Native),
];

fn an_older_fork_handler_waits_for_a_thread_that_allocates() {
    run(|| {
        let holder = thread::spawn(|| {
            OLDER_LOCK.store(true, SeqCst);
            sleep(MOMENT);
            churn();
            OLDER_LOCK.store(false, SeqCst);
            sleep(MOMENT);
        });
        while !OLDER_LOCK.load(SeqCst) {
            thread::yield_now();
        }
        assert_eq!(in_a_child(|| on_a_thread(churn)), 0);
        holder.join().unwrap();
        leak_once();
    })
    .leaks(33, 1);
}

fn forking_while_others_allocate() {
    run(|| {
        // std holds a lock while it starts a thread, which the child's exit would wait for.
        let (started, stop) = (std::sync::Barrier::new(4), AtomicBool::new(false));
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    started.wait();
                    while !stop.load(SeqCst) {
                        churn();
                    }
                });
            }
            started.wait();
            (0..30).for_each(|_| assert_eq!(in_a_child(churn), 0));
            stop.store(true, SeqCst);
        });
    })
    .runs_clean();
}

fn forking_late_in_the_exit() {
    // Registered from a finaliser, it runs after the executable's own clean-up.
    extern "C" fn fork_and_allocate(_: i32, _: *mut libc::c_void) {
        let before = leakhound::Checkpoint::now();
        let _inherited = black_box(vec![1_u8; 10]);
        // A child whose fork went unnoticed would count the block as its own.
        let status =
            in_a_child(|| unsafe { libc::_exit(before.allocated_since().blocks() as i32) });
        unsafe { libc::_exit(40 + status) };
    }
    run(|| LATE.store(fork_and_allocate as *mut _, SeqCst)).exits(40);
}

fn a_child_answers_only_for_its_own_leaks() {
    let run = run(|| {
        leak_once();
        assert_eq!(in_a_child(|| on_a_thread(|| leak(514))), 23);
    });
    assert_eq!(run.exits(23).all(r"^SUMMARY: \w+: (\d+)"), ["514", "33"]);
}

// It is a real test only with an unwinder that takes that lock, as `.ci/cross msrv` has.
fn forking_while_another_thread_holds_the_loaders_lock() {
    static IS_HELD: AtomicBool = AtomicBool::new(false);
    unsafe extern "C" fn hold(_: *mut libc::dl_phdr_info, _: usize, _: *mut libc::c_void) -> i32 {
        IS_HELD.store(true, SeqCst);
        while IS_HELD.load(SeqCst) {
            sleep(MOMENT);
        }
        1
    }
    run(|| {
        let holder = thread::spawn(|| unsafe { libc::dl_iterate_phdr(Some(hold), null_mut()) });
        while !IS_HELD.load(SeqCst) {
            thread::yield_now();
        }
        assert_eq!(in_a_child(churn), 0);
        IS_HELD.store(false, SeqCst);
        holder.join().unwrap();
    })
    .runs_clean();
}

fn forking_while_a_report_reads_symbols() {
    run(|| {
        let reporter = thread::spawn(|| drop(leakhound::live()));
        while !reporter.is_finished() {
            let report_and_end = || unsafe {
                libc::alarm(60);
                let _listed = black_box(vec![1_u8; 10]);
                libc::_exit(leakhound::live().is_empty().into());
            };
            sleep(MOMENT / 10);
            assert_eq!(in_a_child(report_and_end), 0);
        }
    })
    .exits(0);
}

fn a_child_counts_only_its_own_heap_errors() {
    let run = crate::harness::run_with("format=json", || {
        let (block, layout) = (crate::harness::block(8), std::alloc::Layout::new::<[u8; 8]>());
        (0..2).for_each(|_| unsafe { std::alloc::dealloc(black_box(block), layout) });
        assert_eq!(in_a_child(crate::harness::leak_once), 23);
    });
    assert_eq!(run.exits(23).first(r#""heap_errors": ?(\d+)"#), "0");
}
