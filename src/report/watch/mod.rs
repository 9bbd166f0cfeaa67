//! The summary of a watched run.

mod data;

use std::fmt::Write;

use super::history::History;
use super::live_text::{self, NEGLIGIBLE};
use super::{Report, Retainer, journal, output};
use crate::base::{Change, Count, notice};
use crate::config;
use crate::symbols::Types;
use crate::thread::MayAllocate;
use crate::trend::Course;

const MAX_RISING: usize = 4;
const MAX_LEVELLED: usize = 2;

pub fn notice_if_no_fields(may_allocate: &MayAllocate) {
    let types = config::options().reads_types().then(|| Types::lock(may_allocate)).flatten();
    if types.is_some_and(|mut types| !types.has_fields()) {
        notice(format_args!(
            "this build has no debug information for fields, so holders will have no names. Build it with \
             `debug = true` and `strip = false` in its profile, or with CARGO_PROFILE_RELEASE_DEBUG=true"
        ));
    }
}

impl History {
    /// Sends the summary to the command or to the log, and keeps it for a page of our own.
    pub fn conclude(&self, may_allocate: &MayAllocate) {
        let (options, text) = (config::options(), self.summary());
        if output::is_gathered() || options.format.is_page() {
            let data = data::write(may_allocate, self, &text);
            journal::add_line(Ok(format!("{{\"watch\":{data}}}\n").into_bytes()));
            #[cfg(feature = "profile")]
            super::page::add_watch(data);
        }
        if options.watches() && output::is_published() {
            output::publish_text(&text);
        }
    }

    fn summary(&self) -> String {
        let last = self.last.as_ref().filter(|_| self.reports > 1);
        let Some((report, levels)) = last.and_then(|it| Some((it, it.levels.as_ref()?))) else {
            return "leakhound: the run was too short to see what grows, which takes two reports\n"
                .to_owned();
        };
        let (reports, seconds) = (Count(self.reports as usize, "report"), levels.seconds);
        let mut out = format!("leakhound: summary of {reports} over {seconds:.1} s\n").into_bytes();
        let _ = live_text::write_levels(levels, &mut out);
        out.extend(self.counts().bytes().chain(holders(report, seconds).bytes()));
        let _ = live_text::write_tasks(report, config::options(), &mut out);
        String::from_utf8_lossy(&out).into_owned()
    }

    fn counts(&self) -> String {
        let ends = [self.timeline.points.first(), self.timeline.points.last()];
        let counts = [
            ("descriptor", ends.map(|it| it?.descriptors)),
            ("thread", ends.map(|it| Some(it?.threads))),
            ("async task", ends.map(|it| it?.tasks)),
        ];
        let describe = |(noun, [first, last]): (_, [Option<usize>; 2])| {
            Some(format!("{} ({:+})", Count(last?, noun), last? as i64 - first.unwrap_or(0) as i64))
        };
        Vec::from_iter(counts.into_iter().filter_map(describe)).join(", ") + "\n"
    }
}

/// Those that were still rising, and then those that had levelled off.
fn holders(report: &Report, seconds: f64) -> String {
    let Some(all) = &report.retainers else { return String::new() };
    let course = |it: &Retainer| it.course.unwrap_or_default();
    let least = all.first().map_or(0, |it| course(it).since_first / NEGLIGIBLE as i64);
    let that_are = |is_rising| {
        let matters = |it: Course| it.since_first >= least && it.is_rising() == is_rising;
        Vec::from_iter(all.iter().filter(|it| matters(course(it))))
    };
    let mut text = String::new();
    for (is_rising, heading, most) in
        [(true, "still rising", MAX_RISING), (false, "levelled off", MAX_LEVELLED)]
    {
        let holders = that_are(is_rising);
        match holders.len() {
            0 if is_rising => text += "leakhound: no holder was still rising\n",
            0 => {}
            count => _ = writeln!(text, "leakhound: {heading}: {}", Count(count, "holder")),
        }
        for (place, &holder) in (1..=most).zip(&holders) {
            let gain = course(holder).since_first;
            let pace = match is_rising {
                true => format!("{} a second, ", Change((gain as f64 / seconds).ceil() as i64)),
                false => String::new(),
            };
            let now = Retainer { course: None, ..holder.clone() };
            let _ = writeln!(text, "{place}. {pace}{} in all: {now}", Change(gain));
        }
    }
    text
}
