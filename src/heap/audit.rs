//! Looks for the block behind a bad pointer or a fault, and for damage in the whole heap.

use std::alloc::Layout;
use std::ops::Range;

use super::errors::{ErrorKind, HeapError};
use super::quarantine::{self, Freed, QUARANTINES};
use super::{LockError, block, paged, recent};
use crate::base::List;
use crate::stack::StackId;
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, CheckId, Mode};
use crate::{config, sys};

fn find_freed(is_it: impl Fn(&Freed) -> bool) -> Option<Freed> {
    let newest = |held: &[Freed]| held.iter().rev().find(|freed| is_it(freed)).copied();
    thread::local()
        .busy(|| quarantine::all().find_map(|quarantine| newest(quarantine.lock().held())))
}

/// Reports the free of a pointer that has no record.
#[cold]
pub fn unknown_pointer(address: usize, layout: Layout) {
    thread::on_side_stack(|| report_unknown_pointer(address, layout));
}

pub fn last_freed(is_it: impl Fn(&Record) -> bool) -> Option<Record> {
    let number = |record: &Record| thread::local().busy(|| record.id.origin().number);
    (0..recent::RINGS).flat_map(recent::ring).filter(is_it).max_by_key(number)
}

fn report_unknown_pointer(address: usize, layout: Layout) {
    let is_it = |record: &Record| record.address() == address && record.size() == layout.size();
    let error = match find_freed(|freed| freed.stack != StackId::NONE && is_it(&freed.record)) {
        Some(freed) => HeapError::new(ErrorKind::DoubleFree, address, None).after(&freed),
        None => match last_freed(is_it) {
            Some(record) => HeapError::new(ErrorKind::DoubleFree, address, Some(record)),
            None => HeapError::new(ErrorKind::BadFree, address, None),
        },
    };
    error.raise();
}

/// The block behind a fault, if it was in one of our pages.
fn explain_fault(address: usize) -> Option<(Record, Option<Freed>)> {
    let is_it = |record: &Record| {
        record.flags().any(Flags::PAGED) && paged::pages(record.range()).contains(&address)
    };
    if thread::local().mode.get() == Mode::Busy {
        return None;
    }
    if let Some(freed) = find_freed(|freed| is_it(&freed.record)) {
        return Some((freed.record, Some(freed)));
    }
    let mut live = None;
    // Inside a live block, the program has protected the page itself.
    let mut look = |record: &Record| {
        live =
            live.or(Some(*record).filter(|record| is_it(record) && address >= record.range().end))
    };
    thread::local().busy(|| TABLE.visit(&mut look));
    Some((live?, None))
}

/// It needs little stack, so it can run on a signal's.
pub fn is_guard_page(address: usize) -> bool {
    explain_fault(address).is_some()
}

/// The error behind a fault, if that was in a guard page.
pub fn fault_error(fault: sys::Fault) -> Option<HeapError> {
    let (record, freed) = explain_fault(fault.address)?;
    let error = HeapError::new(ErrorKind::Fault(fault), fault.address, Some(record));
    Some(freed.iter().fold(error, HeapError::after))
}

/// Checks every redzone and every quarantined block, and returns the number of errors.
pub fn check_all() -> Result<usize, LockError> {
    let mut damaged = List::new();
    // `lock_all` keeps all these blocks allocated. Reports have to wait until it is over.
    let signals = sys::defer_signals();
    let locked = super::lock_all()?;
    let reader = sys::LazyReader::default();
    let page_size = sys::page_size();
    TABLE.visit(|record| {
        // The program may have protected all the pages of such a block, and its redzones with them.
        let is_readable = |address: usize| {
            record.align() < page_size
                || reader.get().is_ok_and(|reader| reader.read(address & !7, &mut [0]))
        };
        let differing = |guard: Range<usize>, fill| {
            // SAFETY: the redzones of a recorded block are mapped.
            is_readable(guard.start).then(|| unsafe { block::differing(guard, fill) })?
        };
        let _ = block::damage(record, differing).map(|bytes| damaged.push((bytes, *record)));
    });
    drop((locked, signals));
    for (bytes, record) in damaged.iter() {
        HeapError::overwritten(bytes.clone(), *record).raise();
    }
    Ok(damaged.len() + check_quarantine(|_| true))
}

/// Checks the quarantined blocks that were allocated under `check`.
pub fn check_freed_under(check: CheckId) {
    check_quarantine(|freed| {
        freed.record.flags().any(Flags::CHECKED) && freed.record.id.origin().check == Some(check)
    });
}

fn check_quarantine(is_wanted: impl Fn(&Freed) -> bool) -> usize {
    let mut damaged = List::new();
    for quarantine in QUARANTINES.iter().filter(|_| config::options().debug_heap) {
        thread::local().busy(|| {
            for freed in quarantine.0.lock().held().iter().filter(|freed| is_wanted(freed)) {
                // SAFETY: the lock keeps the block in the quarantine.
                let _ = unsafe { freed.damage() }.map(|bytes| damaged.push((bytes, *freed)));
            }
        });
    }
    for (bytes, freed) in damaged.iter() {
        HeapError::overwritten(bytes.clone(), freed.record).after(freed).raise();
    }
    damaged.len()
}

/// How many parts [`visit_remembered`] has.
pub const REMEMBERED_PARTS: usize = recent::RINGS + 1;

/// Visits some of the records of freed blocks that an error may yet have to describe.
pub fn visit_remembered(part: usize, mut visit: impl FnMut(&Record)) {
    if part < recent::RINGS {
        return recent::ring(part).for_each(|record| visit(&record));
    }
    for quarantine in quarantine::all() {
        quarantine.lock().held().iter().for_each(|freed| visit(&freed.record));
    }
}
