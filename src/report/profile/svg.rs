//! A flame graph.

use std::io::{self, Write};

use inferno::flamegraph::color::{BasicPalette, Palette};
use inferno::flamegraph::{self, TextTruncateDirection, from_lines};

use super::{NO_STACK, caveat, name, samples};
use crate::config::Options;
use crate::report::{Report, Subject};

/// inferno refuses to draw nothing.
const EMPTY: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width="300" height="40"><text x="10" y="25">No blocks to show</text></svg>"#;

pub fn write(report: &Report, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let lines = Vec::from_iter(samples(report, options).map(|sample| {
        // A semicolon separates frames, and also occurs in the names of array types.
        let names =
            Vec::from_iter(sample.frames.iter().rev().map(|frame| name(frame).replace(';', ",")));
        format!(
            "{} {}",
            if names.is_empty() { NO_STACK.to_owned() } else { names.join(";") },
            sample.bytes
        )
    }));
    if lines.is_empty() {
        return writeln!(out, "{EMPTY}");
    }
    let mut style = flamegraph::Options::default();
    style.title =
        if report.subject == Subject::Leaks { "Leaked memory" } else { "Live memory" }.to_owned();
    style.subtitle = caveat(report, options);
    style.count_name = "bytes".to_owned();
    style.colors = Palette::Basic(BasicPalette::Mem);
    style.deterministic = true;
    style.text_truncate_direction = TextTruncateDirection::Left;
    from_lines(&mut style, lines.iter().map(String::as_str), out)
}
