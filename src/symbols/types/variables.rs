//! Names statics, thread-locals and local variables, and gives their types.

use super::block::Content;
use super::location::Location;
use super::{BlockTypeId, Id, Types};
use crate::sys;

/// The variable in which some address lies.
pub struct Variable {
    pub name: String,
    pub offset: usize,
    source: Source,
}

enum Source {
    /// It is in this module's symbol table. Its type is looked for only on demand.
    Symbol(usize, sys::Variable),
    Local(Id),
}

impl Types {
    pub fn static_at(&mut self, address: usize) -> Option<Variable> {
        let (module, address) = self.locate(address)?;
        self.variable_at(module, address, false)
    }

    pub fn thread_local_at(&mut self, offset: usize) -> Option<Variable> {
        let (module, _) = self.locate(sys::program_thread_locals().1)?;
        self.variable_at(module, offset as u64, true)
    }

    /// The variable at `offset` from the stack pointer of the frame that has this return address.
    pub fn local_at(&mut self, return_address: usize, offset: usize) -> Option<Variable> {
        self.find_local(return_address, |it| {
            offset.checked_sub(it.in_frame).filter(|_| it.behind_pointer.is_none())
        })
    }

    /// The variable that lies `offset` bytes past the target of that frame's word at `pointer`.
    pub fn local_behind(
        &mut self,
        (return_address, pointer): (usize, usize),
        offset: usize,
    ) -> Option<Variable> {
        self.find_local(return_address, |it| {
            offset.checked_sub(it.behind_pointer.filter(|_| it.in_frame == pointer)?)
        })
    }

    /// Whether each variable in scope in that frame has a known place there. Few do in optimised code.
    pub fn knows_every_local(&mut self, return_address: usize) -> bool {
        self.locate(return_address - 1).is_some_and(|(module, address)| {
            let dwarf = self.dwarf(module);
            dwarf.count_locals_at(address) == Some(dwarf.locals_at(address).len())
        })
    }

    fn find_local(
        &mut self,
        return_address: usize,
        offset_in: impl Fn(Location) -> Option<usize>,
    ) -> Option<Variable> {
        let (module, address) = self.locate(return_address - 1)?;
        let Self { locals, modules, .. } = self;
        let locals = locals
            .entry((module, address))
            .or_insert_with(|| modules[module].dwarf().locals_at(address).into());
        locals.clone().iter().rev().find_map(|(local, location)| {
            let (id, offset) = (Id { module, offset: local.of_type? }, offset_in(*location)?);
            (offset < self.get(id).size).then(|| Variable {
                name: local.name.to_owned(),
                offset,
                source: Source::Local(id),
            })
        })
    }

    fn variable_at(
        &mut self,
        module: usize,
        address: u64,
        is_thread_local: bool,
    ) -> Option<Variable> {
        let key = |variable: &sys::Variable| (variable.is_thread_local, variable.address);
        let super::Module { image, variables, .. } = &mut self.modules[module];
        let variables = variables.get_or_insert_with(|| {
            let mut variables = image.variables();
            // Of those at one address, the largest comes last. A section's own symbol is no name.
            variables.retain(|variable| !variable.name.starts_with('.'));
            variables.sort_unstable_by_key(|variable| (key(variable), variable.size));
            variables
        });
        let after = variables.partition_point(|it| key(it) <= (is_thread_local, address));
        let variable = *variables.get(after.checked_sub(1)?)?;
        let offset = address.wrapping_sub(variable.address);
        let is_inside = offset < variable.size || (variable.size == 0 && after < variables.len());
        (variable.is_thread_local == is_thread_local && is_inside).then(|| {
            let name = format!("{:#}", backtrace::SymbolName::new(variable.name.as_bytes()));
            // `thread_local!` and `lazy_static!` hide their statics in items of their own.
            let name = name.split("::{").next().unwrap_or_default();
            let name =
                name.strip_prefix('<').and_then(|it| it.split(" as ").next()).unwrap_or(name);
            Variable {
                name: name.to_owned(),
                offset: offset as usize,
                source: Source::Symbol(module, variable),
            }
        })
    }

    /// Its type, as if it were a block.
    pub fn type_of(&mut self, of: &Variable) -> Option<BlockTypeId> {
        let id = match of.source {
            Source::Symbol(module, it) => {
                self.variable_type(module, it.address, it.is_thread_local)?
            }
            Source::Local(id) => id,
        };
        Some(self.intern(id.module, String::new(), Content::One(id)))
    }

    pub(super) fn behind_vtable(&mut self, address: usize) -> Option<Id> {
        let (module, address) = self.locate(address)?;
        let vtable = self.variable_type(module, address, false)?;
        Some(Id { module, offset: self.dwarf(module).entry(vtable.offset)?.containing_type? })
    }

    fn variable_type(&mut self, module: usize, address: u64, is_thread_local: bool) -> Option<Id> {
        let key = (module, address, is_thread_local);
        if !self.variable_types.contains_key(&key) {
            let offset = self.dwarf(module).type_of_variable(address, is_thread_local);
            self.variable_types.insert(key, offset.map(|offset| Id { module, offset }));
        }
        self.variable_types[&key]
    }
}
