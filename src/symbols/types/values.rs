//! Finds a member of a block's value by its name.

use super::block::Content;
use super::layout::Shape;
use super::{BlockTypeId, Id, Types};

/// A typed part of a block.
#[derive(Clone, Copy)]
pub struct Value {
    pub(super) of: Id,
    pub offset: usize,
}

impl Types {
    /// The value of a block that holds just one.
    pub fn value_of(&self, block: BlockTypeId) -> Option<Value> {
        let Content::One(of) = self.block_type(block).content else { return None };
        Some(Value { of, offset: 0 })
    }

    /// With its path and its arguments.
    pub fn name_of(&mut self, value: Value) -> String {
        self.get(value.of).full_name()
    }

    pub fn size_of(&mut self, value: Value) -> usize {
        self.get(value.of).size
    }

    pub fn member(&mut self, value: Value, name: &str) -> Option<Value> {
        self.get(value.of)
            .member(name)
            .map(|it| Value { of: it.of, offset: value.offset + it.offset })
    }

    /// The enum inside any wrappers, such as cells.
    pub fn enum_in(&mut self, mut value: Value) -> Option<Value> {
        const MAX_WRAPPERS: usize = 8;
        for _ in 0..MAX_WRAPPERS {
            match &self.get(value.of).shape {
                Shape::Enum { tag, .. } => {
                    tag.iter().for_each(|tag| _ = self.get(tag.of));
                    return Some(value);
                }
                Shape::Struct(members) => value = self.member(value, members.first()?.name)?,
                _ => break,
            }
        }
        None
    }

    /// An enum's variant, and its place among the others.
    pub fn variant(&mut self, value: Value, name: &str) -> Option<(usize, Value)> {
        let Shape::Enum { variants, .. } = &self.get(value.of).shape else { return None };
        let (place, (_, variant)) = variants.iter().enumerate().find(|it| it.1.1.name == name)?;
        Some((place, Value { of: variant.of, offset: value.offset + variant.offset }))
    }

    /// The place of the current variant of an enum that [`Self::enum_in`] has found.
    pub fn current_variant(
        &self,
        value: Value,
        read: impl Fn(usize, usize) -> Option<u64>,
    ) -> Option<usize> {
        self.variant_of(value.of, &mut |at, size| read(value.offset + at, size))
    }
}
