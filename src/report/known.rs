//! Tells the leaks that the baseline knows from new ones, and writes that file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use once_cell::sync::Lazy;
use parking_lot::{Mutex, MutexGuard};

use super::cause::Finder;
use super::run::Run;
use super::{file, journal};
use crate::base::{Count, Escaped, notice};
use crate::config::{self, Allowance, Baseline, Key};
use crate::graph::Source;
use crate::symbols::is_same_function;
use crate::sys;
use crate::thread::{self, MayAllocate};

type Amounts = BTreeMap<Key, Allowance>;

#[derive(Default)]
struct Ledger {
    /// What this process has used of the baseline's entries, or has to record in it.
    amounts: Amounts,
    /// The leaks that it has passed over.
    known: BTreeSet<Key>,
}

static LEDGER: Lazy<Mutex<Ledger>> = Lazy::new(Mutex::default);

/// A fork may have left behind the thread that holds the lock.
fn ledger() -> Option<MutexGuard<'static, Ledger>> {
    LEDGER.try_lock_for(Duration::from_secs(5))
}

struct Leak {
    key: Key,
    amount: Allowance,
    /// Whether another run may have put it under another test, as for a pool's thread.
    may_move: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Verdict {
    Known,
    /// The baseline has so much left for its site, which is too little.
    New(Allowance),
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
        let test = thread.root.filter(is_test).filter(|_| !run.target.is_doc_tests());
        let is_pools = thread.name != test
            && thread::local().busy(|_| thread::is_running(thread.serial)).is_some();
        let site = stack.site().unwrap_or_default();
        Leak {
            key: Key::new(
                &run.target,
                test.unwrap_or(&run.main),
                source.oldest.len() > 1,
                site,
                finder.size(anchor),
            ),
            amount: Allowance {
                blocks: source.members.len() + source.owned.len(),
                bytes: source.members.iter().chain(&source.owned).map(|&it| finder.size(it)).sum(),
            },
            may_move: if run.target.is_doc_tests() {
                run.main == config::MAIN
            } else {
                test.is_none() || is_pools
            },
        }
    }));
    let (mut shared, mut own) = (ledger().filter(|_| counts), Ledger::default());
    let Ledger { amounts, known } = shared.as_deref_mut().unwrap_or(&mut own);
    let verdicts = if config::options().write_baseline {
        leaks.iter().for_each(|leak| add(amounts, &leak.key, leak.amount));
        vec![Verdict::Known; leaks.len()]
    } else {
        spend(baseline, amounts, &leaks)
    };
    let passed = leaks.into_iter().zip(&verdicts).filter(|it| *it.1 == Verdict::Known);
    known.extend(passed.map(|(leak, _)| leak.key));
    verdicts
}

fn add(amounts: &mut Amounts, key: &Key, amount: Allowance) {
    let sum = amounts.entry(key.clone()).or_default();
    *sum = Allowance::sum([*sum, amount]);
}

/// Leaks whose size has not changed are served first, so that it is the new one that is left over.
fn spend(baseline: &Baseline, used: &mut Amounts, leaks: &[Leak]) -> Vec<Verdict> {
    let mut verdicts = vec![Verdict::New(Allowance::default()); leaks.len()];
    for wants_size in [true, false] {
        for (leak, verdict) in leaks.iter().zip(&mut verdicts).filter(|it| *it.1 != Verdict::Known)
        {
            let is_alike = |key: &&Key| {
                key.target.may_be(&leak.key.target)
                    && key.is_cycle == leak.key.is_cycle
                    && is_same_function(&key.site, &leak.key.site)
            };
            let mut keys = Vec::from_iter(baseline.entries.keys().filter(is_alike));
            // Only the command can tell a doc test its name.
            let is_own = |key: &&Key| {
                key.group().1 == leak.key.group().1 || (key.target.is_doc_tests() && key.is_mains())
            };
            if !leak.may_move || keys.iter().any(is_own) {
                keys.retain(is_own);
            }
            keys.retain(|key| !wants_size || key.size == leak.key.size);
            let left = |used: &Amounts, key: &Key| {
                let spent = used.get(key).copied().unwrap_or_default();
                baseline.entries[key].amount.with_room().zip(spent, usize::saturating_sub)
            };
            let allowed = Allowance::sum(keys.iter().map(|key| left(used, key)));
            let is_known = allowed.covers(leak.amount);
            *verdict = if is_known { Verdict::Known } else { Verdict::New(allowed) };
            // An entry that is too small has still matched.
            let mut owed = if is_known { leak.amount } else { Allowance::default() };
            for key in keys {
                let paid = owed.zip(left(used, key), usize::min);
                owed = owed.zip(paid, usize::saturating_sub);
                if paid != Allowance::default() || key.size == leak.key.size || !is_known {
                    add(used, key, paid);
                }
            }
        }
    }
    verdicts
}

