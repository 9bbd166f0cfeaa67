//! V8's format for a heap, which Chrome's DevTools open. It holds no block's address or contents.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};

use json_writer::to_json_string;

use super::live_graph::LiveGraph;
use super::path;
use super::typer::Link;
use crate::base::HashMap;
use crate::graph::Paths;
use crate::symbols::{Hold, Stacks};

const META: &str = concat!(
    r#""node_fields":["type","name","id","self_size","edge_count","trace_node_id","detachedness"],"#,
    r#""node_types":[["hidden","array","string","object","code","closure","regexp","number","#,
    r#""native","synthetic","concatenated string","sliced string","symbol","bigint","object shape"],"#,
    r#""string","number","number","number","number","number"],"#,
    r#""edge_fields":["type","name_or_index","to_node"],"#,
    r#""edge_types":[["context","element","property","internal","hidden","shortcut","weak"],"#,
    r#""string_or_number","node"],"#,
    r#""trace_function_info_fields":["function_id","name","script_name","script_id","line","column"],"#,
    r#""trace_node_fields":["id","function_info_index","count","size","children"],"#,
    r#""sample_fields":["timestamp_us","last_assigned_id"],"#,
    r#""location_fields":["object_index","script_id","line","column"]"#,
);
const NODE_FIELDS: usize = 7;
const OBJECT: u8 = 3;
const SYNTHETIC: u8 = 9;
const PROPERTY: u32 = 2;
const WEAK: u32 = 6;

/// The first node is the top. Then come one for each name of a root, and then the blocks.
#[derive(Default)]
pub struct HeapSnapshot {
    /// A name, an id, a size and a number of edges.
    nodes: Vec<[u32; 4]>,
    /// A place in `links`, and a node.
    edges: Vec<[u32; 2]>,
    /// A kind and a name.
    links: Vec<[u32; 2]>,
    /// Each is JSON already, so that writing does not allocate.
    strings: Vec<String>,
    string_places: HashMap<String, u32>,
}

impl fmt::Debug for HeapSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} nodes", self.nodes.len())
    }
}

impl HeapSnapshot {
    pub fn new(live: &mut LiveGraph<'_>, paths: &Paths) -> Self {
        let (mut this, graph) = (Self::default(), live.graph);
        live.typer.links.iter().for_each(|link| _ = this.link(link));
        let tops = this.tops(live, paths);
        let first_block = tops.len() + 1;
        this.nodes.reserve_exact(first_block + graph.len() + 1);
        let top = [this.string(""), 1, 0, first_block as u32];
        this.nodes.push(top);
        this.edges.extend(
            (1..first_block).chain([first_block + graph.len()]).map(|node| [0, node as u32]),
        );
        for (name, edges) in tops {
            let node = [this.string(name), 2 * this.nodes.len() as u32, 0, edges.len() as u32];
            this.nodes.push(node);
            this.edges.extend(
                edges.into_iter().map(|(link, block)| [link, (first_block + block) as u32]),
            );
        }
        this.edges.reserve_exact(graph.edge_count());

        let untyped = (0..graph.len()).filter(|&node| live.typer.type_id(node).is_none());
        let stacks = Stacks::resolve(live.may_allocate, untyped.map(|node| live.stack_id(node)));
        let mut names = HashMap::default();
        for (node, record) in live.snapshot.records.iter().enumerate() {
            let name =
                *names.entry(live.typer.type_id(node).ok_or(record.stack())).or_insert_with(|| {
                    let stack = stacks.get(record.stack());
                    match path::type_name(&mut live.typer, node, stack) {
                        Some(name) => this.string(&name),
                        None => this.string(&format!("a block from {}", path::site_of(stack))),
                    }
                });
            // A block keeps its id from one snapshot to the next, so that DevTools can compare them.
            // It is odd, as V8 has it for an object of the heap.
            let id = 2 * (live.snapshot.ranges.origin(record.id).number % (1 << 30)) as u32 + 1;
            let size = u32::try_from(record.size()).unwrap_or(u32::MAX);
            this.nodes.push([name, id, size, graph.edges_of(node).len() as u32]);
            let edge = |edge| {
                [live.typer.link_place(edge) as u32, (first_block + graph.target(edge)) as u32]
            };
            this.edges.extend(graph.edges_of(node).map(edge));
        }
        // The parser in VS Code fails if the last node dominates another.
        let end = [this.string("(end)"), 2 * first_block as u32, 0, 0];
        this.nodes.push(end);
        this
    }

