//! Threads that wait, block signals or take them while a scan wants them to stop.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain calls of the C library")]

use std::hint::black_box;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::thread::{self, sleep};

use crate::harness::Need::{Glibc, Native, Root, Scan};
use crate::harness::{Program, Test, leak_once, run, spawn_known};
use crate::hazards::MOMENT;
use crate::sandboxes::{in_a_container, run_both_ways};
use crate::waits::wait_for_sleepers;

fn block_all_signals() -> libc::sigset_t {
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, null_mut());
        all
    }
}

/// Leaves a leak, and a thread that spins after `prepare`.
fn spin_after(prepare: fn()) {
    static SPINNING: AtomicBool = AtomicBool::new(false);
    leak_once();
    spawn_known(move || {
        prepare();
        loop {
            SPINNING.store(true, SeqCst);
        }
    });
    while !SPINNING.load(SeqCst) {
        thread::yield_now();
    }
}

/// Sleeps for ever, with the only pointer to a block in a register that `/proc` does not show.
fn sleep_holding(inverted: usize) -> ! {
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("not r12", "2:", "mov rax, r13", "syscall", "jmp 2b", in("r12") inverted,
            in("r13") libc::SYS_ppoll, in("rdi") 0, in("rsi") 0, in("rdx") 0, in("r10") 0, options(noreturn));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mvn x20, x20", "2:", "mov x0, 0", "svc 0", "b 2b", in("x20") inverted,
            in("x8") libc::SYS_ppoll, in("x1") 0, in("x2") 0, in("x3") 0, options(noreturn));
    }
}

/// The same, with the pointer in a vector register and a wait that the kernel does not resume.
pub fn sleep_holding_in_a_vector(inverted: usize) -> ! {
    unsafe {
        let (epoll, mut event) = (libc::epoll_create1(0) as usize, [0_u64; 2]);
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("not r12", "movq xmm9, r12", "xor r12, r12", "2:", "mov rax, r13", "syscall", "jmp 2b",
            in("r12") inverted, in("r13") libc::SYS_epoll_pwait, in("rdi") epoll, in("rsi") &raw mut event,
            in("rdx") 1, in("r10") -1, in("r8") 0, options(noreturn));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mvn x20, x20", "fmov d20, x20", "mov x20, xzr", "2:", "mov x0, x21", "svc 0", "b 2b",
            in("x20") inverted, in("x8") libc::SYS_epoll_pwait, in("x21") epoll, in("x1") &raw mut event,
            in("x2") 1, in("x3") -1, in("x4") 0, options(noreturn));
    }
}

pub const TESTS: &[Test] = &[
    test!(sigwait_never_gets_our_signal, Scan, Native),
    test!(a_sleeping_thread_that_blocks_signals_keeps_its_block, Scan, Native),
    test!(a_thread_that_answers_late_is_waited_for, Scan, Native),
    test!(a_thread_that_never_answers_makes_the_scan_incomplete, Scan, Native),
    test!(sigwait_never_gets_our_signal_even_if_its_call_cannot_be_read, Scan, Native, Glibc, Root),
    test!(
        a_running_thread_that_blocks_signals_is_stopped_where_it_may_not_be_traced,
        Scan,
        Native,
        Glibc
    ),
    test!(a_sleeping_thread_that_blocks_signals_holds_anothers_block_in_a_register, Scan, Native),
    test!(a_sleeping_thread_holds_a_block_in_a_vector_register, Scan, Native),
    test!(a_handler_exits_from_inside_the_allocator, Scan, Native),
];

fn sigwait_never_gets_our_signal() {
    let [traced, signalled] = run_both_ways(|| {
        leak_once();
        thread::spawn(|| unsafe { libc::_exit(10 + libc::sigwait(&block_all_signals(), &mut 0)) });
        wait_for_sleepers(1);
    });
    traced.leaks(33, 1);
    signalled.says("incomplete").exits(24);
}

fn a_sleeping_thread_that_blocks_signals_keeps_its_block() {
    run(|| {
        let (holding, held) = mpsc::channel();
        thread::spawn(move || {
            block_all_signals();
            let owned = vec![1_u8; 333];
            holding.send(()).unwrap();
            loop {
                thread::park();
                black_box(&owned);
            }
        });
        held.recv().unwrap();
        leak_once();
    })
    .leaks(33, 1);
}

