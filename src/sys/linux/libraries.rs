//! What has to be known of other libraries when their calls of `malloc` are tracked.
#![allow(dead_code, reason = "that needs glibc as a shared library")]

use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::sync::OnceLock;

use super::modules::{self, Code, Module, visit_modules};
use crate::sys::malloc::Client;
use crate::sys::{self, List};

static CLIENTS: OnceLock<[(Range<usize>, Client); 3]> = OnceLock::new();

pub fn learn_initial_libraries() {
    // SAFETY: it has no preconditions.
    let loader_base = unsafe { libc::getauxval(libc::AT_BASE) };
    let mut clients =
        [Client::Loader, Client::Unwinder, Client::CLibrary].map(|client| (0..0, client));
    let mut initial = List::new();
    let mut is_executable = true;
    visit_modules(&mut |module| {
        let code = module.segments(libc::PF_X).next().unwrap_or(0..0);
        // The loader lists itself after the libraries that it loaded with the program, or among them. A
        // library that is listed later may have been opened by a constructor, and may be closed again.
        if loader_base != 0 && clients[0].0.is_empty() {
            // SAFETY: so this one was loaded with the program.
            let unwind_index = unsafe { module.constant_part(libc::PT_GNU_EH_FRAME) };
            let _ = initial.push(Code { range: code.clone(), unwind_index });
        }
        let holds = |function: *const ()| !is_executable && code.contains(&function.addr());
        let is_it = [
            loader_base != 0 && module.base() == loader_base,
            holds(modules::UNWINDER as *const ()) && !holds(modules::learn as *const ()),
            holds(libc::getpid as *const ()),
        ];
        for (client, _) in clients.iter_mut().zip(is_it).filter(|it| it.1) {
            client.0 = code.clone();
        }
        is_executable = false;
    });
    let _ = (modules::INITIAL_CODE.set(initial), CLIENTS.set(clients));
}

#[inline]
pub fn client_at(address: usize) -> Client {
    let (Some(clients), mut at) = (CLIENTS.get(), 0) else { return Client::Program };
    while at < clients.len() {
        let (code, client) = &clients[at];
        if code.start <= address && address < code.end {
            return *client;
        }
        at += 1;
    }
    Client::Program
}

/// Whether a library that a constructor may have opened has one of these addresses among its imports.
pub fn later_library_imports(functions: &[usize]) -> bool {
    let mut is_found = false;
    visit_modules(&mut |module| {
        if module.segments(libc::PF_X).any(|code| modules::is_permanent_code(code.start)) {
            return;
        }
        let mut words = [0; 64];
        for data in module.initialised_data() {
            for start in (data.start & !511..data.end).step_by(512) {
                // SAFETY: the loader's lock keeps the library mapped.
                is_found |= unsafe { sys::read_if_readable(start, &mut words) }
                    && words.iter().any(|word| functions.contains(word));
            }
        }
    });
    is_found
}

/// Points the C library's own symbols of these names at the functions that the program calls, which are ours.
/// Returns whether its symbol table could be written.
pub fn redirect_c_library(names: &[&CStr]) -> bool {
    let mut library = None;
    visit_modules(&mut |module| {
        if module.segments(libc::PF_X).any(|code| client_at(code.start) == Client::CLibrary) {
            library = SymbolTable::of(&module);
        }
    });
    let Some(table) = library else { return false };
    // SAFETY: the C library stays loaded. The access only grows, and then is as it was. A symbol's value
    // is one aligned word, so a thread that looks it up meanwhile gets the old function or the new.
    unsafe {
        let protect =
            |access| libc::mprotect(table.pages.start as *mut _, table.pages.len(), access) == 0;
        if !protect(table.access | libc::PROT_WRITE) {
            return false;
        }
        for name in names {
            let ours = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).addr();
            table.visit(name, |symbol| (*symbol).st_value = ours.wrapping_sub(table.base) as u64);
        }
        protect(table.access)
    }
}

/// The symbols that a module exports.
struct SymbolTable {
    base: usize,
    symbols: *mut libc::Elf64_Sym,
    names: *const c_char,
    hashes: *const u32,
    /// The segment that has the symbols.
    pages: Range<usize>,
    access: i32,
}

impl SymbolTable {
    fn of(module: &Module<'_>) -> Option<Self> {
        const STRTAB: usize = 5;
        const SYMTAB: usize = 6;
        const GNU_HASH: usize = 0x6FFF_FEF5;
        let (base, dynamic) = (module.base() as usize, module.parts(libc::PT_DYNAMIC, !0).next()?);
        // SAFETY: this part is pairs of a tag and a value.
        let entries = unsafe {
            std::slice::from_raw_parts(dynamic.start as *const [usize; 2], dynamic.len() / 16)
        };
        // The loader has mostly added the base already.
        let address = |tag| {
            entries
                .iter()
                .find(|it| it[0] == tag)
                .map(|it| if it[1] < base { it[1] + base } else { it[1] })
        };
        let symbols = address(SYMTAB)?;
        let holds_them = |flags| module.segments(flags).find(|segment| segment.contains(&symbols));
        let access = [
            (libc::PF_R, libc::PROT_READ),
            (libc::PF_W, libc::PROT_WRITE),
            (libc::PF_X, libc::PROT_EXEC),
        ];
        Some(Self {
            base,
            symbols: symbols as *mut _,
            names: address(STRTAB)? as *const _,
            hashes: address(GNU_HASH)? as *const _,
            pages: holds_them(!0).map(|it| it.start & !(sys::page_size() - 1)..it.end)?,
            access: access.into_iter().filter(|it| holds_them(it.0).is_some()).map(|it| it.1).sum(),
        })
    }

    /// Visits each version of a symbol.
    ///
    /// # Safety
    /// The module is still loaded.
    unsafe fn visit(&self, name: &CStr, mut visit: impl FnMut(*mut libc::Elf64_Sym)) {
        let hash = name
            .to_bytes()
            .iter()
            .fold(5381_u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        // SAFETY: the table is a header, a Bloom filter, buckets, and a word for each symbol from the
        // `first` on, whose low bit ends its bucket.
        unsafe {
            let [count, first, filter, _] =
                self.hashes.cast::<[u32; 4]>().read().map(|it| it as usize);
            let buckets = self.hashes.add(4 + 2 * filter);
            let mut at = *buckets.add(hash as usize % count) as usize;
            while at >= first.max(1) {
                if CStr::from_ptr(self.names.add((*self.symbols.add(at)).st_name as usize)) == name
                {
                    visit(self.symbols.add(at));
                }
                at = if *buckets.add(count + at - first) & 1 == 0 { at + 1 } else { 0 };
            }
        }
    }
}
