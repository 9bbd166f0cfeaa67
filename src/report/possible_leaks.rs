//! Finds the blocks that a running function may have lost.
//!
//! A frame keeps a copy of every pointer that its function has handled, so until the function returns, what
//! it has lost is no leak to a scan. An interrupted program's `main` never returns. Such a copy lies in no
//! variable, but so does a temporary that is still in use. So these blocks are named, and are no verdict.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::{ByStack, excused_stacks, path};
use crate::base::{Count, HashMap, Size, can_allocate, notice, sort_by_key};
use crate::config;
use crate::graph::Graph;
use crate::scan::{Root, Snapshot};
use crate::stack::{self, StackId};
use crate::symbols::{self, Frame, Stacks, Types};
use crate::thread::{self, AllocId, MayAllocate};

const MAX_SHOWN: usize = 5;
/// A generous guess at the memory that the search takes for each block.
const PER_BLOCK: usize = 32;

/// A block that the user's code has allocated, and that only unnamed words of the user's frames point at.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PossibleLeak {
    id: AllocId,
    size: usize,
    stack: StackId,
}

pub fn find_possible_leaks(
    may_allocate: &MayAllocate,
    snapshot: &Snapshot,
) -> Option<Vec<PossibleLeak>> {
    let records = &snapshot.records;
    can_allocate(records.len() * PER_BLOCK).then_some(())?;
    let (graph, mut is_held) =
        (Graph::new(records.len(), &snapshot.pointers.edges), vec![false; records.len()]);
    let hold = |is_held: &mut [bool], node: u32| {
        is_held[node as usize] = true;
        graph.flood([node as usize], |_, to| !std::mem::replace(&mut is_held[to], true));
    };
    let mut in_frames = Vec::new();
    for &(root, address, target) in snapshot.roots.iter() {
        match root {
            Root::Stack { frame: Some(frame), .. } => {
                in_frames.push((root, address, frame, target))
            }
            _ => hold(&mut is_held, target),
        }
    }
    in_frames.retain(|&(.., target)| !is_held[target as usize]);
    let may_look_up = config::options().reads_types() && symbols::can_look_up(may_allocate);
    (may_look_up && !in_frames.is_empty()).then_some(())?;

    let stack_of = |address| thread::local().busy(|busy| stack::intern(busy, &[address]));
    let wanted = in_frames.iter().flat_map(|&(.., (address, _), target)| {
        [stack_of(address), records[target as usize].stack()]
    });
    let stacks = Stacks::resolve(may_allocate, wanted);
    let mut types = Types::lock(may_allocate)?;
    types.has_fields().then_some(())?;
    let mut is_described = HashMap::default();
    for &(root, address, (frame, offset), target) in &in_frames {
        let is_unnamed = stacks.get(stack_of(frame)).innermost_function().is_some_and(Frame::is_users)
            && *is_described.entry(frame).or_insert_with(|| types.knows_every_local(frame))
            && types.local_at(frame, offset).is_none()
            // An inner frame may have borrowed the temporary, or have been given it.
            && snapshot.pointers_before(root, address).iter().all(|it| {
                types.local_at(it.source.0, it.source.1).is_none()
                    && types.local_behind(it.source, address - it.target).is_none()
            });
        if !is_unnamed {
            hold(&mut is_held, target);
        }
    }
    let nodes = BTreeSet::from_iter(in_frames.iter().map(|&(.., target)| target as usize));
    let unheld = nodes.into_iter().filter(|&node| !is_held[node]).map(|node| records[node]);
    let users = unheld.filter(|it| stacks.get(it.stack()).is_called_by_user());
    Some(users.map(|it| PossibleLeak { id: it.id, size: it.size(), stack: it.stack() }).collect())
}

/// Names the largest, less those that a rule matches.
pub fn print_possible_leaks(may_allocate: &MayAllocate, leaks: &[PossibleLeak]) {
    let mut amounts = ByStack::new();
    leaks.iter().for_each(|it| amounts.entry(it.stack).or_default().add(it.size));
    let Ok(excused) = excused_stacks(may_allocate, amounts.keys().copied().collect()) else {
        return;
    };
    let mut amounts = Vec::from_iter(amounts.into_iter().filter(|it| !excused.contains(&it.0)));
    sort_by_key(&mut amounts, |it| Reverse(it.1.bytes));
    amounts.truncate(MAX_SHOWN);
    let stacks = Stacks::resolve(may_allocate, amounts.iter().map(|it| it.0));
    for (stack, amount) in amounts {
        let Some(site) = stacks.get(stack).users_frame().map(path::describe) else { continue };
        notice(format_args!(
            "{} in {} from {site} may have leaked: a running function points there, but none of its \
             variables does",
            Size(amount.bytes),
            Count(amount.blocks, "block"),
        ));
    }
}
