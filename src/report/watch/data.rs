//! What a page shows of a watched run, as JSON. Its size is bounded, however long the run was.

use std::cmp::Reverse;

use json_writer::{JSONArrayWriter, JSONObjectWriter};

use crate::base::{HashMap, sort_by_key};
use crate::report::Retainer;
use crate::report::history::History;
use crate::report::json::{write_list, write_retainer};
use crate::report::timeline::Point;
use crate::stack::StackId;
use crate::symbols::{self, Stacks};
use crate::thread::MayAllocate;

const MAX_HOLDERS: usize = 9;
/// A flame graph has the largest stacks, up to so many, and up to so many bytes of names.
const MAX_STACKS: usize = 2000;
const MAX_NAME_BYTES: usize = 500_000;
const MAX_DEPTH: usize = 64;

pub fn write(may_allocate: &MayAllocate, history: &History, summary: &str) -> String {
    let mut text = String::new();
    let mut object = JSONObjectWriter::new(&mut text);
    object.value("program", &symbols::program_name().0);
    object.value("summary", summary);
    let points = &history.timeline.points;
    object.value("reports", history.reports);
    object.value("seconds", &Vec::from_iter(points.iter().map(|it| it.seconds)));
    write_series(object.array("heap"), points, |it| Some(it.heap));
    write_series(object.array("resident"), points, |it| it.resident);
    write_series(object.array("descriptors"), points, |it| it.descriptors);
    write_series(object.array("threads"), points, |it| Some(it.threads));
    write_series(object.array("tasks"), points, |it| it.tasks);

    let bytes_at = |point: &Point, class: u64| {
        point.holders.iter().find(|it| it.0 == class).map_or(0, |it| it.1)
    };
    let mut holders = Vec::from_iter(history.described.values());
    let weight = |it: &Retainer| {
        let levels = || points.iter().map(|point| bytes_at(point, it.class));
        let (first, last, highest) = (levels().next(), levels().next_back(), levels().max());
        // What has grown comes first, unless it is too small to see beside what was there from the start.
        last.unwrap_or(0).saturating_sub(first.unwrap_or(0)) + highest.unwrap_or(0) / 64
    };
    sort_by_key(&mut holders, |it| Reverse(weight(it)));
    let least = holders.first().map_or(0, |it| weight(it) / 1000);
    holders.retain(|it| weight(it) > least);
    write_list(object.array("holders"), holders.into_iter().take(MAX_HOLDERS), |object, holder| {
        write_retainer(object, holder);
        write_series(object.array("series"), points, |point| Some(bytes_at(point, holder.class)));
    });

    let grown = history.growth.iter().map(|(&id, course)| (id, course.since_first.max(0) as usize));
    write_flames(may_allocate, &mut object.object("grown"), grown);
    let peak = history.peak.1.iter().map(|(&id, amount)| (id, amount.bytes));
    write_flames(may_allocate, &mut object.object("peak"), peak);
    object.end();
    text
}

fn write_series(
    mut list: JSONArrayWriter<'_>,
    points: &[Point],
    level: impl Fn(&Point) -> Option<usize>,
) {
    points.iter().for_each(|point| list.value(level(point).map(|it| it as u64)));
}

/// Each stack is its bytes, and then the places of its functions in `names`, outermost first.
fn write_flames(
    may_allocate: &MayAllocate,
    object: &mut JSONObjectWriter<'_>,
    all: impl Iterator<Item = (StackId, usize)>,
) {
    let mut all = Vec::from_iter(all.filter(|it| it.1 != 0));
    sort_by_key(&mut all, |it| Reverse(it.1));
    let largest = &all[..all.len().min(MAX_STACKS)];
    let stacks = Stacks::resolve(may_allocate, largest.iter().map(|it| it.0));
    let (mut places, mut names, mut name_bytes, mut rows) =
        (HashMap::default(), Vec::new(), 0, Vec::new());
    for &(id, bytes) in largest {
        let mut row = vec![bytes as u64];
        let mut frames = stacks.get(id).outside_std_onwards();
        // An async runtime has dozens of frames above the user's own.
        frames
            .truncate(frames.iter().rposition(|it| it.is_users()).map_or(usize::MAX, |at| at + 1));
        if frames.iter().any(|it| !it.is_std()) {
            frames.retain(|it| !it.is_std());
        }
        for frame in frames.into_iter().take(MAX_DEPTH).rev() {
            row.push(*places.entry(frame.function().unwrap_or("(no name)")).or_insert_with_key(
                |name| {
                    name_bytes += name.len();
                    names.push(*name);
                    names.len() as u64 - 1
                },
            ));
        }
        rows.push(row);
        if name_bytes > MAX_NAME_BYTES {
            break;
        }
    }
    let left_out = &all[rows.len()..];
    object.value("names", &names);
    object.value("stacks", &rows);
    object.value("left_out_stacks", left_out.len() as u64);
    object.value("left_out_bytes", left_out.iter().map(|it| it.1 as u64).sum::<u64>());
}
