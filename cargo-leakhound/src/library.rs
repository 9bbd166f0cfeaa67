//! Puts the libraries that are preloaded where no other user can change them.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use crate::record;

/// Each one's name in a run's folder, and its contents, which are empty on a target that has none.
const ALL: [(&str, &[u8]); 2] = [
    (record::TRACKER, include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"))),
    (record::RELAY, include_bytes!(concat!(env!("OUT_DIR"), "/relay.so"))),
];
pub const IS_BUILT: bool = !ALL[0].1.is_empty();

/// They stay there afterwards, so that the next run need not write them.
#[derive(Debug)]
pub struct Libraries {
    folder: PathBuf,
    files: Vec<PathBuf>,
}

impl Libraries {
    pub fn install() -> anyhow::Result<Self> {
        let user = fs::metadata("/proc/self").context("/proc is not mounted")?.uid();
        let variable =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
        let in_cache =
            cache.and_then(|cache| install_in(&cache.join("cargo-leakhound"), user).ok());
        let in_temp =
            || install_in(&std::env::temp_dir().join(format!("cargo-leakhound-{user}")), user);
        in_cache
            .map_or_else(in_temp, Ok)
            .context("there is no safe place for the libraries to preload")
    }

    /// The relay finds its run by the path through which it was loaded.
    pub fn new_run_folder(&self) -> anyhow::Result<tempfile::TempDir> {
        let folder = tempfile::Builder::new().prefix("run.").tempdir_in(&self.folder)?;
        fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        for ((name, _), file) in ALL.iter().zip(&self.files) {
            std::os::unix::fs::symlink(file, folder.path().join(name))?;
        }
        Ok(folder)
    }
}

fn install_in(folder: &Path, user: u32) -> anyhow::Result<Libraries> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let folder = folder.canonicalize()?;
    ensure!(!folder.to_string_lossy().contains([' ', ':']), "LD_PRELOAD cannot name {folder:?}");
    for (depth, path) in folder.ancestors().enumerate() {
        let metadata = fs::metadata(path)?;
        // In a sticky folder, others cannot rename what is ours.
        let is_closed =
            metadata.mode() & 0o022 == 0 || (depth != 0 && metadata.mode() & 0o1000 != 0);
        ensure!(
            is_closed && [0, user].contains(&metadata.uid()),
            "other users can write to {path:?}"
        );
    }
    // The run's own files go here too.
    tempfile::tempfile_in(&folder)?;
    let install = |&(name, bytes): &(&str, &[u8])| {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(bytes);
        let path = folder.join(format!("leakhound-{hash:016x}-{name}"));
        if !fs::read(&path).is_ok_and(|found| found == bytes) {
            let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
            draft.write_all(bytes)?;
            draft.persist(&path)?;
        }
        Ok(path)
    };
    Ok(Libraries { files: ALL.iter().map(install).collect::<anyhow::Result<_>>()?, folder })
}

#[test]
fn a_folder_that_others_can_write_to_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let user = folder.path().metadata().unwrap().uid();
    let run = install_in(&folder.path().join("cache"), user).unwrap().new_run_folder().unwrap();
    assert!(ALL.iter().all(|(name, bytes)| fs::read(run.path().join(name)).unwrap() == *bytes));
    fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o777))
        .unwrap();
    let error = install_in(&folder.path().join("cache"), user).unwrap_err();
    assert!(error.to_string().starts_with("other users can write to"));
}
