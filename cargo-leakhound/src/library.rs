//! Puts the library that is preloaded where no other user can change it.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

/// It is empty on a target that has none.
pub static BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));

/// It stays there afterwards, since a program that was started with it may outlive this command.
pub fn install() -> anyhow::Result<PathBuf> {
    let user = fs::metadata("/proc/self").context("/proc is not mounted")?.uid();
    let variable =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let in_cache = cache.and_then(|cache| install_in(&cache.join("cargo-leakhound"), user).ok());
    let in_temp =
        || install_in(&std::env::temp_dir().join(format!("cargo-leakhound-{user}")), user);
    in_cache.map_or_else(in_temp, Ok).context("there is no safe place for the library to preload")
}

fn install_in(folder: &Path, user: u32) -> anyhow::Result<PathBuf> {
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
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(BYTES);
    let path = folder.join(format!("libleakhound-{hash:016x}.so"));
    if !fs::read(&path).is_ok_and(|bytes| bytes == BYTES) {
        let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
        draft.write_all(BYTES)?;
        draft.persist(&path)?;
    }
    Ok(path)
}

#[test]
fn a_folder_that_others_can_write_to_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let user = folder.path().metadata().unwrap().uid();
    assert_eq!(fs::read(install_in(&folder.path().join("cache"), user).unwrap()).unwrap(), BYTES);
    fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o777))
        .unwrap();
    let error = install_in(&folder.path().join("cache"), user).unwrap_err();
    assert!(error.to_string().starts_with("other users can write to"));
}
