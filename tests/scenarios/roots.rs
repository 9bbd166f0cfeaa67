//! Each kind of owner keeps a block alive by itself. Once it lets go, the block is a leak, which
//! proves that nothing else did.

use std::cell::Cell;
use std::hint::black_box;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, OnceLock};
use std::thread;

use crate::harness::Need::Scan;
use crate::harness::{Program, Test, block, leak, on_a_thread, run, sleep_for_ever};

static SLOT: AtomicPtr<u8> = AtomicPtr::new(null_mut());

/// A new block of 99 bytes, or null if the owner is to let go of it.
#[inline(never)]
fn owned() -> *mut u8 {
    static MADE: AtomicPtr<u8> = AtomicPtr::new(null_mut());
    on_a_thread(|| MADE.store(block(99), SeqCst));
    if std::env::var_os("LET_GO").is_some() {
        MADE.store(null_mut(), SeqCst);
    }
    MADE.swap(null_mut(), SeqCst)
}

#[track_caller]
fn owns(program: fn()) {
    run(program).runs_clean();
    Program::new(program).env("LET_GO", "1").run().leaks(99, 1);
}

/// Runs `hold` on a thread that outlives `main`. It calls its argument once it is set up.
fn on_a_live_thread(hold: fn(&dyn Fn())) {
    static READY: Barrier = Barrier::new(2);
    thread::spawn(move || hold(&|| _ = READY.wait()));
    READY.wait();
}

/// Keeps the block in `owner`, which a static points at.
fn keep_in(owner: *mut u8) {
    // SAFETY: callers pass at least 64 writable, aligned bytes.
    unsafe { owner.cast::<*mut u8>().add(3).write_volatile(owned()) };
    black_box(&SLOT).store(owner, SeqCst);
}

thread_local!(static LOCAL: Cell<*mut u8> = const { Cell::new(null_mut()) });

pub const TESTS: &[Test] = &[
    test!(a_pointer_with_a_tag_on_top_owns_its_block, Scan),
    test!(a_static, Scan),
    test!(a_pointer_to_the_last_byte, Scan),
    test!(a_pointer_just_past_the_end, Scan),
    test!(the_upper_half_of_a_wide_register, Scan),
    test!(a_pointer_with_a_tag, Scan),
    test!(another_block, Scan),
    test!(the_main_threads_thread_local, Scan),
    test!(another_threads_thread_local, Scan),
    test!(another_threads_stack, Scan),
    test!(a_running_threads_registers, Scan),
    test!(memory_from_malloc, Scan),
    test!(a_thread_handle_owns_its_name, Scan),
    test!(an_ignored_block_and_all_that_it_reaches, Scan),
    test!(ignoring_ends_with_its_closure, Scan),
    test!(a_root_region_until_it_is_dropped, Scan),
    test!(what_std_keeps, Scan),
];

fn a_static() {
    owns(|| on_a_thread(|| black_box(&SLOT).store(owned(), SeqCst)));
}

fn a_pointer_to_the_last_byte() {
    owns(|| on_a_thread(|| black_box(&SLOT).store(owned().wrapping_add(98), SeqCst)));
}

fn a_pointer_just_past_the_end() {
    owns(|| on_a_thread(|| black_box(&SLOT).store(owned().wrapping_add(99), SeqCst)));
    run(|| on_a_thread(|| black_box(&SLOT).store(block(99).wrapping_add(100), SeqCst)))
        .leaks(99, 1);
}

fn the_upper_half_of_a_wide_register() {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        static HIDDEN: AtomicPtr<u8> = AtomicPtr::new(null_mut());
        owns(|| {
            on_a_thread(|| HIDDEN.store(owned().map_addr(|address| !address), SeqCst));
            // SAFETY: it touches only `HIDDEN`, and never returns.
            thread::spawn(|| unsafe {
                std::arch::asm!(
                    "mov r12, [rax]; not r12; vmovq xmm7, r12; xor r12, r12",
                    "vperm2i128 ymm7, ymm7, ymm7, 8",
                    "mov qword ptr [rax], 0; 2: pause; jmp 2b",
                    in("rax") HIDDEN.as_ptr(), options(noreturn),
                );
            });
            while !HIDDEN.load(SeqCst).is_null() {
                thread::yield_now();
            }
        });
    }
}

fn a_pointer_with_a_tag() {
    const TAG: usize = if cfg!(target_arch = "aarch64") { 0xA5 << 56 | 5 } else { 5 };
    owns(|| {
        on_a_thread(|| black_box(&SLOT).store(owned().map_addr(|address| address | TAG), SeqCst))
    });
}

fn another_block() {
    owns(|| on_a_thread(|| keep_in(Box::into_raw(Box::new([0_usize; 8])).cast())));
}

fn the_main_threads_thread_local() {
    owns(|| LOCAL.with(|local| black_box(local).set(owned())));
}

