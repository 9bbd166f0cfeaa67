//! One frame of a stack, and whose code it is.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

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
    /// The function's name with its hash, which is how LeakSanitizer may show it.
    pub(super) symbol: Option<Arc<str>>,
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

    /// The file, from the working directory or from its package's folder.
    pub(crate) fn short_file(&self) -> Option<&str> {
        let file = self.file()?;
        let in_package = || file.split_once("registry")?.1.splitn(4, ['/', '\\']).nth(3);
        let from_here =
            || Path::new(file).strip_prefix(std::env::current_dir().ok()?).ok()?.to_str();
        Some(in_package().filter(|_| self.is_dependency()).or_else(from_here).unwrap_or(file))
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
        self.file.as_ref().is_some_and(|file| {
            let file = file.replace('\\', "/");
            parts.iter().any(|part| file.contains(&part.replace('\\', "/")))
        })
    }

    pub(super) fn is_tracker(&self) -> bool {
        self.is_named(&["leakhound::"])
            || self.is_in(&[concat!(env!("CARGO_MANIFEST_DIR"), "/src/")])
    }

    pub(super) fn is_allocator_entry(&self) -> bool {
        let name = self.function().unwrap_or_default().rsplit("::").next().unwrap_or_default();
        ["alloc", "realloc", "alloc_zeroed", "dealloc"].iter().any(|call| {
            name.strip_prefix("__rust_").or_else(|| name.strip_prefix("__rg_")) == Some(call)
        })
    }

    pub(super) fn is_plumbing(&self) -> bool {
        self.is_named(&["alloc::alloc::", "alloc::raw_vec::"])
            || self.is_in(&["/library/alloc/src/alloc.rs", "/library/alloc/src/raw_vec"])
    }

    pub(super) fn is_runtime_boundary(&self) -> bool {
        self.function().is_some_and(|name| name.contains("__rust_begin_short_backtrace"))
    }

    pub(super) fn is_std(&self) -> bool {
        let is_impl_for_any_type = || {
            let (for_type, of_trait) = self.function()?.split_once(" as ")?;
            let is_std_trait =
                ["core::", "alloc::", "std::"].iter().any(|name| of_trait.starts_with(name));
            Some(is_std_trait && !for_type.contains("::"))
        };
        match self.file {
            Some(_) => self.is_in(&[
                "/library/core/",
                "/library/alloc/",
                "/library/std/",
                "/library/test/",
                "/rust/deps/",
            ]),
            None => {
                self.is_named(&["core::", "alloc::", "std::", "hashbrown::"])
                    || is_impl_for_any_type() == Some(true)
            }
        }
    }

    pub(super) fn is_dependency(&self) -> bool {
        self.is_in(&["/registry/src/", "/git/checkouts/", "/vendor/"])
    }

    pub(super) fn crate_name(&self) -> Option<&str> {
        Some(self.function()?.trim_start_matches(['<', '&']).split_once("::")?.0)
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
