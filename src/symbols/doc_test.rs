//! Finds the file and the line at which a doc test starts.

use std::path::Path;

/// `name` is rustdoc's for the test, if that is known. Else a `function` of the test may have both in its
/// name, with each sign of the path as `_`.
pub fn place(
    name: Option<&str>,
    function: &str,
    exists: impl Fn(&Path) -> bool,
) -> Option<(String, u32)> {
    let by_name = || {
        let (file, rest) = name?.split_once(" - ")?;
        Some((file.to_owned(), rest.rsplit_once("(line ")?.1.split(')').next()?.parse().ok()?))
    };
    by_name().or_else(|| {
        let (path, numbers) = function.split_once("_doctest_main_")?.1.rsplit_once("_rs_")?;
        let words = Vec::from_iter(path.split('_').take(12));
        let spell = |slashes: u32| {
            let sign = |at: usize| {
                if at + 1 == words.len() { ".rs" } else { ["_", "/"][slashes as usize >> at & 1] }
            };
            String::from_iter(words.iter().enumerate().flat_map(|(at, word)| [word, sign(at)]))
        };
        // The test runs in its package's folder, and the path starts at the workspace's.
        let is_there =
            |file: &String| ["", "..", "../.."].iter().any(|up| exists(&Path::new(up).join(file)));
        Some((
            (0..1 << (words.len() - 1)).map(spell).find(is_there)?,
            numbers.split('_').next()?.parse().ok()?,
        ))
    })
}

#[test]
fn the_place_comes_from_the_tests_name_or_from_its_functions() {
    let (function, exists) = ("rust_out::main::_doctest_main_src_my_map_rs_12_0", |it: &Path| {
        it == Path::new("src/my_map.rs")
    });
    assert_eq!(place(None, function, exists), Some(("src/my_map.rs".into(), 12)));
    assert_eq!(
        place(Some("a/src/lib.rs - f (line 7)"), function, exists),
        Some(("a/src/lib.rs".into(), 7))
    );
    assert_eq!(place(None, function, |_| false), None);
}
