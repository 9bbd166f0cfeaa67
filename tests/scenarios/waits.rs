//! A system call that a scan interrupts returns what it would have.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain calls of the C library")]

use std::fs::File;
use std::hint::black_box;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::thread::sleep;
use std::time::Duration;

use crate::harness::Need::{Glibc, Native, Scan, X86_64};
use crate::harness::{Program, Test, leak_once, run, sleep_for_ever, spawn_known};
use crate::hazards::MOMENT;
use crate::sandboxes::{in_a_container, run_both_ways};

/// Waits until so many threads are asleep.
pub fn wait_for_sleepers(count: usize) {
    let is_asleep = |task: &std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("stat")).is_ok_and(|stat| stat.contains(") S "))
    };
    sleep(MOMENT);
    while std::fs::read_dir("/proc/self/task").unwrap().flatten().filter(is_asleep).count() < count
    {
        sleep(MOMENT);
    }
}

fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

/// Two threads alternate a sleep and a timed futex wait, with the same arguments, while scans run.
/// Prints how many gave a result that they cannot have, and how many gave EINTR.
fn alternate_waits() {
    static WRONG: AtomicUsize = AtomicUsize::new(0);
    static INTERRUPTED: AtomicUsize = AtomicUsize::new(0);
    fn expect(result: libc::c_long, error: i32) {
        match if result == 0 { 0 } else { errno() } {
            got if got == error => {}
            libc::EINTR => _ = INTERRUPTED.fetch_add(1, SeqCst),
            _ => _ = WRONG.fetch_add(1, SeqCst),
        }
    }
    leak_once();
    for tv_nsec in [20_000, 300_000] {
        spawn_known(move || unsafe {
            let time = libc::timespec { tv_sec: 0, tv_nsec };
            loop {
                expect(libc::syscall(libc::SYS_nanosleep, &time, 0, 0, &time, 0, 0), 0);
                expect(libc::syscall(libc::SYS_futex, &time, 0, 0, &time, 0, 0), libc::ETIMEDOUT);
            }
        });
    }
    (0..60).for_each(|_| assert_eq!(leakhound::leaks().bytes(), 33));
    println!("{} wrong, {} interrupted", WRONG.load(SeqCst), INTERRUPTED.load(SeqCst));
}

/// The C library's waits, each of which can only time out here. Returns those that ended otherwise.
fn waits_that_end_early() -> Vec<&'static str> {
    const MICROSECONDS: libc::c_long = 50;
    let time = || libc::timespec { tv_sec: 0, tv_nsec: MICROSECONDS * 1000 };
    let old_time = || libc::timeval { tv_sec: 0, tv_usec: MICROSECONDS };
    let (mut socket, _peer) = UnixStream::pair().unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(1))).unwrap();
    let (none, descriptor) = (null_mut(), socket.as_raw_fd());
    let (epoll, mut event, mut signals, mut semaphore) = unsafe {
        (libc::epoll_create1(0), std::mem::zeroed(), std::mem::zeroed(), std::mem::zeroed())
    };
    // A thread that allocates would wait for the scan, and not enter a wait as it begins.
    let mut early = Vec::with_capacity(100);
    while !SCANS_ARE_OVER.load(SeqCst) && early.len() < 80 {
        let mut note = |name, result: i32| {
            early.extend((result < 0 && errno() == libc::EINTR).then_some(name));
        };
        unsafe {
            note("poll", libc::poll(null_mut(), 0, 1));
            note("ppoll", libc::ppoll(null_mut(), 0, &time(), null()));
            note("select", libc::select(0, none, none, none, &mut old_time()));
            note("pselect", libc::pselect(0, none, none, none, &time(), null()));
            note("epoll_wait", libc::epoll_wait(epoll, &raw mut event, 1, 1));
            note("epoll_pwait", libc::epoll_pwait(epoll, &raw mut event, 1, 1, null()));
            note("nanosleep", libc::nanosleep(&time(), null_mut()));
            note("sigtimedwait", libc::sigtimedwait(&raw mut signals, null_mut(), &time()));
            let mut deadline = time();
            libc::clock_gettime(libc::CLOCK_REALTIME, &raw mut deadline);
            deadline.tv_nsec = (deadline.tv_nsec + time().tv_nsec).min(999_999_999);
            note("sem_timedwait", libc::sem_timedwait(&raw mut semaphore, &raw const deadline));
            note("read", libc::read(descriptor, [0_u8].as_mut_ptr().cast(), 1) as i32);
        }
        note("recv", socket.read(&mut [0]).map_or(-1, |_| 0));
    }
    early
}

static SCANS_ARE_OVER: AtomicBool = AtomicBool::new(false);

