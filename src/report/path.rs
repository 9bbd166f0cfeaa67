//! Blocks and the pointers between them, as a report shows them.

use std::fmt;
use std::sync::Arc;

use super::typer::{Link, Typer};
use crate::base::{Count, Escaped};
use crate::symbols::{Frame, Hold, Stack};

/// A longer path loses its middle.
const MAX_LINES: usize = 7;

/// One block of a [`Cause`](crate::Cause), or on the path to a [`Retainer`](crate::Retainer).
#[derive(Clone, Debug)]
pub struct Member {
    pub(super) number: u64,
    pub(super) bytes: usize,
    pub(super) type_name: Option<Arc<str>>,
    /// Whether it is a container's own storage.
    pub(super) is_inner: bool,
    pub(super) stack: Arc<Stack>,
}

/// A pointer to a [`Member`].
#[derive(Clone, Debug)]
pub struct Edge {
    pub(super) link: Link,
    /// Other fields of the same block that hold the same target. They all have to let go.
    pub(super) also: Vec<Arc<str>>,
    pub(super) target: Member,
}

/// Blocks with one stack.
#[derive(Clone, Debug)]
pub struct Site {
    pub blocks: usize,
    pub bytes: usize,
    pub type_name: Option<Arc<str>>,
    pub stack: Arc<Stack>,
}

/// The name of a node's type, or else what the names in its stack tell.
pub fn type_name(typer: &mut Typer<'_>, node: usize, stack: &Stack) -> Option<Arc<str>> {
    typer.type_by_stack(node);
    typer.type_of(node).map(|it| it.name.clone()).or_else(|| Some(stack.type_from_names()?.into()))
}

impl Member {
    pub(super) fn new(
        typer: &mut Typer<'_>,
        node: usize,
        number: u64,
        bytes: usize,
        stack: &Arc<Stack>,
    ) -> Self {
        let type_name = type_name(typer, node, stack);
        let is_inner = typer.type_of(node).is_some_and(|it| it.is_inner);
        Self { number, bytes, type_name, is_inner, stack: stack.clone() }
    }

    /// Its allocation number.
    #[must_use]
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Its size.
    #[must_use]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Its type, such as `Rc<RefCell<View>>`, as far as that is known. The spelling may improve
    /// between releases.
    #[must_use]
    pub fn type_name(&self) -> Option<&str> {
        self.type_name.as_deref()
    }

    /// The stack that allocated it, innermost frame first.
    #[must_use]
    pub fn frames(&self) -> &[Frame] {
        self.stack.shown_as_slice()
    }
}

impl Edge {
    /// Where the pointer lies in the block before, such as `.doc` or `[..].name`, if that is known.
    /// It is empty if that block is little more than the pointer.
    #[must_use]
    pub fn field(&self) -> Option<&str> {
        self.link.field.as_deref()
    }

    /// False for a `Weak`, and for a stale pointer, such as one in a `Vec`'s spare capacity.
    #[must_use]
    pub fn is_strong(&self) -> bool {
        self.link.hold <= Hold::Number
    }

    /// The block that it points at.
    #[must_use]
    pub fn target(&self) -> &Member {
        &self.target
    }
}

/// Writes members and edges, one on each line.
pub struct PathWriter<'a> {
    /// All that will be written.
    members: Vec<&'a Member>,
    last_caller: Option<String>,
}

impl<'a> PathWriter<'a> {
    pub fn new(members: impl IntoIterator<Item = &'a Member>) -> Self {
        Self { members: members.into_iter().collect(), last_caller: None }
    }

    pub fn member(&mut self, f: &mut fmt::Formatter<'_>, member: &Member) -> fmt::Result {
        let Member { number, bytes, type_name, stack, .. } = member;
        // A helper that allocates several types says less than its caller.
        let site = stack.first_outside_std();
        let shares_site = |other: &&Member| {
            other.type_name != *type_name
                && !other.is_inner
                && site_of(&other.stack) == site_of(stack)
        };
        let caller = site
            .filter(|_| self.members.iter().any(shares_site))
            .and_then(|it| stack.caller_of(it));
        let (name, bytes) =
            (Escaped(type_name.as_deref().unwrap_or("A block")), Count(*bytes, "byte"));
        write!(
            f,
            "{{{number}}} {name} ({bytes}) from {}",
            caller.map_or_else(|| site_of(stack), describe)
        )?;
        let users =
            stack.users_frame().filter(|&frame| Some(frame) != site && Some(frame) != caller);
        let users = users.map(describe);
        if let Some(users) = users.as_ref().filter(|_| users != self.last_caller) {
            write!(f, "\n         called from {users}")?;
        }
        self.last_caller = users;
        Ok(())
    }

