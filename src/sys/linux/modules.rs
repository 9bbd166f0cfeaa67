//! The executable and the libraries that are loaded.

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::sync::OnceLock;

use crate::sys::List;
use crate::sys::malloc::IS_PRELOAD;

/// Learned once, at start. Later the loader's lock may be held by a thread that waits for us, or by
/// one that a fork has left behind.
#[derive(Default)]
struct Known {
    /// Our own module, the executable, the C library and the unwinder: none is ever unloaded.
    permanent: [Code; 6],
    /// The writable segments of our own module and of the executable.
    data: [Range<usize>; 8],
    /// Our module's thread-locals: how far our own lies into them, and their size.
    thread_locals: (usize, usize),
    /// The same for the executable's, and an address in its code, if we have been preloaded.
    executable: Option<((usize, usize), usize)>,
    /// The code of the C library, if that is a module of its own.
    c_library: Range<usize>,
    is_library: bool,
    unwinder_takes_loaders_lock: bool,
}

#[derive(Default)]
pub struct Code {
    pub range: Range<usize>,
    /// The module's `.eh_frame_hdr`.
    pub unwind_index: Option<&'static [u8]>,
}

impl Code {
    /// A plain loop, since each frame of a new stack is looked up, in debug builds too.
    #[inline(always)]
    pub fn holding(mut all: &[Self], address: usize) -> Option<&Self> {
        while let [code, rest @ ..] = all {
            if code.range.start <= address && address < code.range.end {
                return Some(code);
            }
            all = rest;
        }
        None
    }
}

unsafe extern "C" {
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
}

/// Any function of the unwinder's library.
pub const UNWINDER: unsafe extern "C" fn(*mut c_void) -> usize = _Unwind_GetCFA;

/// The code of the other libraries that were loaded with the program, if that has been learned.
pub static INITIAL_CODE: OnceLock<List<Code>> = OnceLock::new();
static KNOWN: OnceLock<Known> = OnceLock::new();

pub struct Module<'a>(&'a libc::dl_phdr_info);

impl Module<'_> {
    fn headers(&self) -> &[libc::Elf64_Phdr] {
        // SAFETY: the loader describes this many headers.
        unsafe { std::slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) }
    }

    pub fn parts(&self, kind: u32, flags: u32) -> impl Iterator<Item = Range<usize>> {
        let parts =
            self.headers().iter().filter(move |h| h.p_type == kind && h.p_flags & flags != 0);
        parts.map(|header| {
            let start = self.0.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            start..start + header.p_memsz as usize
        })
    }

    pub fn base(&self) -> u64 {
        self.0.dlpi_addr
    }

    /// The writable parts that come from the file. The addresses of its imports are among them.
    pub fn initialised_data(&self) -> impl Iterator<Item = Range<usize>> {
        let is_data =
            |h: &&libc::Elf64_Phdr| h.p_type == libc::PT_LOAD && h.p_flags & libc::PF_W != 0;
        let headers = self.headers().iter().filter(is_data);
        self.segments(libc::PF_W)
            .zip(headers)
            .map(|(all, h)| all.start..all.start + h.p_filesz as usize)
    }

    pub fn segments(&self, flags: u32) -> impl Iterator<Item = Range<usize>> {
        self.parts(libc::PT_LOAD, flags)
    }

    /// The first part of this kind, if it is read-only.
    ///
    /// # Safety
    /// The module is never unloaded.
    pub unsafe fn constant_part(&self, kind: u32) -> Option<&'static [u8]> {
        let part = self.parts(kind, libc::PF_R).next()?;
        let is_constant = self.segments(libc::PF_W).all(|writable| !writable.contains(&part.start));
        // SAFETY: it is mapped for good, and no one writes to it.
        is_constant
            .then(|| unsafe { std::slice::from_raw_parts(part.start as *const u8, part.len()) })
    }

    fn code_holding(&self, address: usize) -> Option<Range<usize>> {
        self.segments(libc::PF_X).find(|code| code.contains(&address))
    }
}

