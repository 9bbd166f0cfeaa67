//! The file of an executable or a library: its sections and its symbols. All of this allocates.

use std::fs::File;

use memmap2::Mmap;
use object::{CompressionFormat, NativeFile, Object, ObjectSection, ObjectSymbol, SymbolKind};

use super::Variable;

pub struct Image(NativeFile<'static>);

impl Image {
    /// The file stays mapped for the life of the process.
    pub fn open(path: &str) -> Option<Self> {
        // SAFETY: the loader has mapped this file too, so a program that rewrites it fails anyway.
        let bytes = unsafe { Mmap::map(&File::open(path).ok()?) }.ok()?;
        NativeFile::parse(&**Box::leak(Box::new(bytes))).ok().map(Self)
    }

    /// What has to be added to an offset in the loaded module, to get an address in the file.
    pub fn base(&self) -> u64 {
        self.0.relative_address_base()
    }

    /// Empty if it is missing or compressed.
    pub fn section(&self, name: &str) -> &'static [u8] {
        let section = self.0.section_by_name(name).and_then(|it| it.compressed_data().ok());
        section.filter(|it| it.format == CompressionFormat::None).map_or(&[], |it| it.data)
    }

    /// The address and the mangled name of each function.
    pub fn functions(&self) -> Vec<(u64, &'static str)> {
        let functions = self.0.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text);
        functions.filter_map(|symbol| Some((symbol.address(), symbol.name().ok()?))).collect()
    }

    pub fn variables(&self) -> Vec<Variable> {
        let variable = |symbol: <NativeFile<'static> as Object<'static>>::Symbol<'_>| {
            let is_thread_local = symbol.kind() == SymbolKind::Tls;
            (is_thread_local || symbol.kind() == SymbolKind::Data).then_some(())?;
            let (address, size) = (symbol.address(), symbol.size());
            Some(Variable { is_thread_local, address, size, name: symbol.name().ok()? })
        };
        self.0.symbols().filter_map(variable).collect()
    }
}
