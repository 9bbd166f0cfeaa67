//! Programs under seccomp filters, which kill them at a system call that they never make
//! themselves.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain calls of the C library")]

use std::arch::asm;
use std::hint::black_box;
use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, Mutex};
use std::thread;

use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS, c_long};

use crate::harness::Need::{Native, Scan};
use crate::harness::{Program, Test, leak_once, run, run_with, sleep_for_ever};
use crate::support::Run;

/// Gives the current thread, and all that it starts, a filter. It does not allocate.
fn filter(calls: &[c_long], for_these: u32, for_others: u32) {
    let step = |code, jf, k| libc::sock_filter { code, jt: 0, jf, k };
    let (load_number, skip_unless, give) = (0x20, 0x15, 6);
    let mut steps = [step(give, 0, for_others); 64];
    steps[0] = step(load_number, 0, 0);
    for (pair, &call) in steps[1..].chunks_mut(2).zip(calls) {
        pair.copy_from_slice(&[step(skip_unless, 1, call as u32), step(give, 0, for_these)]);
    }
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

/// Allows what a program needs to allocate, print and exit, and `more`.
fn allow_only(more: &[c_long]) {
    const BASICS: &[c_long] = &[
        libc::SYS_write,
        libc::SYS_brk,
        libc::SYS_mmap,
        libc::SYS_munmap,
        libc::SYS_mremap,
        // Its own `free` makes this call.
        #[cfg(target_env = "musl")]
        libc::SYS_madvise,
        libc::SYS_futex,
        libc::SYS_gettid,
        libc::SYS_sigaltstack,
        libc::SYS_rt_sigprocmask,
        libc::SYS_exit_group,
    ];
    filter(&[BASICS, more].concat(), SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
}

const READING_AND_REPORTING: &[c_long] = &[
    libc::SYS_openat,
    libc::SYS_read,
    libc::SYS_pread64,
    libc::SYS_close,
    libc::SYS_getpid,
    libc::SYS_ppoll,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
];

/// Starts a program under a filter such as a container's. There, signals have to stop threads.
pub fn in_a_container(mut program: Program) -> Program {
    const UNUSUAL: &[c_long] = &[
        libc::SYS_ptrace,
        libc::SYS_process_vm_readv,
        libc::SYS_rt_tgsigqueueinfo,
        libc::SYS_mincore,
    ];
    unsafe {
        program.command.pre_exec(|| {
            filter(UNUSUAL, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
            Ok(())
        });
    }
    program
}

/// Runs a program once where a tracer stops its threads, and once where signals do.
pub fn run_both_ways(main: fn()) -> [Run; 2] {
    [run(main), in_a_container(Program::new(main)).run()]
}

static READY: Barrier = Barrier::new(2);

pub const TESTS: &[Test] = &[
    test!(a_clean_program_need_not_even_open_a_file, Scan, Native),
    test!(a_lone_threads_leak_is_found_by_reading_files, Scan, Native),
    test!(no_thread_is_stopped_from_under_the_programs_own_filter, Scan, Native),
    test!(a_thread_with_a_filter_of_its_own_is_left_alone, Scan, Native),
    test!(an_exit_from_another_thread_leaves_main_no_signal_stack, Scan, Native),
    test!(a_check_with_no_verdict_fails_unless_that_is_allowed, Scan, Native),
    test!(a_container_gets_a_full_verdict, Scan, Native),
    test!(registers_that_a_stop_has_saved_hide_no_later_leak, Scan, Native),
];

fn a_clean_program_need_not_even_open_a_file() {
    static KEPT: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let run = run(|| {
        allow_only(&[]);
        black_box(&KEPT).lock().unwrap().extend((0..100).map(|n| n.to_string()));
        (0..20_000).for_each(|n| drop(black_box(vec![1_u8; n])));
        leakhound::check(|| drop(black_box(vec![1_u8; 3 << 20])));
        println!("working");
    });
    assert_eq!(run.runs_clean().stdout, "working\n");
}

fn a_lone_threads_leak_is_found_by_reading_files() {
    run(|| {
        leak_once();
        while std::fs::read_dir("/proc/self/task").unwrap().count() > 1 {}
        allow_only(READING_AND_REPORTING);
    })
    .leaks(33, 1);
}

fn no_thread_is_stopped_from_under_the_programs_own_filter() {
    run(|| {
        leak_once();
        thread::spawn(|| {
            READY.wait();
            sleep_for_ever()
        });
        READY.wait();
        allow_only(READING_AND_REPORTING);
    })
    .says("incomplete: .*seccomp")
    .exits(24);
}

fn a_thread_with_a_filter_of_its_own_is_left_alone() {
    let runs = run_both_ways(|| {
        leak_once();
        thread::spawn(|| {
            allow_only(&[libc::SYS_nanosleep]);
            READY.wait();
            let long = libc::timespec { tv_sec: 1000, tv_nsec: 0 };
            unsafe { libc::syscall(libc::SYS_nanosleep, &long, 0) };
        });
        READY.wait();
    });
    let _ = runs.map(|run| run.says("incomplete: .*seccomp").exits(24));
}

fn a_container_gets_a_full_verdict() {
    let program = Program::new(|| {
        leak_once();
        thread::spawn(|| {
            let held = black_box(vec![1_u8; 10]);
            READY.wait();
            while black_box(&held).len() == 10 {}
        });
        READY.wait();
    });
    in_a_container(program).run().leaks(33, 1).says(r"harness\.rs");
}

fn registers_that_a_stop_has_saved_hide_no_later_leak() {
    static IS_HELD: AtomicBool = AtomicBool::new(false);
    /// Has a block in a register while main's check stops this thread, and then loses it.
    #[inline(never)]
    fn hold_and_lose() {
        // Moving a `Vec` would leave a copy in a vector register, which is a root.
        let block = unsafe { std::alloc::alloc(std::alloc::Layout::new::<[u8; 50]>()) };
        IS_HELD.store(true, SeqCst);
        let flag = IS_HELD.as_ptr();
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("2: cmp byte ptr [{}], 0", "jne 2b", in(reg) flag, inout("rdi") block => _);
            #[cfg(target_arch = "aarch64")]
            asm!("2: ldrb w1, [{}]", "cbnz w1, 2b", in(reg) flag, inout("x0") block => _, out("x1") _);
        }
    }
    #[inline(never)]
    fn clear_dead_frames() {
        black_box(&mut [0_u8; 32 << 10]);
    }
    fn stop_it() {
        while !IS_HELD.load(SeqCst) {
            thread::yield_now();
        }
        assert_eq!(leakhound::find_leaks(leak_once).1.bytes(), 33);
        IS_HELD.store(false, SeqCst);
    }
    let own_check = run_both_ways(|| {
        let worker = thread::spawn(|| leakhound::find_leaks(hold_and_lose).1.bytes());
        stop_it();
        assert_eq!(worker.join().unwrap(), 50);
    });
    let _ = own_check.map(|run| run.runs_clean());
    let at_exit = run_both_ways(|| {
        thread::spawn(|| {
            hold_and_lose();
            clear_dead_frames();
            READY.wait();
            sleep_for_ever()
        });
        stop_it();
        READY.wait();
    });
    let _ = at_exit.map(|run| run.leaks(50, 1));
}

fn an_exit_from_another_thread_leaves_main_no_signal_stack() {
    let runs = run_both_ways(|| {
        leak_once();
        let _ = thread::spawn(|| std::process::exit(0)).join();
    });
    let _ = runs.map(|run| run.leaks(33, 1));
}

fn a_check_with_no_verdict_fails_unless_that_is_allowed() {
    fn program() {
        thread::spawn(|| {
            allow_only(&[]);
            READY.wait();
            sleep_for_ever()
        });
        READY.wait();
        leakhound::check(leak_once);
    }
    run(program).says("could not check this code, since .*seccomp").exits(101);
    run_with("strict=0", program).says("incomplete: .*seccomp").exits(0);
}
