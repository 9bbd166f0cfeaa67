//! Programs that hang, crash or mislead a simpler tracker.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain calls of the C library")]

use std::hint::black_box;
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::Duration;

use crate::harness::Need::{Native, Scan};
use crate::harness::{Test, block, leak_once, on_a_thread, run, sleep_for_ever};

pub const MOMENT: Duration = Duration::from_millis(100);

pub fn churn() {
    black_box((0..500).map(Box::new).collect::<Vec<Box<u64>>>());
}

extern "C" fn race_before_main() {
    extern "C" fn work(argument: *mut libc::c_void) -> *mut libc::c_void {
        churn();
        argument
    }
    if unsafe { !libc::getenv(c"RACE".as_ptr()).is_null() } {
        let threads = [(); 8].map(|()| unsafe {
            let mut thread = std::mem::zeroed();
            assert_eq!(libc::pthread_create(&raw mut thread, null(), work, null_mut()), 0);
            thread
        });
        threads
            .into_iter()
            .for_each(|thread| _ = unsafe { libc::pthread_join(thread, null_mut()) });
    }
}

#[used]
#[unsafe(link_section = ".init_array.00200")]
static BEFORE: extern "C" fn() = race_before_main;
#[used]
#[unsafe(link_section = ".fini_array")]
static AFTER: extern "C" fn() = race_before_main;

pub const TESTS: &[Test] = &[
    test!(threads_race_to_allocate_before_main_and_after_it, Scan),
    test!(allocating_in_the_last_key_destructor, Scan),
    test!(exit_from_a_small_stack, Scan),
    test!(scans_while_blocks_are_being_reallocated, Scan),
    test!(exit_while_others_hold_stderr_and_the_backtrace_lock, Scan),
    test!(a_poisoned_backtrace_lock_still_gives_names, Scan),
    test!(allocating_under_the_loaders_lock_while_another_thread_resolves, Scan),
    test!(the_program_parks_many_threads_with_parking_lot, Scan),
    test!(the_main_thread_ends_first, Scan, Native),
    test!(a_reachable_block_has_an_unreadable_page, Scan),
    test!(mappings_and_late_pthread_keys_own_blocks, Scan),
    test!(a_c_threads_result_is_owned_until_it_is_joined, Scan),
];

fn threads_race_to_allocate_before_main_and_after_it() {
    crate::harness::Program::new(leak_once).env("RACE", "1").run().leaks(33, 1);
}

fn allocating_in_the_last_key_destructor() {
    static KEY: AtomicU32 = AtomicU32::new(0);
    unsafe extern "C" fn destructor(round: *mut libc::c_void) {
        churn();
        unsafe { libc::pthread_setspecific(KEY.load(SeqCst), round) };
    }
    run(|| {
        assert_eq!(unsafe { libc::pthread_key_create(KEY.as_ptr(), Some(destructor)) }, 0);
        on_a_thread(|| {
            _ = unsafe { libc::pthread_setspecific(KEY.load(SeqCst), std::ptr::dangling()) }
        });
    })
    .runs_clean();
}

fn exit_from_a_small_stack() {
    run(|| {
        leak_once();
        let _ = thread::Builder::new()
            .stack_size(16 << 10)
            .spawn(|| std::process::exit(0))
            .unwrap()
            .join();
    })
    .leaks(33, 1);
}

fn scans_while_blocks_are_being_reallocated() {
    run(|| {
        for size in [3000, 300_000, 3000] {
            thread::spawn(move || {
                let mut owned: Vec<Box<u64>> = (0..200).map(Box::new).collect();
                loop {
                    owned.reserve_exact(size);
                    owned.reserve_exact(size + size / 5);
                    black_box(&mut owned).shrink_to_fit();
                }
            });
        }
        for _ in 0..30 {
            let report = leakhound::leaks();
            assert!(report.is_empty() && report.is_complete(), "{report}");
        }
    })
    .runs_clean();
}

