//! A resolved stack, and which of its frames are worth showing.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use super::Frame;
use super::owner::Owner;
use super::types::{first_argument, shorten};
use crate::base::HashMap;
use crate::{config, thread};

/// For each return address, a frame for each call that was inlined there.
pub type Symbols = HashMap<usize, Vec<Frame>>;

/// A resolved stack, innermost frame first. A report may have millions, so each only refers to the
/// frames that they all share, and does no work until it is shown.
#[derive(Default)]
pub struct Stack {
    addresses: &'static [usize],
    symbols: Arc<Symbols>,
    /// Whether names could be looked for.
    is_looked_up: bool,
    view: OnceLock<View>,
    copies: OnceLock<Vec<Frame>>,
}

/// A place among a stack's addresses, and then among that address's frames.
type Place = (u16, u16);

struct View {
    shown: Vec<Place>,
    /// Places in `shown`.
    outside_std: Option<usize>,
    users: Option<usize>,
    identity: u64,
}

impl Stack {
    /// `symbols` has each of the `addresses`.
    pub fn new(addresses: &'static [usize], symbols: Arc<Symbols>, is_looked_up: bool) -> Self {
        Self { addresses, symbols, is_looked_up, ..Self::default() }
    }

    pub fn addresses(&self) -> &'static [usize] {
        self.addresses
    }

    /// The part of the stack from the allocator up to the first frame in the user's own code.
    pub fn start(&self) -> Option<Self> {
        let view = self.view();
        let (call, _) = view.shown[view.users.or(view.outside_std)?];
        Some(Self::new(
            &self.addresses[..=usize::from(call)],
            self.symbols.clone(),
            self.is_looked_up,
        ))
    }

    /// A hash that is equal for stacks which a cause would show in the same words.
    pub fn likeness(&self) -> u64 {
        let (Some(site), false) = (self.first_outside_std(), self.is_stripped()) else {
            return self.identity();
        };
        let mut hasher = DefaultHasher::new();
        for frame in [site].into_iter().chain(self.users_frame()) {
            // With no line, only the address tells one allocation of a function from another.
            (&frame.symbol, frame.file(), frame.line.ok_or(frame.address), frame.column)
                .hash(&mut hasher);
        }
        hasher.finish()
    }

    /// Whether the user's own code has asked std for the block, and not a dependency.
    pub fn is_called_by_user(&self) -> bool {
        self.view().users.is_some() && self.view().users == self.view().outside_std
    }

    /// Whether a build with debug information would name it better.
    pub fn lacks_debug_information(&self) -> bool {
        let has_no_line =
            || self.users_frame().or(self.first_outside_std()).is_none_or(|it| it.line.is_none());
        self.is_looked_up && self.depth() != 0 && (self.site().is_none() || has_no_line())
    }

    /// How many return addresses were recorded.
    pub fn depth(&self) -> usize {
        self.addresses.len()
    }

    /// The return addresses that follow the tracker's own.
    pub fn outside_tracker(&self) -> &'static [usize] {
        let is_own = |at: &&usize| self.symbols[*at].last().is_some_and(Frame::is_tracker);
        &self.addresses[self.addresses.iter().take_while(is_own).count()..]
    }

    fn places(&self) -> impl Iterator<Item = (Place, &Frame)> {
        (0..).zip(self.addresses).flat_map(|(call, address)| {
            (0..).zip(&self.symbols[address]).map(move |(inlined, frame)| ((call, inlined), frame))
        })
    }

    fn all(&self) -> impl Iterator<Item = &Frame> {
        self.places().map(|(_, frame)| frame)
    }

    fn view(&self) -> &View {
        self.view.get_or_init(|| thread::internally(|_| self.make_view()))
    }

    fn make_view(&self) -> View {
        let options = config::options();
        let (places, all): (Vec<Place>, Vec<&Frame>) = self.places().unzip();
        let mut kept = if options.full_stacks { Vec::from_iter(0..all.len()) } else { trim(&all) };
        // Inlined calls do not count towards the limit.
        let calls = kept.chunk_by(|&a, &b| places[a].0 == places[b].0);
        kept.truncate(calls.take(options.malloc_context_size).map(<[usize]>::len).sum());
        let shown = Vec::from_iter(kept.iter().map(|&at| all[at]));
        let mut hasher = DefaultHasher::new();
        for frame in &shown {
            (frame.function().ok_or(frame.address), frame.file(), frame.line, frame.column)
                .hash(&mut hasher);
        }
        View {
            shown: kept.iter().map(|&at| places[at]).collect(),
            outside_std: shown.iter().position(|frame| is_outside_std(frame)),
            users: find_users_frame(&shown),
            identity: hasher.finish(),
        }
    }

    /// The frames that are worth showing.
    pub fn shown(&self) -> impl DoubleEndedIterator<Item = &Frame> + ExactSizeIterator + Clone {
        self.view().shown.iter().map(|&(call, inlined)| {
            &self.symbols[&self.addresses[usize::from(call)]][usize::from(inlined)]
        })
    }

    /// The shown frames as a slice. That takes far more memory than iterating does.
    pub fn shown_as_slice(&self) -> &[Frame] {
        self.copies.get_or_init(|| thread::internally(|_| self.shown().cloned().collect()))
    }

    /// A hash that is equal for stacks whose shown frames read alike, such as those of an unrolled loop.
    pub fn identity(&self) -> u64 {
        self.view().identity
    }

    /// The innermost frame in the user's own code, as far as paths and names can tell.
    pub fn users_frame(&self) -> Option<&Frame> {
        self.shown().nth(self.view().users?)
    }

    /// The innermost frame outside std. If all are std's, it is the outermost one, since an optimised build
    /// may have inlined the user's code there.
    pub fn first_outside_std(&self) -> Option<&Frame> {
        self.view().outside_std.map_or(self.shown().next_back(), |at| self.shown().nth(at))
    }

    pub fn outside_std_onwards(&self) -> Vec<&Frame> {
        self.shown().skip(self.view().outside_std.unwrap_or(0)).collect()
    }

    /// The function in whose frame the first address lies.
    pub fn innermost_function(&self) -> Option<&Frame> {
        self.symbols.get(self.addresses.first()?)?.last()
    }

    /// The next frame outside std, after `frame`.
    pub fn caller_of(&self, frame: &Frame) -> Option<&Frame> {
        self.shown().skip_while(|&other| other != frame).skip(1).find(|it| is_outside_std(it))
    }

    /// Whether the program's symbols are missing, so that the tracker's frames cannot be told apart.
    pub fn is_stripped(&self) -> bool {
        self.all().next().is_some_and(|frame| frame.function.is_none())
    }

    /// Whether it ends early, at a function that has no unwind tables.
    pub fn is_cut(&self) -> bool {
        self.addresses.last().is_some_and(|&last| crate::sys::lacks_unwind_table(last))
            && !self.all().any(Frame::is_runtime_boundary)
    }

    /// The block's type, as far as the names of std's functions show it.
    pub fn type_from_names(&self) -> Option<String> {
        let container = self.container()?;
        let frame = self.shown().nth(self.view().outside_std?.checked_sub(1)?)?;
        let function =
            frame.symbol.as_deref().filter(|it| it.ends_with('>')).or(frame.function())?;
        // With line tables, a name is like `new<T>`. Under the mangling v0, it is like `<Rc<T>>::new`.
        let (name, generic) = match function.strip_prefix('<').and_then(|it| it.rsplit_once(">::"))
        {
            Some((owner, name)) => (name, owner),
            None => (function.split('<').next()?, function),
        };
        let is_plain = ["new", "new_cyclic", "pin", "push", "with_capacity"].contains(&name);
        let argument =
            first_argument(generic).filter(|_| is_plain && !container.contains([' ', '-']));
        let full = |argument| shorten(&format!("{container}<{argument}>"), &mut |_, _| None);
        Some(argument.map_or_else(|| container.to_owned(), full))
    }

    /// The type of std's that was asked to allocate, if the frames show it.
    fn container(&self) -> Option<&'static str> {
        const PATHS: [(&str, &str); 8] = [
            ("/rc.rs", "Rc"),
            ("/alloc/src/sync.rs", "Arc"),
            ("/boxed.rs", "Box"),
            ("/string.rs", "String"),
            ("/vec/", "Vec"),
            ("/vec_deque/", "VecDeque"),
            ("/hash/", "hash table"),
            ("/btree/", "B-tree"),
        ];
        let frame = self.shown().nth(self.view().outside_std?.checked_sub(1)?)?;
        // `vec![a, b]` starts as a box, and has no frame of its own.
        if frame
            .function()
            .is_some_and(|name| name.starts_with("alloc::boxed::") && name.ends_with("new_uninit"))
        {
            return Some("Vec or Box");
        }
        let file = frame.file()?.replace('\\', "/");
        PATHS.iter().find(|(path, _)| file.contains(path)).map(|&(_, name)| name)
    }

    pub fn is_under_libtest(&self) -> bool {
        self.all().any(|frame| frame.crate_name() == Some("test"))
    }

    /// The first frame in the user's own code, or else outside std.
    fn site_frame(&self) -> Option<&Frame> {
        self.shown().nth(self.view().users.or(self.view().outside_std)?)
    }

    /// The canonical name of that frame's function.
    pub fn site(&self) -> Option<&str> {
        self.site_frame()?.canonical.as_deref().filter(|_| !self.is_stripped())
    }

    /// The same, unless the user's code was inlined there. A rule for that site would hide unrelated leaks.
    pub fn site_for_a_rule(&self) -> Option<&str> {
        let frame = self.site_frame()?;
        self.site().filter(|_| !frame.is_runtime_boundary() && !frame.is_method_of_a_primitive())
    }

    /// Whether its block is the buffer in which libtest captures what a test prints.
    pub fn is_captured_output(&self) -> bool {
        let has = |parts: [&str; 2]| {
            self.all()
                .filter_map(Frame::function)
                .any(|name| parts.iter().all(|it| name.contains(it)))
        };
        has(["std::io::stdio::", "print"]) && has(["write_fmt::Adapter", "write_str"])
    }

    /// What suppressions are tried on, in LeakSanitizer's order. A rule like `leak:heap` must not
    /// match the tracker's own frames, which are in every stack.
    pub fn names_to_match(&self) -> impl Iterator<Item = &str> {
        self.all().filter(|frame| !frame.is_tracker()).flat_map(|frame| {
            let module = frame.module.as_ref().map_or("<unknown module>", |(path, _)| path);
            [
                Some(module),
                frame.function(),
                frame.symbol.as_deref(),
                frame.canonical.as_deref(),
                frame.file.as_deref(),
            ]
            .into_iter()
            .flatten()
        })
    }

    /// The lines of a stack in LeakSanitizer's style.
    pub fn lines(&self) -> impl fmt::Display {
        struct Lines<'a>(&'a Stack);
        impl fmt::Display for Lines<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                if self.0.depth() == 0 {
                    return writeln!(f, "    <no stack was recorded: {HOW_TO_GET_STACKS}>");
                }
                self.0
                    .shown()
                    .enumerate()
                    .try_for_each(|(index, frame)| writeln!(f, "    #{index} {frame}"))
            }
        }
        Lines(self)
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.shown()).finish()
    }
}

