//! Runs a child process under a timeout, and reads its report.
#![allow(dead_code, reason = "each test binary uses its own part")]

use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use regex_lite::Regex;
use wait_timeout::ChildExt;

pub const TIMEOUT: Duration = Duration::from_secs(120);

/// A command for a program of this target, through its emulator if it has one.
pub fn target_command(program: &Path) -> Command {
    let mut command = match std::env::var_os("LEAKHOUND_TEST_RUNNER") {
        Some(runner) => {
            let mut command = Command::new(runner);
            command.arg(program);
            command
        }
        None => Command::new(program),
    };
    command.env_remove("LEAKHOUND_OPTIONS").env_remove("LSAN_OPTIONS").env("RUST_BACKTRACE", "0");
    command
}

pub struct Run {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        Self::within(TIMEOUT, command)
    }

    pub fn within(timeout: Duration, command: &mut Command) -> Self {
        let [mut stdout, mut stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command.stdin(Stdio::null()).stdout(stdout.try_clone().unwrap());
        let mut child = command.stderr(stderr.try_clone().unwrap()).spawn().unwrap();
        let status = child.wait_timeout(timeout).unwrap();
        if status.is_none() {
            child.kill().unwrap();
        }
        child.wait().unwrap();
        let [stdout, stderr] = [&mut stdout, &mut stderr].map(|file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        });
        let status = status.unwrap_or_else(|| panic!("{command:?} hung:\n{stdout}\n{stderr}"));
        Self { status, stdout, stderr }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.status.code(),
            Some(code),
            "{}\n{}\n{}",
            self.status,
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn aborts(self) -> Self {
        #[cfg(unix)]
        let is_abort =
            std::os::unix::process::ExitStatusExt::signal(&self.status) == Some(libc::SIGABRT);
        // std aborts with a "fast fail", which has this status.
        #[cfg(windows)]
        let is_abort = self.status.code() == Some(0xC000_0409_u32 as i32);
        assert!(is_abort, "{}\n{}", self.status, self.stderr);
        self
    }

    #[track_caller]
    pub fn segfaults(self) -> Self {
        #[cfg(unix)]
        let is_fault =
            std::os::unix::process::ExitStatusExt::signal(&self.status) == Some(libc::SIGSEGV);
        #[cfg(windows)]
        let is_fault = self.status.code() == Some(0xC000_0005_u32 as i32);
        assert!(is_fault, "{}\n{}", self.status, self.stderr);
        self
    }

    #[track_caller]
    pub fn runs_clean(self) -> Self {
        assert_eq!(self.stderr, "", "{}", self.stdout);
        self.exits(0)
    }

    #[track_caller]
    pub fn leaks(self, bytes: usize, blocks: usize) -> Self {
        let summary = format!(
            r"^SUMMARY: LeakSanitizer: {bytes} byte\(s\) leaked in {blocks} allocation\(s\)\.$"
        );
        self.says(&summary).exits(23)
    }

    /// `pattern` is matched against stderr, with `^` and `$` at each line.
    #[track_caller]
    pub fn says(self, pattern: &str) -> Self {
        assert!(
            lines(pattern).is_match(&self.stderr),
            "no {pattern} in ({}):\n{}\n{}",
            self.status,
            self.stderr,
            self.stdout
        );
        self
    }

    #[track_caller]
    pub fn never_says(self, pattern: &str) -> Self {
        assert!(!lines(pattern).is_match(&self.stderr), "{pattern} is in:\n{}", self.stderr);
        self
    }

    /// The first group of each match in stderr.
    pub fn all(&self, pattern: &str) -> Vec<String> {
        lines(pattern).captures_iter(&self.stderr).map(|groups| groups[1].to_owned()).collect()
    }

    #[track_caller]
    pub fn first(&self, pattern: &str) -> String {
        self.all(pattern)
            .into_iter()
            .next()
            .unwrap_or_else(|| panic!("no {pattern} in:\n{}", self.stderr))
    }
}

pub fn lines(pattern: &str) -> Regex {
    Regex::new(&format!("(?m){pattern}")).unwrap()
}

/// Whether this target has a reachability scan.
pub const HAS_SCAN: bool = !cfg!(leakhound_portable)
    && (cfg!(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))
        || cfg!(all(windows, target_arch = "x86_64")));
