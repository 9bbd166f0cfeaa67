//! One frame of a stack, and whose code it is.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::owner::{self, Owner, package_of};
use crate::base::Escaped;
use crate::config;

/// One function call in the stack of an allocation. An inlined call has a frame of its own.
///
/// It displays as in a report. That text, like the names themselves, may improve between releases.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// Inside the call instruction.
    pub(crate) address: usize,
    pub(super) function: Option<Arc<str>>,
    /// The name as the debug information has it, with its hash. LeakSanitizer may show that.
    pub(super) symbol: Option<Arc<str>>,
    /// The name that it has under any mangling. It has none if only a bare name, such as `new`, is known.
    pub(super) canonical: Option<Arc<str>>,
    pub(super) owner: Owner,
    pub(super) file: Option<Arc<str>>,
    pub(super) line: Option<u32>,
    pub(super) column: Option<u32>,
    /// The executable's or library's path, and the offset in it.
    pub(crate) module: Option<(Arc<str>, usize)>,
}

impl Frame {
    /// The function's demangled name, if the binary has symbols.
    #[must_use]
    pub fn function(&self) -> Option<&str> {
        self.function.as_deref()
    }

    /// The source file's path, if the binary has debug information.
    #[must_use]
    pub fn file(&self) -> Option<&str> {
        self.file.as_deref().map(shorten)
    }

    /// The line in [`Self::file`], counted from 1.
    #[must_use]
    pub fn line(&self) -> Option<u32> {
        self.line
    }

    /// An address inside the call instruction, in this run of the program.
    #[must_use]
    pub fn address(&self) -> usize {
        self.address
    }

    /// The path of the executable or library, and the offset of [`Self::address`] in it. On Linux,
    /// `addr2line` takes these.
    #[must_use]
    pub fn module(&self) -> Option<(&str, usize)> {
        self.module.as_ref().map(|(path, offset)| (&**path, *offset))
    }

    /// A line of a function that is not running, such as an `.await`.
    pub(crate) fn in_source(function: &str, file: &str, line: u32) -> Self {
        let function = Some(Arc::from(function));
        let (file, line) = (Some(Arc::from(file)), Some(line));
        let this = Self { canonical: function.clone(), function, file, line, ..Self::default() };
        let owner =
            owner::by_option(config::options().own_code, this.file.as_deref(), this.crate_name());
        let by_file = || {
            Some(owner::by_file(
                this.file.as_deref()?,
                &super::program_name().0.replace('-', "_"),
                Path::exists,
            ))
        };
        Self { owner: owner.or_else(by_file).unwrap_or_default(), ..this }
    }

    /// The lines of source around its own, with the number of the first.
    pub(crate) fn excerpt(&self) -> Option<(usize, Vec<String>)> {
        const AROUND: usize = 3;
        const MAX_WIDTH: usize = 200;
        let (file, line) = (Path::new(self.file.as_deref()?), self.line? as usize);
        let text = std::fs::read(file.is_file().then_some(file)?).ok()?;
        let skipped = line.saturating_sub(1 + AROUND);
        let text = String::from_utf8_lossy(&text);
        let lines = text.lines().take(line + AROUND).skip(skipped);
        Some((skipped + 1, lines.map(|it| it.chars().take(MAX_WIDTH).collect()).collect()))
    }

    /// The file, from its workspace or from its package's folder.
    pub(crate) fn short_file(&self) -> Option<&str> {
        let file = self.file()?;
        let in_package = || {
            let folder = file.rsplit(['/', '\\']).find(|folder| package_of(folder).is_some())?;
            Some(&file[file.rfind(folder)?..])
        };
        let from_here = || {
            let workspace = Path::new(file)
                .ancestors()
                .find(|it| it.is_absolute() && it.join("Cargo.lock").exists());
            Path::new(file)
                .strip_prefix(
                    workspace.map(Path::to_owned).or_else(|| std::env::current_dir().ok())?,
                )
                .ok()?
                .to_str()
        };
        Some(
            in_package()
                .filter(|_| self.owner == Owner::Dependency)
                .or_else(from_here)
                .unwrap_or(file),
        )
    }

    /// A space, then the file and line or else the module and offset.
    pub(crate) fn location(&self) -> String {
        match (self.file(), &self.module) {
            (Some(file), _) => {
                let known =
                    [self.line, self.column].into_iter().map_while(|n| n.filter(|&n| n != 0));
                known.fold(format!(" {}", Escaped(file)), |text, number| format!("{text}:{number}"))
            }
            (None, Some((module, offset))) => {
                format!(" ({}+{offset:#x})", Escaped(shorten(module)))
            }
            (None, None) => " (<unknown module>)".to_owned(),
        }
    }

