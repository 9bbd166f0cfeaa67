//! Counts what a process has besides its heap: descriptors, threads and mappings.

use std::collections::BTreeMap;
use std::ops::Range;

use super::path;
use crate::base::{self, Escaped, HashSet, List};
use crate::stack::StackId;
use crate::symbols::Stacks;
use crate::sys::{self, Descriptor, ThreadId, resources};
use crate::table::GRANULE;
use crate::thread::{self, MayAllocate};
use crate::{heap, inspect};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    Descriptors,
    Threads,
    /// These are counted in bytes, since the kernel joins neighbours.
    Mappings,
}

impl Resource {
    pub const ALL: [Self; 3] = [Self::Descriptors, Self::Threads, Self::Mappings];

    pub fn name(self) -> &'static str {
        ["descriptors", "threads", "mappings"][self as usize]
    }
}

/// What is counted together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Item {
    /// Of one kind.
    Descriptors(String),
    /// From one stack.
    Threads(StackId),
    /// Of one file, or of none.
    Mappings(String),
}

impl Item {
    pub fn resource(&self) -> Resource {
        match self {
            Self::Descriptors(_) => Resource::Descriptors,
            Self::Threads(_) => Resource::Threads,
            Self::Mappings(_) => Resource::Mappings,
        }
    }
}

#[derive(Default)]
pub struct Census {
    pub levels: BTreeMap<Item, i64>,
    /// The threads outside the family.
    pub outsiders: Vec<ThreadId>,
    /// False if the platform has descriptors and mappings to count, but they could not be read.
    pub is_whole: bool,
    descriptors: Vec<Descriptor>,
}

impl Census {
    /// With a `head`, only the threads of its family count. The rest cannot be told apart by owner.
    pub fn take(_: &MayAllocate, head: Option<u32>) -> Self {
        let (mut this, local) = (Self::default(), thread::local());
        for entry in local.busy(|_| thread::running_threads()).iter().flat_map(|all| all.iter()) {
            match head.is_none_or(|head| entry.label.is_in_family_of(head)) {
                true => {
                    this.add(Item::Threads(StackId::from_low_bits(entry.spawn_stack.into())), 1)
                }
                false => this.outsiders.push(entry.id),
            }
        }
        this.is_whole =
            !resources::ARE_COUNTED || (!sys::is_sandboxed() && this.add_the_kernels().is_some());
        this
    }

    fn add(&mut self, item: Item, amount: usize) {
        *self.levels.entry(item).or_default() += amount as i64;
    }

    fn add_the_kernels(&mut self) -> Option<()> {
        let descriptors = resources::descriptors()?;
        descriptors.iter().for_each(|it| self.add(Item::Descriptors(it.kind.clone()), 1));
        self.descriptors = descriptors;
        let mappings = resources::mappings()?;
        let known = thread::local().busy(|_| known_mappings())?;
        for (range, name) in mappings {
            let mut bytes = 0;
            inspect::visit_gaps(range, &known, |gap| bytes += bytes_outside_the_heap(gap));
            self.add(Item::Mappings(name), bytes);
        }
        Some(())
    }

    /// Takes so many bytes off the anonymous mappings. Returns their size before that.
    pub fn leave_out_anonymous(&mut self, bytes: i64) -> i64 {
        let level = self.levels.get_mut(&Item::Mappings(String::new()));
        level.map_or(0, |level| std::mem::replace(level, *level - bytes))
    }

    pub fn total(&self, resource: Resource) -> i64 {
        self.levels.iter().filter(|it| it.0.resource() == resource).map(|it| it.1).sum()
    }

    /// What an item is, in words. Of descriptors, it describes those that were not there at `first`.
    pub fn describe(&self, may_allocate: &MayAllocate, item: &Item, first: &Self) -> String {
        match item {
            Item::Descriptors(kind) => {
                let old =
                    HashSet::from_iter(first.descriptors.iter().map(|it| (it.number, &it.target)));
                let new = self
                    .descriptors
                    .iter()
                    .filter(|it| it.kind == *kind && !old.contains(&(it.number, &it.target)));
                let name = commonest(&Vec::from_iter(new.map(resources::names_of)));
                Escaped(&name.unwrap_or_else(|| format!("of the kind {kind}"))).to_string()
            }
            Item::Threads(StackId::NONE) => {
                "spawned by C, or at a line that is not known".to_owned()
            }
            &Item::Threads(id) => {
                let stacks = Stacks::resolve(may_allocate, [id]);
                let users = stacks.get(id).users_frame();
                format!(
                    "spawned by {}",
                    users.map_or_else(|| path::site_of(stacks.get(id)), path::describe)
                )
            }
            Item::Mappings(name) if name.is_empty() => "anonymous".to_owned(),
            Item::Mappings(name) => Escaped(name).to_string(),
        }
    }
}

/// The most exact name that half of the lists have. Each list has its most exact name first.
fn commonest(lists: &[Vec<String>]) -> Option<String> {
    let mut counts = BTreeMap::<&str, usize>::new();
    lists.iter().flatten().for_each(|name| *counts.entry(name).or_default() += 1);
    let common = |names: &'_ Vec<String>| {
        names
            .iter()
            .enumerate()
            .find(|it| 2 * counts[it.1.as_str()] >= lists.len())
            .map(|it| (it.0, it.1.clone()))
    };
    lists.iter().filter_map(common).min().map(|it| it.1)
}

/// Our own mappings and the threads' stacks, in order. The mode is `Busy`.
fn known_mappings() -> Option<List<Range<usize>>> {
    let threads = thread::known_threads().ok()?;
    let mut known = List::with_capacity(base::mapping_count() + threads.len() + 64).ok()?;
    base::visit_mappings(|range, _| _ = known.push_reserved(range));
    threads.iter().for_each(|it| _ = known.push_reserved(it.stack.clone()));
    known.sort_unstable_by_key(|range| range.start);
    (1..known.len()).for_each(|at| known[at].end = known[at].end.max(known[at - 1].end));
    Some(known)
}

fn bytes_outside_the_heap(range: Range<usize>) -> usize {
    // The heap's areas are far larger than any mapping that could span one of them.
    if [range.start, range.end.saturating_sub(1)].map(heap::may_be_ours) == [false; 2] {
        return range.len();
    }
    let granules = (range.start / GRANULE..range.end.div_ceil(GRANULE)).map(|at| at * GRANULE);
    let outside = granules.filter(|&start| !heap::may_be_ours(start));
    outside.map(|start| range.end.min(start + GRANULE) - range.start.max(start)).sum()
}

#[test]
fn descriptors_are_named_by_what_most_have_in_common() {
    let named = |lists: &[&str]| {
        commonest(&Vec::from_iter(
            lists.iter().map(|it| it.split(' ').map(str::to_owned).collect()),
        ))
    };
    assert_eq!(named(&["a/1 a /", "a/2 a /", "a/3 a /", "b/1 b /"]).as_deref(), Some("a"));
    assert_eq!(named(&["a/1 a /", "b/1 b /", "b/1 b /"]).as_deref(), Some("b/1"));
    assert_eq!(named(&["x", "y", "z"]), None);
}
