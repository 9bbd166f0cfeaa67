//! Shows a summary on GitHub Actions.

use std::io::Write;
use std::path::Path;
use std::{env, fs, io};

use crate::summary::{Summary, plain};

/// GitHub drops a step's summary that is larger than a mebibyte.
const MAX_SUMMARY_BYTES: usize = 900 << 10;

pub fn publish(summary: &Summary) -> io::Result<()> {
    if env::var_os("GITHUB_ACTIONS").is_none_or(|value| value != "true") {
        return Ok(());
    }
    let root =
        env::var_os("GITHUB_WORKSPACE").map_or_else(env::current_dir, |root| Ok(root.into()))?;
    for cause in &summary.causes {
        println!("{}", annotation("Memory leak", cause.place(), &cause.to_string(), &root));
    }
    for error in &summary.heap_errors {
        println!("{}", annotation("Heap error", None, &error.to_string(), &root));
    }
    // It shows only ten annotations of a kind for each step, so the job's summary gets all.
    if let Some(path) = env::var_os("GITHUB_STEP_SUMMARY") {
        let append = |mut file: fs::File| file.write_all(markdown(&summary.to_string()).as_bytes());
        if let Err(error) =
            fs::File::options().create(true).append(true).open(&path).and_then(append)
        {
            eprintln!("cargo leakhound: cannot write the job's summary to {path:?}: {error}");
        }
    }
    Ok(())
}

fn annotation(title: &str, place: Option<(&str, u64)>, text: &str, root: &Path) -> String {
    let data = |text: &str| text.replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A");
    let place = place.map(|(file, line)| {
        let file = Path::new(file).strip_prefix(root).unwrap_or(file.as_ref()).to_string_lossy();
        format!("file={},line={line},", data(&plain(&file)).replace(':', "%3A").replace(',', "%2C"))
    });
    format!("::error {}title={title}::{}", place.unwrap_or_default(), data(text))
}

/// Nothing in an indented block can end it, so all of it stays text.
fn markdown(text: &str) -> String {
    let mut page = "### leakhound\n\n".to_owned();
    for line in text.lines() {
        if page.len() + line.len() > MAX_SUMMARY_BYTES {
            return page + "\nThe rest is in the step's log.\n\n";
        }
        page += &format!("    {line}\n");
    }
    page + "\n"
}

#[test]
fn a_name_stays_text() {
    let line = annotation("T", Some(("/repo/a,b::c\n.rs", 7)), "100%\n::stop\r", "/repo".as_ref());
    assert_eq!(line, r"::error file=a%2Cb%3A%3Ac\n.rs,line=7,title=T::100%25%0A::stop%0D");
    assert_eq!(markdown("```\n<img>"), "### leakhound\n\n    ```\n    <img>\n\n");
    assert!(markdown(&"line\n".repeat(1 << 20)).len() < 1 << 20);
}