/// The entries of this program that matched nothing, less those of tests that a filter left out.
pub fn unused_entries() -> Vec<String> {
    let Some(((_, baseline), used)) = config::baseline().zip(ledger()) else { return Vec::new() };
    let run = Run::current();
    let unused =
        baseline.entries.keys().filter(|key| run.is_due(key) && !used.amounts.contains_key(key));
    unused.map(Key::to_string).collect()
}

/// Tells the command what the baseline has covered, and which of its entries have matched.
pub fn add_to_journal() {
    if let Some(ledger) =
        config::baseline().and_then(|_| ledger()).filter(|it| !it.amounts.is_empty())
    {
        // A leak of another size is the same leak.
        let known = ledger.known.iter().map(|key| format!("{:?}", key.group()));
        journal::add("known", &Vec::from_iter(known));
        journal::add("used_entries", &Vec::from_iter(ledger.amounts.keys().map(Key::to_string)));
    }
}

/// Records this run's leaks. Only if it `saw_all` does it drop entries. Returns whether it could.
pub fn write_baseline(_: &MayAllocate, saw_all: bool) -> bool {
    let (Some((path, _)), Some(ledger), run) = (config::baseline(), ledger(), Run::current())
    else {
        return false;
    };
    // A forked child knows only a part of its parent's run.
    let replaces = saw_all && thread::first_own_epoch() == 0;
    let fault = |error| {
        format!("cannot write the baseline '{}': {error}", Escaped(&path.to_string_lossy()))
    };
    let update = |path: &Path, seen: &Amounts, replaces: &dyn Fn(&Key) -> bool| {
        let mut baseline = Baseline::read(path, true)?;
        baseline.update(seen, replaces);
        file::replace(path, &|out| write!(out, "{baseline}")).map_err(fault)?;
        Ok::<_, String>(baseline.amounts())
    };
    let write = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(fault)?;
        let _lock = sys::lock_for_replacing(path).map_err(fault)?;
        // The command keeps what its run has seen so far, so that no process drops what another has added.
        let seen = match config::launch().and_then(|launch| launch.value("seen")) {
            Some(so_far) => update(so_far.as_ref(), &ledger.amounts, &|_| false)?,
            None => ledger.amounts.clone(),
        };
        update(path, &seen, &|key| replaces && run.has_run(key))
    };
    match (write(), config::is_quiet()) {
        (Ok(_), false) if !ledger.amounts.is_empty() => {
            notice(format_args!(
                "the baseline has {} of this run",
                Count(ledger.amounts.len(), "leak")
            ));
            true
        }
        (Ok(_), _) => true,
        (Err(error), is_quiet) => {
            if is_quiet {
                journal::add("failure", &error)
            } else {
                notice(format_args!("{error}"))
            }
            false
        }
    }
}

#[test]
fn only_a_new_cause_or_a_known_one_that_has_grown_is_left_over() {
    let text = "leakhound baseline version 2\np | a (bin) | t | direct | f | 8 bytes | 3 blocks | 24 bytes";
    let baseline = Baseline::parse(text.as_bytes()).unwrap();
    let leak = |test, site, size, blocks| Leak {
        key: Key::new(&config::Target::new("p", "a (bin)"), test, false, site, size),
        amount: Allowance { blocks, bytes: size * blocks },
        may_move: test == "pool",
    };
    let judge = |leaks: &[Leak]| spend(&baseline, &mut Amounts::new(), leaks);
    let (known, new) = (Verdict::Known, |blocks, bytes| Verdict::New(Allowance { blocks, bytes }));
    assert_eq!(judge(&[leak("t", "f", 99, 1), leak("t", "f", 8, 3)]), [new(0, 1048), known]);
    assert_eq!(
        judge(&[leak("t", "f", 99, 2), leak("t", "g", 8, 1), leak("u", "f", 8, 1)]),
        [known, new(0, 0), new(0, 0)]
    );
    assert_eq!(judge(&[leak("t", "f", 8, 4)]), [new(3, 1072)]);
    assert_eq!(judge(&[leak("t", "f", 1073, 1)]), [new(3, 1072)]);
    assert_eq!(judge(&[leak("pool", "f", 8, 3)]), [known]);
}