pub const TESTS: &[Test] = &[
    test!(scans_neither_interrupt_waits_nor_starve_timers, Scan, Native),
    test!(only_the_call_that_was_interrupted_is_made_again, Scan, Native),
    test!(a_wait_that_begins_just_as_the_signal_is_sent, Scan, Native, Glibc, X86_64),
    test!(signals_disturb_no_thread_that_only_holds_its_blocks, Scan, Native),
    test!(a_wait_that_was_stopped_and_continued_once, Scan, Native),
    test!(an_ignored_signal_for_a_stopped_thread_wakes_no_other, Scan, Native, X86_64),
    test!(a_wait_that_the_programs_handler_has_ended_keeps_its_error, Scan, Native),
    test!(a_write_that_has_begun_is_never_cut_short, Scan, Native),
    test!(the_programs_own_signals_all_arrive_and_it_sees_no_child, Scan, Native),
];

fn scans_neither_interrupt_waits_nor_starve_timers() {
    let runs = run_both_ways(|| {
        leak_once();
        for kind in 0..3 {
            spawn_known(move || unsafe {
                match kind {
                    0 => libc::epoll_wait(libc::epoll_create1(0), &mut std::mem::zeroed(), 1, -1),
                    1 => libc::poll(null_mut(), 0, -1),
                    _ => libc::nanosleep(&libc::timespec { tv_sec: 1000, tv_nsec: 0 }, null_mut()),
                };
                libc::_exit(10 + kind);
            });
        }
        let timers = [
            spawn_known(|| unsafe { libc::poll(null_mut(), 0, 2000) }),
            spawn_known(|| unsafe {
                libc::epoll_wait(libc::epoll_create1(0), &mut std::mem::zeroed(), 1, 2000)
            }),
        ];
        wait_for_sleepers(5);
        while !timers.iter().all(|timer| timer.is_finished()) {
            assert_eq!(leakhound::leaks().bytes(), 33);
        }
        assert_eq!(timers.map(|timer| timer.join().unwrap()), [0, 0]);
    });
    let _ = runs.map(|run| run.leaks(33, 1));
}

fn only_the_call_that_was_interrupted_is_made_again() {
    let program = || Program::new(alternate_waits).options("symbolize=0");
    assert_eq!(program().run().leaks(33, 1).stdout, "0 wrong, 0 interrupted\n");
    let stdout = in_a_container(program()).run().leaks(33, 1).stdout;
    assert!(stdout.starts_with("0 wrong"), "{stdout}");
}

fn a_wait_that_begins_just_as_the_signal_is_sent() {
    let program = Program::new(|| {
        leak_once();
        let waiters = [(); 16].map(|()| spawn_known(waits_that_end_early));
        (0..200).for_each(|_| assert_eq!(leakhound::leaks().bytes(), 33));
        SCANS_ARE_OVER.store(true, SeqCst);
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()).concat(), [""; 0]);
    });
    in_a_container(program.options("symbolize=0")).run().leaks(33, 1);
}

fn signals_disturb_no_thread_that_only_holds_its_blocks() {
    let program = Program::new(|| {
        spawn_known(|| unsafe {
            let held = black_box(vec![1_u8; 9]);
            // No scan could make this wait again, once it has been stopped and continued.
            libc::syscall(libc::SYS_nanosleep, &libc::timespec { tv_sec: 1000, tv_nsec: 0 }, 0);
            libc::_exit(black_box(&held).len() as i32);
        });
        stop_and_continue();
        assert!(leakhound::leaks().is_complete());
    });
    in_a_container(program).run().runs_clean();
}

fn a_wait_that_was_stopped_and_continued_once() {
    let [traced, signalled] = run_both_ways(|| {
        leak_once();
        let waiter = spawn_known(|| unsafe { libc::poll(null_mut(), 0, 3000) });
        stop_and_continue();
        drop(leakhound::leaks());
        assert_eq!(waiter.join().unwrap(), 0);
    });
    traced.never_says("incomplete").leaks(33, 1);
    signalled.leaks(33, 1);
}

/// Starts a thread that cannot be stopped until its child has run `work`. A scan waits for that.
fn hold_up_scans(work: impl FnOnce() + Send + 'static) {
    spawn_known(move || unsafe {
        if libc::syscall(libc::SYS_clone, libc::CLONE_VFORK, 0, 0, 0, 0) == 0 {
            work();
            libc::_exit(0);
        }
    });
}

/// Whether a tracer or a handler holds the thread whose status this is. It does not allocate.
fn is_stopped(status: &File) -> bool {
    let mut bytes = [0; 4096];
    let length = status.read_at(&mut bytes, 0).unwrap();
    let text = std::str::from_utf8(&bytes[..length]).unwrap();
    text.contains("tracing stop") || !text.contains("SigBlk:\t0000000000000000")
}

