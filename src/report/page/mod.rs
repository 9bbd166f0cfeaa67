//! A report as a page. Its data has the shape of the command's summary, so that one template serves both.

mod template;

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use json_writer::JSONObjectWriter;

use super::json::{MAX_EXCERPTS, write_cause, write_list, write_retainer, write_size};
use super::{Cause, Report, Subject, heap_error};
use crate::symbols;

static WATCH: OnceLock<String> = OnceLock::new();

/// The report at exit will show this too.
pub fn add_watch(data: String) {
    let _ = WATCH.set(data);
}

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let (program, mut summary) = (symbols::program_name().0, String::new());
    let mut object = JSONObjectWriter::new(&mut summary);
    object.value("title", &program);
    let was_checked = report.is_complete() && report.subject.takes_suppressions();
    object.value("checked", &Vec::from_iter(was_checked.then_some(&program)));
    let mut gaps = object.object("not_checked");
    report.incomplete_reason().into_iter().for_each(|reason| gaps.value(&program, reason));
    gaps.end();
    let has_heap_errors = heap_error::PRINTED.load(Relaxed) != 0;
    object.value("with_heap_errors", &Vec::from_iter(has_heap_errors.then_some(&program)));
    object.value("cause_count", report.causes.len() as u64);
    object.value("leaked_bytes", report.causes.iter().map(Cause::bytes).sum::<usize>() as u64);
    if !report.subject.takes_suppressions() {
        write_size(&mut object.object("live"), report.bytes(), report.blocks());
    }
    write_list(
        object.array("retainers"),
        report.retainers().iter().take(MAX_EXCERPTS),
        write_retainer,
    );
    object.end();

    let causes = report.causes.iter().take(MAX_EXCERPTS).map(|cause| {
        let mut text = String::new();
        let mut object = JSONObjectWriter::new(&mut text);
        write_size(&mut object, cause.bytes(), cause.blocks());
        object.value("tests", &Vec::from_iter(cause.thread()));
        write_cause(&mut object.object("example"), cause, true);
        object.end();
        text
    });
    let watch = WATCH.get().filter(|_| report.subject == Subject::Leaks).cloned();
    template::write(&summary, causes, watch.into_iter(), out)
}
