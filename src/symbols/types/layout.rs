//! A type's name and layout, as the debug information gives them.

use std::sync::Arc;

use super::dwarf::{Entry, Offset};
use super::{Id, Types};

/// Nothing larger can be in memory, and so sums of sizes cannot overflow.
const MAX_SIZE: u64 = 1 << 46;

#[derive(Default)]
pub struct Type {
    pub namespace: String,
    /// With its arguments, which have their full paths.
    pub name: String,
    pub size: usize,
    /// Its first type argument.
    pub argument: Option<Id>,
    pub shape: Shape,
}

#[derive(Default)]
pub enum Shape {
    #[default]
    Scalar,
    Pointer(Option<Id>),
    Array(Id),
    /// A union's members overlap.
    Struct(Vec<Member>),
    /// A variant with no value is the one for all other values of the tag.
    Enum {
        tag: Option<Member>,
        variants: Vec<(Option<u64>, Member)>,
    },
}

pub struct Member {
    pub name: &'static str,
    pub offset: usize,
    pub of: Id,
    pub entry: Offset,
}

pub fn is_std(namespace: &str) -> bool {
    matches!(namespace.split("::").next(), Some("core" | "alloc" | "std" | "hashbrown"))
}

impl Type {
    /// Its name without its arguments, if it is one of std's.
    pub fn std_name(&self) -> Option<&str> {
        self.name.split('<').next().filter(|_| is_std(&self.namespace))
    }

    pub fn full_name(&self) -> String {
        match self.namespace.as_str() {
            "" => self.name.clone(),
            namespace => format!("{namespace}::{}", self.name),
        }
    }

    pub fn members(&self) -> &[Member] {
        if let Shape::Struct(members) = &self.shape { members } else { &[] }
    }

    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members().iter().find(|member| member.name == name)
    }
}

impl Types {
    /// One that cannot be read has no name and no size.
    pub(super) fn get(&mut self, id: Id) -> Arc<Type> {
        if let Some(known) = self.types.get(&id) {
            return known.clone();
        }
        // A damaged file may have an array of itself, which then finds this entry.
        self.types.insert(id, Arc::default());
        let read = Arc::new(self.read(id, 0).unwrap_or_default());
        self.types.insert(id, read.clone());
        read
    }

    fn read(&mut self, id: Id, depth: usize) -> Option<Type> {
        let dwarf = self.dwarf(id.module);
        let entry = dwarf.entry(id.offset)?;
        let id_of = |entry: &Entry| Some(Id { offset: entry.of_type?, ..id });
        let bounded =
            |number: Option<u64>| usize::try_from(number.filter(|&it| it < MAX_SIZE)?).ok();
        let member = |entry: &Entry| {
            let offset = bounded(entry.value.or(Some(0)))?;
            Some(Member { name: entry.name, offset, of: id_of(entry)?, entry: entry.offset })
        };
        let size = bounded(entry.size).unwrap_or(0);
        let mut this = Type { name: entry.name.to_owned(), size, ..Type::default() };
        match entry.tag? {
            gimli::DW_TAG_pointer_type => {
                (this.size, this.shape) = (size_of::<usize>(), Shape::Pointer(id_of(&entry)));
            }
            gimli::DW_TAG_array_type if depth < 8 => {
                let length = dwarf.below(id.offset, 1).first()?.1.size?;
                let element = self.read(id_of(&entry)?, depth + 1)?;
                this.name = format!("[{}; {length}]", element.full_name());
                this.size = bounded(length.checked_mul(element.size as u64))?;
                this.shape = Shape::Array(id_of(&entry)?);
            }
            gimli::DW_TAG_structure_type | gimli::DW_TAG_union_type => {
                this.namespace = dwarf.namespace(id.offset);
                let children = dwarf.below(id.offset, 1);
                let tagged =
                    |tag| children.iter().map(|it| &it.1).filter(move |it| it.tag == Some(tag));
                this.argument =
                    tagged(gimli::DW_TAG_template_type_parameter).next().and_then(id_of);
                let Some(part) = tagged(gimli::DW_TAG_variant_part).next() else {
                    let members = tagged(gimli::DW_TAG_member).filter_map(member).collect();
                    return Some(Type { shape: Shape::Struct(members), ..this });
                };
                let (mut tag, mut variants, mut value) = (None, Vec::new(), None);
                for (level, entry) in dwarf.below(part.offset, 2) {
                    match (level, entry.tag?) {
                        (1, gimli::DW_TAG_member) => tag = member(&entry),
                        (1, gimli::DW_TAG_variant) => value = entry.value,
                        (2, gimli::DW_TAG_member) => variants.push((value, member(&entry)?)),
                        _ => {}
                    }
                }
                this.shape = Shape::Enum { tag, variants };
            }
            _ => {}
        }
        Some(this)
    }
}
