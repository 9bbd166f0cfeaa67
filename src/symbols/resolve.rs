//! Turns stacks into names, files and lines.
//!
//! That takes the loader's lock and `backtrace`'s, which another thread may never release, and
//! more stack than the caller may have. So it runs on a thread of its own, with a time limit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use once_cell::sync::Lazy;
use parking_lot::Mutex;

use super::canonical::canonical;
use super::oneshot::Oneshot;
use super::owner::{self, Owner};
use super::stack::Symbols;
use super::{Frame, Stack, doc_test, program_name};
use crate::base::{HashMap, HashSet, can_allocate, notice};
use crate::stack::{self, StackId};
use crate::thread::{self, MayAllocate};
use crate::{config, sys};

const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// A large program's debug information takes a while to read.
const WORK_TIMEOUT: Duration = Duration::from_secs(120);

const ROOM_FOR_SYMBOLS: usize = 256 << 20;

/// Its lock also keeps our helpers apart.
static CACHE: Lazy<Mutex<Cache>> = Lazy::new(Mutex::default);
static IS_WORKING: AtomicBool = AtomicBool::new(false);
/// A fork has left behind a helper that held these locks.
static IS_LOCK_LOST: AtomicBool = AtomicBool::new(false);

pub fn note_fork() {
    IS_LOCK_LOST.store(Lazy::get(&CACHE).is_some_and(Mutex::is_locked), Relaxed);
}

#[derive(Default)]
struct Cache {
    /// Paths and names, which many frames share.
    texts: HashSet<Arc<str>>,
    owners: HashMap<Arc<str>, Owner>,
    /// Each module's functions, in order of offset.
    functions: HashMap<Arc<str>, Vec<(u64, &'static str)>>,
    /// Only code that is never unloaded is remembered.
    named: Symbols,
}

pub struct Stacks {
    stacks: BTreeMap<StackId, Arc<Stack>>,
    empty: Arc<Stack>,
    /// False if the names could not be had in time.
    pub are_resolved: bool,
}

impl Stacks {
    pub fn resolve(may_allocate: &MayAllocate, ids: impl IntoIterator<Item = StackId>) -> Self {
        let mut unique = BTreeSet::new();
        unique.extend(ids);
        let stacks = Vec::from_iter(
            unique.iter().map(|&id| stack::frames_of(id)).filter(|stack| !stack.is_empty()),
        );
        let named = if stacks.is_empty() {
            Some(Symbols::default())
        } else {
            look_up_in_time(may_allocate, stacks.clone())
        };
        let are_resolved = named.is_some();
        let symbols = Arc::new(named.unwrap_or_else(|| {
            if !config::is_quiet() {
                notice(format_args!(
                    "stacks have no names, for want of a thread, of memory, or of the lock of `backtrace`"
                ));
            }
            let mut bare = Symbols::default();
            for &address in stacks.iter().copied().flatten() {
                let frame = || vec![Frame { address: address - 1, ..Frame::default() }];
                bare.entry(address).or_insert_with(frame);
            }
            bare
        }));
        let resolve =
            |id| (id, Arc::new(Stack::new(stack::frames_of(id), symbols.clone(), are_resolved)));
        Self {
            stacks: unique.into_iter().map(resolve).collect(),
            empty: Arc::default(),
            are_resolved,
        }
    }

