//! The settings in a project's manifest.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::arguments::Arguments;

/// Fills in what the flags have left open. Paths start at `folder`, which has the manifest.
pub fn apply(table: &Value, folder: &Path, arguments: &mut Arguments) -> anyhow::Result<()> {
    let mut table = Map::deserialize(table).context("it is not a table")?;
    for (name, flag) in
        [("baseline", &mut arguments.baseline), ("suppressions", &mut arguments.suppressions)]
    {
        let path = take::<PathBuf>(&mut table, name)?;
        *flag = flag.take().or(path.map(|it| folder.join(it)));
    }
    let allowed = take(&mut table, "allow-unchecked")?;
    if arguments.allow_unchecked.is_empty() {
        arguments.allow_unchecked = allowed.unwrap_or_default();
    }
    arguments.default_options = take(&mut table, "options")?.unwrap_or_default();
    ensure!(!arguments.default_options.contains('\0'), "`options` has a zero byte");
    if let Some(key) = table.keys().next() {
        bail!(
            "unknown key `{}`; the keys are baseline, suppressions, allow-unchecked and options",
            key.escape_debug()
        );
    }
    Ok(())
}

fn take<T: DeserializeOwned>(
    table: &mut Map<String, Value>,
    key: &str,
) -> anyhow::Result<Option<T>> {
    table.remove(key).map(serde_json::from_value).transpose().with_context(|| format!("`{key}`"))
}

#[test]
fn flags_come_first_and_a_mistake_is_named() {
    let applied = |table: Value| {
        let mut arguments =
            Arguments::split(["test", "--baseline", "flag"].into_iter().map(Into::into)).unwrap();
        apply(&table, Path::new("project"), &mut arguments)
            .map(|()| arguments)
            .map_err(|error| format!("{error:#}"))
    };
    let all = applied(serde_json::json!({"baseline": "a", "suppressions": "b", "allow-unchecked": ["c"], "options": "d=1"})).unwrap();
    assert_eq!((all.baseline, all.suppressions), (Some("flag".into()), Some("project/b".into())));
    assert_eq!((all.allow_unchecked, all.default_options), (vec!["c".into()], "d=1".into()));
    assert!(
        applied(serde_json::json!({"baselin": "a"}))
            .unwrap_err()
            .starts_with("unknown key `baselin`")
    );
    assert!(
        applied(serde_json::json!({"allow-unchecked": "c"}))
            .unwrap_err()
            .starts_with("`allow-unchecked`: invalid type")
    );
}
