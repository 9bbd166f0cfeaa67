//! A live report as text.

use std::io::{self, Write};

use super::census::Resource;
use super::live::{Level, Levels, SHOWN, limit};
use super::retainer::{Trend, state_of};
use super::{Report, Retainer, TaskGroup, path};
use crate::base::{Change, Count, Size};
use crate::config::Options;

/// A holder that has this many times less than the first is not worth its lines.
pub const NEGLIGIBLE: usize = 200;

pub fn write_heading(report: &Report, number: u64, out: &mut dyn Write) -> io::Result<()> {
    let has_others = report
        .levels
        .iter()
        .any(|it| !it.sites.is_empty() || !it.resources.is_empty() || it.only_resident_rises());
    let what = match has_others || !report.retainers().is_empty() {
        _ if number == 1 => "what is live",
        true => "what has grown",
        false => "nothing has grown",
    };
    writeln!(out, "leakhound: live report {number}: {what}")
}

pub fn write_levels(levels: &Levels, out: &mut dyn Write) -> io::Result<()> {
    let size = |level: Level| {
        level.course.map_or_else(
            || Size(level.now).to_string(),
            |it| format!("{} ({})", Size(level.now), Change(it.since_first)),
        )
    };
    let resident = levels.resident.map(|it| format!(", resident {}", size(it)));
    writeln!(out, "heap {}{}", size(levels.heap), resident.unwrap_or_default())?;
    if levels.only_resident_rises() {
        writeln!(
            out,
            "Only resident memory rises, and not the live heap: look for mappings, C's heap, or fragmentation."
        )?;
    }
    for (resource, what, Level { now, course }) in &levels.resources {
        let (name, course) = (resource.name(), course.unwrap_or_default());
        let amounts = match resource {
            Resource::Mappings => {
                format!("{} since the first report, {} now", Change(course.since_first), Size(*now))
            }
            _ => format!("{:+} since the first report, {now} of this kind now", course.since_first),
        };
        writeln!(out, "{name}: {amounts}, {}: {what}", state_of(course))?;
    }
    for (place, (course, site)) in (1..).zip(&levels.sites) {
        write!(out, "{place}. ")?;
        course.iter().try_for_each(|&course| write!(out, "{}\n     ", Trend(course)))?;
        writeln!(out, "{site}")?;
        let first = site.stack.first_outside_std().filter(|_| !site.stack.is_stripped());
        let caller = site.users_caller().or_else(|| site.stack.caller_of(first?));
        caller
            .iter()
            .try_for_each(|it| writeln!(out, "     called from {}", path::describe(it)))?;
    }
    Ok(())
}

pub fn write_retainers(all: &[Retainer], options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let amount = |it: &Retainer| it.course.map_or(it.bytes, |course| course.since_first as usize);
    let matters =
        |it: &&Retainer| options.max_leaks.is_some() || amount(it) >= amount(&all[0]) / NEGLIGIBLE;
    let (shown, rest) =
        all.split_at(all.iter().take(limit(options, SHOWN)).take_while(matters).count());
    if !shown.is_empty() {
        writeln!(out, "leakhound: the top {}", Count(shown.len(), "holder"))?;
    }
    (1..).zip(shown).try_for_each(|(place, retainer)| writeln!(out, "{place}. {retainer}"))?;
    let Some(first) = rest.first() else { return Ok(()) };
    let (count, bytes) = (Count(rest.len(), "more holder"), rest.iter().map(amount).sum());
    writeln!(
        out,
        "and {count}, with {}{} in all",
        if first.course.is_some() { "+" } else { "" },
        Size(bytes)
    )
}

/// Those that are stuck or pile up. With nothing to compare with, it shows the most numerous.
pub fn write_tasks(report: &Report, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let matters = |it: &&TaskGroup| {
        it.is_stuck() || it.course.map_or(it.count() as i64, |it| it.since_first) > 1
    };
    let groups = Vec::from_iter(report.tasks.groups.iter().filter(matters));
    let (shown, rest) = groups.split_at(groups.len().min(limit(options, SHOWN)));
    if !shown.is_empty() {
        writeln!(
            out,
            "leakhound: {}",
            Count(report.tasks.groups.iter().map(TaskGroup::count).sum(), "async task")
        )?;
    }
    (1..).zip(shown).try_for_each(|(place, group)| writeln!(out, "{place}. {group}"))?;
    if !rest.is_empty() {
        writeln!(out, "and {}", Count(rest.len(), "more kind"))?;
    }
    report.tasks.notable_gap().iter().try_for_each(|gap| writeln!(out, "leakhound: {gap}"))
}
