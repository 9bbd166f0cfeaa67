//! Programs that use C's allocator.
#![allow(clippy::undocumented_unsafe_blocks, reason = "these are plain calls of the C library")]

use std::ffi::{CString, c_void};
use std::hint::black_box;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::harness::Need::{Native, Tool};
use crate::harness::{Program, Test, on_a_thread, run, run_with};
use crate::support::Run;

pub const TESTS: &[Test] = &[
    test!(each_function_of_the_family_is_seen),
    test!(a_block_of_cs_owns_only_while_it_is_reachable),
    test!(a_check_a_rule_and_a_break_take_it_like_any_other),
    test!(the_c_librarys_own_blocks_are_no_leaks),
    test!(failures_are_glibcs),
    test!(errors_across_the_boundary_are_named),
    test!(a_deep_bound_library_shares_our_heap, Native, Tool("cc", "--version")),
    test!(a_block_that_glibc_made_goes_back_to_glibc),
    test!(the_family_behaves_as_its_manual_says),
    test!(a_dangling_pointer_hides_no_block_of_cs),
    test!(malloc_and_free_are_no_cancellation_points, Native, Tool("cc", "--version")),
    test!(a_site_in_cpp_has_its_name_and_its_rust_caller, Native, Tool("c++", "--version")),
];

fn each_function_of_the_family_is_seen() {
    run(|| {
        on_a_thread(|| unsafe {
            let mut aligned = null_mut();
            assert_eq!(libc::posix_memalign(&raw mut aligned, 256, 1), 0);
            let grown = libc::realloc(black_box(libc::strdup(c"text".as_ptr())).cast(), 8000);
            assert_eq!((aligned.addr() % 256, *grown.cast::<[u8; 5]>()), (0, *b"text\0"));
            assert_eq!(libc::malloc_usable_size(grown), 8000);
            black_box([
                libc::malloc(20),
                libc::calloc(3, 100),
                libc::aligned_alloc(64, 640_000),
                libc::malloc(0),
            ]);
        });
    })
    .leaks(648_321, 6);
}

fn a_block_of_cs_owns_only_while_it_is_reachable() {
    fn handle() -> usize {
        let handle = unsafe { libc::malloc(8) }.cast::<Box<[u8; 100]>>();
        unsafe { handle.write(Box::new([0; 100])) };
        black_box(handle) as usize
    }
    static KEPT: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    run(|| on_a_thread(|| _ = black_box(&KEPT).set(handle()))).runs_clean();
    run(|| on_a_thread(|| _ = handle())).leaks(108, 2).says("^Indirect leak of 100 ");
}

#[inline(never)]
fn duplicate() {
    black_box(unsafe { libc::strdup(black_box(c"twelve bytes".as_ptr())) });
}

