//! Finds the field at some offset in a block, and what a pointer there says of its target.

use std::sync::Arc;

use super::block::{BlockTypeId, Content, InUse, name_of_one};
use super::layout::{Member, Shape, Type};
use super::{Id, Types};
use crate::base::HashMap;

/// These bound the search in a type that contains itself, or that has very many variants.
const MAX_DEPTH: usize = 64;
const MAX_STEPS: usize = 4096;

const WORD: usize = size_of::<usize>();

/// Reads the number at an offset in the block, given its size.
pub type Contents<'a> = &'a mut dyn FnMut(usize, usize) -> Option<u64>;

/// Whether a pointer keeps its target's value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug, Default, Hash)]
pub enum Hold {
    #[default]
    Strong,
    /// It lies in an integer, which may well own what it stands for.
    Number,
    Weak,
    /// It lies in padding, in spare capacity, or in a variant that is not the current one.
    Stale,
}

/// What a search has to know of a value. Each starts with an offset in that.
#[derive(Clone, Copy)]
pub(super) enum Question {
    Variant(usize, Id),
    IsZero(usize),
    Vtable(usize),
    /// Whether the count of a B-tree's node, plus the last number, exceeds the one before it.
    HasEntry(usize, usize, usize),
}

/// A search that has been made, as a tree of its questions. There may be ten million pointers, and few
/// kinds of them.
pub(super) enum Searched {
    Asks(Question, HashMap<Option<u64>, Searched>),
    Found(Arc<[Field]>),
}

#[derive(Clone, Default)]
pub struct Field {
    /// As in `.handlers[..]`. The fields inside std's types are left out, so it may be empty.
    pub path: Arc<str>,
    pub hold: Hold,
    pub is_pointer: bool,
    pub target: Option<BlockTypeId>,
    pub in_use: Option<InUse>,
    /// Where the head and the length lie that give that.
    counts_at: Option<(Option<usize>, usize)>,
}

/// What has been learned on the way down to a field.
#[derive(Clone, Default)]
struct Trail {
    path: String,
    depth: usize,
    hold: Hold,
    /// The outermost of std's containers around it.
    container: Option<String>,
    content: Option<Content>,
    counts_at: Option<(Option<usize>, usize)>,
    /// In a B-tree's node: where its count lies, and how many more entries than that the next array has.
    entries: Option<(usize, usize)>,
}

struct Search<'a, 'b> {
    types: &'a mut Types,
    contents: Contents<'b>,
    offset: usize,
    steps: usize,
    asked: Vec<(Question, Option<u64>)>,
    found: Vec<Field>,
}

impl Types {
    /// The field at `offset` in a block of so many `bytes`, which points at a block of `target_bytes`. If
    /// `contents` cannot tell an enum's variant, it is what all the variants agree on.
    pub fn field_at(
        &mut self,
        (of, bytes, in_use): (BlockTypeId, usize, Option<InUse>),
        (offset, target_bytes): (usize, usize),
        contents: Contents<'_>,
    ) -> Option<Field> {
        let block = self.block_type(of);
        let stale = || Some(Field { hold: Hold::Stale, ..Field::default() });
        let Some((index, base)) = block.element_at(bytes, offset) else { return stale() };
        let (id, is_in_use) = match block.content {
            Content::Unknown => return None,
            Content::One(id) => (id, true),
            Content::Many(id, _) => {
                let capacity = (bytes / block.size).max(1);
                let holds = |used: InUse| {
                    (index + capacity - used.first % capacity) % capacity < used.count
                };
                (id, in_use.is_none_or(holds))
            }
            Content::Table(id) => {
                let control = block.table(bytes).and_then(|start| contents(start + index, 1));
                (id, control.is_none_or(|control| control < 0x80))
            }
        };
        if !is_in_use {
            return stale();
        }
        let contents = &mut |at, size| contents(base + at, size);
        let fields = self
            .recall((of, offset - base), contents)
            .unwrap_or_else(|| self.search(of, id, offset - base, contents));
        let mut field = self.choose(&fields, target_bytes)?;
        field.in_use = field.counts_at.and_then(|(head, length)| {
            let first = head.map_or(Some(0), |head| contents(head, WORD))? as usize;
            Some(InUse { first, count: contents(length, WORD)? as usize })
        });
        Some(field)
    }