    /// For each name of a root, links to blocks. Readers expect strong edges to lead to every node, so
    /// some roots are made up.
    fn tops<'a>(
        &mut self,
        live: &'a LiveGraph<'_>,
        paths: &Paths,
    ) -> BTreeMap<&'a str, Vec<(u32, usize)>> {
        let (graph, mut tops) = (live.graph, BTreeMap::<_, Vec<_>>::new());
        let mut is_listed = vec![false; graph.len()];
        let mut list = |start: usize| {
            let is_new = !std::mem::replace(&mut is_listed[start], true);
            let mut pending = Vec::from_iter(is_new.then_some(start));
            while let Some(from) = pending.pop() {
                let targets = graph
                    .edges_of(from)
                    .filter(|&edge| live.typer.is_strong(edge))
                    .map(|it| graph.target(it));
                pending.extend(targets.filter(|&to| !std::mem::replace(&mut is_listed[to], true)));
            }
            is_new
        };
        for root in paths.roots.iter().map(|&root| &live.roots[root]) {
            list(root.target);
            let link = self.link(&Link { hold: Hold::Strong, ..root.link.clone() });
            tops.entry(&*live.root_names[root.name]).or_default().push((link, root.target));
        }
        let is_leaked =
            Vec::from_iter((0..graph.len()).map(|node| paths.last_step(node).is_none()));
        let is_direct = graph.direct_leaks(&is_leaked);
        for node in (0..graph.len())
            .filter(|&node| is_direct[node])
            .chain(0..graph.len())
            .filter(|&it| list(it))
        {
            tops.entry(if is_leaked[node] { "(leaked)" } else { "(held only weakly)" })
                .or_default()
                .push((0, node));
        }
        tops
    }

    fn string(&mut self, text: &str) -> u32 {
        *self.string_places.entry(text.to_owned()).or_insert_with(|| {
            self.strings.push(to_json_string(text));
            self.strings.len() as u32 - 1
        })
    }

    fn link(&mut self, link: &Link) -> u32 {
        let field =
            link.field.as_deref().map(|it| it.trim_start_matches('.')).filter(|it| !it.is_empty());
        let name = self.string(field.unwrap_or("(pointer)"));
        self.links.push([if link.hold == Hold::Strong { PROPERTY } else { WEAK }, name]);
        self.links.len() as u32 - 1
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let (nodes, edges) = (self.nodes.len(), self.edges.len());
        write!(
            out,
            r#"{{"snapshot":{{"meta":{{{META}}},"node_count":{nodes},"edge_count":{edges},"#
        )?;
        write!(out, "\"trace_function_count\":0}},\n\"nodes\":[")?;
        let comma = |at| if at == 0 { "" } else { "," };
        for (at, [name, id, size, edges]) in self.nodes.iter().enumerate() {
            let kind = if at == 0 { SYNTHETIC } else { OBJECT };
            writeln!(out, "{}{kind},{name},{id},{size},{edges},0,0", comma(at))?;
        }
        write!(out, "],\n\"edges\":[")?;
        for (at, &[link, node]) in self.edges.iter().enumerate() {
            let [kind, name] = self.links[link as usize];
            writeln!(out, "{}{kind},{name},{}", comma(at), node as usize * NODE_FIELDS)?;
        }
        write!(out, "],\n\"trace_function_infos\":[],\n\"trace_tree\":[],\n\"samples\":[],\n")?;
        write!(out, "\"locations\":[],\n\"strings\":[")?;
        for (at, string) in self.strings.iter().enumerate() {
            writeln!(out, "{}{string}", comma(at))?;
        }
        writeln!(out, "]}}")
    }
}
