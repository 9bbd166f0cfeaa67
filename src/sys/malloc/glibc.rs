//! glibc's own allocator, under the names that stay its own when a program defines `malloc`.

use std::ffi::{CStr, CString, c_char, c_void};
use std::hint::black_box;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};

use super::super::linux::{libraries, modules};
use super::super::unix::Handler;
use super::{Client, Obstacle, Usage};

/// Defines functions in the user's crate, to which every library's calls then bind. Each calls the one
/// of its name in the module `$tracked`, whose `start` runs before `main`.
#[doc(hidden)]
#[macro_export]
macro_rules! __define_malloc {
    ($tracked:path; $($name:ident($($argument:ident: $of:ty),*) $(-> $result:ty)?;)*) => {
        const _: () = {
            use $tracked as tracked;

            #[used]
            #[unsafe(link_section = ".init_array")]
            static BEFORE_MAIN: extern "C" fn() = tracked::start;

            $(
                #[unsafe(no_mangle)]
                #[inline(never)]
                #[allow(unused_unsafe)]
                unsafe extern "C" fn $name($($argument: $of),*) $(-> $result)? {
                    // SAFETY: the contract of C's function is passed on.
                    unsafe { tracked::$name($($argument),*) }
                }
            )*
        };
    };
}

unsafe extern "C" {
    safe fn __libc_malloc(size: usize) -> *mut u8;
}

/// A sanitizer's runtime has to see every call, since its other functions use its own heap.
#[repr(C)]
struct Sanitizer {
    calloc: Option<extern "C" fn(usize, usize) -> *mut u8>,
    memalign: Option<extern "C" fn(usize, usize) -> *mut u8>,
    realloc: Option<unsafe extern "C" fn(*mut u8, usize) -> *mut u8>,
    free: Option<unsafe extern "C" fn(*mut u8)>,
    usable_size: Option<unsafe extern "C" fn(*mut u8) -> usize>,
}

// These weak references are null unless such a runtime is linked.
std::arch::global_asm!(
    ".ifndef leakhound_interceptors_1",
    ".pushsection .data.rel.ro.leakhound_interceptors_1, \"aw\"",
    ".weak leakhound_interceptors_1",
    ".hidden leakhound_interceptors_1",
    ".balign 8",
    "leakhound_interceptors_1:",
    ".irp name, calloc, memalign, realloc, free, malloc_usable_size",
    ".weak __interceptor_\\name",
    ".quad __interceptor_\\name",
    ".endr",
    ".popsection",
    ".endif",
);

#[inline(never)]
fn sanitizer() -> &'static Sanitizer {
    // SAFETY: it is defined above, and never written once the program is loaded.
    unsafe extern "C" {
        safe static leakhound_interceptors_1: Sanitizer;
    }
    &leakhound_interceptors_1
}

