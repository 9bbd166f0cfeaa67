//! Stale words, which must not hide a leak, and what fresh addresses may cost.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain calls of allocators")]

use std::alloc::{Layout, alloc, dealloc, realloc};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::sync::Mutex;

use crate::harness::Need::{Glibc, Native, Scan};
use crate::harness::{Program, Test, block, leak, on_a_thread, run, run_with};

/// Whatever is put here is a root.
static WORDS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

fn words() -> std::sync::MutexGuard<'static, Vec<usize>> {
    black_box(&WORDS).lock().unwrap()
}

/// After this, the thread's blocks outside checks have recycled addresses.
fn use_up_fresh_addresses() {
    (0..3000).for_each(|_| drop(black_box(vec![1_u8; 1000])));
    drop(black_box(vec![1_u8; 4 << 20]));
}

#[cfg(target_os = "linux")]
fn resident_mib() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4096 / (1 << 20)
}

#[cfg(not(target_os = "linux"))]
fn resident_mib() -> usize {
    unreachable!("its tests run on Linux only")
}

pub const TESTS: &[Test] = &[
    test!(a_dangling_pointer_hides_no_leak_from_a_check, Scan),
    test!(an_older_pointer_with_its_low_bytes_overwritten_hides_no_leak_from_a_check, Scan),
    test!(a_pair_of_small_numbers_hides_no_huge_leak, Scan),
    test!(a_free_leaves_no_pointer_to_the_next_block_on_the_stack, Scan),
    test!(a_pointer_with_its_low_byte_overwritten_finds_no_block_of_another_thread, Scan),
    test!(recycled_memory_owns_nothing, Scan),
    test!(a_block_that_grows_back_keeps_its_contents_and_owns_nothing_more, Scan),
    test!(memory_that_c_has_freed_owns_nothing, Scan, Native, Glibc),
    test!(a_stale_word_does_not_merge_alike_cycles, Scan),
    test!(a_check_that_keeps_scattered_blocks_wastes_little, Scan, Native),
    test!(a_thread_that_is_still_ending_hides_no_leak, Scan, Native),
    test!(freed_memory_goes_back_to_the_os, Scan, Native),
    test!(a_thousand_threads_keep_little, Scan, Native),
    test!(untouched_memory_stays_untouched, Scan, Native),
    test!(under_a_limit_on_addresses_the_program_keeps_nearly_all_of_them, Scan, Native),
];

fn a_dangling_pointer_hides_no_leak_from_a_check() {
    run(|| {
        use_up_fresh_addresses();
        for (size, align) in [
            (1, 1),
            (64, 8),
            (2000, 64),
            (70_000, 4096),
            (100, 1 << 16),
            (1 << 20, 8),
            (40 << 20, 8),
        ] {
            let (small, layout) = (
                Layout::from_size_align(1, align).unwrap(),
                Layout::from_size_align(size, align).unwrap(),
            );
            let lose = |through_realloc| unsafe {
                let earlier = black_box(alloc(layout));
                words().extend([earlier.addr(), earlier.addr() + size / 2]);
                dealloc(earlier, layout);
                black_box(if through_realloc {
                    realloc(alloc(small), small, size)
                } else {
                    alloc(layout)
                });
            };
            for through_realloc in [false, true] {
                assert_eq!(leakhound::find_leaks(|| lose(through_realloc)).1.bytes(), size);
            }
        }
    })
    .runs_clean();
}

fn an_older_pointer_with_its_low_bytes_overwritten_hides_no_leak_from_a_check() {
    run(|| {
        words().reserve(4096);
        let older = black_box(Box::new(0));
        let window = (&raw const *older).addr() & !0xFFFF;
        words().extend((window..window + 0x10000).step_by(16));
        assert_eq!(leakhound::find_leaks(|| leak(100)).1.bytes(), 100);
    })
    .runs_clean();
}