    /// A container's own blocks are folded into the field that holds it. `is_loop` says that the last
    /// edge leads back to the start, and `omitted` how many edges are missing before that one.
    pub fn edges(
        &mut self,
        f: &mut fmt::Formatter<'_>,
        edges: &[Edge],
        omitted: usize,
        is_loop: bool,
    ) -> fmt::Result {
        let is_list = |a: &Member, b: &Member| {
            !is_loop && a.type_name.is_some() && a.type_name == b.type_name
        };
        let steps = Vec::from_iter(
            edges.chunk_by(|a, b| a.target.is_inner || is_list(&a.target, &b.target)),
        );
        let hidden = (MAX_LINES / 2)..steps.len().saturating_sub(MAX_LINES.div_ceil(2));
        for (at, step) in steps.iter().enumerate() {
            if at == hidden.start && hidden.len() + omitted > 1 {
                let blocks = omitted + steps.get(hidden.clone()).unwrap_or_default().concat().len();
                write!(f, "\n     and so on through {}", Count(blocks, "more block"))?;
            }
            let Some(last) =
                step.last().filter(|_| !hidden.contains(&at) || hidden.len() + omitted == 1)
            else {
                continue;
            };
            write!(f, "\n     {}-> ", fields_of(step))?;
            if is_loop && at + 1 == steps.len() {
                write!(f, "back to {{{}}}", last.target.number)?;
            } else {
                self.member(f, &last.target)?;
            }
        }
        Ok(())
    }
}

/// As in `.handlers[..] `, or nothing.
fn fields_of(step: &[Edge]) -> String {
    let (mut text, mut container) = (String::new(), None);
    for edge in step {
        // The way from node to node of one tree or list is no part of the path.
        if container != Some(&edge.target.type_name) {
            text += edge.field().unwrap_or_default();
        }
        container = Some(&edge.target.type_name);
    }
    if let [edge] = step {
        edge.also.iter().for_each(|field| text += &format!(" and {field}"));
    }
    text += match step.iter().map(|edge| edge.link.hold).max() {
        Some(Hold::Weak) => " (weak)",
        Some(Hold::Stale) => " (stale)",
        _ => "",
    };
    if text.is_empty() { text } else { format!("{} ", Escaped(text.trim_start())) }
}

/// Where a block comes from: the first frame outside std.
pub fn site_of(stack: &Stack) -> String {
    match stack.first_outside_std() {
        None => "an unrecorded stack".to_owned(),
        // Which frames are the tracker's own cannot be told.
        Some(_) if stack.is_stripped() => {
            let frames = Vec::from_iter(stack.shown().take(16).filter_map(|it| it.module.as_ref()));
            let runs = frames.chunk_by(|a, b| a.0 == b.0).map(|run| {
                let offsets = Vec::from_iter(run.iter().map(|(_, offset)| format!("{offset:#x}")));
                let name = run[0].0.rsplit(['/', '\\']).next().unwrap_or_default();
                format!(" {}+{}", Escaped(name), offsets.join(","))
            });
            format!("a stack with no names{}", String::from_iter(runs))
        }
        Some(site) => describe(site),
    }
}

pub fn describe(frame: &Frame) -> String {
    let Some(function) = frame.function() else { return frame.to_string() };
    let function = Escaped(
        function.trim_end_matches("::{{closure}}").split("::{closure#").next().unwrap_or(function),
    );
    match (frame.short_file(), frame.line()) {
        (Some(file), Some(line)) => format!("{function} at {}:{line}", Escaped(file)),
        _ => function.to_string(),
    }
}

/// As in `src/server.rs:12`, if that is known.
pub fn line_of(frame: &Frame) -> String {
    let place = frame.short_file().zip(frame.line());
    place.map_or_else(|| describe(frame), |(file, line)| format!("{}:{line}", Escaped(file)))
}

impl Site {
    /// The user's own line, where a dependency has allocated for it.
    pub fn users_caller(&self) -> Option<&Frame> {
        self.stack
            .users_frame()
            .filter(|&it| Some(it) != self.stack.first_outside_std() && !self.stack.is_stripped())
    }
}

/// As in "500 bytes in 1 block of Vec<u8> from f at a.rs:1".
impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", Count(self.bytes, "byte"), Count(self.blocks, "block"))?;
        self.type_name.iter().try_for_each(|name| write!(f, " of {}", Escaped(name)))?;
        write!(f, " from {}", site_of(&self.stack))
    }
}

/// Keeps the ends of a long path, and returns how many items went.
pub fn keep_ends<T>(path: &mut Vec<T>) -> usize {
    const KEPT: usize = 16;
    path.drain(KEPT.min(path.len())..path.len().saturating_sub(KEPT).max(KEPT).min(path.len()))
        .len()
}
