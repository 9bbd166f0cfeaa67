//! Names the type of a block, and the field in which a pointer lies, from debug information.
//!
//! A block's type is the argument of the std function that allocated it, or what a typed pointer to
//! it says. Types only explain: where they are missing or do not fit, there is no answer.

mod allocation;
mod block;
mod dwarf;
mod fields;
mod futures;
mod layout;
mod location;
mod short_name;
mod values;
mod variables;

use std::sync::Arc;
use std::time::Duration;

pub use block::{BlockType, BlockTypeId, InUse};
use dwarf::{Dwarf, Offset};
pub use fields::{Field, Hold};
pub use futures::{Blocks, Chain};
use layout::Type;
use once_cell::sync::Lazy;
use parking_lot::{Mutex, MutexGuard};
pub use short_name::{first_argument, shorten};
pub use values::Value;
pub use variables::Variable;

use crate::base::{HashMap, can_allocate};
use crate::sys::{self, Image};
use crate::thread::MayAllocate;

/// What has been read stays for later reports, since a suite may have many.
static TYPES: Lazy<Mutex<Types>> = Lazy::new(Mutex::default);

const ROOM: usize = 64 << 20;
/// A fork may have left behind the thread that holds the lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// An entry of some module's debug information.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Id {
    module: usize,
    offset: Offset,
}

struct Module {
    image: Image,
    dwarf: Option<Dwarf>,
    variables: Option<Vec<sys::Variable>>,
    /// In order of address.
    functions: Option<Vec<(u64, &'static str)>>,
    /// Those of closures and futures.
    closures: Option<Vec<(u64, &'static str)>>,
}

impl Module {
    fn dwarf(&mut self) -> &mut Dwarf {
        self.dwarf.get_or_insert_with(|| Dwarf::new(|name| self.image.section(name)))
    }

    fn functions(&mut self) -> &[(u64, &'static str)] {
        self.functions.get_or_insert_with(|| {
            let mut functions = self.image.functions();
            functions.sort_unstable_by_key(|it| it.0);
            functions
        })
    }

    /// The file and line of a closure. Its type does not have them, but its function has.
    fn declaration_of(&mut self, namespace: &str, name: &str) -> Option<(String, u64)> {
        const MAX_UNITS: usize = 16;
        self.dwarf().declaration_of(namespace, name).or_else(|| {
            let is_closure = |name: &str| name.starts_with("_RNC") || name.contains("closure$u7d$");
            let closures = self.closures.get_or_insert_with(|| {
                self.image.functions().into_iter().filter(|it| is_closure(it.1)).collect()
            });
            // Both manglings write each part of a path after its length.
            let parts = namespace.rsplit("::").filter(|part| !part.starts_with('{'));
            let parts = Vec::from_iter(parts.take(2).map(|part| format!("{}{part}", part.len())));
            let is_alike = |name: &str| {
                parts.iter().enumerate().all(|(at, part)| {
                    name.contains(if at == 0 {
                        part
                    } else {
                        part.trim_start_matches(char::is_numeric)
                    })
                })
            };
            let alike = Vec::from_iter(
                closures.iter().filter(|it| is_alike(it.1)).take(MAX_UNITS).map(|it| it.0),
            );
            alike.into_iter().for_each(|address| _ = self.dwarf().functions_at(address));
            self.dwarf().declaration_of(namespace, name)
        })
    }
}

type Local = (dwarf::Entry, location::Location);

#[derive(Default)]
pub struct Types {
    modules: Vec<Module>,
    module_by_path: HashMap<String, Option<usize>>,
    /// For each page that has been asked about in this report: its module, and its address there.
    pages: HashMap<usize, Option<(usize, u64)>>,
    types: HashMap<Id, Arc<Type>>,
    block_types: Vec<BlockType>,
    block_type_ids: HashMap<(String, block::Content), BlockTypeId>,
    searches: HashMap<(BlockTypeId, usize), fields::Searched>,
    calls: HashMap<(usize, u64), Arc<[allocation::Call]>>,
    locals: HashMap<(usize, u64), Arc<[Local]>>,
    ways_on: HashMap<Id, futures::WayOn>,
    functions_named: HashMap<&'static str, bool>,
    variable_types: HashMap<(usize, u64, bool), Option<Id>>,
}

impl Types {
    /// Looking up modules takes the loader's lock, so the caller has seen that it is free.
    pub fn lock(_: &MayAllocate) -> Option<MutexGuard<'static, Self>> {
        let mut types = can_allocate(ROOM).then(|| TYPES.try_lock_for(LOCK_TIMEOUT))??;
        // Libraries may have come and gone.
        types.pages.clear();
        types.searches.clear();
        Some(types)
    }

    /// The module that holds `address`, and the address that its file has for it.
    fn locate(&mut self, address: usize) -> Option<(usize, u64)> {
        const PAGE: usize = 4096;
        let Self { modules, module_by_path, pages, .. } = self;
        let (module, page) = (*pages.entry(address / PAGE).or_insert_with(|| {
            let (path, offset) = sys::module_of(address)?;
            let module = (*module_by_path.entry(path).or_insert_with_key(|path| {
                modules.push(Module {
                    image: Image::open(path)?,
                    dwarf: None,
                    variables: None,
                    functions: None,
                    closures: None,
                });
                Some(modules.len() - 1)
            }))?;
            Some((module, modules[module].image.base().wrapping_add((offset & !(PAGE - 1)) as u64)))
        }))?;
        Some((module, page.wrapping_add((address % PAGE) as u64)))
    }

    /// Whether a function starts at `address` that has `part` in its mangled name.
    pub fn is_function(&mut self, address: usize, part: &str) -> bool {
        self.locate(address).is_some_and(|(module, address)| {
            let functions = self.modules[module].functions();
            let from = functions[functions.partition_point(|it| it.0 < address)..].iter();
            from.take_while(|it| it.0 == address).any(|it| it.1.contains(part))
        })
    }

    /// Whether the executable has such a function.
    pub fn has_function(&mut self, part: &'static str) -> bool {
        let Some((module, _)) = self.locate(sys::program_thread_locals().1) else { return false };
        let search = || self.modules[module].functions().iter().any(|it| it.1.contains(part));
        *self.functions_named.entry(part).or_insert_with(search)
    }

    /// Whether the executable's debug information describes fields. Every tuple has one named `__0`.
    pub fn has_fields(&mut self) -> bool {
        self.locate(sys::program_thread_locals().1).is_some_and(|(module, _)| {
            memchr::memmem::find(self.modules[module].image.section(".debug_str"), b"\0__0\0")
                .is_some()
        })
    }

    fn dwarf(&mut self, module: usize) -> &mut Dwarf {
        self.modules[module].dwarf()
    }
}
