//! Decides what a new program is given, and writes the record of one that is to be checked.

use std::ffi::CStr;
use std::io::Write;

use crate::executable::{Executable, Kind, names_a_sanitizer};
use crate::process::{Process, arrival};
use crate::record::{self, HEADER, is_same_target, target_of};
use crate::text::{self, Path, Strings, Text};
use crate::thread_name::Name;

/// A call of `exec` or of `posix_spawn`.
pub struct Start<'a> {
    pub executable: &'a Executable,
    pub arguments: Strings<'a>,
    pub environment: Strings<'a>,
    /// Where it will run, if not here.
    pub folder: Option<&'a [u8]>,
}

/// The two entries to add to an environment.
pub type Additions = [Text<2048>; 2];

type Id = Text<48>;

/// The programs that run the workspace's, or that only hand over to one that does.
fn is_driver(name: &[u8]) -> bool {
    matches!(name, b"cargo" | b"cargo-nextest" | b"rustdoc" | b"rustup")
}

impl Process {
    /// The plan's entry for the workspace's target that this file was built from.
    fn target_at(&self, path: &[u8]) -> Option<&'static [u8]> {
        let (name, _) = target_of(text::file_name(path));
        let is_it = |entry: &&[u8]| {
            entry[1..].split(|&byte| byte == b'/').next().is_some_and(|it| is_same_target(it, name))
        };
        self.is_built(path).then(|| self.plan.values("target").find(is_it))?
    }

    fn is_built(&self, path: &[u8]) -> bool {
        self.plan.values("folder").any(|folder| path.starts_with(folder))
    }

    fn is_checked(&self, path: &[u8]) -> bool {
        path == self.program
            || self.plan.values("program").any(|it| it == path)
            || self.target_at(path).is_some()
    }

    /// Whether this is cargo, or a tool of its, outside any test.
    fn is_driving(&self) -> bool {
        self.launch.is_empty() && is_driver(text::file_name(self.executable.bytes()))
    }

    /// Whether it is a test or a program, if a driver names it. It need not be the workspace's own.
    fn is_run_by_driver(&self, file: &Executable) -> bool {
        let (name, has_hash) = target_of(file.name());
        has_hash || name == b"rust_out" || self.is_checked(file.path.bytes())
    }

    /// The test that the calling thread works for.
    fn test(&self) -> Option<Name> {
        let runs_tests = self.record.is_some() || self.executable.bytes().ends_with(b"/rustdoc");
        match self.test {
            [] if runs_tests => self.thread_locals.current_name(self.executable.bytes()),
            test => Name::of(&[test]),
        }
    }

    /// False once the run is over, and for another user or in another root folder.
    fn is_within_reach(&self) -> bool {
        let relay = Path::of(&[self.folder, record::RELAY.as_bytes()]);
        // SAFETY: the path is a C string.
        relay.is_some_and(|path| unsafe { libc::access(path.c_str().as_ptr(), libc::R_OK) } == 0)
    }

    /// What lets a shell go on with the relay.
    pub fn additions_for_a_shell(&self, environment: Strings<'_>) -> Option<Additions> {
        let shell = Executable::open(b"/bin/sh", None)?;
        Start { executable: &shell, arguments: Strings(&[]), environment, folder: None }
            .prepare(self)
            .0
    }
}

/// Whether this process should have been launched, but its parent had no relay.
pub fn has_been_overlooked(process: &Process) -> bool {
    process.arrival == arrival::BLIND && process.is_checked(process.executable.bytes())
}

/// The record of a launch, which is withdrawn if the program does not start after all.
pub struct Pending(Path);

impl Pending {
    pub fn withdraw(&self) {
        // SAFETY: the path is a C string.
        unsafe { libc::unlink(self.0.c_str().as_ptr()) };
    }
}

