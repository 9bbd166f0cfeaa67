//! The environment, the standard streams and the debugger.

use std::ffi::CStr;
use std::io;
use std::ptr::null_mut;

use windows_sys::Win32::Storage::FileSystem::WriteFile;
use windows_sys::Win32::System::Console::{
    GetConsoleMode, GetStdHandle, STD_ERROR_HANDLE, STD_HANDLE, STD_OUTPUT_HANDLE,
};
use windows_sys::Win32::System::Diagnostics::Debug::OutputDebugStringA;
use windows_sys::Win32::System::Environment::GetEnvironmentVariableW;
use windows_sys::Win32::System::Threading::{GetCurrentProcess, TerminateProcess};

use crate::sys::{List, Stream};

pub fn to_utf8(wide: &[u16]) -> Option<List<u8>> {
    let mut bytes = List::with_capacity(3 * wide.len()).ok()?;
    for character in char::decode_utf16(wide.iter().copied()) {
        let character = character.unwrap_or(char::REPLACEMENT_CHARACTER);
        character.encode_utf8(&mut [0; 4]).bytes().try_for_each(|byte| bytes.push(byte)).ok()?;
    }
    Some(bytes)
}

/// `name` is short, and ASCII.
pub fn trusted_variable(name: &CStr) -> Option<List<u8>> {
    const MAX_LENGTH: usize = 32_768;
    let mut wide_name = [0_u16; 32];
    wide_name[..31].iter_mut().zip(name.to_bytes()).for_each(|(wide, &byte)| *wide = byte.into());
    let mut value = List::<u16>::filled(0, MAX_LENGTH).ok()?;
    // SAFETY: the name is terminated, and the buffer has this length.
    let length = unsafe {
        GetEnvironmentVariableW(wide_name.as_ptr(), value.as_mut_ptr(), MAX_LENGTH as u32)
    };
    to_utf8(value.get(..length as usize)?)
}

pub fn exit_at_once(status: i32) -> ! {
    loop {
        // SAFETY: it has no preconditions.
        unsafe { TerminateProcess(GetCurrentProcess(), status as u32) };
    }
}

fn write_stream(stream: STD_HANDLE, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let (length, mut written) = (bytes.len().min(8192) as u32, 0);
        // SAFETY: the bytes are valid for this length. A missing handle only makes it fail.
        if unsafe {
            WriteFile(GetStdHandle(stream), bytes.as_ptr(), length, &raw mut written, null_mut())
        } == 0
            || written == 0
        {
            return Err(io::Error::last_os_error());
        }
        bytes = &bytes[written as usize..];
    }
    Ok(())
}

fn write_to_debugger(bytes: &[u8]) {
    // Listeners share a buffer of 4 KiB.
    let mut terminated = [0; 1024];
    for piece in bytes.chunks(terminated.len() - 1) {
        terminated[..piece.len()].copy_from_slice(piece);
        terminated[piece.len()] = 0;
        // SAFETY: the text is terminated.
        unsafe { OutputDebugStringA(terminated.as_ptr()) };
    }
}

impl Stream {
    /// A console takes colour only once a program has asked it to.
    pub const TERMINALS_TAKE_COLOR: bool = false;

    fn id(self) -> STD_HANDLE {
        match self {
            Self::Stdout => STD_OUTPUT_HANDLE,
            Self::Stderr => STD_ERROR_HANDLE,
        }
    }

    pub fn is_terminal(self) -> bool {
        // SAFETY: the mode is valid for writing.
        unsafe { GetConsoleMode(GetStdHandle(self.id()), &mut 0) != 0 }
    }

    /// What goes to stderr also goes to the debugger's output, where the CRT's users look.
    pub fn write(self, bytes: &[u8]) -> io::Result<()> {
        let outcome = write_stream(self.id(), bytes);
        if matches!(self, Self::Stderr) {
            write_to_debugger(bytes);
        }
        outcome
    }
}