fn a_pair_of_small_numbers_hides_no_huge_leak() {
    run(|| {
        let earlier = black_box(vec![0_u8; 40 << 20]);
        let upper_half = earlier.as_ptr().addr() >> 32;
        words().extend((upper_half..upper_half + 100).map(|upper| (upper << 32) + 1000));
        let lose = || std::mem::forget(black_box(Vec::<u8>::with_capacity(40 << 20)));
        assert_eq!(leakhound::find_leaks(lose).1.bytes(), 40 << 20);
    })
    .runs_clean();
}

fn a_free_leaves_no_pointer_to_the_next_block_on_the_stack() {
    type Frames = MaybeUninit<[usize; 2048]>;
    static COPY: Mutex<Frames> = Mutex::new(Frames::uninit());

    /// A scan sees these too, if it stops the thread deep in some later call.
    #[inline(never)]
    fn make_roots_of_dead_frames(copy: &mut Frames) {
        let frames = Frames::uninit();
        unsafe { std::ptr::copy_nonoverlapping(black_box(&frames), copy, 1) };
    }
    run(|| {
        let mut copy = black_box(&COPY).lock().unwrap();
        let lose = || {
            drop(black_box(vec![1_u8; 500]));
            make_roots_of_dead_frames(&mut copy);
            leak(100);
        };
        assert_eq!(leakhound::find_leaks(lose).1.bytes(), 100);
    })
    .runs_clean();
}

fn a_pointer_with_its_low_byte_overwritten_finds_no_block_of_another_thread() {
    run(|| {
        let cell_of_a_block = || (&raw const *black_box(Box::new(0_u8))).addr() >> 8;
        let cells = (0..200).map(|_| std::thread::spawn(cell_of_a_block).join().unwrap());
        assert_eq!(BTreeSet::from_iter(cells).len(), 200);
    })
    .runs_clean();
}

fn recycled_memory_owns_nothing() {
    run(|| {
        on_a_thread(|| {
            use_up_fresh_addresses();
            for length in [1000, 10_000, 200_000] {
                let mut sparse = vec![0_usize; length];
                (1..=3).for_each(|third| sparse[third * length / 3 - 7] = block(100).addr());
                drop(black_box(sparse));
                leakhound::ignore(black_box(Vec::<usize>::with_capacity(length)).leak().as_ptr());
            }
        });
    })
    .leaks(900, 9);
}

fn a_block_that_grows_back_keeps_its_contents_and_owns_nothing_more() {
    run(|| {
        on_a_thread(|| {
            for length in [1000, 30_000, 200_000] {
                let (mut words, kept) = (vec![7_usize; length], length * 2 / 3);
                for at in [kept + 4, length * 5 / 6, length - 1] {
                    words[at] = block(100).addr();
                }
                black_box(&mut words).truncate(kept);
                words.shrink_to_fit();
                black_box(&mut words).reserve_exact(length - kept);
                assert!(words.iter().all(|&word| word == 7));
                leakhound::ignore(words.leak().as_ptr());
            }
        });
    })
    .leaks(900, 9);
}

fn memory_that_c_has_freed_owns_nothing() {
    /// The first seven of a size go to the thread's cache, and small ones then to a fastbin.
    #[inline(never)]
    fn free_owners() {
        for size in [40, 100, 600] {
            let owners = [(); 10].map(|()| unsafe { libc::malloc(size) }.cast::<usize>());
            let inverted =
                std::thread::spawn(|| [(); 10].map(|()| !block(10).addr())).join().unwrap();
            for (owner, inverted) in owners.into_iter().zip(inverted) {
                unsafe { owner.add(4).write_volatile(!inverted) };
            }
            owners.into_iter().for_each(|owner| unsafe { libc::free(owner.cast()) });
        }
    }
    run(free_owners).leaks(300, 30);
    run(|| on_a_thread(free_owners)).leaks(300, 30);
}

