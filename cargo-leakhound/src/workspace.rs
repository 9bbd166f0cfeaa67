//! What cargo says of the workspace.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::arguments::Arguments;
use crate::settings;

#[derive(Deserialize, Default)]
pub struct Workspace {
    pub packages: Vec<Package>,
    workspace_root: PathBuf,
    #[serde(default)]
    metadata: Value,
    target_directory: Option<PathBuf>,
    /// Cargo has had this since version 1.91.
    build_directory: Option<PathBuf>,
}

#[derive(Deserialize)]
pub struct Package {
    pub name: String,
    pub targets: Vec<Target>,
    manifest_path: PathBuf,
    #[serde(default)]
    metadata: Value,
}

#[derive(Deserialize)]
pub struct Target {
    pub name: String,
    pub kind: Vec<String>,
}

impl Target {
    pub fn is(&self, kinds: &[&str]) -> bool {
        self.kind.iter().any(|kind| kinds.contains(&kind.as_str()))
    }
}

pub fn cargo() -> OsString {
    std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into())
}

impl Workspace {
    pub fn ask_cargo(arguments: &Arguments) -> anyhow::Result<Self> {
        let mut command = Command::new(cargo());
        command.args(["metadata", "--no-deps", "--format-version=1"]).stdin(Stdio::null());
        for name in ["--manifest-path", "--config", "-Z"] {
            arguments.cargo_options(name).for_each(|value| _ = command.arg(name).arg(value));
        }
        command.envs(arguments.cargo_options("--target-dir").map(|it| ("CARGO_TARGET_DIR", it)));
        let output = command.output().context("cannot run cargo")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    /// Settings that would be passed over are refused.
    pub fn apply_settings(&self, arguments: &mut Arguments) -> anyhow::Result<()> {
        let mut found = self.metadata.get("leakhound").map(|table| ("workspace", table));
        for package in &self.packages {
            let Some(table) = package.metadata.get("leakhound") else { continue };
            ensure!(
                found.is_none()
                    && self.packages.len() == 1
                    && package.manifest_path.parent() == Some(&self.workspace_root),
                "[package.metadata.leakhound] in {:?} is only for a lone package; move it to [workspace.metadata.leakhound]",
                package.manifest_path
            );
            found = Some(("package", table));
        }
        let Some((kind, table)) = found else { return Ok(()) };
        settings::apply(table, &self.workspace_root, arguments).with_context(|| {
            format!("[{kind}.metadata.leakhound] in {:?}", self.workspace_root.join("Cargo.toml"))
        })
    }

    /// Where cargo puts executables, with no link in the paths.
    pub fn folders(&self) -> impl Iterator<Item = PathBuf> {
        [&self.target_directory, &self.build_directory].into_iter().flatten().map(|it| resolve(it))
    }

    /// Those that a test can start come first.
    pub fn targets(&self) -> Vec<(&Package, &Target)> {
        let all = self
            .packages
            .iter()
            .flat_map(|package| package.targets.iter().map(move |it| (package, it)));
        let mut all = Vec::from_iter(all.filter(|it| !it.1.is(&["custom-build"])));
        all.sort_by_key(|it| !it.1.is(&["bin", "example"]));
        all
    }
}

/// The folder may not exist yet.
fn resolve(path: &Path) -> PathBuf {
    let resolved =
        |above: &Path| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?));
    path.ancestors().find_map(resolved).unwrap_or_else(|| path.to_owned())
}