fn another_threads_thread_local() {
    owns(|| {
        on_a_live_thread(|ready| {
            LOCAL.with(|local| black_box(local).set(owned()));
            ready();
            sleep_for_ever()
        });
    });
}

fn another_threads_stack() {
    owns(|| {
        on_a_live_thread(|ready| {
            let held = owned();
            ready();
            loop {
                thread::park();
                black_box(&held);
            }
        });
    });
}

fn a_running_threads_registers() {
    static HIDDEN: AtomicPtr<u8> = AtomicPtr::new(null_mut());
    /// Spins with the pointer in one register only, and clears `HIDDEN` once it is there.
    fn hold<const IN_VECTOR: u8>() {
        on_a_thread(|| HIDDEN.store(owned().map_addr(|address| !address), SeqCst));
        // SAFETY: it touches only `HIDDEN`, and never returns.
        thread::spawn(|| unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!(
                "mov r12, [rax]; not r12",
                ".if {}; movq xmm7, r12; xor r12, r12; .endif",
                "mov qword ptr [rax], 0; 2: pause; jmp 2b",
                const IN_VECTOR, in("rax") HIDDEN.as_ptr(), options(noreturn),
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!(
                "ldr x20, [x0]; mvn x20, x20",
                ".if {}; fmov d7, x20; mov x20, xzr; .endif",
                "str xzr, [x0]; 2: yield; b 2b",
                const IN_VECTOR, in("x0") HIDDEN.as_ptr(), options(noreturn),
            );
        });
        while !HIDDEN.load(SeqCst).is_null() {
            thread::yield_now();
        }
    }
    owns(hold::<0>);
    owns(hold::<1>);
}

fn memory_from_malloc() {
    // SAFETY: `malloc` has no preconditions.
    owns(|| on_a_thread(|| keep_in(unsafe { libc::malloc(64) }.cast())));
    owns(|| {
        // SAFETY: as above.
        on_a_thread(|| keep_in(unsafe { libc::malloc(1 << 20) }.cast::<u8>().wrapping_add(4096)))
    });
}

fn a_thread_handle_owns_its_name() {
    static HANDLE: OnceLock<thread::Thread> = OnceLock::new();
    run(|| {
        let finished = thread::Builder::new().name("finished-worker".into()).spawn(|| {}).unwrap();
        HANDLE.set(finished.thread().clone()).unwrap();
        finished.join().unwrap();
    })
    .runs_clean();
}

fn an_ignored_block_and_all_that_it_reaches() {
    owns(|| on_a_thread(|| leakhound::ignore(&raw const Box::leak(Box::new([owned(); 3]))[2])));
    owns(|| {
        on_a_thread(|| {
            let block = owned();
            let mut list = leakhound::ignoring(|| leakhound::ignoring(|| vec![block]));
            // It stays ignored whether it moves or grows in place.
            (1..3000).for_each(|length| list.reserve_exact(length));
            std::mem::forget(black_box(list));
        });
    });
}

fn ignoring_ends_with_its_closure() {
    run(|| {
        on_a_thread(|| {
            leakhound::ignoring(|| leak(10));
            leakhound::ignore(std::ptr::null::<u8>());
            leak(20);
        });
    })
    .leaks(20, 1);
}

fn a_root_region_until_it_is_dropped() {
    static REGION: std::sync::Mutex<Option<leakhound::RootRegion>> = std::sync::Mutex::new(None);
    run(|| {
        on_a_thread(|| {
            let holder = Box::into_raw(Box::new(owned()));
            *REGION.lock().unwrap() = Some(leakhound::RootRegion::new(holder, 8));
        });
        let _unreadable = leakhound::RootRegion::new(std::ptr::null::<u8>(), 1 << 14);
        assert_eq!(leakhound::leaks().bytes(), 8);
        REGION.lock().unwrap().take();
    })
    .leaks(107, 2);
}

fn what_std_keeps() {
    run(|| {
        let (sender, receiver) = std::sync::mpsc::sync_channel(0);
        thread::spawn(move || sender.send(std::backtrace::Backtrace::force_capture().to_string()));
        println!("{:?} {}", thread::current().id(), receiver.recv().unwrap().len());
    })
    .runs_clean();
}

fn a_pointer_with_a_tag_on_top_owns_its_block() {
    static VALUE: std::sync::OnceLock<u64> = std::sync::OnceLock::new();
    let program = |tag: u64| {
        let program = crate::harness::Program::new(|| {
            let tag: u64 = std::env::var("TAG").unwrap().parse().unwrap();
            on_a_thread(move || _ = black_box(&VALUE).set(crate::harness::block(33) as u64 ^ tag));
        });
        program.env("TAG", tag.to_string()).run()
    };
    for tag in [0x1234 << 48, 0x12 << 56, 0xFFFC << 48] {
        program(tag).runs_clean();
    }
    program(0x1234 << 32).leaks(33, 1);
}
