//! Applies the suppressions to what a scan found.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::time::Duration;

use once_cell::sync::Lazy;
use parking_lot::Mutex;

use super::journal;
use crate::base::{Escaped, HashMap, HashSet};
use crate::config::{self, Options, Pattern};
use crate::graph::Graph;
use crate::scan::{Found, ScanError, Status};
use crate::stack::{self, StackId};
use crate::symbols::{Stacks, is_same_function};
use crate::thread::MayAllocate;

/// A rule, and the leaks whose own stacks it matched.
#[derive(Clone, Debug)]
pub struct UsedRule {
    pub pattern: &'static Pattern,
    pub blocks: usize,
    pub bytes: usize,
    pub stacks: BTreeSet<StackId>,
}

/// For each stack that has been tried, the first rule that matches it. Names are slow to look up.
static DECIDED: Lazy<Mutex<HashMap<StackId, Option<usize>>>> = Lazy::new(Mutex::default);
/// A fork may have left behind the thread that holds the lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

fn decide(
    may_allocate: &MayAllocate,
    ids: BTreeSet<StackId>,
) -> Result<BTreeMap<StackId, Option<usize>>, ScanError> {
    let rules = config::rules();
    let mut decisions = BTreeMap::new();
    if let Some(decided) = DECIDED.try_lock_for(LOCK_TIMEOUT) {
        decisions.extend(ids.iter().filter_map(|id| Some((*id, *decided.get(id)?))));
    }
    let new = Vec::from_iter(ids.into_iter().filter(|id| !decisions.contains_key(id)));
    let stacks = Stacks::resolve(may_allocate, new.iter().copied());
    stacks.are_resolved.then_some(()).ok_or(ScanError::NoSymbols)?;
    let (has_sites, mut rule_of_name) =
        (rules.iter().any(|rule| rule.site().is_some()), BTreeMap::new());
    for id in new {
        let stack = stacks.get(id);
        let by_site = has_sites.then(|| stack.site()).flatten().and_then(|site| {
            rules
                .iter()
                .position(|rule| rule.site().is_some_and(|name| is_same_function(name, site)))
        });
        let by_name = |name| {
            *rule_of_name.entry(name).or_insert_with(|| {
                rules.iter().position(|it| it.site().is_none() && it.matches(name))
            })
        };
        decisions.insert(id, by_site.or_else(|| stack.names_to_match().find_map(by_name)));
    }
    if let Some(mut decided) = DECIDED.try_lock_for(LOCK_TIMEOUT) {
        decided.extend(&decisions);
    }
    Ok(decisions)
}

/// Those of these stacks that some rule matches.
pub fn matched(
    may_allocate: &MayAllocate,
    ids: BTreeSet<StackId>,
) -> Result<BTreeSet<StackId>, ScanError> {
    let decisions =
        if config::rules().is_empty() { BTreeMap::new() } else { decide(may_allocate, ids)? };
    Ok(decisions.into_iter().filter_map(|(id, rule)| rule.map(|_| id)).collect())
}

/// The rules that no report of this process has used.
pub fn unused_rules() -> Vec<String> {
    let Some(decided) = DECIDED.try_lock_for(LOCK_TIMEOUT) else { return Vec::new() };
    let used = HashSet::from_iter(decided.values().flatten());
    let unused = config::rules().iter().enumerate().filter(|(at, _)| !used.contains(at));
    unused.map(|(_, rule)| format!("leak:{}", rule.text())).collect()
}

/// Returns which blocks are hidden: those that a rule matches, and all that they reach.
pub fn apply(
    may_allocate: &MayAllocate,
    blocks: &[Found],
    graph: &Graph<'_>,
) -> Result<(Vec<bool>, Vec<UsedRule>), ScanError> {
    let mut used = Vec::from_iter(config::rules().iter().map(|pattern| UsedRule {
        pattern,
        blocks: 0,
        bytes: 0,
        stacks: BTreeSet::new(),
    }));
    let candidates =
        || blocks.iter().enumerate().filter(|(_, found)| found.status != Status::Reachable);
    let mut ids = BTreeSet::new();
    ids.extend(candidates().map(|(_, found)| found.record.stack()));
    let decisions = decide(may_allocate, ids)?;
    let (mut is_hidden, mut matched) = (vec![false; blocks.len()], Vec::new());
    for (at, found) in candidates() {
        let Some(rule) = decisions[&found.record.stack()] else { continue };
        is_hidden[at] = true;
        matched.push(at);
        if found.status != Status::OthersLeak {
            used[rule].stacks.insert(found.record.stack());
            used[rule].blocks += 1;
            used[rule].bytes += found.record.size();
        }
    }
    graph.flood(matched, |_, to| !std::mem::replace(&mut is_hidden[to], true));
    used.retain(|rule| rule.blocks != 0);
    Ok((is_hidden, used))
}

/// Tells the command which leaks the rules have covered.
pub fn add_to_journal(used: &[UsedRule]) {
    // These bits of an address are the same in each run of a program.
    let name = |&id: &StackId| {
        format!("{:x?}", Vec::from_iter(stack::frames_of(id).iter().map(|it| it % 4096)))
    };
    if !used.is_empty() {
        journal::add("known", &Vec::from_iter(used.iter().flat_map(|rule| &rule.stacks).map(name)));
    }
}

pub fn write_table(used: &[UsedRule], options: &Options, out: &mut dyn Write) -> io::Result<()> {
    if used.is_empty() || !options.print_suppressions {
        return Ok(());
    }
    let rule = "-".repeat(53);
    writeln!(out, "{rule}\nSuppressions used:\n  count      bytes template")?;
    for UsedRule { pattern, blocks, bytes, .. } in used {
        writeln!(out, "{blocks:7} {bytes:10} {}", Escaped(pattern.text()))?;
    }
    writeln!(out, "{rule}\n")
}
