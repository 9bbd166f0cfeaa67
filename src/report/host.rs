//! Leaves out the leaks of an interpreter, or of any other host that is not Rust, once it has opened a Rust module.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::base::{HashSet, Size, notice};
use crate::graph::Graph;
use crate::scan::{Findings, Status};
use crate::symbols::Stacks;
use crate::sys::{self, resources};
use crate::thread::MayAllocate;

fn is_rust(path: &str) -> Option<bool> {
    Some(
        memchr::memmem::find(sys::Image::open(path)?.section(".comment"), b"rustc version")
            .is_some(),
    )
}

/// Where the Rust libraries lie that were opened after the start.
fn rust_modules() -> Vec<Range<usize>> {
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for (range, path) in resources::mappings().unwrap_or_default() {
        files.entry(path).or_default().push(range);
    }
    files.retain(|path, ranges| {
        let is_opened = !ranges.iter().any(|it| sys::is_permanent_code(it.start));
        is_opened
            && (path.contains(".so") || path.ends_with(".node"))
            && is_rust(path) == Some(true)
    });
    files.into_values().flatten().collect()
}

/// Hides the leaked blocks that the host allocated, and all that they reach. A block is a module's if that
/// allocated it, itself or through a C library that came with it.
pub fn hide_own_leaks(
    may_allocate: &MayAllocate,
    findings: &Findings,
    graph: &Graph<'_>,
    is_hidden: &mut [bool],
) {
    let blocks = &*findings.blocks;
    let leaked = || (0..blocks.len()).filter(|&node| blocks[node].status == Status::Leaked);
    let has_host = sys::malloc::IS_PRELOAD
        && leaked().next().is_some()
        && !sys::is_sandboxed()
        && is_rust("/proc/self/exe") == Some(false);
    let modules = if has_host { rust_modules() } else { Vec::new() };
    if modules.is_empty() {
        return;
    }
    let mut ids = HashSet::from_iter(leaked().map(|node| blocks[node].record.stack()));
    let stacks = Stacks::resolve(may_allocate, ids.iter().copied());
    ids.retain(|&id| {
        let frames =
            stacks.get(id).shown().filter(|it| !it.is_system_library() && !it.is_tracker());
        let mut callers =
            frames.map(|it| it.address()).take_while(|&it| !sys::is_permanent_code(it));
        // A block with no stack could be anyone's.
        stacks.get(id).depth() != 0
            && !callers.any(|it| modules.iter().any(|range| range.contains(&it)))
    });
    let mut bytes = 0;
    let mut hide = |node: usize| {
        let is_new =
            blocks[node].status == Status::Leaked && !std::mem::replace(&mut is_hidden[node], true);
        bytes += if is_new { blocks[node].record.size() } else { 0 };
        is_new
    };
    let own = Vec::from_iter(
        leaked().filter(|&node| ids.contains(&blocks[node].record.stack()) && hide(node)),
    );
    graph.flood(own, |_, to| hide(to));
    if bytes != 0 {
        notice(format_args!(
            "passed over {} that the host has leaked, and not its Rust modules",
            Size(bytes)
        ));
    }
}
