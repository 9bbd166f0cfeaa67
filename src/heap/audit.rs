//! Looks for the block behind a bad pointer or a fault, and for damage in the whole heap.

use std::ops::Range;

use super::errors::{ErrorKind, HeapError};
use super::lock_all::{LockError, lock_all};
use super::quarantine::{self, Freed};
use super::{block, home, pages, recent};
use crate::base::List;
use crate::stack::StackId;
use crate::table::{Flags, Record, TABLE};
use crate::thread::{self, CheckId, Mode};
use crate::{config, sys};

fn find_freed(is_it: impl Fn(&Freed) -> bool) -> Option<Freed> {
    let newest = |held: &[Freed]| held.iter().rev().find(|freed| is_it(freed)).copied();
    thread::local()
        .busy(|_| quarantine::all().find_map(|quarantine| newest(quarantine.lock().held())))
}

/// Reports the free of a pointer that has no record. C does not state a `size`.
#[cold]
pub fn unknown_pointer(address: usize, size: Option<usize>) {
    thread::on_side_stack(|| describe_unknown(address, size).raise());
}

fn describe_unknown(address: usize, size: Option<usize>) -> HeapError {
    let is_it = |record: &Record| {
        record.address() == address && size.is_none_or(|size| record.size() == size)
    };
    if let Some(freed) = find_freed(|freed| freed.stack != StackId::NONE && is_it(&freed.record)) {
        return HeapError::new(ErrorKind::DoubleFree, address, None).after(&freed);
    }
    let record = thread::local().busy(|busy| {
        TABLE.last_in_slot(busy, address).filter(is_it).or_else(|| recent::last_freed(busy, is_it))
    });
    // Its memory has gone back to the OS since.
    let has_gone =
        (TABLE.spans.covers(address) || pages::covers(address)) && !sys::is_readable(address & !7);
    HeapError::new(
        if record.is_some() || has_gone { ErrorKind::DoubleFree } else { ErrorKind::BadFree },
        address,
        record,
    )
}

/// The block behind a fault, if it was in one of our pages.
fn explain_fault(address: usize) -> Option<(Record, Option<Freed>)> {
    let is_it = |record: &Record| {
        record.flags().any(Flags::GUARDED) && home::guarded_pages(record.range()).contains(&address)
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
    thread::local().busy(|busy| TABLE.visit(busy, &mut look));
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
    // `lock_all` keeps all these blocks mapped. Reports have to wait until it is over.
    let signals = sys::defer_signals();
    let locked = lock_all()?;
    let reader = sys::LazyReader::default();
    let page_size = sys::page_size();
    TABLE.visit(&locked.busy, |record| {
        // The program may have protected all the pages of such a block, and its redzones with them.
        let is_readable = |address: usize| {
            record.align() < page_size
                || reader.get().is_ok_and(|reader| reader.read(address & !7, &mut [0]))
        };
        let differing = |guard: Range<usize>, fill| {
            // SAFETY: the redzones of a recorded block are mapped.
            is_readable(guard.start).then(|| unsafe { block::differing(guard, fill) })?
        };
        // A block in a span may have been resized or freed meanwhile, with no lock.
        let is_unchanged = || {
            TABLE.spans.id_at(record.address()) == 0
                || locked.record_at(record.address()) == Some(*record)
        };
        let _ = block::damage(record, differing)
            .filter(|_| is_unchanged())
            .map(|bytes| damaged.push((bytes, *record)));
    });
    drop((locked, signals));
    for (bytes, record) in damaged.iter() {
        HeapError::overwritten(bytes.clone(), *record).raise();
    }
    Ok(damaged.len() + check_quarantine(|_, _| true))
}

/// Checks the quarantined blocks that were allocated under `check`.
pub fn check_freed_under(check: CheckId) {
    check_quarantine(|busy, freed| {
        freed.record.flags().any(Flags::CHECKED)
            && freed.record.id.origin(busy).check == Some(check)
    });
}

fn check_quarantine(is_wanted: impl Fn(&thread::Busy, &Freed) -> bool) -> usize {
    let mut damaged = List::new();
    for quarantine in quarantine::filled().filter(|_| config::options().debug_heap) {
        thread::local().busy(|busy| {
            for freed in quarantine.lock().held().iter().filter(|freed| is_wanted(busy, freed)) {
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
