//! What the process has besides its heap: descriptors, mappings and resident memory.
//!
//! All of this allocates. Each call gives `None` if `/proc` cannot tell.

use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::os::fd::{FromRawFd, RawFd};
use std::path::Path;

pub use super::procfs::cpu_time_of;
use super::procfs::{ProcFile, field, numbers_in};
use crate::sys::Descriptor;

pub const ARE_COUNTED: bool = true;

pub fn descriptors() -> Option<Vec<Descriptor>> {
    let numbers = numbers_in(&ProcFile::open(c"/proc/thread-self/fd")?).ok()?;
    let describe = |&number: &RawFd| {
        let target = std::fs::read_link(format!("/proc/thread-self/fd/{number}")).ok()?;
        let target = target.to_string_lossy();
        let kind = match target.split_once(':') {
            _ if target.starts_with('/') => "file",
            Some(("anon_inode", kind)) => kind.trim_matches(['[', ']']),
            Some((kind, _)) => kind,
            None => &target,
        };
        Some(Descriptor { number, kind: kind.to_owned(), target: target.clone().into_owned() })
    };
    Some(numbers.iter().filter_map(describe).collect())
}

/// What a descriptor names, in words that others may share. The most exact come first.
pub fn names_of(descriptor: &Descriptor) -> Vec<String> {
    match &*descriptor.kind {
        "file" => {
            let folders = Path::new(&descriptor.target).ancestors().skip(1);
            let folders = folders.map(|folder| format!("files in {}", folder.display()));
            [descriptor.target.clone()].into_iter().chain(folders).collect()
        }
        "socket" => {
            // SAFETY: it is never closed. If the number means something else by now, the calls only fail.
            let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(descriptor.number) });
            let say = |how, address: std::io::Result<SocketAddr>| {
                Some(format!("sockets {how} {}", address.ok()?))
            };
            say("to", socket.peer_addr())
                .into_iter()
                .chain(say("on", socket.local_addr()))
                .collect()
        }
        _ => Vec::new(),
    }
}

pub fn descriptor_limit() -> Option<usize> {
    number_after(c"/proc/self/limits", "Max open files")
}

/// The bytes of the process's own pages that are in memory. Pages of files do not count.
pub fn resident_bytes() -> Option<usize> {
    let kibibytes = |name| number_after(c"/proc/self/status", name);
    Some(kibibytes("RssAnon:").or_else(|| kibibytes("VmRSS:"))? << 10)
}

fn number_after(file: &CStr, name: &str) -> Option<usize> {
    let mut number = None;
    ProcFile::open(file)?.visit_lines(&mut [0; 2048], |line| {
        number = number.or_else(|| field(line, name)?.parse().ok());
    })?;
    number
}

/// Each mapping that can be used, with its file if it has one. The kernel joins alike neighbours.
pub fn mappings() -> Option<Vec<(Range<usize>, String)>> {
    let parse = |line: &str| {
        let ((start, rest), hex) =
            (line.split_once('-')?, |text| usize::from_str_radix(text, 16).ok());
        let (end, rest) = rest.split_once(' ')?;
        let name = rest.splitn(5, ' ').nth(4).unwrap_or_default().trim();
        let is_counted = !rest.starts_with("---") && !["[heap]", "[stack]"].contains(&name);
        is_counted.then_some((hex(start)?..hex(end)?, name.to_owned()))
    };
    let text = std::fs::read("/proc/thread-self/maps").ok()?;
    Some(String::from_utf8_lossy(&text).lines().filter_map(parse).collect())
}
