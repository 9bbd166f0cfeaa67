//! Profiles: bytes by stack, for tools that draw them.

pub mod pprof;
pub mod svg;

use super::Report;
use crate::base::Escaped;
use crate::config::Options;
use crate::symbols::Frame;

const NO_STACK: &str = "(no stack)";

struct Sample<'a> {
    /// Innermost first, from the first frame outside std, which tools then blame.
    frames: Vec<&'a Frame>,
    bytes: u64,
    blocks: u64,
}

/// Under sampling, the estimates stand in for the blocks that have no stack.
fn samples<'a>(report: &'a Report, options: &'a Options) -> impl Iterator<Item = Sample<'a>> {
    report.groups.iter().filter_map(|group| {
        let (bytes, blocks) = group.estimate(options)?;
        Some(Sample { frames: group.stack.outside_std_onwards(), bytes, blocks })
    })
}

fn caveat(report: &Report, options: &Options) -> Option<String> {
    let (every, bytes) = (options.sample_every, options.sample_bytes);
    let estimates = || {
        options
            .samples()
            .then(|| format!("Estimates from samples: sample_every={every}, sample_bytes={bytes}"))
    };
    report.error.map(|error| format!("Incomplete: {error}")).or_else(estimates)
}

fn name(frame: &Frame) -> String {
    frame
        .function()
        .map_or_else(|| format!("{:#x}", frame.address), |name| Escaped(name).to_string())
}
