//! glibc's own allocator, under the names that stay its own when a program defines `malloc`.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::super::linux::{libraries, modules};
use super::Client;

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
    safe fn __libc_calloc(count: usize, size: usize) -> *mut u8;
    safe fn __libc_memalign(align: usize, size: usize) -> *mut u8;
    fn __libc_realloc(block: *mut u8, size: usize) -> *mut u8;
    fn __libc_free(block: *mut u8);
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

/// A function of the C library's that ours hides.
struct Hidden(&'static CStr, AtomicPtr<c_void>);

static USABLE_SIZE: Hidden = Hidden::named(c"malloc_usable_size");
static ATTRIBUTES: Hidden = Hidden::named(c"pthread_getattr_np");
static CLOSE: Hidden = Hidden::named(c"dlclose");
static ALIGNED: [Hidden; 2] = [Hidden::named(c"posix_memalign"), Hidden::named(c"aligned_alloc")];

impl Hidden {
    const fn named(name: &'static CStr) -> Self {
        Self(name, AtomicPtr::new(null_mut()))
    }

    /// # Safety
    /// `F` is a pointer to a function with its signature.
    unsafe fn get<F>(&self) -> F {
        if self.1.load(Relaxed).is_null() {
            // SAFETY: the name is a C string.
            self.1.store(unsafe { libc::dlsym(libc::RTLD_NEXT, self.0.as_ptr()) }, Relaxed);
        }
        // SAFETY: glibc has the function, and the caller has given its type.
        unsafe { std::mem::transmute_copy(&self.1.load(Relaxed)) }
    }
}

/// Does now what takes the loader's lock.
pub fn prepare() {
    for function in [&USABLE_SIZE, &ATTRIBUTES, &CLOSE].into_iter().chain(&ALIGNED) {
        // SAFETY: the result is not called.
        unsafe { function.get::<usize>() };
    }
    libraries::learn_initial_libraries();
}

#[inline]
pub fn allocate(size: usize, align: usize, zeroed: bool) -> *mut u8 {
    let Sanitizer { calloc, memalign, .. } = sanitizer();
    match (calloc, memalign) {
        (Some(calloc), _) if align <= 16 => calloc(1, size),
        (_, Some(memalign)) => memalign(align, size),
        _ if align > 16 => __libc_memalign(align, size),
        _ if zeroed => __libc_calloc(1, size),
        _ => __libc_malloc(size),
    }
}

/// # Safety
/// As for C's `realloc`.
pub unsafe fn reallocate(block: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: the caller's contract is passed on.
    unsafe { sanitizer().realloc.unwrap_or(__libc_realloc)(block, size) }
}

/// # Safety
/// As for C's `free`.
#[inline]
pub unsafe fn free(block: *mut u8) {
    // SAFETY: the caller's contract is passed on.
    unsafe { sanitizer().free.unwrap_or(__libc_free)(block) }
}

/// # Safety
/// As for `malloc_usable_size`.
pub unsafe fn usable_size(block: *mut u8) -> usize {
    // SAFETY: the caller's contract is passed on.
    unsafe { sanitizer().usable_size.unwrap_or_else(|| USABLE_SIZE.get())(block) }
}

/// # Safety
/// As for `dlclose`.
pub unsafe fn close_library(library: *mut c_void) -> i32 {
    // SAFETY: the caller's contract is passed on.
    unsafe { CLOSE.get::<unsafe extern "C" fn(*mut c_void) -> i32>()(library) }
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
    crate::sys::unix::errno().set(libc::ENOMEM);
    null_mut()
}

#[inline]
pub fn client_at(address: usize) -> Client {
    libraries::client_at(address)
}

/// Whether some library calls glibc's functions and not ours, as one does that was loaded with
/// `RTLD_DEEPBIND`. This takes the loader's lock.
pub fn has_deep_binding() -> bool {
    let [posix_memalign, aligned_alloc] = ALIGNED.each_ref().map(|it| it.1.load(Relaxed));
    let family = [
        __libc_malloc as *const c_void,
        __libc_calloc as _,
        __libc_memalign as _,
        __libc_realloc as _,
        __libc_free as _,
        posix_memalign,
        aligned_alloc,
    ];
    libraries::later_library_imports(&family.map(|it| it.addr()))
}

/// Tells the library that `cargo leakhound` has preloaded that the program has a tracker of its own.
pub fn dismiss_preload() {
    // A look-up that fails would leave an error for the program's next `dlerror`.
    if super::IS_PRELOAD
        || modules::is_library()
        || crate::sys::trusted_variable(c"LEAKHOUND_PROGRAMS").is_none()
    {
        return;
    }
    // SAFETY: only that library has this name, for such a function.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"leakhound_stand_down".as_ptr());
        match std::mem::transmute::<*mut c_void, Option<extern "C" fn()>>(found) {
            Some(stand_down) => stand_down(),
            None => _ = libc::dlerror(),
        }
    }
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
