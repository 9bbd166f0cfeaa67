//! What became of each start of a program, as the relay and the tracker have recorded it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;

use crate::record::{self, HEADER};
use crate::supervisor::{self, Interrupt};

pub struct Launch {
    pub program: PathBuf,
    pub package: String,
    /// The test that started it, or the doc test that it is.
    pub test: Option<String>,
    pub outcome: Outcome,
    pub has_heap_errors: bool,
    /// The status for a leak. With 0, the user has chosen that nothing fails.
    pub leak_status: u8,
    /// That of the program, and those of its forked children.
    pub journal: Vec<Line>,
}

#[derive(Clone, PartialEq, Eq, Debug)]
pub enum Outcome {
    Checked,
    /// With the reason, and how to get it checked.
    Unchecked(String),
    /// Not checked, as the user has chosen.
    Excused(String),
}

/// A line of a journal. It is a report, or has one of the fields after `unused_entries`.
#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Line {
    pub subject: String,
    pub incomplete_reason: Option<String>,
    pub causes: Vec<Value>,
    pub unused_rules: Option<BTreeSet<String>>,
    pub unused_entries: Option<BTreeSet<String>>,
    pub used_entries: Vec<String>,
    pub known: Vec<String>,
    pub heap_error: Option<String>,
    pub failure: Option<String>,
    pub max_leaks: Option<usize>,
    pub watch: Option<Value>,
}

/// How long a program that outlives cargo has to end, and how long one that was told to has to report.
const GRACE: Duration = Duration::from_secs(2);
const GRACE_AFTER_SIGNAL: Duration = Duration::from_secs(20);

impl Launch {
    /// Reads a run's folder. After an `interrupt`, it first ends the programs that still run.
    pub fn gather(folder: &Path, interrupt: Option<Interrupt>) -> io::Result<Vec<Self>> {
        let list = || {
            let names = folder
                .read_dir()?
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
            names.collect::<io::Result<BTreeSet<_>>>()
        };
        let id_of = |name: &String| {
            Some(name.strip_suffix(record::SUFFIX).filter(|_| name != record::PLAN)?.to_owned())
        };
        let path_of = |id: &str| folder.join(format!("{id}{}", record::SUFFIX));
        wait_for(
            Vec::from_iter(list()?.iter().filter_map(id_of).map(|id| path_of(&id))),
            interrupt,
        );

        let names = list()?;
        let read = |id: String| {
            Some((id.clone(), fs::read(path_of(&id)).ok().filter(|it| it.len() > HEADER)?))
        };
        let records = BTreeMap::from_iter(names.iter().filter_map(id_of).filter_map(read));
        let handed_on = BTreeSet::from_iter(
            records.values().map(|it| (field(it, "parent"), field(it, "program"))),
        );
        let mut launches = Vec::new();
        for (id, bytes) in &records {
            // The runner has started the program, which has a record of its own.
            if bytes[record::STATE] == 0
                && handed_on.contains(&(id.clone(), field(bytes, "program")))
            {
                continue;
            }
            let mut outcome = outcome_of(bytes, is_running(&path_of(id)));
            let mut journal = Vec::new();
            for name in
                names.range(format!("{id}.")..format!("{id}/")).filter(|it| it.ends_with(".jsonl"))
            {
                for line in
                    serde_json::Deserializer::from_slice(&fs::read(folder.join(name))?).into_iter()
                {
                    match line {
                        Ok(line) => journal.push(line),
                        Err(error) => {
                            outcome = Outcome::Unchecked(format!("its report is damaged: {error}"))
                        }
                    }
                }
            }
            // A forked child answers for itself.
            if let Some(reason) =
                journal.iter().find_map(|line: &Line| line.incomplete_reason.clone())
            {
                outcome =
                    if outcome == Outcome::Checked { Outcome::Unchecked(reason) } else { outcome };
            }
            launches.push(Self {
                program: field(bytes, "program").into(),
                package: field(bytes, "package"),
                test: Some(field(bytes, "test")).filter(|test| !test.is_empty()),
                outcome,
                has_heap_errors: bytes[record::HAS_HEAP_ERRORS] != 0,
                leak_status: if bytes[record::STATE] == 0 {
                    crate::LEAK_STATUS
                } else {
                    bytes[record::LEAK_STATUS]
                },
                journal,
            });
        }
        Ok(launches)
    }
}

fn field(record: &[u8], name: &str) -> String {
    String::from_utf8_lossy(record::values(&record[HEADER..], name).next().unwrap_or_default())
        .into_owned()
}

/// A process holds a lock on its record for as long as it runs.
fn is_running(record: &Path) -> bool {
    // SAFETY: the descriptor is open.
    File::open(record).is_ok_and(
        |file| unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } != 0,
    )
}

fn wait_for(mut records: Vec<PathBuf>, interrupt: Option<Interrupt>) {
    let signal_all = |records: &[PathBuf], signal, except| {
        for record in records {
            let mut pid = [0; 4];
            let _ = File::open(record)
                .and_then(|file| file.read_exact_at(&mut pid, record::PID as u64));
            // Only a forked child may be left, and the number may be another process's by now.
            let pid = libc::pid_t::from_ne_bytes(pid);
            let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
            if Some(pid) != except && maps.contains(&*record.to_string_lossy()) {
                supervisor::send(pid, signal);
            }
        }
    };
    records.retain(|record| is_running(record));
    if let Some(Interrupt { signal, only_for: child @ Some(_) }) = interrupt {
        signal_all(&records, signal, child);
    }
    let deadline = Instant::now() + if interrupt.is_some() { GRACE_AFTER_SIGNAL } else { GRACE };
    while !records.is_empty() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
        records.retain(|record| is_running(record));
    }
    if interrupt.is_some() {
        signal_all(&records, libc::SIGKILL, None);
    }
}

fn outcome_of(record: &[u8], is_running: bool) -> Outcome {
    let reason = record[record::REASON..HEADER].split(|&byte| byte == 0).next().unwrap_or_default();
    let (reason, runner) = (String::from_utf8_lossy(reason).into_owned(), field(record, "runner"));
    Outcome::Unchecked(match (record[record::STATE], &*field(record, "obstacle")) {
        (record::CHECKED, _) => return Outcome::Checked,
        (record::EXCUSED, _) => return Outcome::Excused(reason),
        (record::UNCHECKED, _) => reason,
        (record::STARTED, _) if is_running => {
            "it was still running at the end; have its test wait for it".into()
        }
        (record::STARTED, _) => {
            "it was killed, or ended by `_exit` or `exec`; let it exit, name the program that a launcher \
             starts, or for SIGINT and SIGTERM set LEAKHOUND_OPTIONS=report_on_interrupt=1"
                .into()
        }
        (_, "sanitized") => return Outcome::Excused("a sanitizer checks it".into()),
        _ if runner.starts_with("valgrind") => {
            return Outcome::Excused("Valgrind checks it".into());
        }
        (_, "static") => {
            "it is linked statically; link it dynamically, or test it with the allocator line"
                .into()
        }
        (_, "foreign") => {
            "it is not an executable for this machine's glibc; test it with the allocator line"
                .into()
        }
        (_, "privileged") => {
            "it is setuid or setgid, or has capabilities; test it with the allocator line".into()
        }
        (_, "script") => {
            "it is a script; name its interpreter, or the program that it starts".into()
        }
        _ if runner.is_empty() => {
            "the tracker was not loaded into it; test it with the allocator line".into()
        }
        _ => format!(
            "its runner, {runner}, did not start it, or did so as another user or in a sandbox; run it without that runner"
        ),
    })
}