/// A function that ours hides. It is mostly the C library's, but may be a shared jemalloc's.
struct Hidden(&'static CStr, AtomicPtr<c_void>);

static MALLOC: Hidden = Hidden::named(c"malloc");
static CALLOC: Hidden = Hidden::named(c"calloc");
static MEMALIGN: Hidden = Hidden::named(c"memalign");
static REALLOC: Hidden = Hidden::named(c"realloc");
static FREE: Hidden = Hidden::named(c"free");
static USABLE_SIZE: Hidden = Hidden::named(c"malloc_usable_size");
static ATTRIBUTES: Hidden = Hidden::named(c"pthread_getattr_np");
static ALIGNED_ALLOC: Hidden = Hidden::named(c"aligned_alloc");
static TRIM: Hidden = Hidden::named(c"malloc_trim");
static USAGE: Hidden = Hidden::named(c"mallinfo");
static FAMILY: [&Hidden; 7] =
    [&CALLOC, &MALLOC, &FREE, &REALLOC, &MEMALIGN, &ALIGNED_ALLOC, &USABLE_SIZE];
/// Before glibc 2.34, `dlsym` calls `calloc`, and makes do if that fails.
static IS_LOOKING_UP: AtomicBool = AtomicBool::new(false);
/// The preloaded tracker lies between us and glibc, and passes our calls on.
static IS_GLIBC_BEHIND_PRELOAD: AtomicBool = AtomicBool::new(false);

impl Hidden {
    const fn named(name: &'static CStr) -> Self {
        Self(name, AtomicPtr::new(null_mut()))
    }

    /// # Safety
    /// `F` is a pointer to a function with its signature.
    unsafe fn get<F>(&self) -> F {
        if self.1.load(Relaxed).is_null() {
            IS_LOOKING_UP.store(true, Relaxed);
            // SAFETY: the name is a C string.
            self.1.store(unsafe { libc::dlsym(libc::RTLD_NEXT, self.0.as_ptr()) }, Relaxed);
            IS_LOOKING_UP.store(false, Relaxed);
        }
        // SAFETY: glibc has the function, and the caller has given its type.
        unsafe { std::mem::transmute_copy(&self.1.load(Relaxed)) }
    }
}

/// Does now what takes the loader's lock, and sees to it that no block of ours can reach glibc's `free`.
pub fn prepare() -> Result<(), Obstacle> {
    // SAFETY: the results are not called.
    let [.., free, realloc] =
        [&TRIM, &USAGE, &ATTRIBUTES, &FREE, &REALLOC].map(|it| unsafe { it.get::<usize>() });
    libraries::learn_initial_libraries();
    // An executable's own functions come before preloaded ones.
    CALLED.store(0, Relaxed);
    // SAFETY: the copy of a C string is freed again.
    unsafe {
        libc::free(black_box(libc::realloc(
            black_box(libc::strdup(black_box(c"".as_ptr()))).cast(),
            2,
        )))
    };
    if !next_is_glibc() || CALLED.load(Relaxed) != 0b111 {
        return Err(Obstacle::OtherMalloc);
    }
    // A library that is opened with `RTLD_DEEPBIND` looks in libc first, and so does `dlsym` on its handle.
    let is_safe = !libraries::later_library_imports(&[free, realloc])
        && libraries::redirect_c_library(&[
            c"malloc",
            c"calloc",
            c"realloc",
            c"free",
            c"memalign",
            c"aligned_alloc",
            c"posix_memalign",
            c"valloc",
            c"pvalloc",
            c"malloc_usable_size",
        ]);
    is_safe.then_some(()).ok_or(Obstacle::Bypass)
}

/// A bit for each of `malloc`, `realloc` and `free` that has been passed on.
static CALLED: AtomicU8 = AtomicU8::new(0);

#[inline]
fn note_call(bit: u8) {
    if CALLED.load(Relaxed) & bit == 0 {
        CALLED.fetch_or(bit, Relaxed);
    }
}

pub fn next_is_glibc() -> bool {
    // SAFETY: the results are not called.
    let next = FAMILY.map(|function| unsafe { function.get::<usize>() });
    let is_glibcs = |&function: &usize| libraries::client_at(function) == Client::CLibrary;
    next.contains(&(__libc_malloc as *const ()).addr()) && next.iter().all(is_glibcs)
        || IS_GLIBC_BEHIND_PRELOAD.load(Relaxed)
}

#[inline]
pub fn allocate(size: usize, align: usize, zeroed: bool) -> *mut u8 {
    type WithTwo = extern "C" fn(usize, usize) -> *mut u8;
    note_call(1);
    let Sanitizer { calloc, memalign, .. } = sanitizer();
    // SAFETY: these are the functions' signatures.
    unsafe {
        match (calloc, memalign) {
            (Some(calloc), _) if align <= 16 => calloc(1, size),
            (_, Some(memalign)) => memalign(align, size),
            _ if align > 16 => MEMALIGN.get::<WithTwo>()(align, size),
            _ if zeroed && CALLOC.1.load(Relaxed).is_null() && IS_LOOKING_UP.load(Relaxed) => {
                fail()
            }
            _ if zeroed => CALLOC.get::<WithTwo>()(1, size),
            _ => MALLOC.get::<extern "C" fn(usize) -> *mut u8>()(size),
        }
    }
}

/// # Safety
/// As for C's `realloc`.
pub unsafe fn reallocate(block: *mut u8, size: usize) -> *mut u8 {
    note_call(2);
    // SAFETY: the caller's contract is passed on.
    unsafe { sanitizer().realloc.unwrap_or_else(|| REALLOC.get())(block, size) }
}

/// # Safety
/// As for C's `free`.
#[inline]
pub unsafe fn free(block: *mut u8) {
    note_call(4);
    // `dlsym` frees the text of its last error, which may be the very block that we are freeing.
    if FREE.1.load(Relaxed).is_null() && IS_LOOKING_UP.load(Relaxed) {
        return;
    }
    // SAFETY: the caller's contract is passed on.
    unsafe { sanitizer().free.unwrap_or_else(|| FREE.get())(block) }
}

/// # Safety
/// As for `malloc_usable_size`.
pub unsafe fn usable_size(block: *mut u8) -> usize {
    // SAFETY: the caller's contract is passed on.
    unsafe { sanitizer().usable_size.unwrap_or_else(|| USABLE_SIZE.get())(block) }
}

pub fn aligned_alloc(align: usize, size: usize) -> *mut u8 {
    // SAFETY: this is its signature.
    unsafe { ALIGNED_ALLOC.get::<extern "C" fn(usize, usize) -> *mut u8>()(align, size) }
}

pub fn trim(pad: usize) -> i32 {
    // SAFETY: this is its signature.
    unsafe { TRIM.get::<extern "C" fn(usize) -> i32>()(pad) }
}

pub fn usage() -> Usage<usize> {
    static WIDE: Hidden = Hidden::named(c"mallinfo2");
    // SAFETY: these are their signatures. glibc has had the wide one since 2.33.
    unsafe {
        match WIDE.get::<Option<extern "C" fn() -> Usage<usize>>>() {
            Some(wide) => wide(),
            None => {
                Usage(USAGE.get::<extern "C" fn() -> Usage<u32>>()().0.map(|field| field as usize))
            }
        }
    }
}

pub fn error() -> i32 {
    crate::sys::unix::errno().get()
}

pub fn set_error(error: i32) {
    crate::sys::unix::errno().set(error);
}

/// # Safety
/// As for `pthread_getattr_np`.
pub unsafe fn thread_attributes(thread: usize, attributes: *mut c_void) -> i32 {
    // SAFETY: the caller's contract is passed on.
    unsafe {
        ATTRIBUTES.get::<unsafe extern "C" fn(usize, *mut c_void) -> i32>()(thread, attributes)
    }
}

/// What an allocation returns when there is no memory.
pub fn fail() -> *mut u8 {
    set_error(libc::ENOMEM);
    null_mut()
}

#[inline]
pub fn client_at(address: usize) -> Client {
    libraries::client_at(address)
}

/// A function of a library that `cargo leakhound` has preloaded.
///
/// # Safety
/// `F` is a pointer to a function with its signature.
unsafe fn preloaded<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string, and the caller has given the type.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        if found.is_null() {
            // The first call takes the error, which the program must not see, and the second frees it.
            libc::dlerror();
            libc::dlerror();
            return None;
        }
        Some(std::mem::transmute_copy(&found))
    }
}

