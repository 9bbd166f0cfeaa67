//! Builds the two libraries that the command preloads. They are optimised, whatever this build's
//! profile is.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let variable = |name| env::var(name).unwrap_or_default();
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    let tracker = Path::new(leakhound::__private::SOURCE_FOLDER);
    let libraries = [
        (
            "preload",
            format!(
                "leakhound = {{ path = {tracker:?}, default-features = false, features = [\"profile\"] }}"
            ),
        ),
        ("relay", "libc = '0.2.172'".to_owned()),
    ];
    for source in ["preload", "relay", "src/record.rs"] {
        println!("cargo::rerun-if-changed={source}");
    }
    // Where there are no such libraries, the command says that it cannot work.
    if !["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"].contains(&target.as_str()) {
        return libraries
            .iter()
            .try_for_each(|(name, _)| fs::write(out.join(format!("{name}.so")), []));
    }

    let workspace = r#"
        workspace = { members = ["preload", "relay"], resolver = "3" }
        profile.release = { codegen-units = 4, strip = "debuginfo" }
        "#;
    fs::write(out.join("Cargo.toml"), workspace)?;
    for (name, dependency) in &libraries {
        let source = Path::new(&variable("CARGO_MANIFEST_DIR")).join(name).join("lib.rs");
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
    // The outer build has fetched every dependency, mostly at the versions in this file.
    if let Ok(versions) = fs::read(tracker.join("Cargo.lock")) {
        fs::write(out.join("Cargo.lock"), versions)?;
    }
    let build = |is_offline: bool| {
        let mut cargo = Command::new(variable("CARGO"));
        cargo.current_dir(&out).args(["build", "--release", "--target", &target]);
        cargo.args(["--target-dir", "target"]).args(is_offline.then_some("--offline"));
        cargo.env("CARGO_ENCODED_RUSTFLAGS", "--cfg=leakhound_preload");
        cargo.env("CARGO_BUILD_BUILD_DIR", "target").env_remove("RUSTC_WORKSPACE_WRAPPER");
        cargo.status().map(|status| status.success())
    };
    if !build(true)?
        && !(fs::write(out.join("Cargo.lock"), "").is_ok() && (build(true)? || build(false)?))
    {
        return Err(io::Error::other("the libraries to preload do not build"));
    }
    libraries.iter().try_for_each(|(name, _)| {
        let built = out.join(format!("target/{target}/release/libleakhound_{name}.so"));
        fs::copy(built, out.join(format!("{name}.so"))).map(drop)
    })
}
