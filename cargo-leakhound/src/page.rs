//! Writes the run's findings as one page.

#[path = "../page/template.rs"]
mod template;

use std::fs::{self, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::summary::Summary;

/// Of each list but the causes, the page has at most so many entries.
const MAX_LISTED: usize = 100;
const MAX_CAUSES: usize = 1000;

pub struct Page(PathBuf);

impl Page {
    /// Fails if the page could not be written there.
    pub fn at(path: &Path) -> anyhow::Result<Self> {
        // A link stays, and the file behind it is replaced.
        let this = Self(path.canonicalize().or_else(|_| std::path::absolute(path))?);
        let is_file =
            this.0.is_file() || !(this.0.exists() || path.to_string_lossy().ends_with('/'));
        let try_it = || {
            ensure!(is_file, "it is not a file");
            Ok(this.draft()?)
        };
        try_it().with_context(|| format!("cannot write --html {path:?}"))?;
        Ok(this)
    }

    fn draft(&self) -> std::io::Result<NamedTempFile> {
        let folder = self.0.parent().unwrap_or(&self.0);
        fs::create_dir_all(folder)?;
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)
    }

    /// `status` is that of cargo, or of the program.
    pub fn write(&self, summary: &Summary, title: &str, status: u8) -> anyhow::Result<()> {
        let mut head = serde_json::to_value(summary)?;
        let Value::Array(causes) = head["causes"].take() else { unreachable!("it is a Vec") };
        head["title"] = json!(title);
        head["status"] = json!(status);
        head["cause_count"] = json!(causes.len());
        head["leaked_bytes"] = json!(summary.leaked_bytes());
        for name in ["checked", "heap_errors", "unused_rules", "unused_entries"] {
            head[format!("{name}_count")] = json!(head[name].as_array().map(Vec::len));
            head[name].as_array_mut().into_iter().for_each(|list| list.truncate(MAX_LISTED));
        }
        let causes = causes.iter().take(MAX_CAUSES).map(Value::to_string);
        let write = || {
            let draft = self.draft()?;
            let mut out = BufWriter::new(draft.as_file());
            let watches = summary.watches.iter().map(Value::to_string);
            template::write(&head.to_string(), causes, watches, &mut out)
                .and_then(|()| out.flush())?;
            drop(out);
            anyhow::Ok(draft.persist(&self.0)?)
        };
        write().with_context(|| format!("cannot write --html {:?}", self.0))?;
        eprintln!("leakhound: the page is {:?}", self.0);
        Ok(())
    }
}
