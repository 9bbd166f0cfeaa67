//! What only the kernel holds or knows, and kernels that tell less.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain calls of the C library")]

use std::hint::black_box;
use std::process::Command;
use std::sync::Barrier;
use std::thread;

use crate::harness::Need::{Native, Root, Scan, Tool};
use crate::harness::{Program, Test, block, leak_once, on_a_thread, run, sleep_for_ever};
use crate::sandboxes::run_both_ways;

pub const TESTS: &[Test] = &[
    test!(epoll_owns_what_it_has_been_given, Scan, Native),
    test!(a_thread_is_not_the_kernels_for_its_name, Scan, Native),
    test!(a_worker_of_io_uring_is_passed_over, Scan, Native),
    test!(
        under_gvisor_threads_are_stopped_and_their_waits_go_on,
        Scan,
        Native,
        Root,
        Tool("runsc", "--version")
    ),
];

static READY: Barrier = Barrier::new(2);

fn epoll_owns_what_it_has_been_given() {
    let runs = run_both_ways(|| {
        on_a_thread(|| unsafe {
            let (epoll, files) = (libc::epoll_create1(0), [(); 2].map(|()| libc::eventfd(0, 0)));
            for (file, size) in files.into_iter().zip([100, 33]) {
                let mut event =
                    libc::epoll_event { events: libc::EPOLLIN as u32, u64: block(size) as u64 };
                assert_eq!(libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, file, &raw mut event), 0);
            }
            libc::close(files[1]);
        });
    });
    let _ = runs.map(|run| run.leaks(33, 1));
}

fn a_thread_is_not_the_kernels_for_its_name() {
    run(|| {
        let inverted = thread::spawn(|| !block(100).addr()).join().unwrap();
        let hold = move || crate::signals::sleep_holding_in_a_vector(inverted);
        thread::Builder::new().name("iou-wrk-1".into()).spawn(hold).unwrap();
        thread::sleep(std::time::Duration::from_millis(100));
        leak_once();
    })
    .leaks(33, 1);
}

fn a_worker_of_io_uring_is_passed_over() {
    let runs = run_both_ways(|| {
        const POLLS_IN_A_THREAD: u32 = 2;
        let mut parameters = [0_u32; 30];
        parameters[2] = POLLS_IN_A_THREAD;
        // Where the kernel refuses, there is no such thread.
        unsafe { libc::syscall(libc::SYS_io_uring_setup, 4, &raw mut parameters) };
        leak_once();
    });
    let _ = runs.map(|run| run.leaks(33, 1));
}

fn under_gvisor_threads_are_stopped_and_their_waits_go_on() {
    let mut gvisor = Command::new("runsc");
    gvisor.args(["--network=none", "--ignore-cgroups", "do"]).arg(std::env::current_exe().unwrap());
    let program = Program::started_by(gvisor, || {
        thread::spawn(|| {
            let held = black_box(vec![1_u8; 10]);
            READY.wait();
            let mut event = libc::epoll_event { events: 0, u64: 0 };
            assert_eq!(
                unsafe { libc::epoll_wait(libc::epoll_create1(0), &raw mut event, 1, 300) },
                0
            );
            READY.wait();
            black_box(&held);
            sleep_for_ever()
        });
        READY.wait();
        leak_once();
        assert_eq!(leakhound::leaks().bytes(), 33);
        READY.wait();
    });
    program.run().leaks(33, 1);
}
