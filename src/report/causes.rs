//! The format `causes`, and the wording of a cause.

use std::fmt;
use std::io::{self, Write};

use super::Report;
use super::cause::{Cause, Site};
use crate::base::{Count, Escaped};
use crate::config::Options;
use crate::symbols::{Frame, HOW_TO_GET_STACKS, Stack};

const MAX_SITES: usize = 3;

pub fn write(report: &Report, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let causes = report.causes();
    if causes.is_empty() {
        return Ok(());
    }
    let leaks = || report.groups.iter().filter(|group| group.kind.is_leak());
    let (bytes, blocks) =
        (leaks().map(|group| group.bytes()).sum(), leaks().map(|group| group.blocks()).sum());
    let (count, bytes_leaked) = (Count(causes.len(), "cause"), Count(bytes, "leaked byte"));
    writeln!(out, "leakhound: {count} of {bytes_leaked} in {}", Count(blocks, "block"))?;
    let shown = options.shown_of(causes.len());
    for (place, cause) in (1..).zip(&causes[..shown]) {
        writeln!(out, "{place}. {cause}")?;
    }
    if shown < causes.len() {
        writeln!(out, "Omitting {}.", Count(causes.len() - shown, "more cause"))?;
    }
    match blocks - causes.iter().map(Cause::blocks).sum::<usize>() {
        0 => Ok(()),
        shared => {
            writeln!(out, "Kept alive by several of these together: {}.", Count(shared, "block"))
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_heading(f)?;
        let mut last_caller = None;
        for link in &self.links {
            let place = Place::of(&link.stack);
            let what = link
                .stack
                .container()
                .map_or_else(String::new, |container| format!(" ({container})"));
            write!(
                f,
                "\n     {{{}}} {}{what} from {}",
                link.origin.number,
                Count(link.bytes, "byte"),
                place.site
            )?;
            if self.is_cycle() {
                write!(f, ", points at {{{}}}", link.points_at)?;
            }
            if let Some(caller) = place.caller.as_ref().filter(|_| place.caller != last_caller) {
                write!(f, "\n         called from {caller}")?;
            }
            last_caller = place.caller;
        }
        if self.loop_length > self.links.len() {
            let (rest, first) = (self.loop_length - self.links.len(), self.links[0].origin.number);
            write!(
                f,
                "\n     and so on through {}, back to {{{first}}}",
                Count(rest, "more block")
            )?;
        }
        write_sites(f, "also in the cycle:", &self.other_members)?;
        write_sites(f, "keeps alive:", &self.owned)?;
        write!(f, "\n   break:    LEAKHOUND_OPTIONS=\"break_alloc='{}'\"", self.break_alloc())?;
        match self.suppression() {
            Some(rule) => write!(f, "\n   suppress: {}", Escaped(&rule)),
            None => write!(f, "\n   stacks:   {HOW_TO_GET_STACKS}"),
        }
    }
}

impl Cause {
    fn write_heading(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.is_cycle(), self.count) {
            (true, 1) => write!(f, "A reference cycle of {} blocks", self.members)?,
            (true, count) => write!(f, "{count} reference cycles of {} blocks each", self.members)?,
            (false, 1) => f.write_str("A block that nothing points at")?,
            (false, count) => write!(f, "{count} blocks that nothing points at")?,
        }
        let owned = self.blocks - self.count * self.members;
        if owned != 0 {
            write!(f, ", which own{} {owned} more", if self.count == 1 { "s" } else { "" })?;
        }
        let link = &self.links[0];
        match self.thread() {
            Some(name) if name.contains("::") || link.stack.is_under_libtest() => {
                write!(f, ", in test {name}")?
            }
            Some(name) if link.origin.thread.name == Some(name) => write!(f, ", on thread {name}")?,
            Some(name) => write!(f, ", on a thread spawned under {name}")?,
            None => {}
        }
        write!(f, " ({})", Count(self.bytes, "byte"))
    }
}

/// Sites that read the same are added together.
fn write_sites(f: &mut fmt::Formatter<'_>, heading: &str, sites: &[Site]) -> fmt::Result {
    let mut lines: Vec<(String, usize, usize)> = Vec::new();
    let mut others = (0, 0);
    for site in sites {
        let place = Place::of(&site.stack).site;
        match lines.iter().position(|line| line.0 == place) {
            Some(at) => {
                (lines[at].1, lines[at].2) = (lines[at].1 + site.bytes, lines[at].2 + site.blocks)
            }
            None if lines.len() < MAX_SITES => lines.push((place, site.bytes, site.blocks)),
            None => others = (others.0 + site.bytes, others.1 + site.blocks),
        }
    }
    lines.extend((others.1 != 0).then(|| ("other places".to_owned(), others.0, others.1)));
    lines.into_iter().try_for_each(|(place, bytes, blocks)| {
        write!(
            f,
            "\n     {heading} {} in {} from {place}",
            Count(bytes, "byte"),
            Count(blocks, "block")
        )
    })
}

/// Where a block comes from.
struct Place {
    /// The first frame outside std.
    site: String,
    /// The user's own frame, if `site` is a dependency's.
    caller: Option<String>,
}

impl Place {
    fn of(stack: &Stack) -> Self {
        let Some(site) = stack.first_outside_std() else {
            return Self { site: "an unrecorded stack".into(), caller: None };
        };
        Self {
            site: describe(site),
            caller: stack.users_frame().filter(|&frame| frame != site).map(describe),
        }
    }
}

fn describe(frame: &Frame) -> String {
    let Some(function) = frame.function() else { return frame.to_string() };
    let function = Escaped(
        function.trim_end_matches("::{{closure}}").split("::{closure#").next().unwrap_or(function),
    );
    match (frame.short_file(), frame.line()) {
        (Some(file), Some(line)) => format!("{function} at {}:{line}", Escaped(file)),
        _ => function.to_string(),
    }
}
