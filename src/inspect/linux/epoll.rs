//! The words that a program has left with epoll, which are often pointers.

use std::ffi::CStr;
use std::io::Write;

use crate::sys::linux::procfs::{ProcFile, numbers_in};
use crate::sys::{self, Error};

pub fn visit_words_in_kernel(visit: &mut dyn FnMut(usize)) -> Result<(), Error> {
    /// A program's own filter may forbid listing a folder. Such a program has few descriptors.
    const GUESSED: i32 = 1024;
    let mut read = |descriptor: i32| {
        let mut path = [0; 48];
        write!(&mut path[..], "/proc/thread-self/fdinfo/{descriptor}").ok()?;
        ProcFile::open(CStr::from_bytes_until_nul(&path).ok()?)?
            .visit_lines(&mut [0; 1024], |line| data_in(line).into_iter().for_each(&mut *visit))
    };
    match (!sys::is_sandboxed()).then(|| ProcFile::open(c"/proc/thread-self/fdinfo")).flatten() {
        Some(folder) => numbers_in(&folder)?.iter().for_each(|&descriptor| _ = read(descriptor)),
        None => (0..GUESSED).for_each(|descriptor| _ = read(descriptor)),
    }
    Ok(())
}

fn data_in(line: &[u8]) -> Option<usize> {
    let mut words = std::str::from_utf8(line.strip_prefix(b"tfd:")?).ok()?.split_ascii_whitespace();
    words.find(|&word| word == "data:").and_then(|_| usize::from_str_radix(words.next()?, 16).ok())
}