/// The executable comes first.
pub fn visit_modules(mut visit: &mut dyn FnMut(Module<'_>)) {
    unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> i32 {
        // SAFETY: these are the loader's description, and the argument from below.
        unsafe { (*visit.cast::<&mut dyn FnMut(Module<'_>)>())(Module(&*info)) };
        0
    }
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
}

fn own_thread_local() -> usize {
    thread_local!(static ANCHOR: std::cell::Cell<u8> = const { std::cell::Cell::new(0) });
    ANCHOR.with(std::ptr::from_ref).addr()
}

pub fn learn() {
    let own_code = learn as fn() as usize;
    let unwinder = UNWINDER as *const ();
    let others = [libc::getpid as *const (), libc::pthread_create as *const (), unwinder];
    let own_thread_local = own_thread_local();
    let mut known = Known::default();
    let (mut permanent, mut data) = (known.permanent.iter_mut(), known.data.iter_mut());
    let mut is_executable = true;
    visit_modules(&mut |module| {
        let is_own = module.code_holding(own_code).is_some();
        if is_own
            || is_executable
            || others.iter().any(|other| module.code_holding(other.addr()).is_some())
        {
            // SAFETY: this is such a module.
            let unwind_index = unsafe { module.constant_part(libc::PT_GNU_EH_FRAME) };
            for (range, slot) in module.segments(libc::PF_X).zip(&mut permanent) {
                *slot = Code { range, unwind_index };
            }
        }
        if cfg!(target_env = "gnu") && module.code_holding(unwinder.addr()).is_some() {
            // A library's first segment names its imports. libgcc 12 on glibc 2.35 has this one.
            const LOCK_FREE: &[u8] = b"_dl_find_object";
            // SAFETY: our own module needs the unwinder's.
            let imports = unsafe { module.constant_part(libc::PT_LOAD) }.filter(|_| !is_own);
            known.unwinder_takes_loaders_lock =
                !imports.unwrap_or_default().windows(LOCK_FREE.len()).any(|name| name == LOCK_FREE);
        }
        if !is_own && !is_executable {
            let code = module.code_holding((libc::getpid as *const ()).addr());
            known.c_library = code.unwrap_or(known.c_library.clone());
        }
        if is_own || is_executable {
            module.segments(libc::PF_W).zip(&mut data).for_each(|(segment, slot)| *slot = segment);
        }
        let size = module
            .headers()
            .iter()
            .find(|h| h.p_type == libc::PT_TLS)
            .map_or(0, |h| h.p_memsz as usize);
        let offset = own_thread_local.wrapping_sub(module.0.dlpi_tls_data.addr());
        if is_own {
            known.is_library = !is_executable;
            known.thread_locals = if offset < size { (offset, size) } else { (0, 0) };
        } else if is_executable && IS_PRELOAD {
            known.executable =
                module.segments(libc::PF_X).next().map(|code| ((offset, size), code.start));
        }
        is_executable = false;
    });
    let _ = KNOWN.set(known);
}

/// Whether the tracker is in a shared library, and not in the executable.
pub fn is_library() -> bool {
    KNOWN.get().is_some_and(|known| known.is_library)
}

/// It can be asked before [`learn`].
#[allow(dead_code, reason = "only a glibc that is a shared library needs it")]
pub fn is_in_executable(code: *const ()) -> bool {
    let mut first = None;
    visit_modules(&mut |module| {
        _ = first.get_or_insert_with(|| module.code_holding(code.addr()).is_some())
    });
    first == Some(true)
}

/// Whether `code` is all in a C library that is a module of its own.
#[cfg(target_arch = "x86_64")]
pub fn is_in_c_library(code: Range<usize>) -> bool {
    KNOWN
        .get()
        .is_some_and(|known| known.c_library.start <= code.start && code.end <= known.c_library.end)
}

// A weak reference is null unless the runtime of some sanitizer is linked. Each defines this.
std::arch::global_asm!(
    ".ifndef leakhound_sanitizer_1",
    ".weak __sanitizer_get_current_allocated_bytes",
    ".pushsection .data.rel.ro.leakhound_sanitizer_1, \"aw\"",
    ".weak leakhound_sanitizer_1",
    ".hidden leakhound_sanitizer_1",
    ".balign 8",
    "leakhound_sanitizer_1: .quad __sanitizer_get_current_allocated_bytes",
    ".popsection",
    ".endif",
);

#[inline(never)]
pub fn has_sanitizer() -> bool {
    // SAFETY: it is defined above, and never written once the program is loaded.
    unsafe extern "C" {
        safe static leakhound_sanitizer_1: usize;
    }
    leakhound_sanitizer_1 != 0
}

/// Keeps a library that holds the tracker loaded, since the C library will call its handlers.
pub fn pin_own() {
    if is_library() {
        // SAFETY: `dladdr` fills `info`, whose name stays valid while the library is loaded.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(pin_own as *const c_void, &raw mut info) != 0 {
                libc::dlopen(
                    info.dli_fname,
                    libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE,
                );
            }
        }
    }
}

/// Whether the code at `address` can never be replaced by other code.
#[inline(always)]
pub fn is_permanent_code(address: usize) -> bool {
    permanent_code(address).is_some()
}

#[inline]
fn permanent_code(address: usize) -> Option<&'static Code> {
    match Code::holding(&KNOWN.get()?.permanent, address) {
        None => Code::holding(INITIAL_CODE.get()?, address),
        own => own,
    }
}

/// The `.eh_frame_hdr` for the code at `address`, if that is permanent.
pub fn unwind_index(address: usize) -> Option<&'static [u8]> {
    permanent_code(address)?.unwind_index
}

