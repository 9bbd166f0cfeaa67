//! Suppressions: rules that name leaks to leave out of reports.

mod parse;
mod pattern;
#[cfg(any(test, fuzzing))]
pub mod properties;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use once_cell::sync::OnceCell;
pub(super) use parse::lines;
use parse::{MAX_BYTES, parse};
pub use pattern::Pattern;

use crate::base::{Escaped, notice};
use crate::config::Options;

static RULES: OnceCell<Vec<Pattern>> = OnceCell::new();

/// The file's rules, then those set in code.
pub fn rules() -> &'static [Pattern] {
    RULES.get().map_or(&[], Vec::as_slice)
}

/// Runs at start, so that a clean run notices a broken file too. It uses the global allocator.
pub fn load_rules(options: &Options) -> Result<(), String> {
    let mut rules = Vec::new();
    if !options.suppressions.is_empty() {
        let fault = |cause: &dyn std::fmt::Display| {
            format!("suppressions file '{}': {cause}", Escaped(options.suppressions))
        };
        let bytes = read(Path::new(options.suppressions)).map_err(|error| fault(&error));
        match bytes.and_then(|bytes| parse(&bytes).map_err(|error| fault(&error))) {
            Ok(parsed) => rules = parsed,
            Err(error) if options.suppressions == options.lsan_suppressions => {
                notice(format_args!("LSAN_OPTIONS: {error}; going on without it"));
            }
            Err(error) => return Err(error),
        }
    }
    let in_code = parse(options.suppression_rules.as_bytes());
    rules.extend(in_code.map_err(|error| format!("option 'suppression_rules': {error}"))?);
    let _ = RULES.set(rules);
    Ok(())
}

/// A relative path is tried in the working directory, then beside the executable.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let beside_executable = |error: io::Error| match std::env::current_exe() {
        Ok(executable) if error.kind() == io::ErrorKind::NotFound => {
            File::open(executable.with_file_name("").join(path)).map_err(|_| error)
        }
        _ => Err(error),
    };
    let mut bytes = Vec::new();
    File::open(path)
        .or_else(beside_executable)?
        .take(MAX_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}
