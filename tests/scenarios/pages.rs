//! Pages that cannot simply be read: served on demand, protected, shared or paged out.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain calls of the C library")]

use std::hint::black_box;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::thread;

use crate::harness::Need::{Fixtures, Native, Root, Scan};
use crate::harness::{Test, block, leak_once, on_a_thread, run, run_with};

const PAGE: usize = 64 << 10;

fn map(bytes: usize, flags: i32, file: i32) -> *mut libc::c_void {
    let start = unsafe {
        libc::mmap(null_mut(), bytes, libc::PROT_READ | libc::PROT_WRITE, flags, file, 0)
    };
    assert_ne!(start, libc::MAP_FAILED);
    start
}

/// Has a thread fill these pages on demand, through userfaultfd.
fn serve(start: usize, bytes: usize) {
    let [api, register, zero_page] = [0xC018_AA3F_u32, 0xC020_AA00, 0xC020_AA04];
    unsafe {
        let faults = libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC) as i32;
        assert_eq!(libc::ioctl(faults, api as _, &mut [0xAA_usize, 0, 0]), 0);
        assert_eq!(libc::ioctl(faults, register as _, &mut [start, bytes, 1, 0]), 0);
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        thread::spawn(move || {
            let mut message = [0_usize; 4];
            while libc::read(faults, message.as_mut_ptr().cast(), 32) == 32 {
                libc::ioctl(faults, zero_page as _, &mut [message[2] & !(page - 1), page, 0, 0]);
            }
        });
    }
}

/// A recursive parser: each block has a stack of its own.
#[inline(never)]
fn parse<const BRANCH: bool>(input: u64, depth: u32) {
    #[allow(clippy::vec_box, reason = "each box has a stack of its own")]
    static KEPT: Mutex<Vec<Box<u64>>> = Mutex::new(Vec::new());
    match depth {
        0 => black_box(&KEPT).lock().unwrap().push(Box::new(input)),
        _ => [parse::<false>, parse::<true>][input as usize & 1](input >> 1, depth - 1),
    }
    black_box(BRANCH);
}

pub const TESTS: &[Test] = &[
    test!(no_scan_waits_for_a_page_whose_server_it_has_stopped, Scan, Native, Root),
    test!(a_protected_page_owns_its_blocks, Scan, Native),
    test!(a_shared_page_that_is_not_in_our_page_tables_owns_its_blocks, Scan, Native),
    test!(a_page_that_has_gone_to_its_file_raises_no_false_alarm, Scan, Native),
    test!(a_workers_arena_is_never_mistaken_for_free_chunks, Scan, Native),
    test!(reports_of_many_stacks_leave_the_program_its_memory, Scan, Fixtures),
];

fn no_scan_waits_for_a_page_whose_server_it_has_stopped() {
    run(|| {
        let mapping = map(PAGE, libc::MAP_PRIVATE | libc::MAP_ANON, -1);
        serve(mapping.addr(), PAGE);
        let inside_a_block = black_box(Vec::<u8>::with_capacity(4 << 20));
        serve(inside_a_block.as_ptr().addr().next_multiple_of(PAGE), PAGE);
        assert_eq!(unsafe { mapping.cast::<u8>().read_volatile() }, 0);
        let clean = leakhound::leaks();
        assert!(clean.is_complete() && clean.is_empty());
        // The server may have put away a page that points at it.
        leak_once();
        assert!(!leakhound::leaks().is_complete());
        drop(inside_a_block);
    })
    .exits(24);
}

fn a_protected_page_owns_its_blocks() {
    run(|| {
        on_a_thread(|| unsafe {
            let page = map(PAGE, libc::MAP_PRIVATE | libc::MAP_ANON, -1);
            page.cast::<*mut u8>().write_volatile(block(99));
            assert_eq!(libc::mprotect(page, PAGE, libc::PROT_NONE), 0);
        });
        leak_once();
    })
    .leaks(33, 1);
}

fn a_shared_page_that_is_not_in_our_page_tables_owns_its_blocks() {
    run(|| {
        on_a_thread(|| unsafe {
            let pages = map(100 * PAGE, libc::MAP_SHARED | libc::MAP_ANON, -1);
            pages.byte_add(50 * PAGE).cast::<*mut u8>().write_volatile(block(99));
            assert_eq!(libc::madvise(pages, 100 * PAGE, libc::MADV_DONTNEED), 0);
        });
        leak_once();
    })
    .leaks(33, 1);
}

fn a_page_that_has_gone_to_its_file_raises_no_false_alarm() {
    run(|| {
        on_a_thread(|| unsafe {
            let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
            file.set_len(PAGE as u64).unwrap();
            let page = map(PAGE, libc::MAP_SHARED, file.as_raw_fd());
            page.cast::<*mut u8>().write_volatile(block(99));
            assert_eq!(libc::msync(page, PAGE, libc::MS_SYNC), 0);
            assert_eq!(libc::madvise(page, PAGE, libc::MADV_DONTNEED), 0);
            assert_eq!(libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED), 0);
        });
    })
    .exits(24);
}

fn a_workers_arena_is_never_mistaken_for_free_chunks() {
    static HANDLE: Mutex<Option<thread::Thread>> = Mutex::new(None);
    // What C's heap has in its bins decides what the arena's own fields look like.
    let program = || {
        on_a_thread(|| unsafe {
            let child = thread::Builder::new().name("logger".into()).spawn(|| {}).unwrap();
            *black_box(&HANDLE).lock().unwrap() = Some(child.thread().clone());
            child.join().unwrap();
            (0..100).for_each(|_| _ = black_box(libc::malloc(32)));
            let temporary =
                black_box(libc::malloc(std::env::var("SIZE").unwrap().parse().unwrap()));
            black_box(libc::malloc(1000));
            libc::free(temporary);
            black_box(libc::malloc(4000));
        });
    };
    for size in (1100..3000).step_by(64) {
        crate::harness::Program::new(program).env("SIZE", size.to_string()).run().runs_clean();
    }
}

fn reports_of_many_stacks_leave_the_program_its_memory() {
    let run = run_with("report_interval=0.5 max_leaks=1", || {
        (0..30_000).for_each(|n: u64| parse::<false>(n.wrapping_mul(0x9E37_79B9_7F4A_7C15), 50));
        let limit = libc::rlimit { rlim_cur: 700 << 20, rlim_max: 700 << 20 };
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &raw const limit) }, 0);
        let report = leakhound::live();
        assert!(report.groups().len() > 30_000);
        let error = report.write(leakhound::Format::Json, std::io::sink()).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::OutOfMemory);
        thread::sleep(std::time::Duration::from_secs(1));
    });
    run.says("live report 1").exits(0);
}
