//! What has to be known of other libraries when their calls of `malloc` are tracked.
#![allow(dead_code, reason = "that needs glibc as a shared library")]

use std::ops::Range;
use std::sync::OnceLock;

use super::modules::{self, Code, visit_modules};
use crate::sys::malloc::Client;
use crate::sys::{self, List};

struct Initial {
    /// The code of libraries that were loaded with the program, and so are never unloaded.
    code: List<Code>,
    /// How many modules there were.
    count: usize,
    clients: [(Range<usize>, Client); 3],
}

static INITIAL: OnceLock<Initial> = OnceLock::new();

pub fn learn_initial_libraries() {
    // SAFETY: it has no preconditions.
    let loader_base = unsafe { libc::getauxval(libc::AT_BASE) };
    let clients = [Client::Loader, Client::Unwinder, Client::CLibrary].map(|client| (0..0, client));
    let mut initial = Initial { code: List::new(), count: 0, clients };
    visit_modules(&mut |module| {
        let code = module.segments(libc::PF_X).next().unwrap_or(0..0);
        // One that comes after the loader may have been opened by an earlier constructor.
        if loader_base != 0 && initial.clients[0].0.is_empty() {
            // SAFETY: so this one was loaded with the program.
            let unwind_index = unsafe { module.constant_part(libc::PT_GNU_EH_FRAME) };
            let _ = initial.code.push(Code { range: code.clone(), unwind_index });
        }
        let holds = |function: *const ()| initial.count != 0 && code.contains(&function.addr());
        let is_it = [
            loader_base != 0 && module.base() == loader_base,
            holds(super::unwind::UNWINDER as *const ()) && !holds(modules::learn as *const ()),
            holds(libc::getpid as *const ()),
        ];
        for (client, _) in initial.clients.iter_mut().zip(is_it).filter(|it| it.1) {
            client.0 = code.clone();
        }
        initial.count += 1;
    });
    let _ = INITIAL.set(initial);
}

pub fn initial_code(address: usize) -> Option<&'static Code> {
    Code::holding(&INITIAL.get()?.code, address)
}

#[inline]
pub fn client_at(address: usize) -> Client {
    let (Some(initial), mut at) = (INITIAL.get(), 0) else { return Client::Program };
    while at < initial.clients.len() {
        let (code, client) = &initial.clients[at];
        if code.start <= address && address < code.end {
            return *client;
        }
        at += 1;
    }
    Client::Program
}

/// Whether a library that was opened later has one of these addresses among its imports.
pub fn later_library_imports(functions: &[usize]) -> bool {
    let (mut skipped, mut is_found) = (INITIAL.get().map_or(usize::MAX, |it| it.count), false);
    visit_modules(&mut |module| {
        if skipped != 0 {
            return skipped -= 1;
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
