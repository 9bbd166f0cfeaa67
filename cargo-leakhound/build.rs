//! Builds the library that the command preloads. It is optimised, whatever this build's profile is.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let variable = |name| env::var(name).unwrap_or_default();
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    let (library, tracker) =
        (out.join("preload.so"), Path::new(leakhound::__private::SOURCE_FOLDER));
    println!("cargo::rustc-env=TARGET={target}");
    println!("cargo::rerun-if-changed=preload");
    // Where there is no such library, the command says that it cannot work.
    if !["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"].contains(&target.as_str()) {
        return fs::write(library, []);
    }

    let source = Path::new(&variable("CARGO_MANIFEST_DIR")).join("preload/lib.rs");
    let manifest = format!(
        r#"
        package = {{ name = "leakhound-preload", version = "0.0.0", edition = "2024", rust-version = "1.85" }}
        workspace = {{}}
        lib = {{ path = {source:?}, crate-type = ["cdylib"] }}
        dependencies = {{ leakhound = {{ path = {tracker:?}, default-features = false }} }}
        profile.release = {{ codegen-units = 4, strip = "debuginfo" }}
        "#
    );
    fs::write(out.join("Cargo.toml"), manifest)?;
    // The outer build has fetched every dependency, mostly at the versions in this file.
    if let Ok(versions) = fs::read(tracker.join("Cargo.lock")) {
        fs::write(out.join("Cargo.lock"), versions)?;
    }
    let build = |is_offline: bool| {
        let mut cargo = Command::new(variable("CARGO"));
        cargo.current_dir(&out).args([
            "build",
            "--release",
            "--target",
            &target,
            "--target-dir",
            "target",
        ]);
        cargo
            .args(is_offline.then_some("--offline"))
            .env("CARGO_ENCODED_RUSTFLAGS", "--cfg=leakhound_preload");
        cargo.env("CARGO_BUILD_BUILD_DIR", "target").env_remove("RUSTC_WORKSPACE_WRAPPER");
        cargo.status().map(|status| status.success())
    };
    if !build(true)?
        && !(fs::write(out.join("Cargo.lock"), "").is_ok() && (build(true)? || build(false)?))
    {
        return Err(io::Error::other("the library to preload does not build"));
    }
    fs::copy(out.join(format!("target/{target}/release/libleakhound_preload.so")), library)
        .map(drop)
}