fn an_ignored_signal_for_a_stopped_thread_wakes_no_other() {
    static ADDRESSEE: AtomicI32 = AtomicI32::new(0);
    let runs = run_both_ways(|| {
        leak_once();
        spawn_known(|| unsafe {
            libc::epoll_wait(libc::epoll_create1(0), &mut std::mem::zeroed(), 1, -1);
            libc::_exit(10);
        });
        wait_for_sleepers(1);
        // Later scans know that thread's registers, and leave it asleep.
        assert_eq!(leakhound::leaks().bytes(), 33);
        spawn_known(|| {
            ADDRESSEE.store(unsafe { libc::gettid() }, SeqCst);
            sleep_for_ever()
        });
        wait_for_sleepers(2);
        let (mut started, mut child) = UnixStream::pair().unwrap();
        let status = File::open(format!("/proc/self/task/{}/status", ADDRESSEE.load(SeqCst)));
        hold_up_scans(move || {
            child.write_all(b"!").unwrap();
            while !is_stopped(status.as_ref().unwrap()) {
                sleep(MOMENT);
            }
            sleep(MOMENT);
            // It arrives as it would if a child of that thread had ended.
            unsafe { libc::kill(ADDRESSEE.load(SeqCst), libc::SIGCHLD) };
            sleep(MOMENT);
        });
        started.read_exact(&mut [0]).unwrap();
        assert_eq!(leakhound::leaks().bytes(), 33);
        wait_for_sleepers(2);
    });
    let _ = runs.map(|run| run.leaks(33, 1));
}

fn a_wait_that_the_programs_handler_has_ended_keeps_its_error() {
    static SLEEPERS: [AtomicI32; 4] = [const { AtomicI32::new(0) }; 4];
    extern "C" fn do_nothing(_: i32) {}
    let program = Program::new(|| unsafe {
        leak_once();
        libc::signal(libc::SIGUSR1, do_nothing as *const () as usize);
        for id in &SLEEPERS {
            spawn_known(|| {
                id.store(libc::gettid(), SeqCst);
                let long = libc::timespec { tv_sec: 1000, tv_nsec: 0 };
                while libc::nanosleep(&raw const long, null_mut()) < 0 && errno() == libc::EINTR {}
                libc::_exit(errno() % 100);
            });
        }
        wait_for_sleepers(SLEEPERS.len());
        spawn_known(|| {
            for id in SLEEPERS.iter().cycle() {
                libc::syscall(libc::SYS_tgkill, libc::getpid(), id.load(SeqCst), libc::SIGUSR1);
            }
        });
        (0..300).for_each(|_| assert_eq!(leakhound::leaks().bytes(), 33));
    });
    program.options("symbolize=0").run().leaks(33, 1);
}

fn a_write_that_has_begun_is_never_cut_short() {
    const BYTES: usize = 1 << 20;
    let runs = run_both_ways(|| unsafe {
        leak_once();
        let mut ends = [0; 2];
        assert_eq!(libc::pipe(ends.as_mut_ptr()), 0);
        let writer = spawn_known(move || {
            let written = libc::write(ends[1], vec![1_u8; BYTES].as_ptr().cast(), BYTES);
            libc::close(ends[1]);
            written
        });
        wait_for_sleepers(1);
        assert!(!leakhound::leaks().is_complete());
        while libc::read(ends[0], [0_u8; 4096].as_mut_ptr().cast(), 4096) > 0 {}
        assert_eq!(writer.join().unwrap(), BYTES as isize);
    });
    let _ = runs.map(|run| run.leaks(33, 1));
}

fn the_programs_own_signals_all_arrive_and_it_sees_no_child() {
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: i32) {
        HANDLED.fetch_add(1, SeqCst);
    }
    run(|| unsafe {
        leak_once();
        libc::signal(libc::SIGUSR1, count as *const () as usize);
        libc::signal(libc::SIGCHLD, count as *const () as usize);
        let raiser = spawn_known(|| (0..100_000).for_each(|_| _ = libc::raise(libc::SIGUSR1)));
        while !raiser.is_finished() {
            assert_eq!(leakhound::leaks().bytes(), 33);
        }
        assert_eq!(HANDLED.load(SeqCst), 100_000);
        assert_eq!(
            (libc::waitpid(-1, null_mut(), libc::WNOHANG | libc::__WALL), errno()),
            (-1, libc::ECHILD)
        );
    })
    .leaks(33, 1);
}

/// Has this process stopped and continued, as by Ctrl-Z and `fg`, once another thread sleeps.
fn stop_and_continue() {
    wait_for_sleepers(1);
    let script = "kill -STOP $PPID; sleep 0.1; kill -CONT $PPID";
    assert!(std::process::Command::new("sh").args(["-c", script]).status().unwrap().success());
    wait_for_sleepers(1);
}