    fn recall(&self, key: (BlockTypeId, usize), contents: Contents<'_>) -> Option<Arc<[Field]>> {
        let mut searched = self.searches.get(&key)?;
        loop {
            match searched {
                Searched::Asks(question, next) => {
                    searched = next.get(&self.answer(*question, contents))?
                }
                Searched::Found(fields) => return Some(fields.clone()),
            }
        }
    }

    /// The types that it needs have been read by the search that first asked.
    fn answer(&self, question: Question, contents: Contents<'_>) -> Option<u64> {
        match question {
            Question::IsZero(at) => Some((contents(at, WORD)? == 0).into()),
            Question::Vtable(at) => contents(at, WORD),
            Question::HasEntry(at, index, more) => {
                Some((contents(at, 2)? as usize + more > index).into())
            }
            Question::Variant(base, id) => {
                self.variant_of(id, &mut |at, size| contents(base + at, size)).map(|it| it as u64)
            }
        }
    }

    /// The place of an enum's current variant. The enum and its tag's type have been read.
    pub(super) fn variant_of(&self, id: Id, contents: Contents<'_>) -> Option<usize> {
        let Shape::Enum { tag: Some(tag), variants } = &self.types.get(&id)?.shape else {
            return None;
        };
        let size = self.types.get(&tag.of)?.size;
        let (value, unused) = (contents(tag.offset, size)?, 64 - 8 * size.clamp(1, 8));
        let has_it = |it: &(Option<u64>, _)| it.0.is_some_and(|it| it << unused == value << unused);
        variants.iter().position(has_it).or_else(|| variants.iter().position(|it| it.0.is_none()))
    }

    /// Looks for `offset` in a block's value or element, whose type is `id`.
    fn search(
        &mut self,
        of: BlockTypeId,
        id: Id,
        offset: usize,
        contents: Contents<'_>,
    ) -> Arc<[Field]> {
        let block = self.block_type(of).clone();
        let path = if matches!(block.content, Content::One(_)) { "" } else { "[..]" };
        let mut search = Search {
            types: self,
            contents,
            offset,
            steps: 0,
            asked: Vec::new(),
            found: Vec::new(),
        };
        search.descend(id, 0, Trail { path: path.to_owned(), ..Trail::default() });
        let Search { mut found, asked, .. } = search;
        for field in found.iter_mut().filter(|_| matches!(block.content, Content::Table(_))) {
            let keys = if block.name.starts_with("HashMap") { ".keys()" } else { "[..]" };
            let renamed = |from, to| Some(format!("{to}{}", field.path.strip_prefix(from)?).into());
            field.path =
                renamed("[..].0", keys).or(renamed("[..].1", "[..]")).unwrap_or(field.path.clone());
        }
        let found = Arc::<[Field]>::from(found);
        let node = |at: usize| {
            asked.get(at).map_or_else(
                || Searched::Found(found.clone()),
                |it| Searched::Asks(it.0, HashMap::default()),
            )
        };
        let mut searched = self.searches.entry((of, offset)).or_insert_with(|| node(0));
        for (at, &(_, answer)) in asked.iter().enumerate() {
            let Searched::Asks(_, next) = searched else { break };
            searched = next.entry(answer).or_insert_with(|| node(at + 1));
        }
        found
    }

    /// What all the `fields` that could point at a block of so many `bytes` agree on.
    fn choose(&self, fields: &[Field], bytes: usize) -> Option<Field> {
        let fits = |field: &Field| field.target.is_some_and(|it| self.block_type(it).fits(bytes));
        let rank = |field: &Field| (field.hold != Hold::Stale, fits(field), field.is_pointer);
        let best = fields.iter().map(rank).max()?;
        let mut chosen =
            fields.iter().filter(|field| rank(field) == best).cloned().reduce(|a, b| Field {
                path: common_start(&a.path, &b.path).into(),
                hold: a.hold.min(b.hold),
                target: a.target.filter(|_| a.target == b.target),
                ..a
            })?;
        chosen.target = chosen.target.filter(|_| best.0 && best.1);
        Some(chosen)
    }
}

fn common_start<'a>(a: &'a str, b: &str) -> &'a str {
    let ends = a.match_indices(['.', '[']).map(|(at, _)| at).chain([a.len()]);
    let is_common = |&end: &usize| {
        let rest = b.strip_prefix(&a[..end]);
        let is_whole = a[..end].matches('[').count() == a[..end].matches(']').count();
        is_whole && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    };
    &a[..ends.filter(is_common).max().unwrap_or(0)]
}

