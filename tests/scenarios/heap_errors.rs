//! Each misuse of the heap is reported, and its correct twin is not.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these programs are unsound on purpose")]

use std::alloc::{Layout, alloc, dealloc, realloc};
use std::hint::black_box;

use crate::harness::Need::{Native, Scan};
use crate::harness::{Program, Test, on_a_thread, run_with};
use crate::support::{HAS_SCAN, Run};

const STACK: &str = r"(    #.*\n)+\n";

/// 1 in a program that has the bug, and 0 in its twin.
fn bug() -> usize {
    std::env::var_os("BUG").is_some().into()
}

fn layout() -> Layout {
    let number = |name| std::env::var(name).unwrap().parse().unwrap();
    Layout::from_size_align(number("SIZE"), number("ALIGN")).unwrap()
}

#[inline(never)]
fn new() -> *mut u8 {
    black_box(unsafe { alloc(layout()) })
}

#[inline(never)]
fn free(block: *mut u8, layout: Layout) {
    unsafe { dealloc(black_box(block), layout) };
    black_box(());
}

#[inline(never)]
fn poke(byte: *mut u8) {
    unsafe { black_box(byte).write_volatile(1) };
    black_box(());
}

#[track_caller]
fn caught_in(size: usize, align: usize, options: &str, program: fn()) -> Run {
    let options = format!("{options} leak_check_at_exit={}", u8::from(HAS_SCAN));
    let program = || {
        Program::new(program)
            .options(&options)
            .env("SIZE", size.to_string())
            .env("ALIGN", align.to_string())
    };
    program().run().runs_clean();
    program().env("BUG", "1").run().exits(23)
}

#[track_caller]
fn caught(options: &str, program: fn()) -> Run {
    caught_in(13, 1, options, program)
}

fn double_free() {
    let (block, layout, again) = (new().expose_provenance(), layout(), bug());
    let release = move || {
        (0..=again).for_each(|_| free(std::ptr::with_exposed_provenance_mut(block), layout))
    };
    on_a_thread(release);
    println!("went on");
}

fn overflow() {
    let block = new();
    poke(block.wrapping_add(layout().size() - 1 + bug()));
    free(block, layout());
}

fn write_after_free() {
    let (block, layout, is_late) = (new(), layout(), bug() == 1);
    free(block, layout);
    if is_late {
        poke(block.wrapping_add(5));
    }
}

pub const TESTS: &[Test] = &[
    test!(a_double_free),
    test!(a_free_of_a_pointer_that_was_never_given_out),
    test!(a_wrong_layout),
    test!(a_write_past_the_end),
    test!(a_write_past_the_end_is_seen_by_realloc_check_heap_and_the_exit),
    test!(a_write_before_the_start),
    test!(a_write_after_free),
    test!(a_quarantined_block_is_filled_and_keeps_nothing_alive, Scan),
    test!(a_flood_is_counted_and_halt_on_error_aborts),
    test!(an_error_fails_its_own_check),
    test!(fail_alloc_makes_the_chosen_allocations_fail),
    test!(a_guard_page_stops_the_instruction, Scan),
    test!(a_guard_page_catches_a_vector_load, Scan),
    test!(guard_pages_leave_leaks_and_other_faults_alone, Scan),
    test!(guard_pages_keep_the_stack_overflow_message, Scan, Native),
    test!(near_the_limit_on_mappings_blocks_go_unguarded, Scan, Native),
];

fn a_double_free() {
    let run = caught("", double_free).says(&format!(
            "\\A={{65}}\n==\\d+==ERROR: AddressSanitizer: attempting double-free on 0x\\w+ in thread T\\d+:\n{STACK}\
             0x\\w+ is located 0 bytes inside of 13-byte region \\[0x\\w+,0x\\w+\\)\n"
        ));
    let run =
        run.says(r"^SUMMARY: AddressSanitizer: double-free .*heap_errors\.rs:\d+:\d+ in .*free$");
    assert_eq!(
        run.says(r"^leakhound: the block is \{\d+\}; break: .*'main#\d+'").stdout,
        "went on\n"
    );
    caught("debug_heap=1", double_free).says(&format!(
        "^freed by thread T\\d+ here:\n{STACK}previously allocated by thread T0 here:\n{STACK}"
    ));
    caught("format=crt", double_free).says("^Expression: _CrtIsValidHeapPointer");
}