fn exit_while_others_hold_stderr_and_the_backtrace_lock() {
    run(|| {
        leak_once();
        let (holding, held) = mpsc::channel();
        thread::spawn(move || {
            let _streams = (std::io::stderr().lock(), std::io::stdout().lock());
            backtrace::trace(|_| holding.send(()).map(|()| sleep_for_ever()).is_ok());
        });
        held.recv().unwrap();
        churn();
    })
    .leaks(33, 1);
}

fn a_poisoned_backtrace_lock_still_gives_names() {
    run(|| {
        std::panic::set_hook(Box::new(|_| {}));
        assert!(
            std::panic::catch_unwind(|| backtrace::resolve(
                (churn as *mut u8).wrapping_add(1).cast(),
                |_| panic!()
            ))
            .is_err()
        );
        leak_once();
    })
    .leaks(33, 1)
    .says(r"harness\.rs");
}

fn allocating_under_the_loaders_lock_while_another_thread_resolves() {
    unsafe extern "C" fn visit(_: *mut libc::dl_phdr_info, _: usize, _: *mut libc::c_void) -> i32 {
        thread::spawn(|| backtrace::resolve(churn as *mut _, |_| {}));
        sleep(MOMENT);
        churn();
        1
    }
    run(|| _ = unsafe { libc::dl_iterate_phdr(Some(visit), null_mut()) }).runs_clean();
}

fn the_program_parks_many_threads_with_parking_lot() {
    static LOCK: parking_lot::RwLock<bool> = parking_lot::RwLock::new(true);
    run(|| {
        for _ in 0..24 {
            thread::spawn(|| (0..20).for_each(|_| LOCK.read().then(churn).unwrap()));
        }
        (0..50).for_each(|_| LOCK.write().then(|| sleep(MOMENT / 50)).unwrap());
    })
    .runs_clean();
}

fn the_main_thread_ends_first() {
    run(|| {
        // The raw exit releases musl's lock on its list of threads, whoever holds it. So no
        // thread may start or end until it is over.
        leak_once();
        thread::spawn(|| {
            while !std::fs::read_to_string("/proc/self/status").unwrap().contains("zombie") {
                sleep(MOMENT);
            }
            std::process::exit(0);
        });
        unsafe { libc::syscall(libc::SYS_exit, 0) };
    })
    .leaks(33, 1);
}

fn a_reachable_block_has_an_unreadable_page() {
    static GUARDED: AtomicPtr<u8> = AtomicPtr::new(null_mut());
    run(|| {
        leak_once();
        on_a_thread(|| unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let guarded = std::alloc::alloc_zeroed(
                std::alloc::Layout::from_size_align(4 * page, page).unwrap(),
            );
            guarded.add(2 * page).cast::<*mut u8>().write(block(99));
            black_box(&GUARDED).store(guarded, SeqCst);
            assert_eq!(libc::mprotect(guarded.cast(), page, libc::PROT_NONE), 0);
        });
    })
    .leaks(33, 1);
}

fn mappings_and_late_pthread_keys_own_blocks() {
    run(|| unsafe {
        for (access, sharing) in [
            (libc::PROT_READ, libc::MAP_PRIVATE),
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED),
        ] {
            on_a_thread(move || {
                let size = 256 << 20;
                let mapping = libc::mmap(
                    null_mut(),
                    size,
                    libc::PROT_READ | libc::PROT_WRITE,
                    sharing | libc::MAP_ANONYMOUS,
                    -1,
                    0,
                );
                mapping.byte_add(size / 2).cast::<*mut u8>().write(block(99));
                assert_eq!(libc::mprotect(mapping, size, access), 0);
            });
        }
        for _ in 0..40 {
            let mut key = 0;
            assert_eq!(libc::pthread_key_create(&raw mut key, None), 0);
            libc::pthread_setspecific(key, block(200).cast());
        }
        leak_once();
    })
    .leaks(33, 1);
}

fn a_c_threads_result_is_owned_until_it_is_joined() {
    extern "C" fn work(_: *mut libc::c_void) -> *mut libc::c_void {
        block(99).cast()
    }
    run(|| {
        assert_eq!(
            unsafe { libc::pthread_create(&mut std::mem::zeroed(), null(), work, null_mut()) },
            0
        );
        sleep(MOMENT);
    })
    .runs_clean();
}
