//! Builds the two libraries that the command preloads. They are optimised, whatever this build's
//! profile is.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const LIBRARIES: [&str; 2] = ["preload", "relay"];
/// Each setting is given, so that none comes from the user's release profile. Reports need the symbols.
const WORKSPACE: &str = r#"
workspace = { members = ["preload", "relay"], resolver = "3" }

[profile.preloaded]
inherits = "release"
opt-level = 3
codegen-units = 4
debug = false
debug-assertions = false
incremental = false
lto = false
panic = "unwind"
strip = "debuginfo"
# These draw one picture for a report.
package = { inferno.opt-level = 0, quick-xml.opt-level = 0, num-format.opt-level = 0, zerocopy.opt-level = 0 }
"#;

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

fn main() -> io::Result<()> {
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    for source in ["preload", "relay", "src/record.rs"] {
        println!("cargo::rerun-if-changed={source}");
    }
    // Where there are no such libraries, the command says that it cannot work.
    if !["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"].contains(&target.as_str()) {
        return LIBRARIES.iter().try_for_each(|name| fs::write(out.join(format!("{name}.so")), []));
    }
    let own = PathBuf::from(variable("CARGO_MANIFEST_DIR"));
    let tracker = find_tracker(&own);
    for source in tracker.iter().flat_map(|it| [it.join("src"), it.join("Cargo.toml")]) {
        println!("cargo::rerun-if-changed={}", source.display());
    }
    write_manifests(&out, &own, tracker.as_deref())?;

    let locked =
        [&own].into_iter().chain(&tracker).find_map(|it| fs::read(it.join("Cargo.lock")).ok());
    let locked = locked.unwrap_or_default();
    // What is on this machine comes first: at the locked versions, and then at any.
    let attempts = [(&locked[..], true), (&[], true), (&locked, false), (&[], false)];
    for (versions, is_offline) in attempts.into_iter().filter(|it| it.1 || !must_stay_offline()) {
        fs::write(out.join("Cargo.lock"), versions)?;
        if cargo_build(&out, &own, tracker.as_deref())
            .args(is_offline.then_some("--offline"))
            .status()?
            .success()
        {
            return LIBRARIES.iter().try_for_each(|name| {
                let built = out.join(format!("target/{target}/preloaded/libleakhound_{name}.so"));
                fs::copy(built, out.join(format!("{name}.so"))).map(drop)
            });
        }
    }
    Err(io::Error::other(
        "the libraries to preload do not build; if this is offline, run `cargo fetch` first",
    ))
}

/// The library's source, if it is in the same checkout, or was unpacked or vendored beside this crate.
fn find_tracker(own: &Path) -> Option<PathBuf> {
    let (above, version) = (own.parent()?, variable("CARGO_PKG_VERSION"));
    let is_tracker = |folder: &PathBuf| {
        let manifest = fs::read_to_string(folder.join("Cargo.toml")).unwrap_or_default();
        let has_line = |line: &str| manifest.lines().any(|it| it == line);
        has_line("name = \"leakhound\"") && has_line(&format!("version = \"{version}\""))
    };
    [above.to_owned(), above.join(format!("leakhound-{version}")), above.join("leakhound")]
        .into_iter()
        .find(is_tracker)
}

fn write_manifests(out: &Path, own: &Path, tracker: Option<&Path>) -> io::Result<()> {
    let source = tracker.map_or(format!("version = '={}'", variable("CARGO_PKG_VERSION")), |it| {
        format!("path = {it:?}")
    });
    let dependencies = [
        format!("leakhound = {{ {source}, default-features = false, features = ['profile'] }}"),
        "libc = '0.2.172'".to_owned(),
    ];
    for (name, dependency) in LIBRARIES.iter().zip(dependencies) {
        let source = own.join(name).join("lib.rs");
        let manifest = format!(
            r#"
            package = {{ name = "leakhound-{name}", version = "0.0.0", edition = "2024", rust-version = "1.85" }}
            lib = {{ path = {source:?}, crate-type = ["cdylib"] }}
            dependencies = {{ {dependency} }}
            "#
        );
        fs::create_dir_all(out.join(name))?;
        fs::write(out.join(name).join("Cargo.toml"), manifest)?;
    }
    fs::write(out.join("Cargo.toml"), WORKSPACE)
}

fn cargo_build(out: &Path, own: &Path, tracker: Option<&Path>) -> Command {
    let mut cargo = Command::new(variable("CARGO"));
    // From this folder, cargo finds the same configuration as the outer one, with any vendored sources.
    cargo.current_dir(own).args(["build", "--profile=preloaded", "--target", &variable("TARGET")]);
    cargo.arg("--manifest-path").arg(out.join("Cargo.toml"));
    cargo
        .envs(["CARGO_TARGET_DIR", "CARGO_BUILD_BUILD_DIR"].map(|name| (name, out.join("target"))));
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let folders = home.as_deref().into_iter().chain(own.parent()).chain(tracker).chain([out]);
    let unnamed =
        folders.map(|folder| format!("\x1f--remap-path-prefix={}=leakhound", folder.display()));
    cargo.env(
        "CARGO_ENCODED_RUSTFLAGS",
        format!("--cfg=leakhound_preload{}", String::from_iter(unnamed)),
    );
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
    cargo
}

/// Cargo does not tell a build script of these flags, so they are read from its command line.
fn must_stay_offline() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap_or_default();
    let words = fs::read(format!("/proc/{}/cmdline", parent.trim())).unwrap_or_default();
    words.split(|&byte| byte == 0).any(|word| word == b"--frozen" || word == b"--offline")
}
