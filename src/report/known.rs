//! Tells the leaks that the baseline knows from new ones, and writes that file.

use std::collections::BTreeMap;
use std::time::Duration;

use once_cell::sync::Lazy;
use parking_lot::{Mutex, MutexGuard};

use super::cause::Finder;
use super::output;
use crate::base::{Count, Escaped, notice};
use crate::config::{self, Baseline, Key};
use crate::graph::Source;
use crate::symbols::{self, is_same_function};
use crate::sys;
use crate::thread::{self, MayAllocate};

/// Blocks by key: what this process has used of the baseline's, or has to record in it.
type Ledger = BTreeMap<Key, usize>;

static LEDGER: Lazy<Mutex<Ledger>> = Lazy::new(Mutex::default);

/// A fork may have left behind the thread that holds the lock.
fn ledger() -> Option<MutexGuard<'static, Ledger>> {
    LEDGER.try_lock_for(Duration::from_secs(5))
}

/// Which program this is, and how it was started.
struct Run {
    program: String,
    is_test_binary: bool,
    /// It takes the place of a test's name, for what no test allocated.
    command: String,
    has_filter: bool,
}

impl Run {
    fn current() -> Self {
        let (program, is_test_binary) = symbols::program_name();
        // Runs with other arguments do other things, and must not replace each other's entries. A
        // path differs from one checkout to the next, and any argument may be a secret.
        let arguments =
            Vec::from_iter(std::env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned()));
        let words = Vec::from_iter(arguments.iter().filter(|it| !it.contains(['/', '\\'])));
        // This is FNV-1a. std's hashes may change between releases, and this one is stored.
        let bytes = words.iter().flat_map(|word| word.bytes().chain([0]));
        let hash = bytes.fold(0x811C_9DC5, |hash: u32, byte| {
            (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
        });
        Self {
            program: config::plain(&program),
            is_test_binary,
            command: if words.is_empty() { "main".to_owned() } else { format!("main {hash:08x}") },
            has_filter: arguments.iter().any(|it| !it.starts_with('-')),
        }
    }

    fn has_run(&self, key: &Key) -> bool {
        let is_seen =
            || key.test != "main" && thread::local().busy(|| thread::is_known_name(&key.test));
        key.program == self.program && (key.test == self.command || is_seen())
    }
}

