//! Finds the file that an `exec` will run, and sees whether a library can be preloaded into it.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use libc::{Elf64_Ehdr, Elf64_Phdr};

use crate::text::{self, Path, Text};

/// What would come of preloading a library.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It is loaded.
    Dynamic,
    /// It is loaded too, unless that other C library is too old for it.
    OtherGlibc,
    /// Nothing: it stays in the environment.
    Static,
    /// The loader would complain, or the program would refuse to start.
    Foreign,
    Privileged,
    Sanitized,
}

pub struct Executable {
    file: File,
    /// With no link in it.
    pub path: Path,
}

impl Executable {
    /// A relative `path` is taken from `folder`, if there is one.
    pub fn open(path: &[u8], folder: Option<&[u8]>) -> Option<Self> {
        let whole = match folder.filter(|_| !path.starts_with(b"/")) {
            Some(folder) => Path::of(&[folder, b"/", path]),
            None => Path::of(&[path]),
        };
        // Opening a device or a pipe for reading could have an effect.
        let handle = text::open(whole?.c_str(), libc::O_PATH)?;
        handle.metadata().ok()?.is_file().then_some(())?;
        let link = Text::<48>::format(format_args!("/proc/thread-self/fd/{}", handle.as_raw_fd()))?;
        let file = text::open(link.c_str(), libc::O_RDONLY).unwrap_or(handle);
        let link = Text::<48>::format(format_args!("/proc/thread-self/fd/{}", file.as_raw_fd()))?;
        Some(Self { file, path: Path::read_link(link.c_str())? })
    }

    /// Searches as `execvp` does.
    pub fn on_path(name: &[u8], search: Option<&[u8]>, folder: Option<&[u8]>) -> Option<Self> {
        if name.contains(&b'/') {
            return Self::open(name, folder);
        }
        search.unwrap_or(b"/bin:/usr/bin").split(|&byte| byte == b':').find_map(|entry| {
            let path = Path::of(&[if entry.is_empty() { b"." } else { entry }, b"/", name])?;
            let found = Self::open(path.bytes(), folder)?;
            // SAFETY: the path is a C string.
            (unsafe { libc::access(found.path.c_str().as_ptr(), libc::X_OK) } == 0).then_some(found)
        })
    }

    pub fn name(&self) -> &[u8] {
        text::file_name(self.path.bytes())
    }

    fn start(&self) -> [u8; 256] {
        let mut start = [0; 256];
        let _ = self.file.read_at(&mut start, 0);
        start
    }

    pub fn is_script(&self) -> bool {
        self.start().starts_with(b"#!")
    }

    /// That of a script is its interpreter's. `own_loader` is known to load our libraries.
    pub fn kind(&self, own_loader: &[u8]) -> Kind {
        let start = self.start();
        let Some(line) = start.strip_prefix(b"#!") else {
            return self.kind_of_elf(own_loader).unwrap_or(Kind::Foreign);
        };
        let mut words = line.split(|byte| byte.is_ascii_whitespace() || *byte == 0);
        let interpreter = words.find(|it| !it.is_empty()).and_then(|it| Self::open(it, None));
        interpreter.and_then(|it| it.kind_of_elf(own_loader)).unwrap_or(Kind::Foreign)
    }

    /// # Safety
    /// Any bytes make a valid `T`.
    unsafe fn read<T>(&self, offset: u64) -> Option<T> {
        let mut value = std::mem::MaybeUninit::<T>::zeroed();
        // SAFETY: these are the bytes of the value, which the caller lets be anything.
        unsafe {
            let bytes = std::slice::from_raw_parts_mut(value.as_mut_ptr().cast(), size_of::<T>());
            self.file.read_exact_at(bytes, offset).ok().map(|()| value.assume_init())
        }
    }

    fn string_at(&self, offset: u64) -> Option<Text<256>> {
        let mut bytes = [0; 255];
        self.file.read_at(&mut bytes[..254], offset).ok()?;
        Text::of(&[CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes()])
    }

    fn kind_of_elf(&self, own_loader: &[u8]) -> Option<Kind> {
        const MACHINE: u16 =
            if cfg!(target_arch = "x86_64") { libc::EM_X86_64 } else { libc::EM_AARCH64 };
        const DT_NEEDED: u64 = 1;
        const DT_STRTAB: u64 = 5;
        // SAFETY: ELF's structures are plain numbers.
        let elf: Elf64_Ehdr = unsafe { self.read(0) }?;
        (elf.e_ident.starts_with(b"\x7FELF\x02") && elf.e_machine == MACHINE).then_some(())?;
        let segments = |kind| {
            let offsets = (0..u64::from(elf.e_phnum))
                .map(|at| elf.e_phoff.wrapping_add(at * size_of::<Elf64_Phdr>() as u64));
            // SAFETY: as above.
            offsets
                .map_while(|at| unsafe { self.read::<Elf64_Phdr>(at) })
                .filter(move |it| it.p_type == kind)
        };
        if self.changes_rights()? {
            return Some(Kind::Privileged);
        }
        let Some(interpreter) = segments(libc::PT_INTERP).next() else { return Some(Kind::Static) };
        let loader = self.string_at(interpreter.p_offset)?;
        text::file_name(loader.bytes()).starts_with(b"ld-linux").then_some(())?;

        let dynamic = segments(libc::PT_DYNAMIC).next()?;
        let values = |tag| {
            let offsets =
                (0..dynamic.p_filesz / 16).map(|at| dynamic.p_offset.wrapping_add(16 * at));
            // SAFETY: as above.
            let entries = offsets.map_while(|at| unsafe { self.read::<[u64; 2]>(at) });
            entries.take_while(|it| it[0] != 0).filter(move |it| it[0] == tag).map(|it| it[1])
        };
        let address = values(DT_STRTAB).next()?;
        let holder =
            segments(libc::PT_LOAD).find(|it| address.wrapping_sub(it.p_vaddr) < it.p_filesz)?;
        let strings = holder.p_offset.wrapping_add(address - holder.p_vaddr);
        let mut needed =
            values(DT_NEEDED).filter_map(|at| self.string_at(strings.wrapping_add(at)));
        Some(match needed.any(|name| names_a_sanitizer(name.bytes())) {
            true => Kind::Sanitized,
            false if loader.bytes() == own_loader => Kind::Dynamic,
            false => Kind::OtherGlibc,
        })
    }

    /// Then the loader passes over `LD_PRELOAD`.
    fn changes_rights(&self) -> Option<bool> {
        let file = self.file.metadata().ok()?;
        // SAFETY: these have no preconditions, and an attribute's size is asked for with no buffer.
        unsafe {
            let user = if file.mode() & libc::S_ISUID == 0 { libc::geteuid() } else { file.uid() };
            let group = if file.mode() & libc::S_ISGID == 0 { libc::getegid() } else { file.gid() };
            let has_capabilities = || {
                libc::fgetxattr(
                    self.file.as_raw_fd(),
                    c"security.capability".as_ptr(),
                    std::ptr::null_mut(),
                    0,
                ) > 0
            };
            Some(
                (user, group) != (libc::getuid(), libc::getgid())
                    || (user != 0 && has_capabilities()),
            )
        }
    }
}

/// A sanitizer's runtime refuses to start unless it is the first library.
pub fn names_a_sanitizer(libraries: &[u8]) -> bool {
    ["libasan", "libhwasan", "liblsan", "libtsan", "libclang_rt.", "_rt.asan"]
        .iter()
        .any(|name| text::contains(libraries, name.as_bytes()))
}
