//! Strings and files, without the allocator.

use std::ffi::{CStr, c_char};
use std::fs::File;
use std::os::fd::FromRawFd;

/// It is shorter than a path may be, since a hook has several, and may run on a small stack.
pub type Path = Text<1024>;

/// A C string on the stack.
pub struct Text<const N: usize> {
    bytes: [u8; N],
    length: usize,
}

impl<const N: usize> Text<N> {
    /// Fails if the parts do not fit.
    pub fn of(parts: &[&[u8]]) -> Option<Self> {
        let mut text = Self { bytes: [0; N], length: 0 };
        parts.iter().try_for_each(|part| text.push(part))?;
        Some(text)
    }

    pub fn push(&mut self, part: &[u8]) -> Option<()> {
        let end = self.length + part.len();
        self.bytes[..N - 1].get_mut(self.length..end)?.copy_from_slice(part);
        self.length = end;
        Some(())
    }

    pub fn format(arguments: std::fmt::Arguments<'_>) -> Option<Self> {
        let mut text = Self::of(&[])?;
        std::fmt::write(&mut text, arguments).ok().map(|()| text)
    }

    pub fn read_link(link: &CStr) -> Option<Self> {
        let mut text = Self::of(&[])?;
        // SAFETY: the kernel writes at most this many bytes.
        let length =
            unsafe { libc::readlink(link.as_ptr(), text.bytes.as_mut_ptr().cast(), N - 1) };
        text.length = length.try_into().ok().filter(|&length| length < N - 1)?;
        Some(text)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    pub fn c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }
}

impl<const N: usize> std::fmt::Write for Text<N> {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.push(text.as_bytes()).ok_or(std::fmt::Error)
    }
}

/// A list of C strings that ends with a null pointer, as arguments and environments are.
#[derive(Clone, Copy)]
pub struct Strings<'a>(pub &'a [*const c_char]);

impl<'a> Strings<'a> {
    /// # Safety
    /// `list` is null, or is such a list and stays as it is.
    pub unsafe fn new(list: *const *const c_char) -> Self {
        if list.is_null() {
            return Self(&[]);
        }
        // SAFETY: nothing is read past the null pointer.
        unsafe {
            let length = (0..).take_while(|&at| !list.add(at).read().is_null()).count();
            Self(std::slice::from_raw_parts(list, length))
        }
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = &'a CStr> {
        // SAFETY: the caller of `new` has vouched for each.
        self.0.iter().map(|&text| unsafe { CStr::from_ptr(text) })
    }

    pub fn has(self, word: &CStr) -> bool {
        self.iter().any(|it| it == word)
    }

    /// The value of a variable. As for the loader, the last one counts.
    pub fn variable(self, name: &str) -> Option<&'a [u8]> {
        self.iter()
            .rev()
            .find_map(|it| it.to_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }
}

pub fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

pub fn contains(text: &[u8], part: &[u8]) -> bool {
    text.windows(part.len()).any(|it| it == part)
}

/// std's own `open` allocates for a long path.
pub fn open(path: &CStr, flags: i32) -> Option<File> {
    // SAFETY: the path is a C string, and a new descriptor is ours alone.
    unsafe {
        let descriptor = libc::open(path.as_ptr(), flags | libc::O_CLOEXEC, 0o600);
        (descriptor >= 0).then(|| File::from_raw_fd(descriptor))
    }
}