fn a_free_of_a_pointer_that_was_never_given_out() {
    caught("", || {
        let block = new();
        (0..bug()).for_each(|_| free(block.wrapping_add(3), Layout::new::<u8>()));
        free(block, layout());
    })
    .says(r"attempting free on address which was not malloc\(\)-ed: 0x\w+ in thread T0\n")
    .says("3 bytes inside of 13-byte region")
    .says("^SUMMARY: AddressSanitizer: bad-free");
    caught("", || {
        (0..bug()).for_each(|_| {
            assert!(unsafe { realloc(black_box(&mut 0), Layout::new::<u8>(), 9) }.is_null())
        })
    })
    .says("bad-free");
}

fn a_wrong_layout() {
    caught("", || free(new(), Layout::from_size_align(13 + bug(), 1).unwrap())).says(
            "new-delete-type-mismatch on 0x\\w+ in thread T0:\n  object passed to delete has wrong type:\n  \
             size of the allocated type:   13 bytes;\n  size of the deallocated type: 14 bytes.\n    #0",
        );
    caught_in(5000, 4096, "", || unsafe {
        let stated = Layout::from_size_align(5000, 4096 >> bug()).unwrap();
        free(realloc(new(), stated, 5001), Layout::from_size_align(5001, stated.align()).unwrap());
    })
    .says("alignment of the deallocated type: 2048 bytes");
}

fn a_write_past_the_end() {
    for (size, align) in [(1, 1), (13, 1), (24, 8), (4096, 4096), (1 << 20, 64)] {
        caught_in(size, align, "", overflow)
                .says(r"heap-buffer-overflow on address 0x\w+ at pc 0x\w+ bp 0x\w+ sp 0x\w+\nWRITE of size 1 at 0x\w+ thread T0\n")
                .says(&format!("0 bytes after {size}-byte region"));
    }
    caught("format=crt", overflow).says(
        "\\AHEAP CORRUPTION DETECTED: after Normal block \\(#\\d+\\) at 0x[0-9A-F]{16}\\.\n\
             CRT detected that the application wrote to memory after end of heap buffer\\.\n\n\
             Memory allocated at .*heap_errors\\.rs\\(\\d+\\)\\.\n",
    );
}

fn a_write_past_the_end_is_seen_by_realloc_check_heap_and_the_exit() {
    caught_in(5000, 8, "", || unsafe {
        let block = new();
        poke(block.add(4999 + bug()));
        free(realloc(block, layout(), 5008), Layout::from_size_align(5008, 8).unwrap());
    })
    .says("heap-buffer-overflow");
    fn keep() {
        let block = new();
        leakhound::ignore(block);
        poke(block.wrapping_add(12 + bug()));
    }
    caught("", keep).says("heap-buffer-overflow");
    let run = caught("", || {
        keep();
        assert_eq!(leakhound::check_heap(), bug() == 0);
    });
    assert_eq!(run.all("(ERROR)").len(), 1);
}

fn a_write_before_the_start() {
    fn underflow() {
        let block = new();
        poke(block.wrapping_sub(bug()));
        free(block, layout());
    }
    caught_in(40, 256, "debug_heap=1", underflow).says("1 bytes before 40-byte region");
    caught("debug_heap=1 format=crt", underflow)
        .says("before Normal block .*\n.* before start of heap buffer");
}

fn a_write_after_free() {
    caught("debug_heap=1", write_after_free)
            .says("heap-use-after-free on address")
            .says(r"5 bytes inside of 13-byte region .*\nfreed by thread T0 here:\n(    #.*\n)*    #.* in \S*free ");
    caught("debug_heap=1 format=crt", write_after_free)
        .says("^HEAP CORRUPTION DETECTED: on top of Free block");
    caught("debug_heap=1 quarantine_size_mb=1", || {
        write_after_free();
        (0..40).for_each(|_| drop(black_box(vec![0_u8; 50_000])));
        eprint!("{}", "evicted".repeat(bug()));
    })
    .says("heap-use-after-free(.*\n)+evicted");
}

fn a_quarantined_block_is_filled_and_keeps_nothing_alive() {
    run_with("debug_heap=1", || {
        on_a_thread(|| {
            let holder = Box::into_raw(Box::new(crate::harness::block(33)));
            free(holder.cast(), Layout::new::<usize>());
            assert_eq!(unsafe { holder.cast::<u64>().read_volatile() }, 0xDDDD_DDDD_DDDD_DDDD);
        });
    })
    .leaks(33, 1);
}