    fn is_named(&self, prefixes: &[&str]) -> bool {
        let name = self.function().unwrap_or_default().trim_start_matches(['<', '&']);
        prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    /// With only line tables, an inlined function's name lacks its path, so its file has to tell.
    fn is_in(&self, parts: &[&str]) -> bool {
        let has_backslash = |text: &str| text.contains('\\');
        self.file.as_ref().is_some_and(|file| match has_backslash(file) {
            true => {
                parts.iter().any(|part| file.replace('\\', "/").contains(&part.replace('\\', "/")))
            }
            false => parts.iter().any(|part| file.contains(part)),
        })
    }

    pub(crate) fn is_users(&self) -> bool {
        self.owner == Owner::User && !self.is_std() && !self.is_tracker()
    }

    pub(crate) fn is_tracker(&self) -> bool {
        self.is_named(&["leakhound::"])
            || self.is_in(&[concat!(env!("CARGO_MANIFEST_DIR"), "/src/")])
    }

    pub(super) fn is_allocator_entry(&self) -> bool {
        let name = self.function().unwrap_or_default().rsplit("::").next().unwrap_or_default();
        let call =
            ["__rust_", "__rg_", "__rdl_"].iter().find_map(|prefix| name.strip_prefix(prefix));
        let of_c = [
            "malloc",
            "calloc",
            "realloc",
            "free",
            "memalign",
            "aligned_alloc",
            "posix_memalign",
            "valloc",
            "pvalloc",
        ];
        matches!(call, Some("alloc" | "realloc" | "alloc_zeroed" | "dealloc"))
            || self.function().is_some_and(|name| of_c.contains(&name))
    }

    pub(super) fn is_plumbing(&self) -> bool {
        self.is_named(&["alloc::alloc::", "alloc::raw_vec::"])
            || self.is_in(&["/library/alloc/src/alloc.rs", "/library/alloc/src/raw_vec"])
    }

    pub(super) fn is_runtime_boundary(&self) -> bool {
        self.function().is_some_and(|name| name.contains("__rust_begin_short_backtrace"))
    }

    /// Only std can define one, but with no file nothing else says so.
    pub(super) fn is_method_of_a_primitive(&self) -> bool {
        let owner = self.function().and_then(|name| name.strip_prefix('<')?.split_once(">::"));
        owner.is_some_and(|(it, _)| !it.contains(" as ") && (it == "str" || it.starts_with('[')))
    }

    pub(crate) fn is_std(&self) -> bool {
        let is_impl_for_any_type = || {
            let (for_type, of_trait) = self.function()?.split_once(" as ")?;
            let is_std_trait =
                ["core::", "alloc::", "std::"].iter().any(|name| of_trait.starts_with(name));
            Some(is_std_trait && !for_type.contains("::"))
        };
        match self.file {
            _ if self.is_system_library() => true,
            // As a dependency, std's own hash table allocates for its caller just the same.
            _ if self.is_named(&["hashbrown::", "allocator_api2::"])
                || self.is_in(&["/hashbrown-0.", "/allocator-api2-0."]) =>
            {
                true
            }
            Some(_) => self.is_in(&[
                "library/core/src/",
                "library/alloc/src/",
                "library/std/src/",
                "library/test/src/",
                "/rust/deps/",
            ]),
            None => {
                self.is_named(&["core::", "alloc::", "std::"])
                    || is_impl_for_any_type() == Some(true)
            }
        }
    }

    /// The C and C++ runtimes allocate for their callers, as std does.
    pub(crate) fn is_system_library(&self) -> bool {
        let name = self.module().and_then(|(path, _)| path.rsplit('/').next()).unwrap_or_default();
        [
            "libc.so",
            "libc-2.",
            "libpthread",
            "libstdc++.so",
            "libc++.so",
            "libgcc_s.so",
            "ld-linux",
            "ld-musl",
        ]
        .iter()
        .any(|start| name.starts_with(start))
    }

    pub(super) fn is_rust(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.ends_with(".rs"))
    }

    pub(crate) fn crate_name(&self) -> Option<&str> {
        let path = self.canonical.as_deref()?.trim_start_matches('<').split_once("::")?.0;
        path.rsplit(' ').next()
    }
}

/// Applies `strip_path_prefix`.
pub(super) fn shorten(path: &str) -> &str {
    let prefix = config::options().strip_path_prefix;
    let rest = path.split_once(prefix).map_or(path, |(_, rest)| rest);
    rest.strip_prefix("./").unwrap_or(rest)
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x} ", self.address)?;
        if let Some(function) = self.function() {
            write!(f, "in {}", Escaped(function))?;
        }
        write!(f, "{}", self.location())
    }
}