fn a_check_a_rule_and_a_break_take_it_like_any_other() {
    run(|| assert_eq!(leakhound::find_leaks(duplicate).1.bytes(), 13)).runs_clean();
    let program = || on_a_thread(duplicate);
    let report = run(program).says("suppress: leak:@malloc::cases::duplicate$");
    run_with(&report.first(r#"LEAKHOUND_OPTIONS="(.*)""#), program).says("break on .*: 13 bytes");
    run_with("suppression_rules='leak:@malloc::cases::duplicate'", program).exits(0);
}

fn the_c_librarys_own_blocks_are_no_leaks() {
    run(|| unsafe {
        libc::setlocale(libc::LC_ALL, c"C.UTF-8".as_ptr());
        libc::printf(c"%d".as_ptr(), 1);
        libc::setenv(c"NAME".as_ptr(), c"value".as_ptr(), 1);
        libc::dlclose(libc::dlopen(c"libm.so.6".as_ptr(), libc::RTLD_NOW));
        assert!(libc::dlopen(c"no such library".as_ptr(), libc::RTLD_NOW).is_null());
        let look_up = || _ = std::net::ToSocketAddrs::to_socket_addrs("localhost:1");
        Vec::from_iter((0..20).map(|_| std::thread::spawn(look_up)))
            .into_iter()
            .for_each(|it| it.join().unwrap());
        let _ = std::panic::catch_unwind(|| std::panic::resume_unwind(Box::new(())));
        std::thread::spawn(crate::harness::sleep_for_ever);
        assert!(leakhound::leaks().is_empty());
    })
    .runs_clean();
}

fn failures_are_glibcs() {
    run(|| unsafe {
        let block = black_box(libc::malloc(10));
        let huge = black_box(usize::MAX - 4);
        for result in [libc::malloc(huge), libc::calloc(huge, 2), libc::realloc(block, huge)] {
            assert!(black_box(result).is_null());
            assert_eq!(*libc::__errno_location(), libc::ENOMEM);
        }
        assert_eq!(libc::posix_memalign(&mut null_mut(), black_box(3), 1), libc::EINVAL);
        assert!(black_box(libc::realloc(block, black_box(0))).is_null());
    })
    .runs_clean();
}

fn errors_across_the_boundary_are_named() {
    run(|| unsafe {
        let block = black_box(libc::malloc(5000));
        (0..2).for_each(|_| libc::free(black_box(block)));
    })
    .says("attempting double-free")
    .says("5000-byte region")
    .exits(23);
    run(|| unsafe {
        let block = black_box(libc::malloc(10)).cast::<u8>();
        block.add(10).write_volatile(0);
        libc::free(black_box(block).cast());
    })
    .says("0 bytes after 10-byte region")
    .exits(23);
    run(|| unsafe { libc::free(black_box(CString::from(c"text").into_raw()).cast()) })
        .says("alloc-dealloc-mismatch .*: a block from Rust was given to C's free")
        .never_says("LeakSanitizer")
        .exits(23);
    run(|| drop(unsafe { CString::from_raw(black_box(libc::strdup(c"text".as_ptr()))) }))
        .says("alloc-dealloc-mismatch .*: a block from C's malloc was freed by Rust")
        .never_says("LeakSanitizer")
        .exits(23);
}

/// Runs `program` with the path of a library, built from `source`, in `LIBRARY`.
fn with_library(compiler: &str, language: &str, source: &str, program: fn()) -> Run {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("source"), source).unwrap();
    let arguments = ["-shared", "-fPIC", "-x", language, "source", "-o", "library.so"];
    Run::of(Command::new(compiler).args(arguments).current_dir(&folder)).exits(0);
    Program::new(program).env("LIBRARY", folder.path().join("library.so")).run()
}

/// The library, and its function `work`.
fn open(flags: i32) -> (*mut c_void, extern "C" fn(*mut c_void)) {
    let path = CString::new(std::env::var("LIBRARY").unwrap()).unwrap();
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | flags);
        (
            library,
            std::mem::transmute::<*mut c_void, extern "C" fn(*mut c_void)>(libc::dlsym(
                library,
                c"work".as_ptr(),
            )),
        )
    }
}

fn a_deep_bound_library_shares_our_heap() {
    let source = "#include <stdlib.h>\n#include <string.h>\n\
                  __attribute__((constructor)) static void start(void) { free(strdup(\"text\")); }\
                  void work(void *block) { free(realloc(block, 5000)); void *volatile lost = malloc(11); }";
    with_library("cc", "c", source, || {
        on_a_thread(|| unsafe {
            let work = open(libc::RTLD_DEEPBIND).1;
            [700, 3000, 40 << 20].into_iter().for_each(|size| work(libc::malloc(size)));
            // This is how Python's `ctypes` finds it.
            let free =
                libc::dlsym(libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_NOW), c"free".as_ptr());
            std::mem::transmute::<*mut c_void, extern "C" fn(*mut c_void)>(free)(libc::malloc(7));
        });
    })
    .leaks(33, 3);
}

fn a_block_that_glibc_made_goes_back_to_glibc() {
    unsafe extern "C" {
        fn __libc_malloc(size: usize) -> *mut c_void;
    }
    run(|| unsafe {
        let block = __libc_malloc(1000).cast::<[u8; 1000]>();
        block.write([7; 1000]);
        assert!(libc::malloc_usable_size(block.cast()) >= 1000);
        let grown = libc::realloc(block.cast(), 2000);
        assert_eq!(*grown.cast::<[u8; 1000]>(), [7; 1000]);
        libc::free(grown);
    })
    .runs_clean();
}