struct Leak {
    key: Key,
    blocks: usize,
    /// Whether another run may have put it under another test, as for a pool's thread.
    may_move: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Verdict {
    Known,
    /// The baseline has so many blocks left for its site, which are too few.
    New {
        allowed: usize,
    },
}

/// A verdict on each source. Unless it `counts`, the baseline is left as it was for later reports.
pub fn judge(
    baseline: &Baseline,
    finder: &Finder<'_>,
    sources: &[Source],
    counts: bool,
) -> Vec<Verdict> {
    let run = Run::current();
    let leaks = Vec::from_iter(sources.iter().map(|source| {
        let anchor = finder.anchor(source);
        let (thread, stack) = (finder.origin(anchor).thread, finder.stack(anchor));
        let is_test = |name: &&str| {
            *name != "main"
                && (run.is_test_binary || name.contains("::") || stack.is_under_libtest())
        };
        let test = thread.root.filter(is_test);
        let is_pools = thread.name != test
            && thread::local().busy(|| thread::is_running(thread.serial)).is_some();
        let site = stack.site().unwrap_or_default();
        Leak {
            key: Key::new(
                &run.program,
                test.unwrap_or(&run.command),
                source.oldest.len() > 1,
                site,
                finder.size(anchor),
            ),
            blocks: source.members.len() + source.owned.len(),
            may_move: test.is_none() || is_pools,
        }
    }));
    let (mut shared, mut own) = (ledger().filter(|_| counts), Ledger::new());
    let ledger = shared.as_deref_mut().unwrap_or(&mut own);
    if config::options().write_baseline {
        leaks.iter().for_each(|leak| *ledger.entry(leak.key.clone()).or_default() += leak.blocks);
        return vec![Verdict::Known; leaks.len()];
    }
    spend(baseline, ledger, &leaks)
}

/// Leaks whose size has not changed are served first, so that it is the new one that is left over.
fn spend(baseline: &Baseline, used: &mut Ledger, leaks: &[Leak]) -> Vec<Verdict> {
    let mut verdicts = vec![Verdict::New { allowed: 0 }; leaks.len()];
    for wants_size in [true, false] {
        for (leak, verdict) in leaks.iter().zip(&mut verdicts).filter(|it| *it.1 != Verdict::Known)
        {
            let is_alike = |key: &&Key| {
                (&key.program, key.is_cycle) == (&leak.key.program, leak.key.is_cycle)
                    && is_same_function(&key.site, &leak.key.site)
            };
            let mut keys = Vec::from_iter(baseline.entries.keys().filter(is_alike));
            if !leak.may_move || keys.iter().any(|key| key.test == leak.key.test) {
                keys.retain(|key| key.test == leak.key.test);
            }
            keys.retain(|key| !wants_size || key.size == leak.key.size);
            let left = |used: &Ledger, key: &Key| {
                baseline.entries[key].blocks - used.get(key).unwrap_or(&0)
            };
            let allowed = keys.iter().fold(0, |sum, key| left(used, key).saturating_add(sum));
            *verdict =
                if allowed >= leak.blocks { Verdict::Known } else { Verdict::New { allowed } };
            // An entry that is too small has still matched.
            let mut owed = if *verdict == Verdict::Known { leak.blocks } else { 0 };
            for key in keys {
                let paid = owed.min(left(used, key));
                owed -= paid;
                if paid != 0 || key.size == leak.key.size {
                    *used.entry(key.clone()).or_default() += paid;
                }
            }
        }
    }
    verdicts
}

/// The entries of this program that matched nothing, less those of tests that a filter left out.
pub fn unused_entries() -> Vec<String> {
    let (Some((_, baseline)), Some(used), run) = (config::baseline(), ledger(), Run::current())
    else {
        return Vec::new();
    };
    let is_due = |key: &&Key| {
        run.has_run(key)
            || (key.program == run.program && !run.has_filter && !key.test.starts_with("main"))
    };
    baseline
        .entries
        .keys()
        .filter(is_due)
        .filter(|key| !used.contains_key(key))
        .map(Key::to_string)
        .collect()
}

/// Records this run's leaks. Only if it `saw_all` does it drop entries. Returns whether it could.
pub fn write_baseline(_: &MayAllocate, saw_all: bool) -> bool {
    let (Some((path, _)), Some(seen), run) = (config::baseline(), ledger(), Run::current()) else {
        return false;
    };
    // Doc tests all have one name, and a forked child knows only a part of its parent's run.
    let replaces = saw_all && run.program != "rust_out" && thread::first_own_epoch() == 0;
    let fault = |error| {
        format!("cannot write the baseline '{}': {error}", Escaped(&path.to_string_lossy()))
    };
    let write = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(fault)?;
        let _lock = sys::lock_for_replacing(path).map_err(fault)?;
        let mut baseline = Baseline::read(path, true)?;
        baseline.update(&seen, |key| replaces && run.has_run(key));
        output::replace(path, &|out| write!(out, "{baseline}")).map_err(fault)
    };
    match write() {
        Ok(()) if seen.is_empty() => {}
        Ok(()) => {
            notice(format_args!("the baseline has {} of this run", Count(seen.len(), "leak")))
        }
        Err(error) => {
            notice(format_args!("{error}"));
            return false;
        }
    }
    true
}

#[test]
fn only_a_new_cause_or_more_blocks_of_a_known_one_is_left_over() {
    let text = "leakhound baseline version 1\np | t | direct | f | 8 bytes | 3 blocks";
    let baseline = Baseline::parse(text.as_bytes()).unwrap();
    let leak = |test, site, size, blocks| Leak {
        key: Key::new("p", test, false, site, size),
        blocks,
        may_move: test == "pool",
    };
    let judge = |leaks: &[Leak]| spend(&baseline, &mut Ledger::new(), leaks);
    let (known, new) = (Verdict::Known, |allowed| Verdict::New { allowed });
    assert_eq!(judge(&[leak("t", "f", 99, 1), leak("t", "f", 8, 3)]), [new(0), known]);
    assert_eq!(
        judge(&[leak("t", "f", 99, 2), leak("t", "g", 8, 1), leak("u", "f", 8, 1)]),
        [known, new(0), new(0)]
    );
    assert_eq!(judge(&[leak("t", "f", 8, 4)]), [new(3)]);
    assert_eq!(judge(&[leak("pool", "f", 8, 3)]), [known]);
}
