//! Tells the user's own code from a dependency's.

use std::path::Path;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Owner {
    /// There is no file to go by.
    #[default]
    Unknown,
    User,
    Dependency,
}

/// What the option `own_code` says of a frame. Its last matching item counts.
pub fn by_option(items: &str, file: Option<&str>, crate_name: Option<&str>) -> Option<Owner> {
    items.rsplit(',').map(str::trim).find_map(|item| {
        let (owner, item) =
            item.strip_prefix('!').map_or((Owner::User, item), |it| (Owner::Dependency, it));
        let matches = match item.contains(['/', '\\']) {
            true => file?.replace('\\', "/").contains(&item.replace('\\', "/")),
            false => crate_name? == item.replace('-', "_"),
        };
        matches.then_some(owner)
    })
}

/// Cargo's own layout shows a dependency, and so does the mark that it leaves in a vendored one.
/// `exists` looks at the file system, and `program` is the executable's crate.
pub fn by_file(file: &str, program: &str, exists: impl Fn(&Path) -> bool) -> Owner {
    let folders = Vec::from_iter(file.split(['/', '\\']));
    // `index.crates.io-HASH/name-1.2.3`, or `name-HASH/REVISION` for a repository.
    let is_cached = folders.windows(2).any(|pair| {
        let has_hash =
            pair[0].rsplit('-').next().is_some_and(|hash| hash.len() == 16 && is_hex(hash));
        has_hash && (package_of(pair[1]).is_some() || (pair[1].len() >= 7 && is_hex(pair[1])))
    });
    let is_dependency = is_cached || {
        let path = Path::new(file);
        if path.is_absolute() && exists(path) {
            path.ancestors().skip(1).any(|folder| exists(&folder.join(".cargo-checksum.json")))
        } else {
            // The path was remapped, or is another machine's. A workspace's own are mostly bare.
            let is_other = |name: &str| name.replace('-', "_") != program;
            let before_src = folders.split(|&it| it == "src").next().unwrap_or_default();
            folders.iter().filter_map(|it| package_of(it)).any(is_other)
                || before_src.iter().rev().nth(1) == Some(&"vendor")
        }
    };
    if is_dependency { Owner::Dependency } else { Owner::User }
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The name in a folder like `name-1.2.3`.
pub fn package_of(folder: &str) -> Option<&str> {
    let is_version = |text: &str| {
        let numbers = text.split(['-', '+']).next().unwrap_or_default().split('.');
        numbers.clone().count() == 3 && numbers.into_iter().all(|it| it.parse::<u64>().is_ok())
    };
    folder
        .match_indices('-')
        .find(|&(at, _)| is_version(&folder[at + 1..]))
        .map(|(at, _)| &folder[..at])
}

#[test]
fn a_folders_name_alone_makes_no_dependency() {
    let root = std::env::temp_dir().display().to_string();
    let is_dependency = |file: &str, on_disk: &[&str]| {
        let exists = |path: &Path| on_disk.iter().any(|end| path.ends_with(end));
        by_file(&file.replace('~', &root), "my_app", exists) == Owner::Dependency
    };
    for file in [
        "~/.cargo/registry/src/index.example-1949cf8c6b5b557f/a-b-1.2.3-rc.1/src/lib.rs",
        r"C:\c\git\checkouts\tokio-377c595163f99a10\dfe252d\tokio\src\lib.rs",
        "/cargo/registry/25cdd57fae9f0462/serde-1.0.1/src/lib.rs",
        "serde-1.0.1/src/de/mod.rs",
        "/elsewhere/vendor/serde/src/lib.rs",
    ] {
        assert!(is_dependency(file, &[]), "{file}");
    }
    assert!(is_dependency(
        "~/third_party/serde/src/lib.rs",
        &["lib.rs", "serde/.cargo-checksum.json"]
    ));
    for file in ["~/registry/src/lib.rs", "~/vendor/portal/src/lib.rs", "~/serde-1.0.1/src/lib.rs"]
    {
        assert!(!is_dependency(file, &["lib.rs"]), "{file}");
    }
    for file in
        ["src/vendor/a/b.rs", "crates/registry/src/lib.rs", "/build/my-app-0.1.0/src/main.rs"]
    {
        assert!(!is_dependency(file, &[]), "{file}");
    }
}

#[test]
fn the_option_names_crates_and_paths() {
    let owner = |file, name| by_option("my-lib, gen/, !gen/ffi/,", Some(file), Some(name));
    assert_eq!(owner("x.rs", "my_lib"), Some(Owner::User));
    assert_eq!(owner(r"a\gen\x.rs", "b"), Some(Owner::User));
    assert_eq!(owner("a/gen/ffi/x.rs", "my_lib"), Some(Owner::Dependency));
    assert_eq!(owner("my-lib.rs", "my_library"), None);
}