impl Search<'_, '_> {
    /// Looks for the offset in the value of type `id` that starts at `base`.
    fn descend(&mut self, id: Id, base: usize, mut trail: Trail) {
        (self.steps, trail.depth) = (self.steps + 1, trail.depth + 1);
        if self.steps > MAX_STEPS || trail.depth > MAX_DEPTH {
            return self.found.push(Field::default());
        }
        let this = self.types.get(id);
        match &this.shape {
            // An array of bytes may hold anything. A word that starts in any other small number is no pointer.
            Shape::Scalar if !(1..WORD).contains(&this.size) || trail.path.ends_with("[..]") => {
                self.end(Trail { hold: trail.hold.max(Hold::Number), ..trail }, None)
            }
            Shape::Scalar => self.end(Trail { hold: Hold::Stale, ..trail }, None),
            Shape::Pointer(target) => {
                let target = target.map(|target| self.pointee(&this, target, &trail));
                self.end(trail, Some(target));
            }
            &Shape::Array(element) => {
                let size = self.types.get(element).size.max(1);
                trail.path += "[..]";
                let entry = trail
                    .entries
                    .take()
                    .map(|(at, more)| Question::HasEntry(at, (self.offset - base) / size, more));
                if entry.and_then(|entry| self.ask(entry)) == Some(0) {
                    trail.hold = Hold::Stale;
                }
                self.descend(element, self.offset - (self.offset - base) % size, trail);
            }
            Shape::Struct(_) => self.in_struct(&this, base, trail, this.std_name().is_none()),
            Shape::Enum { tag, variants } => {
                tag.iter().for_each(|tag| _ = self.types.get(tag.of));
                let current = tag.as_ref().and_then(|_| self.ask(Question::Variant(base, id)));
                self.in_enum(
                    &this,
                    current.map_or(variants, |at| &variants[at as usize..][..1]),
                    base,
                    trail,
                )
            }
        }
    }

    /// `pointer` is `None` for a number, and else has its target's type, if that is known.
    fn end(&mut self, trail: Trail, pointer: Option<Option<BlockTypeId>>) {
        let Trail { path, hold, counts_at, .. } = trail;
        let (is_pointer, target) = (pointer.is_some(), pointer.flatten());
        self.found.push(Field {
            path: path.into(),
            hold,
            is_pointer,
            target,
            in_use: None,
            counts_at,
        });
    }

    fn holds_offset(&mut self, member: &Member, base: usize) -> bool {
        self.offset.wrapping_sub(base + member.offset) < self.types.get(member.of).size
    }

    fn ask(&mut self, question: Question) -> Option<u64> {
        let answer = self.types.answer(question, self.contents);
        self.asked.push((question, answer));
        answer
    }

    fn in_struct(&mut self, this: &Type, base: usize, mut trail: Trail, shows_names: bool) {
        self.note_std_type(this, base, &mut trail);
        let address = this.member("data_ptr").or(this.member("pointer"));
        let is_wide = this.namespace.is_empty() && this.members().len() == 2;
        if let Some(address) = address.filter(|it| is_wide && base + it.offset == self.offset) {
            let target = self.wide_pointee(this, address, base, &mut trail);
            return self.end(trail, Some(target));
        }
        let before = self.found.len();
        for member in this.members() {
            if self.holds_offset(member, base) {
                let mut trail = trail.clone();
                // The field of a newtype says nothing, unless it is all that can be said.
                let is_newtype = this.members().len() == 1 && member.name == "__0";
                if shows_names && (!is_newtype || trail.path.is_empty()) {
                    trail.path += &spell(member.name, this.name.starts_with("{closure"));
                }
                self.descend(member.of, base + member.offset, trail);
            }
        }
        if self.found.len() == before {
            self.end(Trail { hold: Hold::Stale, ..trail }, None);
        }
    }