    /// The same for a report that shows only the first of the `ids`. A later stack that starts as an
    /// earlier one does, as far as the user's code, is cut there. So the work depends on how many sites
    /// there are, and not on how many ways lead to them.
    pub fn resolve_first(may_allocate: &MayAllocate, mut ids: &[StackId]) -> Self {
        const BATCH: usize = 500;
        let mut all = Self::resolve(may_allocate, []);
        let (mut starts, mut lengths) = (BTreeMap::<&[usize], Arc<Stack>>::new(), BTreeSet::new());
        while !ids.is_empty() {
            let mut batch = Vec::new();
            while let Some((&id, rest)) =
                ids.split_first().filter(|_| batch.len() < BATCH || !all.are_resolved)
            {
                let frames = stack::frames_of(id);
                match lengths.iter().find_map(|&length| starts.get(frames.get(..length)?)) {
                    Some(start) => _ = all.stacks.insert(id, start.clone()),
                    None => batch.push(id),
                }
                ids = rest;
            }
            let named = Self::resolve(may_allocate, batch);
            for start in
                named.stacks.values().filter(|_| !ids.is_empty()).filter_map(|it| it.start())
            {
                lengths.insert(start.depth());
                starts.entry(start.addresses()).or_insert_with(|| Arc::new(start));
            }
            all.are_resolved &= named.are_resolved;
            all.stacks.extend(named.stacks);
        }
        all
    }

    pub fn get(&self, id: StackId) -> &Arc<Stack> {
        self.stacks.get(&id).unwrap_or(&self.empty)
    }
}

/// Whether the loader's lock can be had just now.
pub fn can_look_up(may_allocate: &MayAllocate) -> bool {
    let result = Oneshot::new();
    let sender = result.clone();
    let look_up = move |_: &MayAllocate| sender.send(sys::module_of(note_fork as fn() as usize));
    !IS_LOCK_LOST.load(Relaxed)
        && !sys::is_sandboxed()
        && thread::spawn_helper(may_allocate, look_up)
        && result.receive(LOCK_TIMEOUT).is_some()
}

fn look_up_in_time(may_allocate: &MayAllocate, stacks: Vec<&'static [usize]>) -> Option<Symbols> {
    if IS_LOCK_LOST.load(Relaxed)
        || sys::is_sandboxed()
        || (config::options().symbolize && !can_allocate(ROOM_FOR_SYMBOLS))
    {
        return None;
    }
    let result = Oneshot::new();
    let sender = result.clone();
    if !thread::spawn_helper(may_allocate, move |_| sender.send(look_up(&stacks))) {
        return None;
    }
    let started = Instant::now();
    let mut last_seen_working = started;
    while last_seen_working.elapsed() < LOCK_TIMEOUT && started.elapsed() < WORK_TIMEOUT {
        if let Some(symbols) = result.receive(Duration::from_millis(100)) {
            return Some(symbols);
        }
        if IS_WORKING.load(Relaxed) {
            last_seen_working = Instant::now();
        }
    }
    None
}

fn look_up(stacks: &[&[usize]]) -> Symbols {
    let mut cache = CACHE.lock();
    let mut symbols = Symbols::default();
    for &address in stacks.iter().copied().flatten() {
        symbols.entry(address).or_insert_with(|| {
            cache.named.get(&address).cloned().unwrap_or_else(|| {
                let module =
                    sys::module_of(address - 1).map(|(path, offset)| (cache.share(path), offset));
                vec![Frame { address: address - 1, module, ..Frame::default() }]
            })
        });
    }
    if !config::options().symbolize {
        return symbols;
    }
    // Below the boundary is the C library, whose debug information can be slow to read, and large.
    let wants_runtime =
        config::options().full_stacks || config::rules().iter().any(|it| it.site().is_none());
    let mut named = HashSet::default();
    let mut name_all = || {
        IS_WORKING.store(true, Relaxed);
        for stack in stacks {
            for &address in *stack {
                let frames = symbols.entry(address).or_default();
                if named.insert(address) && !cache.named.contains_key(&address) {
                    cache.add_names(address, frames);
                }
                let is_last =
                    |it: &Frame| it.is_runtime_boundary() || it.function() == Some("main");
                if !wants_runtime && frames.iter().any(is_last) {
                    break;
                }
            }
        }
        IS_WORKING.store(false, Relaxed);
        false
    };
    // `trace` is called for its lock, which is re-entrant. If a panic in the program's own callback
    // has poisoned it, no one else can get in, and it counts as held by this thread from now on.
    let mut has_run = false;
    let locked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        backtrace::trace(|_| {
            has_run = true;
            name_all()
        });
    }));
    if locked.is_err() || !has_run {
        name_all();
    }
    symbols
}