fn a_flood_is_counted_and_halt_on_error_aborts() {
    let flood = || (0..black_box(500)).for_each(|_| overflow());
    assert_eq!(caught("", flood).says("seen 499 more time").all("(ERROR)").len(), 1);
    let halted = Program::new(double_free)
        .options("halt_on_error=1")
        .env("SIZE", "8")
        .env("ALIGN", "8")
        .env("BUG", "1");
    assert_eq!(halted.run().says(r"^==\d+==ABORTING$").aborts().stdout, "");
}

fn an_error_fails_its_own_check() {
    caught("debug_heap=1", || {
        // Outside the test harness, an older std gives a thread nothing to inherit its check from.
        let on_a_worker: fn() = if std::env::var_os("LEAKHOUND_TEST_OLD_STD").is_some() {
            overflow
        } else {
            || on_a_thread(overflow)
        };
        for body in [overflow, write_after_free, on_a_worker] {
            assert_eq!(std::panic::catch_unwind(|| leakhound::check(body)).is_err(), bug() == 1);
            leakhound::check(|| free(new(), layout()));
        }
    })
    .says("the checked code misused the heap");
}

fn fail_alloc_makes_the_chosen_allocations_fail() {
    let program = || {
        let mut buffer = black_box(vec![1_u8; 5000]);
        let failures = (5001..5400)
            .filter(|size| black_box(&mut buffer).try_reserve_exact(size - 5000).is_err())
            .count();
        assert_eq!(buffer, [1; 5000]);
        print!("{failures}");
    };
    assert_eq!(run_with("fail_alloc='200,main#300'", program).exits(0).stdout, "2");
}

fn a_guard_page_stops_the_instruction() {
    // musl's return from a signal cannot be unwound, so there the stack ends at the instruction.
    let caller = if cfg!(target_env = "musl") { "(poke|write_volatile)" } else { "poke " };
    let at_the_write = |kind| {
        format!(
            r"{kind} on address .*\n(READ|WRITE) of size 1 .*\n(    #.*\n){{0,3}}    #.* in \S*{caller}"
        )
    };
    caught("guard_pages=1", overflow).says(&at_the_write("heap-buffer-overflow")).says("ABORTING");
    caught("guard_pages=1", write_after_free)
        .says(&at_the_write("heap-use-after-free"))
        .says("^freed by");
    caught("guard_pages=1", double_free).says("double-free");
    // Alignment leaves room before the page, which is checked at the free.
    caught_in(13, 16, "guard_pages=1", overflow)
        .says("0 bytes after 13-byte")
        .never_says("ABORTING");
}

fn a_guard_page_catches_a_vector_load() {
    caught("guard_pages=1", || {
        let bytes = black_box(vec![1_u8; 20]);
        let last = bytes.as_ptr().wrapping_add(4 + bug());
        #[cfg(target_arch = "x86_64")]
        black_box(unsafe { std::arch::x86_64::_mm_loadu_si128(last.cast()) });
        #[cfg(target_arch = "aarch64")]
        black_box(unsafe { std::arch::aarch64::vld1q_u8(last) });
    })
    .says("heap-buffer-overflow .*\nREAD of size")
    .says("20-byte region");
}

fn guard_pages_leave_leaks_and_other_faults_alone() {
    run_with("guard_pages=1", || on_a_thread(crate::leaks::adopt)).leaks(580, 3);
    run_with("guard_pages=1", || poke(std::ptr::without_provenance_mut(8)))
        .never_says("Sanitizer")
        .segfaults();
}

fn guard_pages_keep_the_stack_overflow_message() {
    fn descend(depth: usize) -> usize {
        if black_box(depth) == usize::MAX { 0 } else { black_box([descend(depth + 1); 100])[99] }
    }
    let overflow = run_with("guard_pages=1", || on_a_thread(|| _ = descend(0)))
        .says("has overflowed its stack");
    let _ = if cfg!(windows) { overflow.exits(0xC000_00FD_u32 as i32) } else { overflow.aborts() };
}

fn near_the_limit_on_mappings_blocks_go_unguarded() {
    let run = run_with("guard_pages=1 stacks=0", || {
        black_box(Vec::from_iter((0..70_000).map(Box::new)));
        on_a_thread(|| {});
    });
    run.exits(0).says(r"\Aleakhound: guard_pages is near the limit on mappings.*\n\z");
}
