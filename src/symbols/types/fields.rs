//! Finds the field at some offset in a block, and what a pointer there says of its target.

use std::sync::Arc;

use super::block::{BlockTypeId, Content, name_of_one};
use super::layout::{Member, Shape, Type};
use super::{Id, Types};

/// These bound the search in a type that contains itself, or that has very many variants.
const MAX_DEPTH: usize = 64;
const MAX_STEPS: usize = 4096;

const WORD: usize = size_of::<usize>();

/// Reads the number at an offset in the block, given its size.
pub type Contents<'a> = &'a mut dyn FnMut(usize, usize) -> Option<u64>;

/// Whether a pointer keeps its target's value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug, Default)]
pub enum Hold {
    #[default]
    Strong,
    Weak,
    /// It lies in padding, in spare capacity, or in a variant that is not the current one.
    Stale,
}

/// Which elements of a buffer are in use. They may wrap around its end.
#[derive(Clone, Copy)]
pub struct InUse {
    first: usize,
    count: usize,
}

#[derive(Clone, Default)]
pub struct Field {
    /// As in `.handlers[..]`. The fields inside std's types are left out, so it may be empty.
    pub path: Arc<str>,
    pub hold: Hold,
    pub is_pointer: bool,
    pub target: Option<BlockTypeId>,
    pub in_use: Option<InUse>,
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
    in_use: Option<InUse>,
}

struct Search<'a, 'b> {
    types: &'a mut Types,
    contents: Contents<'b>,
    offset: usize,
    steps: usize,
    found: Vec<Field>,
}

impl Types {
    /// The fields that may be at `offset` in a block of so many `bytes`. There are several if
    /// `contents` cannot tell an enum's variant, and none if the block's layout is not known.
    pub fn fields_at(
        &mut self,
        (of, bytes, in_use): (BlockTypeId, usize, Option<InUse>),
        offset: usize,
        contents: Contents<'_>,
    ) -> Vec<Field> {
        let of = self.block_type(of).clone();
        let stale = || vec![Field { hold: Hold::Stale, ..Field::default() }];
        let Some((index, base)) = of.element_at(bytes, offset) else { return stale() };
        let (id, is_in_use, path) = match of.content {
            Content::Unknown => return Vec::new(),
            Content::One(id) => (id, true, ""),
            Content::Many(id, _) => {
                let capacity = (bytes / of.size).max(1);
                let holds = |used: InUse| {
                    (index + capacity - used.first % capacity) % capacity < used.count
                };
                (id, in_use.is_none_or(holds), "[..]")
            }
            Content::Table(id) => {
                let control = of.table(bytes).and_then(|start| contents(start + index, 1));
                (id, control.is_none_or(|control| control < 0x80), "[..]")
            }
        };
        let hold = if is_in_use { Hold::Strong } else { Hold::Stale };
        let mut search = Search { types: self, contents, offset, steps: 0, found: Vec::new() };
        search.descend(id, base, Trail { path: path.to_owned(), hold, ..Trail::default() });
        let mut found = search.found;
        for field in found.iter_mut().filter(|_| matches!(of.content, Content::Table(_))) {
            let keys = if of.name.starts_with("HashMap") { ".keys()" } else { "[..]" };
            let renamed = |from, to| Some(format!("{to}{}", field.path.strip_prefix(from)?).into());
            field.path =
                renamed("[..].0", keys).or(renamed("[..].1", "[..]")).unwrap_or(field.path.clone());
        }
        found
    }

    /// What all the `fields` that could point at a block of so many `bytes` agree on.
    pub fn choose(&self, fields: &[Field], bytes: usize) -> Option<Field> {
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
            Shape::Scalar => self.end(trail, None),
            Shape::Pointer(target) => {
                let target = target.map(|target| self.pointee(&this, target, &trail));
                self.end(trail, Some(target));
            }
            &Shape::Array(element) => {
                let size = self.types.get(element).size.max(1);
                trail.path += "[..]";
                self.descend(element, self.offset - (self.offset - base) % size, trail);
            }
            Shape::Struct(_) => self.in_struct(&this, base, trail, this.std_name().is_none()),
            Shape::Enum { tag, variants } => {
                self.in_enum(&this, tag.as_ref(), variants, base, trail)
            }
        }
    }

    /// `pointer` is `None` for a number, and else has its target's type, if that is known.
    fn end(&mut self, trail: Trail, pointer: Option<Option<BlockTypeId>>) {
        let Trail { path, hold, in_use, .. } = trail;
        let (is_pointer, target) = (pointer.is_some(), pointer.flatten());
        self.found.push(Field { path: path.into(), hold, is_pointer, target, in_use });
    }

    fn holds_offset(&mut self, member: &Member, base: usize) -> bool {
        self.offset.wrapping_sub(base + member.offset) < self.types.get(member.of).size
    }

    fn number(&mut self, of: &Type, name: &str, base: usize) -> Option<usize> {
        Some((self.contents)(base + of.member(name)?.offset, WORD)? as usize)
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
        match name {
            "Weak" => trail.hold = trail.hold.max(Hold::Weak),
            // Its value has been dropped, and weak pointers keep the rest.
            "RcInner" | "RcBox" | "ArcInner" if self.number(this, "strong", base) == Some(0) => {
                trail.hold = Hold::Stale;
            }
            "Vec" | "VecDeque" => {
                let first = self.number(this, "head", base).unwrap_or(0);
                trail.in_use = self.number(this, "len", base).map(|count| InUse { first, count });
            }
            "RawVec" => trail.content = this.argument.map(|element| Content::Many(element, 0)),
            "RawTable" => trail.content = this.argument.map(Content::Table),
            _ => {}
        }
    }

    fn in_enum(
        &mut self,
        this: &Type,
        tag: Option<&Member>,
        variants: &[(Option<u64>, Member)],
        base: usize,
        trail: Trail,
    ) {
        let current = tag.and_then(|tag| {
            let size = self.types.get(tag.of).size;
            let (value, unused) =
                ((self.contents)(base + tag.offset, size)?, 64 - 8 * size.clamp(1, 8));
            let has_it =
                |it: &(Option<u64>, _)| it.0.is_some_and(|it| it << unused == value << unused);
            variants
                .iter()
                .position(has_it)
                .or_else(|| variants.iter().position(|it| it.0.is_none()))
        });
        let is_users = this.std_name().is_none();
        for (_, variant) in current.map_or(variants, |at| &variants[at..=at]) {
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
            let vtable = self.number(pointer, "vtable", base)?;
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