    fn note_std_type(&mut self, this: &Type, base: usize, trail: &mut Trail) {
        let Some(name) = this.std_name() else { return };
        let containers =
            ["String", "PathBuf", "OsString", "CString", "Vec", "VecDeque", "BinaryHeap"];
        if containers.contains(&name) || name.starts_with("Hash") {
            trail.container.get_or_insert_with(|| this.name.clone());
        }
        let at = |name| Some(base + this.member(name)?.offset);
        match name {
            "Weak" => trail.hold = trail.hold.max(Hold::Weak),
            // Its value has been dropped, and weak pointers keep the rest.
            "RcInner" | "RcBox" | "ArcInner"
                if at("strong").and_then(|at| self.ask(Question::IsZero(at))) == Some(1) =>
            {
                trail.hold = Hold::Stale;
            }
            "Vec" | "VecDeque" => trail.counts_at = at("len").map(|length| (at("head"), length)),
            "LeafNode" => trail.entries = at("len").map(|length| (length, 0)),
            "InternalNode" => {
                let length = this
                    .member("data")
                    .and_then(|it| Some(it.offset + self.types.get(it.of).member("len")?.offset));
                trail.entries = length.map(|length| (base + length, 1));
            }
            "RawVec" => trail.content = this.argument.map(|element| Content::Many(element, 0)),
            "RawTable" => trail.content = this.argument.map(Content::Table),
            _ => {}
        }
    }

    fn in_enum(
        &mut self,
        this: &Type,
        variants: &[(Option<u64>, Member)],
        base: usize,
        trail: Trail,
    ) {
        let is_users = this.std_name().is_none();
        for (_, variant) in variants {
            let mut trail = trail.clone();
            // A future's variants are the places at which it waits.
            if is_users && !this.name.starts_with('{') {
                trail.path += &format!(".{}", variant.name);
            }
            let fields = self.types.get(variant.of);
            self.in_struct(&fields, base + variant.offset.min(self.offset - base), trail, is_users);
        }
    }

    fn pointee(&mut self, pointer: &Type, target: Id, trail: &Trail) -> BlockTypeId {
        let (name, content) = match (&trail.container, trail.content) {
            (Some(container), Some(content)) => (container.clone(), content),
            _ => {
                let is_boxed = pointer.name.starts_with("alloc::boxed::Box<");
                (name_of_one(&self.types.get(target).full_name(), is_boxed), Content::One(target))
            }
        };
        self.types.intern(target.module, name, content)
    }

    /// The target of a pointer to a slice or to a trait object.
    fn wide_pointee(
        &mut self,
        pointer: &Type,
        address: &Member,
        base: usize,
        trail: &mut Trail,
    ) -> Option<BlockTypeId> {
        let Shape::Pointer(Some(target)) = self.types.get(address.of).shape else { return None };
        let (is_boxed, pointee) =
            (pointer.name.starts_with("alloc::boxed::Box<"), self.types.get(target));
        let is_counted = matches!(pointee.std_name(), Some("RcInner" | "RcBox" | "ArcInner"));
        let (name, content) = if pointer.member("vtable").is_some() {
            let vtable =
                self.ask(Question::Vtable(base + pointer.member("vtable")?.offset))? as usize;
            let concrete = self.types.behind_vtable(vtable).filter(|_| !is_counted)?;
            (name_of_one(&self.types.get(concrete).full_name(), is_boxed), Content::One(concrete))
        } else if is_counted
            && pointer.name.contains("Inner<[") | pointer.name.contains("Inner<str>")
        {
            let value = pointee.members().last()?;
            (name_of_one(&pointee.full_name(), false), Content::Many(value.of, value.offset))
        } else {
            // A borrowed slice may be any part of a block.
            let is_slice = pointer.name.contains("Box<[") || pointer.name.contains("Box<str");
            (is_boxed && is_slice).then_some(())?;
            (
                trail.container.take().unwrap_or_else(|| pointer.name.clone()),
                Content::Many(target, 0),
            )
        };
        Some(self.types.intern(target.module, name, content))
    }
}

/// A member's name as the source has it.
fn spell(name: &str, is_capture: bool) -> String {
    match name.strip_prefix("__") {
        Some("awaitee") => ".await".to_owned(),
        Some(index) if index.parse::<u32>().is_ok() => format!(".{index}"),
        _ if is_capture => format!(".{}", name.trim_start_matches("_ref__").replace("__", ".")),
        _ => format!(".{name}"),
    }
}

#[test]
fn paths_share_only_whole_steps() {
    let pairs =
        [(".a.bc", ".a.b"), (".a[..].x", ".a[..].y"), (".a", ".a"), (".a", ".b"), (".a[..]", ".a")];
    assert_eq!(pairs.map(|(a, b)| common_start(a, b)), [".a", ".a[..]", ".a", "", ".a"]);
}
