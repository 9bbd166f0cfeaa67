//! LeakSanitizer's format.

use std::io::{self, Write};

use super::{Group, Kind, Report, Subject, causes, output, suppressed};
use crate::config::Options;

pub const RULE: &str = "=================================================================";

/// How many groups are shown, unless `max_leaks` says.
pub const SHOWN: usize = 50;

const RED: &str = "\x1b[1m\x1b[31m";
const BLUE: &str = "\x1b[1m\x1b[34m";
const PLAIN: &str = "\x1b[1m\x1b[0m";

fn paint(color: bool, with: &'static str) -> (&'static str, &'static str) {
    if color { (with, PLAIN) } else { ("", "") }
}

pub fn write(
    report: &Report,
    options: &Options,
    color: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (leaks, others) =
        report.groups.split_at(report.groups.partition_point(|group| group.kind.is_leak()));
    if !leaks.is_empty() {
        let (on, off) = paint(color, RED);
        write!(
            out,
            "\n{RULE}\n{on}{}ERROR: LeakSanitizer: detected memory leaks\n{off}\n",
            output::prefix(options)
        )?;
        write_groups(report.subject, options, leaks, "leak(s)", color, out)?;
    } else if let Subject::Growth { number } = report.subject {
        let what = if number == 1 { "what is live" } else { "what has grown" };
        write!(
            out,
            "\n{RULE}\n{}leakhound: live report {number}: {what}\n\n",
            output::prefix(options)
        )?;
    } else if !others.is_empty() {
        write!(out, "\n{RULE}\n{}leakhound: live allocations\n\n", output::prefix(options))?;
    }
    write_groups(report.subject, options, others, "allocation(s)", color, out)?;
    suppressed::write_table(&report.used_rules, options, out)?;
    if let Subject::Growth { number: 2.. } = report.subject {
        let growth: usize = others.iter().filter_map(|group| group.growth).sum();
        writeln!(out, "leakhound: {growth} byte(s) of growth in {} stack(s).", others.len())?;
    } else if options.print_summary && !others.is_empty() {
        let state = if report.subject == Subject::Leaks { "still reachable" } else { "live" };
        let (bytes, blocks) = totals(others);
        writeln!(out, "leakhound: {bytes} byte(s) {state} in {blocks} allocation(s).")?;
    }
    if options.print_summary && !leaks.is_empty() {
        let (bytes, blocks) = totals(leaks);
        writeln!(out, "SUMMARY: LeakSanitizer: {bytes} byte(s) leaked in {blocks} allocation(s).")?;
    }
    if options.print_causes && !leaks.is_empty() {
        writeln!(out)?;
        causes::write(report, options, out)?;
    }
    Ok(())
}

fn totals(groups: &[Group]) -> (usize, usize) {
    (groups.iter().map(Group::bytes).sum(), groups.iter().map(Group::blocks).sum())
}

fn write_groups(
    subject: Subject,
    options: &Options,
    groups: &[Group],
    noun: &str,
    color: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let shown = options.shown_of(groups.len(), SHOWN);
    if shown < groups.len() {
        writeln!(out, "The {shown} top {noun}:")?;
    }
    for group in &groups[..shown] {
        let (heading, state) = match group.kind {
            Kind::Direct => ("Direct leak", "leaked"),
            Kind::Indirect => ("Indirect leak", "leaked"),
            Kind::Reachable => ("Reachable allocation", "reachable"),
            Kind::Live => ("Live allocation", "live"),
        };
        let heading = match (subject, group.growth) {
            (Subject::Growth { number: 2.. }, Some(growth)) => {
                format!("Growth of {growth} byte(s), to a total")
            }
            _ => heading.to_owned(),
        };
        let (on, off) = paint(color, BLUE);
        writeln!(
            out,
            "{on}{heading} of {} byte(s) in {} object(s) allocated from:",
            group.bytes(),
            group.blocks()
        )?;
        writeln!(out, "{off}{}", group.stack.lines())?;
        if options.report_objects && !group.members.is_empty() {
            writeln!(out, "Objects {state} above:")?;
            for block in &group.members {
                writeln!(out, "{:#014x} ({} bytes)", block.record.address(), block.record.size())?;
            }
            writeln!(out)?;
        }
    }
    if shown < groups.len() {
        writeln!(out, "Omitting {} more {noun}.", groups.len() - shown)?;
    }
    Ok(())
}
