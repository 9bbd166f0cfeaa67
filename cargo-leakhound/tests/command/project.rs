//! Writes small projects, and runs the command in them.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use crate::support::Run;

pub const COMMAND: &str = env!("CARGO_BIN_EXE_cargo-leakhound");
pub const FREES_TWICE: &str = r#"
unsafe extern "C" { fn malloc(size: usize) -> *mut u8; fn free(block: *mut u8); }
fn free_twice() { unsafe { let block = malloc(77); free(block); free(block) } }
"#;

/// A statement that loses one block, whose size tells it apart in a report.
pub fn leak(size: usize) -> String {
    format!("std::mem::forget(std::hint::black_box(vec![1_u8; {size}]));")
}

pub fn test(name: &str, body: &str) -> String {
    format!("#[test]\nfn {name}() {{ {body} }}\n")
}

pub fn main(body: &str) -> String {
    format!("fn main() {{ {body} }}\n")
}

pub fn doc_test(item: &str, body: &str) -> String {
    format!("/// ```\n/// {body}\n/// ```\npub fn {item}() {{}}\n")
}

pub fn manifest(name: &str, edition: u32, more: &str) -> String {
    format!("[package]\nname = '{name}'\nedition = '{edition}'\n{more}")
}

/// In CI it has to be there.
pub fn has_nextest() -> bool {
    let has =
        Command::new("cargo").args(["nextest", "--version"]).output().unwrap().status.success();
    assert!(has || std::env::var_os("CI").is_none());
    has
}

/// A package named `app`, unless it is given another manifest.
pub struct Project(tempfile::TempDir);

impl Project {
    pub fn new(files: &[(&str, &str)]) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        project.write("Cargo.toml", &manifest("app", 2024, ""));
        files.iter().for_each(|(path, text)| project.write(path, text));
        project
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, path: &str, text: &str) {
        let path = self.root().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, text).unwrap();
        if text.starts_with("#!/") {
            std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
        }
    }

    pub fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.root().join(path)).unwrap_or_default()
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.root()).env("RUST_BACKTRACE", "0");
        for name in
            ["CARGO_TARGET_DIR", "GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "LEAKHOUND_OPTIONS"]
        {
            command.env_remove(name);
        }
        command
    }

    pub fn leakhound(&self, line: &str) -> Command {
        let mut command = self.command(COMMAND);
        command.arg("leakhound").args(line.split(' '));
        command
    }

    pub fn check(&self, line: &str) -> Run {
        Run::of(&mut self.leakhound(line))
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> Run {
        Run::of(self.command("sh").args(["-c", script])).exits(0)
    }
}
