//! Applies the suppressions to what a scan found.

use std::collections::BTreeMap;
use std::io::{self, Write};

use crate::base::Escaped;
use crate::config::{self, Options, Pattern};
use crate::graph::Graph;
use crate::scan::{Found, Status};
use crate::symbols::Stacks;

/// A rule, and the leaks whose own stacks it matched.
#[derive(Clone, Debug)]
pub struct UsedRule {
    pub pattern: &'static Pattern,
    pub blocks: usize,
    pub bytes: usize,
}

/// Returns which blocks are hidden: those that a rule matches, and all that they reach.
pub fn apply(blocks: &[Found], graph: &Graph<'_>, stacks: &Stacks) -> (Vec<bool>, Vec<UsedRule>) {
    let rules = config::rules();
    let mut used =
        Vec::from_iter(rules.iter().map(|pattern| UsedRule { pattern, blocks: 0, bytes: 0 }));
    let mut is_hidden = vec![false; blocks.len()];
    let (mut rule_of_stack, mut rule_of_name) = (BTreeMap::new(), BTreeMap::new());
    let mut matched = Vec::new();
    for (at, found) in
        blocks.iter().enumerate().filter(|(_, found)| found.status != Status::Reachable)
    {
        let id = found.record.stack();
        let rule = *rule_of_stack.entry(id).or_insert_with(|| {
            let mut names = stacks.get(id).names_to_match();
            names.find_map(|name| {
                *rule_of_name
                    .entry(name)
                    .or_insert_with(|| rules.iter().position(|rule| rule.matches(name)))
            })
        });
        let Some(rule) = rule else { continue };
        is_hidden[at] = true;
        matched.push(at);
        if found.status != Status::OthersLeak {
            used[rule].blocks += 1;
            used[rule].bytes += found.record.size();
        }
    }
    graph.flood(matched, |_, to| !std::mem::replace(&mut is_hidden[to], true));
    used.retain(|rule| rule.blocks != 0);
    (is_hidden, used)
}

pub fn write_table(used: &[UsedRule], options: &Options, out: &mut dyn Write) -> io::Result<()> {
    if used.is_empty() || !options.print_suppressions {
        return Ok(());
    }
    let rule = "-".repeat(53);
    writeln!(out, "{rule}\nSuppressions used:\n  count      bytes template")?;
    for UsedRule { pattern, blocks, bytes } in used {
        writeln!(out, "{blocks:7} {bytes:10} {}", Escaped(pattern.text()))?;
    }
    writeln!(out, "{rule}\n")
}
