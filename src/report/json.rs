//! The JSON format, which `docs/formats.md` describes. Within a version, fields are only added.
//!
//! It is not written with `serde_json`. That crate lets integers be compared with its `Value`, so
//! merely linking it breaks type inference in users' tests, as in `assert_eq!(list, [])`.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use json_writer::{JSONArrayWriter, JSONObjectWriter};

use super::live::{Level, Levels};
use super::path::Site;
use super::{Cause, Edge, Group, Kind, Member, NotExamined, Report, Retainer, Subject, TaskGroup};
use crate::base::sort_by_key;
use crate::config::{self, Options};
use crate::symbols::{Frame, Hold, Stack};

const VERSION: u32 = 1;
/// Only so many causes come with their lines of source.
pub const MAX_EXCERPTS: usize = 200;

pub fn write(report: &Report, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let subject = match report.subject {
        Subject::Leaks => "leaks",
        Subject::Unfreed | Subject::Live | Subject::Held => "live",
        Subject::Since => "since_checkpoint",
        Subject::Growth { .. } => "growth",
    };
    let mut groups = Vec::from_iter(&report.groups);
    sort_by_key(&mut groups, |group| Reverse(group.growth.unwrap_or(group.bytes())));

    let mut text = String::new();
    let mut object = JSONObjectWriter::new(&mut text);
    object.value("version", VERSION);
    object.value("subject", subject);
    object.value("pid", crate::sys::process_id());
    object.value("program", std::env::current_exe().ok().as_deref().and_then(Path::to_str));
    object.value("heap_errors", super::heap_error::PRINTED.load(Relaxed));
    object.value("complete", report.is_complete());
    object.value("incomplete_reason", report.incomplete_reason());
    object.value("sampled", options.samples());
    object.value("estimated", !options.record_all);
    object.value("max_leaks", options.max_leaks.map(|most| most as u64));
    write_size(&mut object, report.bytes(), report.blocks());
    write_list(object.array("groups"), groups, |object, group| write_group(object, group, options));
    write_list(object.array("causes"), report.causes.iter().enumerate(), |object, (at, cause)| {
        write_cause(object, cause, at < MAX_EXCERPTS && config::command_makes_page());
    });
    write_list(object.array("suppressions"), &report.used_rules, |object, rule| {
        object.value("pattern", rule.pattern.text());
        write_size(object, rule.bytes, rule.blocks);
    });
    write_list(object.array("retainers"), report.retainers(), write_retainer);
    write_list(object.array("tasks"), report.tasks(), write_tasks);
    object.value("tasks_not_examined", report.tasks.gap.map(NotExamined::reason));
    report.levels.iter().for_each(|levels| write_levels(&mut object.object("levels"), levels));
    for (name, at) in [("unused_rules", 0), ("unused_entries", 1)] {
        object.value(name, report.unused.as_ref().map(|unused| &unused[at]));
    }
    object.end();
    writeln!(out, "{text}")
}

