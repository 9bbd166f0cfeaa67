//! Tells a block's type from the generic functions of std that allocated it.

use std::sync::Arc;

use super::block::{BlockTypeId, Content, name_of_one, name_of_table};
use super::dwarf::Entry;
use super::layout::is_std;
use super::short_name::first_argument;
use super::{Id, Types};

/// std's allocation code is never deeper than this.
const MAX_FRAMES: usize = 24;

/// A function that is running, inlined or not.
#[derive(Clone)]
pub(super) struct Call {
    module: usize,
    namespace: String,
    /// With its arguments.
    name: &'static str,
    /// Its first type argument, where types are described.
    argument: Option<Id>,
    is_inlined: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Allocates {
    Buffer,
    Table,
    Box,
    /// The slice of an `Rc` or an `Arc`.
    Slice(&'static str),
}

impl Call {
    fn is_in(&self, namespace: &str) -> bool {
        self.namespace
            .strip_prefix(namespace)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
    }

    fn is_allocator(&self) -> bool {
        let entries =
            ["__rust_", "__rdl_", "__rg_", "malloc", "calloc", "realloc", "posix_memalign"];
        self.is_in("leakhound") || entries.iter().any(|entry| self.name.starts_with(entry))
    }

    fn allocates(&self) -> Option<Allocates> {
        let (name, argument) = (self.name.split('<').next()?, first_argument(self.name)?);
        let boxes = ["", "_in", "_uninit", "_uninit_in", "_zeroed", "_zeroed_in"];
        let makes_box = name
            .trim_start_matches("try_")
            .strip_prefix("new")
            .is_some_and(|it| boxes.contains(&it));
        match () {
            // These are the parts that all element types share.
            () if argument.ends_with("::Global") => None,
            () if self.is_in("alloc::raw_vec") => Some(Allocates::Buffer),
            () if self.is_in("hashbrown::raw") => Some(Allocates::Table),
            () if self.is_in("alloc::boxed") && makes_box => Some(Allocates::Box),
            () if name != "allocate_for_slice" => None,
            () => Some(Allocates::Slice(if self.is_in("alloc::rc") { "Rc" } else { "Arc" })),
        }
    }
}

impl Types {
    /// The type of the blocks that have this stack. Whether it fits one is still to be seen.
    pub fn allocated_by(&mut self, return_addresses: &[usize]) -> Option<BlockTypeId> {
        let mut calls = Vec::new();
        'stack: for &address in return_addresses.iter().take(MAX_FRAMES) {
            for call in self.calls_at(address - 1).iter() {
                let is_allocating = call.is_in("alloc") || call.is_in("hashbrown");
                match is_std(&call.namespace) {
                    true if is_allocating || !calls.is_empty() => calls.push(call.clone()),
                    false if !calls.is_empty() || !call.is_allocator() => break 'stack,
                    _ => {}
                }
            }
        }
        let first = calls.iter().position(|call| call.allocates().is_some())?;
        let (mut call, kind, outer) =
            (&calls[first], calls[first].allocates()?, &calls[first + 1..]);
        // The optimiser merges functions that grow containers of alike elements. Their caller knows.
        let is_container = |call: &&Call| {
            ["alloc::raw_vec", "alloc::vec", "hashbrown::raw"].iter().any(|it| call.is_in(it))
        };
        if call.name.starts_with("grow_one<") || call.name.starts_with("reserve_rehash<") {
            call = outer.first().filter(|_| !call.is_inlined).filter(is_container).unwrap_or(call);
        }

        let element = first_argument(call.name)?;
        let content = |of: fn(Id) -> Content| call.argument.map_or(Content::Unknown, of);
        let (name, content) = match kind {
            Allocates::Buffer => {
                (name_of_buffer(element, outer), content(|id| Content::Many(id, 0)))
            }
            Allocates::Table => (name_of_table(element), content(Content::Table)),
            // `vec![a, b]` starts as a box of an array.
            Allocates::Box => {
                (name_of_one(element, !element.starts_with('[')), content(Content::One))
            }
            Allocates::Slice(owner) => (format!("{owner}<[{element}]>"), Content::Unknown),
        };
        // A closure's own function, which has its line, may have been inlined into one of these.
        if name.contains("_env#") {
            return_addresses
                .iter()
                .take(MAX_FRAMES)
                .for_each(|&address| _ = self.calls_at(address - 1));
        }
        Some(self.intern(call.module, name, content))
    }

    fn calls_at(&mut self, address: usize) -> Arc<[Call]> {
        let Some((module, address)) = self.locate(address) else { return Arc::new([]) };
        if let Some(known) = self.calls.get(&(module, address)) {
            return known.clone();
        }
        let functions = self.dwarf(module).functions_at(address);
        let calls = Arc::from_iter(functions.into_iter().map(|entry| self.call(module, entry)));
        self.calls.insert((module, address), calls.clone());
        calls
    }

    /// A function's attributes are spread over its code, its abstract form and its declaration.
    fn call(&mut self, module: usize, mut entry: Entry) -> Call {
        let is_inlined = entry.tag == Some(gimli::DW_TAG_inlined_subroutine);
        let dwarf = self.dwarf(module);
        for _ in 0..3 {
            entry = entry.origin.and_then(|origin| dwarf.entry(origin)).unwrap_or(entry);
        }
        let namespace = dwarf.namespace(entry.offset);
        let children = if is_std(&namespace) { dwarf.below(entry.offset, 1) } else { Vec::new() };
        let argument =
            children.iter().find(|it| it.1.tag == Some(gimli::DW_TAG_template_type_parameter));
        let argument = argument.and_then(|it| it.1.of_type).map(|offset| Id { module, offset });
        Call { module, namespace, name: entry.name, argument, is_inlined }
    }
}

/// `callers` are the functions of std's that asked for the buffer, innermost first.
fn name_of_buffer(element: &str, callers: &[Call]) -> String {
    let of_bytes = [
        ("std::path", "PathBuf"),
        ("std::ffi::os_str", "OsString"),
        ("alloc::ffi::c_str", "CString"),
        ("alloc::string", "String"),
        ("alloc::str", "String"),
        ("alloc::fmt", "String"),
    ];
    let is_called_by =
        |(namespace, _): &&(&str, &str)| callers.iter().any(|it| it.is_in(namespace));
    if let Some((_, name)) = of_bytes.iter().find(is_called_by).filter(|_| element == "u8") {
        return (*name).to_owned();
    }
    let caller = callers.iter().find(|call| !call.is_in("alloc::raw_vec"));
    let is_deque = caller.is_some_and(|call| call.is_in("alloc::collections::vec_deque"));
    format!("{}<{element}>", if is_deque { "VecDeque" } else { "Vec" })
}