fn a_thread_that_never_answers_makes_the_scan_incomplete() {
    fn program() {
        // The C library's own call would leave out the signals that it reserves.
        spin_after(|| {
            _ = unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_BLOCK, &u64::MAX, 0, 8) }
        });
    }
    let notice = r"\Aleakhound: the leak check is incomplete: a thread could not be stopped\n\z";
    in_a_container(Program::new(program)).run().says(notice).exits(24);
    in_a_container(Program::new(program)).options("strict=0").run().says(notice).exits(0);
    run(program).leaks(33, 1);
}

fn sigwait_never_gets_our_signal_even_if_its_call_cannot_be_read() {
    run(|| unsafe {
        leak_once();
        assert_eq!(libc::setuid(65_534), 0);
        thread::spawn(|| {
            libc::sigwait(&block_all_signals(), &mut 0);
            libc::_exit(10);
        });
        let waits = |task: std::fs::DirEntry| {
            std::fs::read_to_string(task.path().join("wchan")).unwrap().contains("sigtimedwait")
        };
        while !std::fs::read_dir("/proc/self/task").unwrap().flatten().any(waits) {
            sleep(MOMENT);
        }
    })
    .says("incomplete")
    .exits(24);
}

fn a_running_thread_that_blocks_signals_is_stopped_where_it_may_not_be_traced() {
    run(|| {
        if unsafe { libc::geteuid() } == 0 {
            assert_eq!(unsafe { libc::setuid(65_534) }, 0);
        }
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) }, 0);
        spin_after(|| _ = block_all_signals());
        assert_eq!(leakhound::leaks().bytes(), 33);
        // It waits for each thread to answer the signal that the scan borrowed.
        assert_eq!(unsafe { libc::setuid(libc::getuid()) }, 0);
    })
    .leaks(33, 1);
}

fn a_sleeping_thread_that_blocks_signals_holds_anothers_block_in_a_register() {
    let [traced, signalled] = run_both_ways(|| {
        block_all_signals();
        let (sender, receiver) = mpsc::channel();
        crate::harness::on_a_thread(move || {
            sender.send(!crate::harness::block(444).addr()).unwrap()
        });
        let inverted = receiver.recv().unwrap();
        thread::spawn(move || sleep_holding(inverted));
        let is_in_ppoll = |task: std::fs::DirEntry| {
            let call = std::fs::read_to_string(task.path().join("syscall")).unwrap_or_default();
            call.starts_with(&format!("{} ", libc::SYS_ppoll))
        };
        while !std::fs::read_dir("/proc/self/task").unwrap().flatten().any(is_in_ppoll) {
            sleep(MOMENT);
        }
        leak_once();
    });
    traced.leaks(33, 1);
    signalled.says("incomplete").exits(24);
}

fn a_sleeping_thread_holds_a_block_in_a_vector_register() {
    let runs = run_both_ways(|| {
        let inverted = thread::spawn(|| !crate::harness::block(444).addr()).join().unwrap();
        thread::spawn(move || sleep_holding_in_a_vector(inverted));
        wait_for_sleepers(1);
        leak_once();
        // A later scan finds it asleep in a wait that the first has made again.
        (0..2).for_each(|_| assert_eq!(leakhound::leaks().bytes(), 33));
    });
    let _ = runs.map(|run| run.leaks(33, 1));
}

fn a_handler_exits_from_inside_the_allocator() {
    extern "C" fn end(_: i32) {
        unsafe { libc::exit(0) };
    }
    for _ in 0..40 {
        let run = run(|| unsafe {
            // With a second thread, `malloc` takes locks.
            crate::harness::on_a_thread(|| {});
            libc::signal(libc::SIGALRM, end as *const () as usize);
            let mut timer: libc::itimerval = std::mem::zeroed();
            timer.it_value.tv_usec = 5000;
            libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &raw const timer, 0);
            loop {
                // Trimming the heap keeps `free` busy.
                drop(black_box([(); 8].map(|()| Vec::<u8>::with_capacity(100_000))));
            }
        });
        let status = if run.stderr.contains("exited from inside the allocator") { 24 } else { 0 };
        run.exits(status);
    }
}

fn a_thread_that_answers_late_is_waited_for() {
    let program = Program::new(|| {
        let mask =
            |how: i32| _ = unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &u64::MAX, 0, 8) };
        let (is_deaf, when_deaf) = std::sync::mpsc::channel();
        leak_once();
        crate::harness::spawn_known(move || {
            mask(libc::SIG_BLOCK);
            is_deaf.send(()).unwrap();
            let start = std::time::Instant::now();
            while start.elapsed().as_millis() < 2500 {}
            mask(libc::SIG_UNBLOCK);
            crate::harness::sleep_for_ever()
        });
        when_deaf.recv().unwrap();
    });
    in_a_container(program).run().leaks(33, 1);
}
