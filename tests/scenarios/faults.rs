//! In a hostile environment the program runs on, and the report is right or says it is incomplete.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain calls of the C library")]

use std::hint::black_box;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::harness::Need::{Fixtures, Native, Root, Scan, Tool};
use crate::harness::{Program, Test, leak_once, run, sleep_for_ever};
use crate::hazards::churn;
use crate::support::{Run, target_command};

const INCOMPLETE: &str = r"\Aleakhound: the leak check is incomplete: .*\n\z";

macro_rules! limit {
    ($resource:ident, $value:expr) => {
        assert_eq!(
            unsafe {
                libc::setrlimit(
                    libc::$resource,
                    &libc::rlimit { rlim_cur: $value, rlim_max: $value },
                )
            },
            0
        )
    };
}

/// Leaves room for `$SPARE` more bytes of mappings.
fn limit_address_space() {
    let pages: u64 = std::fs::read_to_string("/proc/self/statm")
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let spare: u64 = std::env::var("SPARE").unwrap().parse().unwrap();
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    limit!(RLIMIT_AS, pages * page_size + spare);
}

fn copy_of_this_program(folder: &tempfile::TempDir) -> PathBuf {
    let copy = folder.path().join("program");
    // Written by another process, it cannot be held open by a child that a racing test forks.
    Run::of(std::process::Command::new("cp").arg(std::env::current_exe().unwrap()).arg(&copy))
        .exits(0);
    copy
}

fn replace_stderr(descriptor: i32) {
    assert_eq!(unsafe { libc::dup2(descriptor, 2) }, 2);
}

fn pipe() -> [i32; 2] {
    let mut ends = [0; 2];
    assert_eq!(unsafe { libc::pipe(ends.as_mut_ptr()) }, 0);
    ends
}

pub const TESTS: &[Test] = &[
    test!(little_address_space_for_the_scan_or_the_report, Scan, Native),
    test!(no_memory_for_the_table, Scan, Fixtures),
    test!(no_open_files, Scan, Native),
    test!(no_more_threads, Scan, Native),
    test!(no_proc, Scan, Native, Root),
    test!(stderr_is_closed_full_or_broken, Scan, Native),
    test!(the_program_has_its_own_handler_for_our_signal, Scan, Native),
    test!(the_binary_is_stripped, Scan, Native, Tool("strip", "--version")),
    test!(the_binary_is_deleted_while_it_runs, Scan, Native),
    test!(a_stack_of_16_kib_can_allocate, Scan, Native),
];

fn little_address_space_for_the_scan_or_the_report() {
    let outcomes = [0, 1 << 20, 4 << 20, 16 << 20, 40 << 20, 4 << 30].map(|spare: u64| {
        let program = Program::new(|| {
            leak_once();
            leakhound::ignoring(|| std::mem::forget(Vec::from_iter((0..30_000).map(Box::new))));
            limit_address_space();
        });
        let run = program.env("SPARE", spare.to_string()).run();
        let is_incomplete = run.status.code() == Some(24);
        let _ = if is_incomplete { run.says(INCOMPLETE) } else { run.leaks(33, 1) };
        is_incomplete
    });
    assert!(outcomes[0] && !outcomes[5]);
}

fn no_memory_for_the_table() {
    let program = Program::new(|| {
        // The C library keeps this much for later, so only the table runs out.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 30);
            libc::mallopt(libc::M_MMAP_MAX, 0);
            libc::free(black_box(libc::malloc(64 << 20)));
        }
        limit_address_space();
        let mut blocks = Vec::from_iter((0..200_000).map(|n| vec![n]));
        blocks.iter_mut().for_each(|block| block.push(1));
        assert_eq!(blocks.iter().flatten().sum::<u64>(), 200_000 * 200_001 / 2);
    });
    program.env("SPARE", "0").run().says(INCOMPLETE).says("no record").exits(24);
}

fn no_open_files() {
    run(|| {
        leak_once();
        limit!(RLIMIT_NOFILE, 0);
    })
    .says(INCOMPLETE)
    .exits(24);
}

fn no_more_threads() {
    run(|| {
        leak_once();
        // The limit does not bind root.
        unsafe { libc::setuid(65_534) };
        limit!(RLIMIT_NPROC, 0);
        assert!(std::thread::Builder::new().spawn(|| {}).is_err());
    })
    .says("stacks have no names")
    .leaks(33, 1);
}

fn no_proc() {
    let empty = tempfile::tempdir().unwrap();
    let program = Program::new(|| {
        std::os::unix::fs::chroot(std::env::var("ROOT").unwrap()).unwrap();
        leak_once();
    });
    program.env("ROOT", empty.path()).run().says(INCOMPLETE).says("/proc").exits(24);
}

fn stderr_is_closed_full_or_broken() {
    const SPOILERS: [fn(); 4] = [
        || _ = unsafe { libc::close(2) },
        || replace_stderr(unsafe { libc::open(c"/dev/full".as_ptr(), libc::O_WRONLY) }),
        || unsafe {
            let [output, input] = pipe();
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::close(output);
            replace_stderr(input);
        },
        || unsafe {
            let [_, input] = pipe();
            let size = libc::fcntl(input, libc::F_GETPIPE_SZ) as usize;
            libc::write(input, vec![0_u8; size].as_ptr().cast(), size);
            replace_stderr(input);
        },
    ];
    let program = || {
        leak_once();
        SPOILERS[std::env::var("WHICH").unwrap().parse::<usize>().unwrap()]();
    };
    for which in 0..SPOILERS.len() {
        assert_eq!(
            Program::new(program).env("WHICH", which.to_string()).run().exits(23).stderr,
            ""
        );
    }
}

fn the_program_has_its_own_handler_for_our_signal() {
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: i32) {
        HANDLED.fetch_add(1, SeqCst);
    }
    run(|| unsafe {
        libc::signal(libc::SIGURG, count as *const () as usize);
        std::thread::spawn(sleep_for_ever);
        leak_once();
        assert_eq!((leakhound::leaks().bytes(), HANDLED.load(SeqCst)), (33, 0));
        libc::raise(libc::SIGURG);
        assert_eq!(HANDLED.load(SeqCst), 1);
    })
    .leaks(33, 1);
}

fn the_binary_is_stripped() {
    let folder = tempfile::tempdir().unwrap();
    let copy = copy_of_this_program(&folder);
    Run::of(std::process::Command::new("strip").arg(&copy)).exits(0);
    Program::started_by(target_command(&copy), leak_once)
        .run()
        .leaks(33, 1)
        .says(r"  \(.*/program\+0x\w+\)$");
}

fn the_binary_is_deleted_while_it_runs() {
    let folder = tempfile::tempdir().unwrap();
    let program = || {
        std::fs::remove_file(std::env::current_exe().unwrap()).unwrap();
        churn();
        leak_once();
    };
    Program::started_by(target_command(&copy_of_this_program(&folder)), program).run().leaks(33, 1);
}

fn a_stack_of_16_kib_can_allocate() {
    run(|| {
        let smallest = std::thread::Builder::new().stack_size(16 << 10);
        smallest.spawn(|| crate::harness::leak(black_box(33))).unwrap().join().unwrap();
    })
    .leaks(33, 1);
}