impl Cache {
    fn share(&mut self, text: String) -> Arc<str> {
        let shared = self.texts.get(text.as_str()).cloned().unwrap_or_else(|| text.into());
        self.texts.insert(shared.clone());
        shared
    }

    /// Replaces the one bare frame with a named one for each call that was inlined at `address`.
    fn add_names(&mut self, address: usize, frames: &mut Vec<Frame>) {
        let Some(bare) = frames.pop() else { return };
        backtrace::resolve(std::ptr::without_provenance_mut(address), |symbol| {
            let function = symbol.name().map(|name| format!("{name:#}"));
            let function =
                function.map(|name| self.share(sys::malloc::demangle(&name).unwrap_or(name)));
            let frame = Frame {
                canonical: function.as_ref().map(|name| self.share(canonical(name))),
                function,
                symbol: symbol.name().map(|name| self.share(name.to_string())),
                file: symbol.filename().map(|path| self.share(path.display().to_string())),
                line: symbol.lineno(),
                column: symbol.colno(),
                ..bare.clone()
            };
            frames.push(Frame { owner: self.owner_of(&frame), ..frame });
        });
        if frames.is_empty() {
            frames.push(bare);
        }
        frames
            .iter_mut()
            .filter(|it| it.file.is_none())
            .for_each(|frame| self.place_doc_test(frame));
        // With only line tables a name is bare, but the symbol table has the outermost one in full.
        let is_bare = |frame: &Frame| {
            frame.is_rust() && frame.canonical.as_ref().is_some_and(|it| !it.contains("::"))
        };
        let count = frames.len();
        for (at, frame) in frames.iter_mut().enumerate().filter(|(_, frame)| is_bare(frame)) {
            let full = (at + 1 == count).then(|| self.symbol_of(frame)).flatten();
            frame.canonical = full.as_ref().map(|name| self.share(canonical(name)));
            frame.function = full.map(|name| self.share(name)).or(frame.function.take());
            frame.owner = self.owner_of(frame);
        }
        if sys::is_permanent_code(address) {
            self.named.insert(address, frames.clone());
        }
    }

    /// rustdoc builds a doc test with no debug information, so its frames get the place of the test itself.
    fn place_doc_test(&mut self, frame: &mut Frame) {
        let function = frame
            .function()
            .filter(|it| it.starts_with("rust_out::") || it.starts_with("doctest_bundle_"));
        let name = config::launch().and_then(|launch| launch.value("test"));
        if let Some((file, line)) =
            function.and_then(|function| doc_test::place(name, function, Path::exists))
        {
            (frame.file, frame.line, frame.owner) =
                (Some(self.share(file)), Some(line), Owner::User);
        }
    }

    fn symbol_of(&mut self, frame: &Frame) -> Option<String> {
        let (path, offset) = frame.module.clone()?;
        let functions = self.functions.entry(path).or_insert_with_key(|path| {
            let Some(image) = sys::Image::open(path) else { return Vec::new() };
            let mut functions = image.functions();
            functions.iter_mut().for_each(|it| it.0 = it.0.wrapping_sub(image.base()));
            functions.sort_unstable();
            functions
        });
        let at = functions.partition_point(|it| it.0 <= offset as u64).checked_sub(1)?;
        Some(format!("{:#}", backtrace::SymbolName::new(functions[at].1.as_bytes())))
    }

    fn owner_of(&mut self, frame: &Frame) -> Owner {
        let by_file = |file: &Arc<str>| {
            owner::by_file(file, &program_name().0.replace('-', "_"), Path::exists)
        };
        owner::by_option(config::options().own_code, frame.file.as_deref(), frame.crate_name())
            .or_else(|| Some(*self.owners.entry(frame.file.clone()?).or_insert_with_key(by_file)))
            .unwrap_or_default()
    }
}
