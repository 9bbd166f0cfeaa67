//! The format `causes`, and the wording of a cause.

use std::fmt;
use std::io::{self, Write};

use super::Report;
use super::cause::Cause;
use super::path::{Edge, PathWriter, Site, site_of};
use crate::base::{Count, Escaped};
use crate::config::{self, Options};
use crate::symbols::HOW_TO_GET_STACKS;

/// How many causes are shown, unless `max_leaks` says.
const SHOWN: usize = 20;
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
    let shown = options.shown_of(causes.len(), SHOWN);
    (1..).zip(&causes[..shown]).try_for_each(|(place, cause)| writeln!(out, "{place}. {cause}"))?;
    if shown < causes.len() {
        let (rest, sum) =
            (&causes[shown..], |of: fn(&Cause) -> usize| causes[shown..].iter().map(of).sum());
        let (bytes, blocks) =
            (Count(sum(Cause::bytes), "byte"), Count(sum(Cause::blocks), "block"));
        writeln!(
            out,
            "Omitting {}: {bytes} in {blocks}. max_leaks=0 shows all.",
            Count(rest.len(), "more cause")
        )?;
    }
    if causes.iter().any(Cause::lacks_debug_information) {
        writeln!(out, "For full names and types, build with `debug = true` and `strip = false`.")?;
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
        let mut writer = PathWriter::new(&self.members);
        write!(f, "\n     ")?;
        writer.member(f, &self.members[0])?;
        writer.edges(f, &self.edges, self.omitted, true)?;
        if !self.edges.iter().all(Edge::is_strong) {
            let first = self.members[0].number;
            write!(
                f,
                "\n     No loop of strong pointers holds {{{first}}}, so its own owner was lost."
            )?;
        }
        if self.allowed.blocks != 0 {
            let (allowed, has) = match self.allowed.blocks < self.blocks {
                true => (Count(self.allowed.blocks, "block"), self.blocks),
                false => (Count(self.allowed.bytes, "byte"), self.bytes),
            };
            write!(f, "\n     The baseline allows {allowed}, and this has {has}.")?;
        }
        if self.stack.is_cut() {
            write!(f, "\n     Its stack is cut, at a function that has no unwind tables.")?;
        }
        write_sites(f, "also in the cycle:", &self.other_members)?;
        write_sites(f, "keeps alive:", &self.owned)?;
        write!(f, "\n   break:    LEAKHOUND_OPTIONS=\"break_alloc='{}'\"", self.break_alloc())?;
        match self.suppression() {
            Some(rule) => {
                write!(f, "\n   suppress: {}", Escaped(&rule))?;
                match self.also_hides {
                    0 => Ok(()),
                    others => write!(
                        f,
                        "\n             That rule also hides {}.",
                        Count(others, "other cause")
                    ),
                }
            }
            None if self.stack.depth() == 0 => write!(f, "\n   stacks:   {HOW_TO_GET_STACKS}"),
            None => {
                write!(f, "\n   No exact rule can be given, since its function has no full name.")
            }
        }
    }
}

impl Cause {
    pub(super) fn lacks_debug_information(&self) -> bool {
        config::options().symbolize && self.stack.lacks_debug_information()
    }

    fn write_heading(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, about) = (
            Count(self.size, "block"),
            if self.in_cycles == self.count * self.size { "" } else { "up to " },
        );
        let others = if self.points_at_itself { "nothing else" } else { "nothing" };
        match (self.is_cycle(), self.count) {
            (true, 1) => write!(f, "A reference cycle of {size}")?,
            (true, count) => write!(f, "{count} reference cycles of {about}{size} each")?,
            (false, 1) => write!(f, "A block that {others} points at")?,
            (false, count) => write!(f, "{count} blocks that {others} points at")?,
        }
        let owned = self.blocks - self.in_cycles;
        if owned != 0 {
            write!(f, ", which own{} {owned} more", if self.count == 1 { "s" } else { "" })?;
        }
        match self.thread() {
            Some(name) if name.contains("::") || self.stack.is_under_libtest() => {
                write!(f, ", in test {name}")?
            }
            Some(name) if self.origin.thread.name == Some(name) => write!(f, ", on thread {name}")?,
            Some(name) => write!(f, ", on a thread spawned under {name}")?,
            None => {}
        }
        write!(f, " ({})", Count(self.bytes, "byte"))
    }
}

/// Sites that read the same are added together.
fn write_sites(f: &mut fmt::Formatter<'_>, heading: &str, sites: &[Site]) -> fmt::Result {
    let mut lines: Vec<(String, Site)> = Vec::new();
    let mut others = (0, 0);
    for site in sites {
        let place = site_of(&site.stack);
        match lines.iter().position(|line| line.0 == place && line.1.type_name == site.type_name) {
            Some(at) => {
                let line = &mut lines[at].1;
                (line.bytes, line.blocks) = (line.bytes + site.bytes, line.blocks + site.blocks);
            }
            None if lines.len() < MAX_SITES => lines.push((place, site.clone())),
            None => others = (others.0 + site.bytes, others.1 + site.blocks),
        }
    }
    lines.iter().try_for_each(|(_, site)| write!(f, "\n     {heading} {site}"))?;
    if others.1 != 0 {
        let (bytes, blocks) = (Count(others.0, "byte"), Count(others.1, "block"));
        write!(f, "\n     {heading} {bytes} in {blocks} from other places")?;
    }
    Ok(())
}