fn a_stale_word_does_not_merge_alike_cycles() {
    struct Node(RefCell<Option<Rc<Node>>>, #[allow(dead_code, reason = "the scan reads it")] usize);
    run_with("format=causes", || {
        on_a_thread(|| {
            let mut stale = 0;
            for _ in 0..black_box(10) {
                let first = Rc::new(Node(RefCell::new(None), stale));
                *first.0.borrow_mut() = Some(Rc::new(Node(RefCell::new(Some(first.clone())), 0)));
                stale = Rc::as_ptr(black_box(&first)).addr();
            }
        });
    })
    .says(r"^1\. 10 reference cycles of 2 blocks each(, on| \()");
}

fn a_check_that_keeps_scattered_blocks_wastes_little() {
    run(|| {
        let before = resident_mib();
        leakhound::check(|| {
            let mut kept = Vec::new();
            for n in 0..300_000 {
                let block = black_box(vec![1_u8; 1000]);
                kept.extend((n % 15 == 0).then_some(block));
            }
            assert!(resident_mib() - before < 20 + 64);
        });
    })
    .runs_clean();
}

fn untouched_memory_stays_untouched() {
    run(|| {
        let grow = || {
            let mut buffers =
                Vec::from_iter((0..64).map(|_| black_box(Vec::<u8>::with_capacity(200_000))));
            buffers.iter_mut().for_each(|buffer| black_box(buffer).reserve_exact(16 << 20));
            buffers[0].reserve_exact(1 << 30);
            assert!(resident_mib() < 64);
        };
        leakhound::check(grow);
        use_up_fresh_addresses();
        grow();
    })
    .runs_clean();
}

fn under_a_limit_on_addresses_the_program_keeps_nearly_all_of_them() {
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", "ulimit -v 400000; exec \"$0\""]).arg(std::env::current_exe().unwrap());
    let program = Program::started_by(limited, || {
        let mut kept = Vec::new();
        for n in 0..10_000 {
            leakhound::check(|| drop(black_box(vec![1_u8; 10_000])));
            kept.push(black_box(Box::new(n)));
        }
        leakhound::check(|| {
            black_box(Vec::<u8>::with_capacity(100 << 20)).reserve_exact(300 << 20)
        });
    });
    program.run().runs_clean();
}

fn a_thread_that_is_still_ending_hides_no_leak() {
    /// It runs after `thread::scope` has returned, and keeps the block's address on the stack.
    struct Lingering(usize);
    impl Drop for Lingering {
        fn drop(&mut self) {
            let (address, start) = (black_box(!self.0), std::time::Instant::now());
            while start.elapsed().as_micros() < 1000 {
                black_box(&address);
            }
        }
    }
    thread_local!(static LAST: RefCell<Option<Lingering>> = const { RefCell::new(None) });
    fn lose() {
        std::thread::scope(|scope| {
            drop(scope.spawn(|| LAST.set(Some(Lingering(!block(33).addr())))))
        });
    }
    for _ in 0..10 {
        run(lose).leaks(33, 1);
    }
}

fn freed_memory_goes_back_to_the_os() {
    run_with("stacks=0", || {
        let (before, mut random) = (resident_mib(), fastrand::Rng::with_seed(1));
        let mut blocks = Vec::from_iter(
            (0..30_000).map(|_| vec![1_u8; random.usize(8..16) << random.u32(..14)]),
        );
        assert!(resident_mib() > before + 300);
        random.shuffle(&mut blocks);
        on_a_thread(|| drop(blocks));
        assert!(resident_mib() < before + 48, "{before} MiB became {}", resident_mib());
    })
    .runs_clean();
}

fn a_thousand_threads_keep_little() {
    let resident_with = |options| {
        let run = run_with(options, || {
            let all = std::sync::Barrier::new(1000);
            let work = || {
                (0..300).for_each(|n| drop(black_box(vec![1_u8; 1 + n * 7919 % 3000])));
                all.wait().is_leader().then(|| print!("{}", resident_mib()));
                all.wait();
            };
            std::thread::scope(|scope| (0..1000).for_each(|_| drop(scope.spawn(work))));
        });
        run.runs_clean().stdout.parse::<usize>().unwrap()
    };
    let (ours, systems) = (resident_with(""), resident_with("enabled=0"));
    assert!(ours < systems + 64, "{ours} MiB, against {systems}");
}