fn the_family_behaves_as_its_manual_says() {
    unsafe extern "C" {
        fn valloc(size: usize) -> *mut c_void;
        fn pvalloc(size: usize) -> *mut c_void;
    }
    run(|| unsafe {
        let (errno, page) = (libc::__errno_location(), libc::sysconf(libc::_SC_PAGESIZE) as usize);
        errno.write(libc::EDOM);
        let blocks = black_box([
            (libc::malloc(0), 0, 16),
            (libc::malloc(0), 0, 16),
            (libc::realloc(null_mut(), 1), 1, 16),
            (libc::memalign(black_box(48), 5), 5, 64),
            (libc::aligned_alloc(1 << 21, 9), 9, 1 << 21),
            (valloc(3), 3, page),
            (pvalloc(3), page, page),
            (libc::calloc(40, 1 << 20), 40 << 20, 16),
        ]);
        assert_ne!(blocks[0].0, blocks[1].0);
        for (block, size, align) in blocks {
            assert_eq!(
                (block.is_null(), block.addr() % align, libc::malloc_usable_size(block)),
                (false, 0, size)
            );
            libc::free(block);
        }
        assert_eq!(libc::posix_memalign(&mut null_mut(), 64, black_box(1 << 60)), libc::ENOMEM);
        assert_eq!((errno.read_volatile(), libc::malloc_usable_size(null_mut())), (libc::EDOM, 0));

        let (mut blocks, before) = ([null_mut(); 2000], libc::mallinfo2());
        blocks.fill_with(|| black_box(libc::malloc(5000)));
        let full = libc::mallinfo2();
        assert!(
            (full.uordblks - before.uordblks).abs_diff(10_000_000) < 10_000
                && full.arena >= full.uordblks
        );
        assert_eq!(libc::mallinfo().uordblks as usize, full.uordblks);
        blocks.into_iter().for_each(|block| libc::free(block));
        assert_eq!(libc::malloc_trim(0), 1);
        assert!(libc::mallinfo2().arena < before.arena + (1 << 20));
    })
    .runs_clean();
}

fn a_dangling_pointer_hides_no_block_of_cs() {
    static DANGLING: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    run(|| {
        on_a_thread(|| unsafe {
            libc::free(*black_box(&DANGLING).get_or_init(|| libc::malloc(13) as usize) as _);
            duplicate();
        });
    })
    .leaks(13, 1);
}

fn malloc_and_free_are_no_cancellation_points() {
    let source = "#include <assert.h>\n#include <pthread.h>\n#include <stdlib.h>\n\
                  static void *churn(void *is_done) {\
                      pthread_cancel(pthread_self());\
                      while (!*(volatile char *)is_done) { void *volatile block = malloc(10); free(block); }\
                      return 0; }\
                  void work(void *is_done) {\
                      pthread_t thread; void *result;\
                      pthread_create(&thread, 0, churn, is_done);\
                      pthread_join(thread, &result);\
                      assert(result == 0); }";
    with_library("cc", "c", source, || {
        static IS_DONE: AtomicBool = AtomicBool::new(false);
        let work = open(libc::RTLD_GLOBAL).1;
        let worker = std::thread::spawn(move || work(IS_DONE.as_ptr().cast()));
        // Each scan holds the thread up for long enough that it sleeps.
        let live = Vec::from_iter((0..20_000).map(Box::new));
        (0..20).for_each(|_| assert!(leakhound::leaks().is_empty()));
        IS_DONE.store(!black_box(live).is_empty(), Relaxed);
        worker.join().unwrap();
    })
    .runs_clean();
}

fn a_site_in_cpp_has_its_name_and_its_rust_caller() {
    let source = "namespace shop { int *make(int n) { return new int[n]; } }\n\
                  extern \"C\" void work(void *) { shop::make(10); }";
    with_library("c++", "c++", source, || {
        on_a_thread(|| black_box(open(libc::RTLD_GLOBAL).1)(null_mut()))
    })
    .leaks(40, 1)
    .says(r"from shop::make\(int\)\n +called from malloc::cases::a_site_in_cpp");
}