impl Start<'_> {
    /// Compilers, build scripts, and nextest's listing of tests run none of the code to be checked.
    fn is_preparation(&self) -> bool {
        let (has, is_set) =
            (|word| self.arguments.has(word), |name| self.environment.variable(name).is_some());
        let emits = || self.arguments.iter().any(|it| it.to_bytes().starts_with(b"--emit="));
        (has(c"--crate-name") && emits())
            || (is_set("CARGO_CFG_TARGET_ARCH")
                && target_of(self.executable.name()).0.starts_with(b"build"))
            || (is_set("NEXTEST")
                && !is_set("NEXTEST_TEST_NAME")
                && has(c"--list")
                && has(c"terse"))
    }

    pub fn prepare(&self, process: &Process) -> (Option<Additions>, Option<Pending>) {
        // The variable is there if another run of the command is starting.
        if self.environment.variable(record::VARIABLE).is_some() || self.is_preparation() {
            return (None, None);
        }
        let (callee, preloaded) =
            (self.executable, self.environment.variable("LD_PRELOAD").unwrap_or_default());
        let is_driven = process.is_driving() && !is_driver(callee.name());
        let is_launch = process.is_checked(callee.path.bytes())
            || (is_driven
                && (process.is_run_by_driver(callee) || process.is_built(callee.path.bytes())));
        // A driver has to account for a program that it hands to a runner.
        let handed =
            self.arguments.iter().skip(1).filter(|_| is_driven && !is_launch).find_map(|word| {
                Executable::open(word.to_bytes(), self.folder)
                    .filter(|it| process.is_run_by_driver(it))
            });
        let program = handed.as_ref().or(is_launch.then_some(callee));
        let kind = if names_a_sanitizer(preloaded) {
            Kind::Sanitized
        } else {
            callee.kind(process.loader)
        };
        let has_tracker =
            is_launch && matches!(kind, Kind::Dynamic | Kind::OtherGlibc) && !callee.is_script();

        let test = process.test();
        let test = test.as_ref().map_or(&[][..], Name::bytes);
        let id = program.and_then(|_| new_id());
        let pending = program.zip(id.as_ref()).and_then(|(program, id)| {
            let obstacle = match kind {
                _ if handed.is_some() => obstacle(program.kind(process.loader)),
                _ if callee.is_script() => "script",
                kind => obstacle(kind),
            };
            let runner = if handed.is_some() { callee.name() } else { b"" };
            self.write_record(
                process,
                id,
                program,
                &[("test", test), ("obstacle", obstacle.as_bytes()), ("runner", runner)],
            )
        });
        if let Some(target) =
            program.filter(|_| pending.is_none()).and_then(|it| process.target_at(it.path.bytes()))
        {
            process.plan.mark(target.as_ptr(), record::MISSED);
        }

        // Between cargo and a test, the relay has to get through. Below a test, it only may.
        let is_outside_tests = process.launch.is_empty();
        let arrival = match kind {
            _ if has_tracker && pending.is_some() => Some(arrival::LAUNCHED),
            Kind::Dynamic => Some(arrival::PASSED_ON),
            Kind::OtherGlibc if is_outside_tests => Some(arrival::PASSED_ON),
            Kind::Static if is_outside_tests && !is_launch => Some(arrival::BLIND),
            _ => None,
        };
        if is_outside_tests && is_driver(callee.name()) && arrival != Some(arrival::PASSED_ON) {
            process.plan.set(record::WENT_BLIND, 1);
        }
        let additions = arrival.filter(|_| process.is_within_reach()).and_then(|arrival| {
            let mut libraries = Text::of(&[b"LD_PRELOAD="])?;
            if arrival == arrival::LAUNCHED {
                [process.folder, record::TRACKER.as_bytes(), b":"]
                    .iter()
                    .try_for_each(|it| libraries.push(it))?;
            }
            let separator: &[u8] = if preloaded.is_empty() { b"" } else { b":" };
            [preloaded, separator, process.folder, record::RELAY.as_bytes()]
                .iter()
                .try_for_each(|it| libraries.push(it))?;
            let launch = id.as_ref().map_or(process.launch, Id::bytes);
            let program = program.map_or(process.program, |it| it.path.bytes());
            let variable = [
                record::VARIABLE.as_bytes(),
                b"=",
                &[arrival],
                launch,
                b"\n",
                test,
                b"\n",
                program,
            ];
            Some([libraries, Text::of(&variable)?])
        });
        (additions, pending)
    }

    fn write_record(
        &self,
        process: &Process,
        id: &Id,
        program: &Executable,
        more: &[(&str, &[u8])],
    ) -> Option<Pending> {
        let path = Path::of(&[process.folder, id.bytes(), record::SUFFIX.as_bytes()])?;
        let mut file = text::open(path.c_str(), libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL)?;
        // Cargo names the package of a test. A binary that a test starts may be another package's.
        let in_plan = process.target_at(program.path.bytes()).map(text::file_name);
        let inherited = process
            .record
            .filter(|_| program.path.bytes() == process.program)
            .and_then(|it| it.values("package").next());
        let from_cargo = self
            .environment
            .variable("CARGO_PKG_NAME")
            .filter(|_| process.launch.is_empty() || program.path.bytes() == process.program);
        let fields = [
            ("program", program.path.bytes()),
            ("package", inherited.or(from_cargo).or(in_plan).unwrap_or_default()),
            ("parent", process.launch),
            ("journal", &path.bytes()[..path.bytes().len() - record::SUFFIX.len()]),
        ];
        let settings = ["options", "project", "seen", "quiet", "page"]
            .into_iter()
            .filter_map(|name| Some((name, process.plan.values(name).next()?)));
        let is_outermost = process.launch.is_empty()
            || (process.record.is_none() && program.path.bytes() == process.program);
        let outermost = process.plan.values("outermost_defaults").filter(|_| is_outermost);
        let mut fields = fields
            .into_iter()
            .chain(more.iter().copied())
            .chain(outermost.map(|it| ("defaults", it)))
            .chain(settings);
        file.write_all(&[0; HEADER]).ok()?;
        fields
            .try_for_each(|(name, value)| {
                [name.as_bytes(), b"=", value, b"\0"].iter().try_for_each(|it| file.write_all(it))
            })
            .ok()?;
        drop(fields);
        file.write_all(b"\0").ok().map(|()| Pending(path))
    }
}

/// The command has the words for each.
fn obstacle(kind: Kind) -> &'static str {
    match kind {
        Kind::Dynamic | Kind::OtherGlibc => "",
        Kind::Static => "static",
        Kind::Foreign => "foreign",
        Kind::Privileged => "privileged",
        Kind::Sanitized => "sanitized",
    }
}

fn new_id() -> Option<Id> {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the first call fills `now`, and the second has no preconditions.
    let thread = unsafe {
        libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut now);
        libc::syscall(libc::SYS_gettid)
    };
    Id::format(format_args!("{:012}{:09}-{thread}", now.tv_sec, now.tv_nsec))
}

/// The bytes of a C string that may be null.
///
/// # Safety
/// It is null, or a C string that outlives the result.
pub unsafe fn bytes_of<'a>(text: *const libc::c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise is passed on.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())
}