/// The header and the fields of the record that the command's relay has mapped for this process. A
/// tracker in a library of the program's has none, since it does not answer for the whole.
pub fn launch_record(header: usize) -> Option<(&'static [AtomicU8], &'static [u8])> {
    (super::IS_PRELOAD || modules::is_in_executable(launch_record as *const ())).then_some(())?;
    // SAFETY: only the relay has this name. Its record stays mapped, and has fields that never change
    // and that end with an empty one.
    unsafe {
        let (start, mut length) =
            (preloaded::<extern "C" fn() -> *const u8>(c"leakhound_launch_1")?(), 0);
        (!start.is_null()).then_some(())?;
        while let field @ 1.. = libc::strlen(start.add(header + length).cast()) {
            length += field + 1;
        }
        let fields = std::slice::from_raw_parts(start.add(header), length);
        Some((std::slice::from_raw_parts(start.cast(), header), fields))
    }
}

/// Tells the library that `cargo leakhound` has preloaded that the program has a tracker of its own.
pub fn dismiss_preload() {
    // SAFETY: only that library has this name, for such a function.
    let stand_down = unsafe { preloaded::<extern "C" fn() -> bool>(c"leakhound_stand_down_1") };
    if let Some(stand_down) = stand_down.filter(|_| !super::IS_PRELOAD) {
        IS_GLIBC_BEHIND_PRELOAD.store(stand_down(), Relaxed);
    }
}

/// Whether std has given the main thread its signal stack, and is yet to handle stack overflows.
pub fn std_is_starting_main() -> bool {
    crate::sys::has_signal_stack() && Handler::current(libc::SIGSEGV).sa_sigaction == libc::SIG_DFL
}

/// A C++ name, if the program has C++'s runtime. This allocates, and takes the loader's lock.
pub fn demangle(name: &str) -> Option<String> {
    type Demangle =
        unsafe extern "C" fn(*const c_char, *mut c_char, *mut usize, *mut i32) -> *mut c_char;
    let name = CString::new(name.starts_with("_Z").then_some(name)?).ok()?;
    // SAFETY: this is the function's signature. It returns null or a C string from `malloc`.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"__cxa_demangle".as_ptr());
        let demangle = std::mem::transmute::<*mut c_void, Option<Demangle>>(found)?;
        let result = demangle(name.as_ptr(), null_mut(), null_mut(), &mut 0);
        let text =
            (!result.is_null()).then(|| CStr::from_ptr(result).to_string_lossy().into_owned());
        libc::free(result.cast());
        text
    }
}