pub fn write_list<T>(
    mut list: JSONArrayWriter<'_>,
    items: impl IntoIterator<Item = T>,
    write_item: impl Fn(&mut JSONObjectWriter<'_>, T),
) {
    items.into_iter().for_each(|item| write_item(&mut list.object(), item));
}

pub fn write_size(object: &mut JSONObjectWriter<'_>, bytes: usize, blocks: usize) {
    object.value("bytes", bytes as u64);
    object.value("blocks", blocks as u64);
}

fn write_group(object: &mut JSONObjectWriter<'_>, group: &Group, options: &Options) {
    let kind = match group.kind {
        Kind::Direct => "direct",
        Kind::Indirect => "indirect",
        Kind::Reachable => "reachable",
        Kind::Live => "live",
    };
    object.value("kind", kind);
    write_size(object, group.bytes(), group.blocks());
    object.value("growth_bytes", group.growth.map(|bytes| bytes as u64));
    object.value("estimated_bytes", group.estimate(options).map(|(bytes, _)| bytes));
    object.value("estimated_blocks", group.estimate(options).map(|(_, blocks)| blocks));
    write_list(object.array("frames"), group.stack.shown(), write_frame);
}

pub fn write_cause(object: &mut JSONObjectWriter<'_>, cause: &Cause, is_for_page: bool) {
    object.value("kind", if cause.is_cycle() { "cycle" } else { "direct" });
    object.value("count", cause.count() as u64);
    write_size(object, cause.bytes(), cause.blocks());
    object.value("thread", cause.thread());
    object.value("break_alloc", &cause.break_alloc());
    object.value("suppression", cause.suppression().as_deref());
    object.value("description", &cause.to_string());
    object.value("lacks_debug_information", cause.lacks_debug_information());
    write_list(object.array("frames"), cause.stack.shown(), write_frame);
    write_list(object.array("members"), &cause.members, write_member);
    write_list(object.array("edges"), &cause.edges, write_edge);
    write_list(object.array("keeps_alive"), &cause.owned, write_site);
    let site = site_of(&cause.stack).filter(|_| is_for_page && !crate::sys::is_sandboxed());
    if let Some((frame, (first_line, lines))) = site.and_then(|it| Some((it, it.excerpt()?))) {
        let mut source = object.object("source");
        source.value("file", frame.short_file());
        source.value("line", frame.line());
        source.value("first_line", first_line as u64);
        source.value("lines", &lines);
    }
}

pub fn write_retainer(object: &mut JSONObjectWriter<'_>, retainer: &Retainer) {
    object.value("count", retainer.count as u64);
    write_size(object, retainer.bytes, retainer.blocks);
    object.value("growth_bytes", retainer.course.map(|it| it.since_last));
    object.value("growth_bytes_since_first", retainer.course.map(|it| it.since_first));
    object.value("is_rising", retainer.course.map(|it| it.is_rising()));
    object.value("spare_bytes", retainer.spare_bytes as u64);
    object.value("label", &retainer.label());
    object.value("root", &retainer.root);
    write_list(object.array("path"), &retainer.path, write_edge);
    retainer
        .sites
        .iter()
        .take(1)
        .for_each(|site| write_site(&mut object.object("above_all"), site));
    write_list(object.array("sites"), &retainer.sites, write_site);
    object.value("description", &retainer.to_string());
}

fn write_tasks(object: &mut JSONObjectWriter<'_>, group: &TaskGroup) {
    object.value("count", group.count() as u64);
    object.value("bytes", group.bytes() as u64);
    object.value("is_stuck", group.is_stuck());
    object.value("growth_since_first", group.course.map(|it| it.since_first));
    group
        .spawned_at()
        .iter()
        .for_each(|frame| write_frame(&mut object.object("spawned_at"), frame));
    write_list(object.array("awaits"), group.awaits(), write_frame);
    object.value("waits_on", group.waits_on());
    object.value("description", &group.to_string());
}

fn write_levels(object: &mut JSONObjectWriter<'_>, levels: &Levels) {
    let write_level = |object: &mut JSONObjectWriter<'_>, level: &Level| {
        object.value("now", level.now as u64);
        object.value("growth_since_first", level.course.map(|it| it.since_first));
        object.value("is_rising", level.course.map(|it| it.is_rising()));
    };
    object.value("seconds", levels.seconds);
    write_level(&mut object.object("heap"), &levels.heap);
    levels.resident.iter().for_each(|level| write_level(&mut object.object("resident"), level));
    write_list(object.array("resources"), &levels.resources, |object, (resource, what, level)| {
        object.value("kind", resource.name());
        object.value("what", what);
        write_level(object, level);
    });
}

fn write_member(object: &mut JSONObjectWriter<'_>, member: &Member) {
    object.value("number", member.number);
    object.value("bytes", member.bytes as u64);
    write_origin(object, member.type_name(), &member.stack);
}

fn write_edge(object: &mut JSONObjectWriter<'_>, edge: &Edge) {
    let kind = match edge.link.hold {
        Hold::Strong | Hold::Number => "strong",
        Hold::Weak => "weak",
        Hold::Stale => "stale",
    };
    object.value("kind", kind);
    object.value("field", edge.field());
    write_member(&mut object.object("target"), &edge.target);
}

fn write_site(object: &mut JSONObjectWriter<'_>, site: &Site) {
    write_size(object, site.bytes, site.blocks);
    write_origin(object, site.type_name.as_deref(), &site.stack);
}

fn site_of(stack: &Stack) -> Option<&Frame> {
    stack.users_frame().or_else(|| stack.first_outside_std()).filter(|_| !stack.is_stripped())
}

fn write_origin(object: &mut JSONObjectWriter<'_>, type_name: Option<&str>, stack: &Stack) {
    object.value("type", type_name);
    match site_of(stack) {
        Some(frame) => write_frame(&mut object.object("site"), frame),
        None => object.value("site", json_writer::NULL),
    }
}

fn write_frame(object: &mut JSONObjectWriter<'_>, frame: &Frame) {
    object.value("function", frame.function());
    object.value("file", frame.file());
    object.value("line", frame.line());
    object.value("module", frame.module.as_ref().map(|(path, _)| &**path));
    object.value("offset", frame.module.as_ref().map(|&(_, offset)| offset as u64));
}
