//! Declares tests, and starts the programs that they watch.

use std::ffi::OsStr;
use std::hint::black_box;
use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Completion, Trial};

use crate::support::{Run, target_command};

const PROGRAM: &str = "LEAKHOUND_TEST_PROGRAM";

/// What a test cannot do without.
#[derive(Clone, Copy, Debug)]
#[allow(dead_code, reason = "each target has its own tests")]
pub enum Need {
    /// A platform with a reachability scan.
    Scan,
    NoScan,
    /// The cargo feature `profile`.
    Profile,
    /// To run on the real Linux kernel, and not under an emulator.
    Native,
    Glibc,
    X86_64,
    /// To build the programs in `tests/fixtures`. That takes minutes, so such a test is ignored
    /// unless `.ci/fixtures` asks for it.
    Fixtures,
    /// To run as root.
    Root,
    /// A program on the `PATH`, and an argument with which it succeeds.
    Tool(&'static str, &'static str),
}

pub const GDB: Need = Need::Tool("gdb", "--version");

impl Need {
    fn is_met(self) -> bool {
        match self {
            Self::Scan => crate::support::HAS_SCAN,
            Self::Glibc => cfg!(all(target_os = "linux", target_env = "gnu")),
            Self::X86_64 => cfg!(target_arch = "x86_64"),
            Self::Profile => cfg!(feature = "profile"),
            Self::Root => Command::new("id").arg("-u").output().is_ok_and(|id| id.stdout == b"0\n"),
            Self::NoScan => !crate::support::HAS_SCAN,
            Self::Native => {
                cfg!(target_os = "linux") && std::env::var_os("LEAKHOUND_TEST_RUNNER").is_none()
            }
            Self::Fixtures => Self::Glibc.is_met() && Self::Native.is_met(),
            Self::Tool(name, argument) => {
                Command::new(name).arg(argument).output().is_ok_and(|run| run.status.success())
            }
        }
    }
}

pub struct Test {
    pub path: &'static str,
    pub needs: &'static [Need],
    pub run: fn(),
}

/// An entry of a module's `TESTS`: a function, and what it needs. One that is not listed is dead
/// code, which fails the lints.
macro_rules! test {
    ($name:ident $(, $need:expr)* $(,)?) => {
        Test { path: concat!(module_path!(), "::", stringify!($name)), needs: &[$($need),*], run: $name }
    };
}

/// A test that does not apply to this target is left out. One that lacks a tool is skipped aloud,
/// and fails in CI.
fn trial(&Test { path, needs, run: test }: &Test) -> Option<Trial> {
    let (tools, platform): (Vec<Need>, Vec<Need>) =
        needs.iter().partition(|need| matches!(need, Need::Tool(..) | Need::Root));
    let run = move || match tools.iter().find(|tool| !tool.is_met()) {
        Some(missing) if std::env::var_os("CI").is_some() => {
            Err(format!("{missing:?} is missing").into())
        }
        Some(missing) => Ok(Completion::ignored_with(format!("{missing:?} is missing"))),
        None => {
            test();
            Ok(Completion::Completed)
        }
    };
    let name = path.split_once("::").unwrap().1;
    let is_slow = needs.iter().any(|need| matches!(need, Need::Fixtures));
    let applies = platform.iter().all(|need| need.is_met());
    applies.then(|| Trial::ignorable_test(name, run).with_ignored_flag(is_slow))
}

pub fn run_tests(modules: &[&[Test]]) -> ExitCode {
    let trials = modules.iter().copied().flatten().filter_map(trial).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// A program is named by its distance from this function, which is the same in every process.
fn anchor() -> usize {
    (chosen_program as *const ()).addr()
}

pub fn chosen_program() -> Option<fn()> {
    let distance: usize = std::env::var(PROGRAM).ok()?.parse().unwrap();
    // SAFETY: `Program::new` measured the distance to a `fn()` in this same executable.
    Some(unsafe { std::mem::transmute::<usize, fn()>(anchor().wrapping_add(distance)) })
}

pub struct Program {
    pub command: Command,
}

impl Program {
    pub fn new(main: fn()) -> Self {
        Self::started_by(target_command(&std::env::current_exe().unwrap()), main)
    }

    /// `command` ends up running this executable, or a copy of it.
    pub fn started_by(mut command: Command, main: fn()) -> Self {
        command.env(PROGRAM, (main as usize).wrapping_sub(anchor()).to_string());
        Self { command }
    }

    /// Runs under gdb, which is given `commands` and then prints a backtrace.
    pub fn under_gdb(main: fn(), commands: &[&str]) -> Self {
        let mut gdb = Command::new("gdb");
        gdb.args(["-nx", "-batch"])
            .args(commands.iter().chain(&["backtrace"]).flat_map(|command| ["-ex", command]));
        gdb.arg(std::env::current_exe().unwrap());
        Self::started_by(gdb, main)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn options(self, options: &str) -> Self {
        self.env("LEAKHOUND_OPTIONS", options)
    }

    pub fn run(mut self) -> Run {
        Run::of(&mut self.command)
    }
}

pub fn run(main: fn()) -> Run {
    Program::new(main).run()
}

pub fn run_with(options: &str, main: fn()) -> Run {
    Program::new(main).options(options).run()
}

/// Runs `work` on a thread that ends, and so leaves no stale pointer behind.
pub fn on_a_thread(work: impl FnOnce() + Send + 'static) {
    std::thread::spawn(work).join().unwrap();
}

/// Starts a thread that the tracker knows. It learns of a thread from an allocation, and an old std
/// makes none to start one.
#[allow(dead_code, reason = "only Linux has such tests")]
pub fn spawn_known<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> std::thread::JoinHandle<T> {
    std::thread::spawn(|| {
        drop(black_box(Box::new(0)));
        work()
    })
}

#[inline(never)]
pub fn leak(bytes: usize) {
    std::mem::forget(black_box(vec![b'x'; bytes]));
}

/// A block that nothing owns yet.
#[inline(never)]
pub fn block(bytes: usize) -> *mut u8 {
    black_box(Box::into_raw(vec![7_u8; bytes].into_boxed_slice()).cast())
}

/// A program that leaks 33 bytes.
pub fn leak_once() {
    on_a_thread(|| leak(33));
}

pub fn sleep_for_ever() -> ! {
    loop {
        std::thread::park();
    }
}
