//! Names for threads that stay the same from run to run.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use hashbrown::HashTable;

use crate::base::{List, Mutex, Private, Rank, mutex};
use crate::sys;

/// Names are kept for ever, so a program that invents them without end must not fill memory.
const MAX_NAME_BYTES: usize = 8 << 20;

const NOBODY: u32 = u32::MAX;

pub struct Names {
    interned: HashTable<&'static str, Private>,
    bytes: usize,
}

pub static NAMES: Mutex<Names> =
    mutex(Rank::ThreadNames, Names { interned: HashTable::new_in(Private), bytes: 0 });

fn hash(name: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish()
}

/// Whether `character` can be shown in a terminal, and pasted into a quoted option in a shell.
fn is_safe(character: char) -> bool {
    character.is_alphanumeric() || " :_-./+=@()[]<>{}#".contains(character)
}

/// Stores `raw` once, with `_` in place of each unsafe character.
fn intern(raw: &[u8]) -> Option<&'static str> {
    let mut bytes = List::with_capacity(raw.len()).ok()?;
    for character in raw.utf8_chunks().flat_map(|chunk| chunk.valid().chars()) {
        let character = if is_safe(character) { character } else { '_' };
        character.encode_utf8(&mut [0; 4]).bytes().try_for_each(|byte| bytes.push(byte)).ok()?;
    }
    let name = std::str::from_utf8(&bytes).ok().filter(|name| !name.is_empty())?;
    let mut names = NAMES.lock();
    if let Some(known) = names.interned.find(hash(name), |known| *known == name) {
        return Some(known);
    }
    if names.bytes > MAX_NAME_BYTES {
        return None;
    }
    names.interned.try_reserve(1, |name| hash(name)).ok()?;
    // The pool's smallest block holds 128 bytes.
    names.bytes += name.len().max(128);
    let name = std::str::from_utf8(bytes.leak()).ok()?;
    names.interned.insert_unique(hash(name), name, |name| hash(name));
    Some(name)
}

/// Whether some thread of this process has had this name. The mode is `Busy`.
pub fn is_known_name(name: &str) -> bool {
    NAMES.lock().interned.find(hash(name), |known| *known == name).is_some()
}

/// Displays as the `NAME` of `NAME#K`. That is the name of the main thread or of a thread that it
/// spawned, such as a test's. Any other thread is `NAME/S`: the one that was spawned under `NAME`
/// at its spawner's allocation `S`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ThreadLabel {
    /// 0 for the main thread; others count from 1 as they first use the allocator.
    pub serial: u32,
    pub name: Option<&'static str>,
    /// The nearest thread with a name of its own in `NAME#K`: this one, or one above it.
    pub root: Option<&'static str>,
    spawned_at: u64,
    /// The serials of the threads above it, outermost first. Of a long line, the middle is missing.
    ancestors: [u32; 8],
    /// A new thread starts with its spawner's short name, which is then no name at all.
    short_name: sys::ShortName,
}

impl ThreadLabel {
    pub const UNKNOWN: Self = Self {
        serial: NOBODY,
        name: None,
        root: None,
        spawned_at: 0,
        ancestors: [NOBODY; 8],
        short_name: [0; 16],
    };

    pub fn main() -> Self {
        let name = Some("main");
        Self { serial: 0, name, root: name, short_name: sys::short_thread_name(), ..Self::UNKNOWN }
    }

    pub fn without_root(&self) -> Self {
        Self { root: None, ..*self }
    }

    /// The label of a thread that `self` spawned at its allocation `ordinal`, until it is named.
    pub fn child(&self, serial: u32, ordinal: u64) -> Self {
        let mut ancestors = self.ancestors;
        let last = ancestors.len() - 1;
        ancestors[ancestors.iter().position(|&it| it == NOBODY).unwrap_or(last)] = self.serial;
        Self { serial, name: None, spawned_at: ordinal, ancestors, ..*self }
    }

    /// Whether it is the thread `head`, or descends from that.
    pub fn is_in_family_of(&self, head: u32) -> bool {
        head != NOBODY && (self.serial == head || self.ancestors.contains(&head))
    }

    /// Reads the current thread's name. `std::thread::current` cannot be asked: inside an
    /// allocator it aborts the process if the thread is just starting or ending.
    ///
    /// # Safety
    /// The thread has only just started. Its thread-locals at the `skipped` addresses may point anywhere.
    pub unsafe fn take_current_name(
        &mut self,
        spawned_by_main: bool,
        hold_block: sys::HoldBlock,
        skipped: std::ops::Range<usize>,
    ) {
        let short_name = sys::short_thread_name();
        let inherited = std::mem::replace(&mut self.short_name, short_name);
        // SAFETY: the caller's promise is passed on.
        self.name = match unsafe { sys::full_thread_name(&short_name, hold_block, skipped) } {
            Some(name) => intern(&name),
            None if short_name == inherited => None,
            None => short_name.split(|&byte| byte == 0).next().and_then(intern),
        };
        if self.name.is_some() && (spawned_by_main || self.root.is_none()) {
            (self.root, self.spawned_at) = (self.name, 0);
        }
    }

    /// Whether a user may mean this thread by `name`: its label, or its own name.
    pub fn answers_to(&self, name: &str) -> bool {
        let as_child = |(root, at): (&str, &str)| {
            self.root == Some(root) && self.spawned_at != 0 && at.parse() == Ok(self.spawned_at)
        };
        self.name == Some(name) || name.rsplit_once('/').is_some_and(as_child)
    }
}

impl fmt::Display for ThreadLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.root, self.spawned_at) {
            (None, _) => write!(f, "T{}", self.serial),
            (Some(root), 0) => f.write_str(root),
            (Some(root), at) => write!(f, "{root}/{at}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_knows_its_outermost_ancestors_and_its_spawner() {
        let deep = (1..=20).fold(ThreadLabel::main(), |above, serial| above.child(serial, 1));
        let heads = Vec::from_iter((0..30).filter(|&head| deep.is_in_family_of(head)));
        assert_eq!(heads, [0, 1, 2, 3, 4, 5, 6, 19, 20]);
    }

    #[test]
    fn names_lose_what_a_terminal_or_a_shell_would_act_on() {
        assert_eq!(intern("a\x1b[2J\n'b',\"$(é)`".as_bytes()), Some("a_[2J__b____(é)_"));
        assert_eq!(intern(b"tests::parse"), Some("tests::parse"));
        assert_eq!(intern(b""), None);
    }
}
