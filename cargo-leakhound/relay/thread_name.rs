//! The full name of the current thread, which libtest and rustdoc name after its test.
//!
//! The kernel keeps only 15 bytes. But one of std's thread-locals points at the thread's handle, which
//! has the name as a pointer and a length. If no such pair is found, the short name has to do.

use std::ffi::{CStr, c_void};
use std::os::unix::fs::FileExt;

use crate::text::{self, Text};

pub type Name = Text<MAX_NAME>;

const MAX_NAME: usize = 512;
const WORD: usize = size_of::<usize>();

/// Where std's thread-locals may be: distances from a thread's descriptor, and sizes.
#[derive(Default)]
pub struct ThreadLocals([(usize, usize); 4]);

fn descriptor() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

impl ThreadLocals {
    /// This takes the loader's lock, which the child of a `fork` could not.
    pub fn learn() -> Self {
        unsafe extern "C" fn each(
            module: *mut libc::dl_phdr_info,
            _: usize,
            all: *mut c_void,
        ) -> i32 {
            // SAFETY: these are the loader's description, and the argument from below.
            let (module, all, name, headers) = unsafe {
                let headers =
                    std::slice::from_raw_parts((*module).dlpi_phdr, (*module).dlpi_phnum.into());
                (
                    &*module,
                    &mut *all.cast::<ThreadLocals>(),
                    CStr::from_ptr((*module).dlpi_name),
                    headers,
                )
            };
            let name = text::file_name(name.to_bytes());
            let has_std = name.is_empty()
                || name.starts_with(b"libstd-")
                || name.starts_with(b"librustc_driver");
            let header = headers.iter().find(|it| it.p_type == libc::PT_TLS);
            let header = header.filter(|_| has_std && !module.dlpi_tls_data.is_null());
            if let Some((header, slot)) = header.zip(all.0.iter_mut().find(|it| it.1 == 0)) {
                *slot = (
                    module.dlpi_tls_data.addr().wrapping_sub(descriptor()),
                    header.p_memsz as usize,
                );
            }
            0
        }
        let mut all = Self::default();
        // SAFETY: `all` outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut all).cast()) };
        all
    }

    /// `None` on a thread that has its program's name, as the main one has.
    pub fn current_name(&self, executable: &[u8]) -> Option<Name> {
        let mut short = [0_u8; 16];
        // SAFETY: the kernel writes at most 16 bytes.
        unsafe { libc::prctl(libc::PR_GET_NAME, short.as_mut_ptr()) };
        let (short, program) =
            (CStr::from_bytes_until_nul(&short).ok()?.to_bytes(), text::file_name(executable));
        if short == &program[..program.len().min(15)] || short == b"main" {
            return None;
        }
        let name = (short.len() == 15)
            .then(|| self.search(short))
            .flatten()
            .or_else(|| Name::of(&[short]));
        name.filter(|name| !name.bytes().contains(&b'\n'))
    }

    /// It reads through the kernel, since most of these words are no pointers.
    fn search(&self, prefix: &[u8]) -> Option<Name> {
        const MAX_WORDS: usize = 8192;
        let memory = text::open(c"/proc/thread-self/mem", libc::O_RDONLY)?;
        let read = |address: usize, bytes: &mut [u8]| memory.read_at(bytes, address as u64).ok();
        let word = |bytes: &[u8]| usize::from_ne_bytes(bytes.try_into().unwrap_or_default());
        let name_at = |pair: &[u8]| {
            let mut bytes = [0; MAX_NAME];
            let bytes =
                bytes.get_mut(..word(&pair[WORD..])).filter(|it| it.len() > prefix.len())?;
            read(word(&pair[..WORD]), bytes)?;
            let name = CStr::from_bytes_with_nul(bytes).ok()?.to_bytes();
            name.starts_with(prefix).then(|| Name::of(&[name]))?
        };
        let slots = self.0.iter().flat_map(|&(distance, size)| {
            let start = descriptor().wrapping_add(distance);
            (start.next_multiple_of(WORD)..start + size).step_by(WORD).take(MAX_WORDS)
        });
        // SAFETY: these are aligned words among this thread's own thread-locals.
        let pointers = slots.map(|slot| unsafe { (slot as *const usize).read_volatile() });
        pointers.filter(|&pointer| pointer >> 16 != 0 && pointer % WORD == 0).find_map(|pointer| {
            let mut handle = [0; 6 * WORD];
            read(pointer, &mut handle)?;
            handle.windows(2 * WORD).step_by(WORD).find_map(name_at)
        })
    }
}
