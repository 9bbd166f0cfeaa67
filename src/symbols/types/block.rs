//! What a whole block holds: one value, the elements of a buffer, or a hash table.

use std::sync::Arc;

use super::short_name::{arguments, shorten};
use super::{Id, Types};

/// Which elements of a buffer are in use. They may wrap around its end.
#[derive(Clone, Copy)]
pub struct InUse {
    pub(super) first: usize,
    pub count: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug)]
pub struct BlockTypeId(pub u32);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Content {
    /// Only its name is known.
    Unknown,
    One(Id),
    /// The elements start at this offset.
    Many(Id, usize),
    Table(Id),
}

#[derive(Clone)]
pub struct BlockType {
    /// As a person would write the value that owns the block: `Rc<RefCell<View>>`, `Vec<String>`.
    pub name: Arc<str>,
    /// Whether it is a container's own storage, which a path can pass over.
    pub is_inner: bool,
    pub(super) content: Content,
    /// The size of the value, or of an element.
    pub(super) size: usize,
}

impl BlockType {
    /// Whether it may have several owners.
    pub fn is_shared(&self) -> bool {
        self.name.starts_with("Rc<") || self.name.starts_with("Arc<")
    }

    /// False if all that is known is a plain pointer to it, which may be to a buffer's only element.
    pub fn names_its_owner(&self) -> bool {
        let is_one = matches!(self.content, Content::One(_));
        !is_one || self.is_inner || self.is_shared() || self.name.starts_with("Box<")
    }

    /// Whether a block of so many `bytes` can have this type.
    pub fn fits(&self, bytes: usize) -> bool {
        match self.content {
            Content::Unknown => true,
            _ if self.size == 0 => false,
            Content::One(_) => bytes == self.size,
            Content::Many(_, 0) => bytes % self.size == 0,
            Content::Many(_, start) => bytes >= start,
            Content::Table(_) => self.table(bytes).is_some(),
        }
    }

    /// How many of a buffer's `bytes` hold no element.
    pub fn spare_bytes(&self, bytes: usize, in_use: InUse) -> usize {
        bytes.saturating_sub(in_use.count.saturating_mul(self.size))
    }

    /// hashbrown has its buckets, last first, and then a control byte for each and a group more.
    /// Returns where those bytes start.
    pub(super) fn table(&self, bytes: usize) -> Option<usize> {
        let layouts = (0..40).flat_map(|bits| [(1_u64 << bits, 16), (1 << bits, 8)]);
        layouts.into_iter().find_map(|(buckets, group)| {
            let control = buckets.checked_mul(self.size as u64)?.checked_next_multiple_of(group)?;
            (control.checked_add(buckets + group)? == bytes as u64).then_some(control as usize)
        })
    }

    /// The index and the offset of the value or element in which `offset` lies.
    pub fn element_at(&self, bytes: usize, offset: usize) -> Option<(usize, usize)> {
        match self.content {
            Content::Unknown | Content::One(_) => Some((0, 0)),
            Content::Many(_, start) => {
                let index = offset.checked_sub(start)?.checked_div(self.size)?;
                Some((index, start + index * self.size))
            }
            Content::Table(_) => {
                let control = self.table(bytes)?;
                let index = control.checked_sub(offset + 1)?.checked_div(self.size)?;
                Some((index, control.checked_sub((index + 1) * self.size)?))
            }
        }
    }
}

/// The name of a block that holds one value of this type. `is_boxed` says that a `Box` owns it.
pub fn name_of_one(full_name: &str, is_boxed: bool) -> String {
    let (path, rest) = full_name.split_at(full_name.find('<').unwrap_or(full_name.len()));
    let owner = match path.strip_prefix("alloc::").and_then(|path| path.rsplit_once("::")) {
        Some(("rc", "RcInner" | "RcBox")) => "Rc",
        Some((_, "ArcInner")) => "Arc",
        Some((_, "LeafNode" | "InternalNode")) => "BTreeMap",
        Some(("collections::linked_list", "Node")) => "LinkedList",
        _ if is_boxed => return format!("Box<{full_name}>"),
        _ => return full_name.to_owned(),
    };
    format!("{owner}{rest}")
}

/// The name of a hash table with such entries.
pub fn name_of_table(entry: &str) -> String {
    match arguments(entry).as_slice() {
        [key, "()"] if entry.starts_with('(') => format!("HashSet<{key}>"),
        [key, value] if entry.starts_with('(') => format!("HashMap<{key}, {value}>"),
        _ => format!("HashTable<{entry}>"),
    }
}

impl Types {
    pub fn block_type(&self, id: BlockTypeId) -> &BlockType {
        &self.block_types[id.0 as usize]
    }

    pub(super) fn intern(
        &mut self,
        module: usize,
        full_name: String,
        content: Content,
    ) -> BlockTypeId {
        let key = (full_name, content);
        if let Some(&id) = self.block_type_ids.get(&key) {
            return id;
        }
        let module = &mut self.modules[module];
        let name = shorten(&key.0, &mut |namespace, name| module.declaration_of(namespace, name));
        let containers =
            ["Vec<", "VecDeque<", "BinaryHeap<", "Hash", "BTreeMap<", "LinkedList<", "Box<["];
        let is_inner = containers.iter().any(|start| name.starts_with(start))
            && !matches!(content, Content::One(id) if !super::layout::is_std(&self.get(id).namespace));
        let size = match content {
            Content::Unknown => 0,
            Content::One(id) | Content::Many(id, _) | Content::Table(id) => self.get(id).size,
        };
        let id = BlockTypeId(self.block_types.len() as u32);
        self.block_types.push(BlockType { name: name.into(), is_inner, content, size });
        self.block_type_ids.insert(key, id);
        id
    }
}