pub fn unwinder_takes_loaders_lock() -> bool {
    KNOWN.get().is_some_and(|known| known.unwinder_takes_loaders_lock)
}

/// Whether our thread-locals lie at one distance from each thread's pointer. Those of a library that
/// was opened later need not.
pub fn has_static_thread_locals() -> bool {
    IS_PRELOAD || KNOWN.get().is_some_and(|known| !known.is_library)
}

/// The current thread's thread-locals of our own module.
pub fn thread_locals() -> Range<usize> {
    let (offset, size) = KNOWN.get().map_or((0, 0), |known| known.thread_locals);
    let start = own_thread_local() - offset;
    start..start + size
}

/// The current thread's thread-locals of the program's Rust code, and an address in that code.
pub fn program_thread_locals() -> (Range<usize>, usize) {
    let Some(((offset, size), code)) = KNOWN.get().and_then(|known| known.executable) else {
        return (thread_locals(), learn as fn() as usize);
    };
    let start = own_thread_local().wrapping_sub(offset);
    (start..start + size, code)
}

/// Statics, and the current thread's thread-locals.
pub fn visit_nearby_roots(visit: &mut dyn FnMut(Range<usize>)) {
    visit(thread_locals());
    KNOWN.get().iter().flat_map(|known| known.data.iter().cloned()).for_each(visit);
}

/// The path of the module that holds `address`, and the offset in it. This allocates, and takes the
/// loader's lock.
pub fn module_of(address: usize) -> Option<(String, usize)> {
    let (mut found, mut is_executable) = (None, true);
    visit_modules(&mut |module| {
        if module.segments(!0).any(|segment| segment.contains(&address)) {
            let name = module.0.dlpi_name;
            // SAFETY: the loader's names are C strings.
            let name = (!is_executable && !name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
            found = Some((
                name.map(|name| name.to_string_lossy().into_owned()),
                module.0.dlpi_addr as usize,
            ));
        }
        is_executable = false;
    });
    let (name, base) = found?;
    let executable = || Some(std::env::current_exe().ok()?.display().to_string());
    Some((
        name.or_else(executable).or_else(|| std::env::args().next())?,
        address.wrapping_sub(base),
    ))
}