pub const HOW_TO_GET_STACKS: &str =
    "run with LEAKHOUND_OPTIONS=stacks=1:sample_every=1:sample_bytes=0";

/// The places in `all` that are left without the tracker's frames, std's allocation code, and the
/// runtime below `main` or a test.
fn trim(all: &[&Frame]) -> Vec<usize> {
    // Ahead of the tracker's frames there may be the platform's unwinder's.
    let is_own = |frame: &&Frame| frame.is_tracker() || frame.is_allocator_entry();
    let first_own = all.iter().take(12).position(is_own).unwrap_or(0);
    let inner = &all[first_own..];
    let is_inside_allocator =
        |frame: &&&Frame| is_own(frame) || frame.is_plumbing() || frame.is_std();
    let leading = inner.iter().take_while(is_inside_allocator).count();
    let entry = inner[..leading]
        .iter()
        .rposition(|frame| frame.is_allocator_entry() || frame.is_plumbing());
    let start = first_own
        + entry.map_or_else(|| inner.iter().take_while(|f| f.is_tracker()).count(), |at| at + 1);
    let frames = &all[start..];

    let mut end = frames.iter().position(|f| f.is_runtime_boundary()).unwrap_or(frames.len());
    if end < frames.len() {
        // What remains of std just above the boundary only calls the user's closure.
        let last_call = frames[..end].iter().rposition(|frame| is_outside_std(frame));
        // If no frame is left above the boundary, the user's code was inlined into it.
        end = last_call.unwrap_or(end) + 1;
    }
    let shown = Vec::from_iter((start..start + end).filter(|&at| !all[at].is_tracker()));
    if shown.is_empty() { Vec::from_iter(0..all.len()) } else { shown }
}

fn is_outside_std(frame: &Frame) -> bool {
    !frame.is_std() && !frame.is_tracker()
}

fn find_users_frame(shown: &[&Frame]) -> Option<usize> {
    let frames = || {
        shown
            .iter()
            .enumerate()
            .filter(|(_, frame)| frame.function.is_some() && is_outside_std(frame))
    };
    // If a C library has allocated, the user can change only the Rust that called it.
    let users = || frames().filter(|(_, frame)| frame.owner == Owner::User);
    let found = users()
        .find(|(_, frame)| frame.is_rust() || frame.file.is_none())
        .or_else(|| users().next());
    if found.is_some() || frames().any(|(_, frame)| frame.is_rust()) {
        return found.map(|(at, _)| at);
    }
    // Without file names, we take the crate that std's runtime has called for the user's own.
    let unknown = || frames().filter(|(_, frame)| frame.owner == Owner::Unknown);
    let own_crate = unknown().rev().find_map(|(_, frame)| frame.crate_name())?;
    unknown().find(|(_, frame)| frame.crate_name() == Some(own_crate)).map(|(at, _)| at)
}
