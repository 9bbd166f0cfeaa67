//! Describes the holders of a live graph: the path to each, and the lines that allocated what it holds.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::live_graph::LiveGraph;
use super::path::{self, Edge, Member, Site};
use super::retainer::Retainer;
use super::typer::Link;
use crate::base::{HashMap, sort_by_key};
use crate::graph::{Holders, Paths};
use crate::stack::StackId;
use crate::symbols::Stacks;

const MAX_SITES: usize = 3;
/// The class of the blocks that have no holder.
pub const LOST: u64 = 0;

/// A place among the holders. With none, it stands for the memory that is lost.
pub type Place = Option<usize>;

/// Blocks with one stack.
#[derive(Clone, Copy, Default)]
struct Part {
    bytes: usize,
    blocks: usize,
    example: usize,
}

#[derive(Default)]
struct Contents {
    bytes: usize,
    blocks: usize,
    spare_bytes: usize,
    parts: BTreeMap<StackId, Part>,
}

pub struct Holdings {
    pub paths: Paths,
    pub holders: Holders,
}

impl Holdings {
    pub fn new(live: &LiveGraph<'_>) -> Self {
        let paths = live.paths();
        Self { holders: live.holders(&paths), paths }
    }

    /// `weight` is given a node, and says how many of its bytes speak for its stack as a holder's site.
    pub fn describe(
        &self,
        live: &mut LiveGraph<'_>,
        chosen: &[Place],
        weight: impl Fn(usize) -> usize,
    ) -> Vec<Retainer> {
        let mut contents =
            HashMap::from_iter(chosen.iter().map(|&place| (place, Contents::default())));
        let mut weights = HashMap::<_, usize>::default();
        for (node, record) in live.snapshot.records.iter().enumerate() {
            let place = self.holders.place_of(node);
            let Some(all) = contents.get_mut(&place) else { continue };
            (all.bytes, all.blocks) = (all.bytes + record.size(), all.blocks + 1);
            all.spare_bytes += live.typer.spare_bytes(node);
            let part = all.parts.entry(record.stack()).or_default();
            *part =
                Part { bytes: part.bytes + record.size(), blocks: part.blocks + 1, example: node };
            *weights.entry((place, record.stack())).or_default() += weight(node);
        }
        let ways = Vec::from_iter(chosen.iter().map(|&place| {
            let mut parts = Vec::from_iter(
                contents[&place].parts.iter().map(|(&id, &part)| (weights[&(place, id)], part)),
            );
            sort_by_key(&mut parts, |&(weight, part)| Reverse((weight, part.bytes)));
            // Several stacks may turn out to be one line.
            parts.truncate(4 * MAX_SITES);
            (place, place.and_then(|at| self.way_to(live, self.holders.all[at].largest)), parts)
        }));
        let nodes = ways.iter().flat_map(|(_, way, parts)| {
            way.iter()
                .flat_map(|way| &way.steps)
                .map(|step| step.1)
                .chain(parts.iter().map(|it| it.1.example))
        });
        let stacks = Stacks::resolve(live.may_allocate, nodes.map(|node| live.stack_id(node)));
        let describe = |(place, way, parts): (Place, Option<Way>, Vec<_>)| {
            let (holder, Contents { bytes, blocks, spare_bytes, .. }) =
                (place.map(|at| &self.holders.all[at]), &contents[&place]);
            let Way { root, steps, omitted } = way.unwrap_or(Way {
                root: "lost: nothing owns it".to_owned(),
                steps: Vec::new(),
                omitted: 0,
            });
            let edge =
                |(link, node)| Edge { link, also: Vec::new(), target: member(live, node, &stacks) };
            Retainer {
                root,
                path: steps.into_iter().map(edge).collect(),
                omitted,
                count: holder.map_or(0, |it| it.count),
                bytes: *bytes,
                blocks: *blocks,
                spare_bytes: *spare_bytes,
                class: holder.map_or(LOST, |it| it.class),
                course: None,
                sites: sites(live, parts, &stacks),
            }
        };
        ways.into_iter().map(describe).collect()
    }

    fn way_to(&self, live: &LiveGraph<'_>, node: usize) -> Option<Way> {
        let (root, mut edges) = self.paths.to(live.graph, node)?;
        let (omitted, root) = (path::keep_ends(&mut edges), &live.roots[root]);
        let rest =
            edges.iter().map(|&edge| (live.typer.link(edge).clone(), live.graph.target(edge)));
        let mut steps = Vec::from_iter([(root.link.clone(), root.target)].into_iter().chain(rest));
        if live.tasks.all.contains_key(&root.target) && steps.len() > 1 {
            steps.remove(0);
            // A large future has a box of its own.
            let is_box = |step: &(Link, usize)| {
                step.0.field.as_deref().is_some_and(|it| variable_in_task(it).is_empty())
            };
            steps.drain(..steps[..steps.len() - 1].iter().take_while(|it| is_box(it)).count());
            steps[0].0.field = steps[0].0.field.as_deref().map(|it| variable_in_task(it).into());
        }
        Some(Way { root: live.root_names[root.name].clone(), steps, omitted })
    }
}

struct Way {
    root: String,
    /// Each pointer, and its target.
    steps: Vec<(Link, usize)>,
    omitted: usize,
}

/// A field's path, from the variable of the innermost async function on.
fn variable_in_task(field: &str) -> &str {
    let rest = field
        .rsplit_once(".await")
        .or_else(|| field.split_once(".Running"))
        .map_or(field, |it| it.1);
    rest.trim_start_matches(".0").trim_start_matches('.')
}

fn member(live: &mut LiveGraph<'_>, node: usize, stacks: &Stacks) -> Member {
    let record = live.snapshot.records[node];
    let number = live.snapshot.ranges.origin(record.id).number;
    let mut member =
        Member::new(&mut live.typer, node, number, record.size(), stacks.get(record.stack()));
    if live.tasks.all.contains_key(&node) {
        member.type_name = Some("The task".into());
    }
    member
}

/// `parts` come with their weights, heaviest first. Those that a person would not tell apart become one.
fn sites(live: &mut LiveGraph<'_>, parts: Vec<(usize, Part)>, stacks: &Stacks) -> Vec<Site> {
    let mut sites = Vec::<(usize, Site)>::new();
    for (weight, Part { bytes, blocks, example }) in parts {
        let Member { type_name, stack, .. } = member(live, example, stacks);
        match sites
            .iter_mut()
            .find(|it| it.1.stack.likeness() == stack.likeness() && it.1.type_name == type_name)
        {
            Some((sum, site)) => {
                (*sum, site.bytes, site.blocks) =
                    (*sum + weight, site.bytes + bytes, site.blocks + blocks)
            }
            None => sites.push((weight, Site { blocks, bytes, type_name, stack })),
        }
    }
    sort_by_key(&mut sites, |it| Reverse(it.0));
    let least = sites.first().map_or(0, |it| it.0 / 50);
    sites
        .into_iter()
        .enumerate()
        .take_while(|(at, it)| *at == 0 || (*at < MAX_SITES && it.0 > least))
        .map(|it| it.1.1)
        .collect()
}

#[test]
fn a_path_in_a_task_starts_at_its_variable() {
    let fields = [
        ".core.stage.stage.0.Running.0.server.db",
        ".core.stage.stage.Running.await.self.map",
        ".core.stage.stage.Running.0",
        ".core.scheduler",
    ];
    assert_eq!(fields.map(variable_in_task), ["server.db", "self.map", "", "core.scheduler"]);
}
