//! Tells where a future waits.
//!
//! The future of an `async fn` is an enum, with a variant for each `.await`. The debug information gives
//! each variant the line of its `.await`, and a member `__awaitee` for the future that is awaited there.

use super::layout::{Shape, Type};
use super::{Id, Types, Value, shorten};
use crate::symbols::Frame;

const MAX_STEPS: usize = 256;
/// How deep in other types an inner future is looked for.
const MAX_NESTING: usize = 6;
const WORD: usize = size_of::<usize>();

/// The blocks of a snapshot, by their places in it.
pub trait Blocks {
    fn number(&self, block: usize, offset: usize, size: usize) -> Option<u64>;
    /// The block that the pointer at this offset points into, and the offset there.
    fn follow(&self, block: usize, offset: usize) -> Option<(usize, usize)>;
}

/// It is the same for futures that wait in the same place.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Chain {
    /// Each async function's type and its current variant, outermost first.
    functions: Vec<(Id, usize)>,
    /// What the innermost one awaits.
    last: Option<Id>,
}

/// How a type leads to the next async function. Each number is an offset in it.
#[derive(Clone, Copy)]
pub(super) enum WayOn {
    IsAsync,
    Member(usize, Id),
    Pointer(Id),
    TraitObject { pointer: usize, vtable: usize },
    None,
}

fn is_async(this: &Type) -> bool {
    this.name.starts_with("{async_") && matches!(this.shape, Shape::Enum { .. })
}

impl Types {
    pub fn chain_of(&mut self, blocks: &impl Blocks, mut block: usize, future: Value) -> Chain {
        let (mut chain, Value { mut of, mut offset }) =
            (Chain { last: Some(future.of), ..Chain::default() }, future);
        let mut step = || {
            match self.way_on(of, 0) {
                WayOn::IsAsync => {
                    let variant = self
                        .variant_of(of, &mut |at, size| blocks.number(block, offset + at, size))?;
                    chain.functions.push((of, variant));
                    chain.last = None;
                    let Shape::Enum { variants, .. } = &self.get(of).shape else { return None };
                    let awaited =
                        self.member(Value { of: variants[variant].1.of, offset }, "__awaitee")?;
                    (of, offset, chain.last) = (awaited.of, awaited.offset, Some(awaited.of));
                }
                WayOn::Member(at, inner) => (of, offset) = (inner, offset + at),
                WayOn::Pointer(target) => {
                    (of, (block, offset)) = (target, blocks.follow(block, offset)?)
                }
                WayOn::TraitObject { pointer, vtable } => {
                    of =
                        self.behind_vtable(blocks.number(block, offset + vtable, WORD)? as usize)?;
                    (block, offset) = blocks.follow(block, offset + pointer)?;
                }
                WayOn::None => return None,
            }
            Some(())
        };
        (0..MAX_STEPS).try_for_each(|_| step());
        chain
    }

    fn way_on(&mut self, id: Id, nesting: usize) -> WayOn {
        if let Some(&known) = self.ways_on.get(&id) {
            return known;
        } else if nesting > MAX_NESTING {
            return WayOn::None;
        }
        let this = self.get(id);
        let mut leads_on = |id| !matches!(self.way_on(id, nesting + 1), WayOn::None);
        let way = match (&this.shape, this.member("pointer").zip(this.member("vtable"))) {
            (Shape::Enum { tag: Some(tag), .. }, _) if is_async(&this) => {
                self.get(tag.of);
                WayOn::IsAsync
            }
            (_, Some((pointer, vtable))) if this.name.contains("::Future<") => {
                WayOn::TraitObject { pointer: pointer.offset, vtable: vtable.offset }
            }
            // Any other pointer may be to a future that has nothing to do with this one.
            (&Shape::Pointer(Some(target)), _)
                if ["alloc::boxed::Box<", "&mut "].iter().any(|it| this.name.starts_with(it))
                    && leads_on(target) =>
            {
                WayOn::Pointer(target)
            }
            // What a closure has captured need not be what it polls.
            (Shape::Struct(members), _)
                if !this.name.starts_with("{closure") && !this.name.starts_with("MaybeUninit") =>
            {
                members
                    .iter()
                    .find(|it| leads_on(it.of))
                    .map_or(WayOn::None, |it| WayOn::Member(it.offset, it.of))
            }
            _ => WayOn::None,
        };
        // A deeper look may yet find what this one has not.
        if nesting == 0 || !matches!(way, WayOn::None) {
            self.ways_on.insert(id, way);
        }
        way
    }

    /// The `.await`s of a chain, outermost first, and the type of what the last one awaits.
    pub fn describe(&mut self, chain: &Chain) -> (Vec<Frame>, Option<String>) {
        let describe = |&(id, variant): &(Id, usize)| {
            let this = self.get(id);
            let Shape::Enum { variants, .. } = &this.shape else { return None };
            let (file, line) = self.dwarf(id.module).place_of(variants[variant].1.entry)?;
            let path = Vec::from_iter(this.namespace.split("::").filter(|it| !it.starts_with('{')));
            Some(Frame::in_source(&path.join("::"), &file.to_string_lossy(), line as u32))
        };
        let awaits = chain.functions.iter().filter_map(describe).collect();
        // `poll_fn` and `select!` say nothing by their type.
        let last = chain
            .last
            .map(|id| self.get(id))
            .filter(|it| !it.name.starts_with("PollFn<") && !is_async(it));
        let name = |it: std::sync::Arc<Type>| match it.namespace.as_str() {
            "" => shorten(&it.name, &mut |_, _| None),
            path => format!("{path}::{}", shorten(&it.name, &mut |_, _| None)),
        };
        (awaits, last.map(name))
    }
}
