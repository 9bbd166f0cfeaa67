//! Reads the files that `include` and `include_if_exists` name.

use std::fs::File;
use std::io::{self, Read};

use super::MAX_LENGTH;
use crate::base::List;

/// In `path`, `%b` is the executable's name and `%p` the process id. What this takes from the
/// global allocator, it gives back.
pub fn read(path: &str) -> io::Result<&'static [u8]> {
    let executable = std::env::current_exe().unwrap_or_default();
    let name = executable.file_name().unwrap_or_default().to_string_lossy();
    let path = path.replace("%p", &crate::sys::process_id().to_string()).replace("%b", &name);
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_LENGTH as u64 + 1).read_to_end(&mut bytes)?;
    let text = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
    Ok(List::copy_of(text).map_err(|_| io::ErrorKind::OutOfMemory)?.leak())
}
