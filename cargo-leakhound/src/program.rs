//! Looks at an executable, to see whether a preloaded library can check it.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Endianness, Object, ObjectSection, ObjectSymbol};

/// What keeps a program from being checked in full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    NotNative,
    Static,
    Setuid,
    OwnMalloc,
    OwnAllocator,
    OlderTracker,
}

impl Obstacle {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NotNative => "it is a script, or is not a 64-bit executable for glibc",
            Self::Static => "it is linked statically; add leakhound's allocator line to it",
            Self::Setuid => "it is setuid or setgid, so nothing can be preloaded",
            Self::OwnMalloc => "it has a malloc of its own, or a sanitizer",
            Self::OwnAllocator => {
                "it has a global allocator of its own; use leakhound::Tracker::wrapping in it"
            }
            Self::OlderTracker => "it has an older leakhound, which reports by itself",
        }
    }

    /// Whether the library may still be loaded, to see what does reach `malloc`.
    pub fn allows_preload(self) -> bool {
        self == Self::OwnAllocator
    }
}

pub fn obstacle(path: &Path) -> Option<Obstacle> {
    // SAFETY: a program that is rewritten just as it is started fails anyway.
    let Ok(bytes) = File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) }) else {
        return Some(Obstacle::NotNative);
    };
    let Ok(file) = ElfFile64::<Endianness>::parse(&*bytes) else {
        return Some(Obstacle::NotNative);
    };
    let has = |section, text: &str| {
        let data = file.section_by_name(section).and_then(|section| section.data().ok());
        data.is_some_and(|data| memchr::memmem::find(data, text.as_bytes()).is_some())
    };
    let mut headers = file.elf_program_headers().iter();
    let loader = headers.find_map(|header| header.interpreter(file.endian(), &*bytes).ok()?);
    // Where the global allocator is std's, `__rust_alloc` calls `__rdl_alloc`.
    let has_allocator = has(".strtab", "__rust_alloc\0") && !has(".strtab", "__rdl_alloc\0");
    let allocators = ["<jemalloc>: ", "mimalloc: ", "snmalloc"];
    if has(".rodata", "LEAKHOUND_OPTIONS\0")
        && (has_allocator || has(".strtab", "7Tracker") || file.symbols().next().is_none())
    {
        (!has(".rodata", "report_clean")).then_some(Obstacle::OlderTracker)
    } else if loader.is_none() {
        Some(Obstacle::Static)
    } else if loader.is_some_and(|loader| memchr::memmem::find(loader, b"ld-linux").is_none()) {
        Some(Obstacle::NotNative)
    } else if path.metadata().is_ok_and(|it| it.mode() & 0o6000 != 0) {
        Some(Obstacle::Setuid)
    } else if file.dynamic_symbols().any(|it| !it.is_undefined() && it.name() == Ok("malloc")) {
        Some(Obstacle::OwnMalloc)
    } else {
        // A stripped program shows only the messages of the allocators that we know.
        let has_known =
            !has(".strtab", "__rdl_alloc\0") && allocators.iter().any(|it| has(".rodata", it));
        (has_allocator || has_known).then_some(Obstacle::OwnAllocator)
    }
}

pub fn is_doc_test_bundle(path: &Path) -> bool {
    let marker = b"RUSTDOC_DOCTEST_RUN_NB_TEST";
    std::fs::read(path).is_ok_and(|bytes| memchr::memmem::find(&bytes, marker).is_some())
}
