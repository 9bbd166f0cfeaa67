//! Writes files.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use crate::sys;

pub type Writes<'a> = &'a dyn Fn(&mut dyn Write) -> io::Result<()>;

pub fn append(path: &Path, write: Writes<'_>) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut file = BufWriter::new(File::options().create(true).append(true).open(path)?);
    write(&mut file).and_then(|()| file.flush())
}

/// The file appears only once it is whole.
pub fn replace(path: &Path, write: Writes<'_>) -> io::Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let draft = path.with_file_name(format!(".{name}.partial"));
    let _ = fs::remove_file(&draft);
    append(&draft, write)
        .and_then(|()| sys::when_not_in_use(|| fs::rename(&draft, path)))
        .inspect_err(|_| _ = fs::remove_file(&draft))
}

#[test]
fn a_file_is_replaced_though_a_reader_has_it_open_for_a_moment() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("report");
    fs::write(path, "old").unwrap();
    let reader = File::open(path).unwrap();
    let closing = std::thread::spawn(move || {
        std::thread::sleep(std::time::Duration::from_millis(100));
        drop(reader);
    });
    replace(path, &|out| write!(out, "new")).unwrap();
    closing.join().unwrap();
    assert_eq!(fs::read_to_string(path).unwrap(), "new");
}
