//! Reads entries from one module's debug information, and only from the units that are asked about.
//!
//! The file may be damaged, so every step can fail, and none panics.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use gimli::{
    AttributeValue, DebugInfoOffset, DwTag, EntriesRaw, NativeEndian, Register, UnitOffset,
};

use super::location::Location;

pub type Bytes = gimli::EndianSlice<'static, NativeEndian>;

/// Names an entry: where it starts in `.debug_info`.
pub type Offset = usize;

/// The attributes that we use.
#[derive(Clone, Default)]
pub struct Entry {
    pub offset: Offset,
    pub tag: Option<DwTag>,
    pub name: &'static str,
    pub of_type: Option<Offset>,
    /// The entry that has the rest of this one's attributes.
    pub origin: Option<Offset>,
    /// For a vtable's type, the type that it is for.
    pub containing_type: Option<Offset>,
    /// A type's bytes, or an array's length.
    pub size: Option<u64>,
    /// A member's offset, or a variant's discriminant.
    pub value: Option<u64>,
    /// A static's address, or a thread-local's offset, and whether it is the latter.
    address: Option<(u64, bool)>,
    /// An expression that tells where a variable lies, or a list of them.
    location: Option<AttributeValue<Bytes>>,
    /// The register from which a function counts its variables' offsets, if that is the stack pointer.
    stack_pointer: Option<Register>,
    code: Vec<Range<u64>>,
    declared_at: (u64, u64),
}

impl Entry {
    fn runs_at(&self, address: u64) -> bool {
        self.code.iter().any(|code| code.contains(&address))
    }
}

struct Unit {
    start: Offset,
    unit: gimli::Unit<Bytes>,
    /// Namespaces, types, functions and statics, each with its parent, in order.
    items: Vec<(Offset, DwTag, Offset)>,
    functions: Vec<(Range<u64>, Offset)>,
}

pub struct Dwarf {
    sections: gimli::Dwarf<Bytes>,
    info: &'static [u8],
    unit_starts: Vec<Offset>,
    /// Code, with the unit that describes it, in order.
    code: Vec<(u64, u64, Offset)>,
    units: BTreeMap<Offset, Option<Arc<Unit>>>,
}

impl Dwarf {
    pub fn new(section: impl Fn(&str) -> &'static [u8]) -> Self {
        let load = |id: gimli::SectionId| Ok(Bytes::new(section(id.name()), NativeEndian));
        let Ok::<_, std::convert::Infallible>(sections) = gimli::Dwarf::load(load);
        let (mut unit_starts, mut code) = (Vec::new(), Vec::new());
        let (mut headers, mut start) = (sections.units(), 0);
        while let Ok(Some(header)) = headers.next() {
            unit_starts.push(start);
            start += header.length_including_self();
        }
        let mut headers = sections.debug_aranges.headers();
        while let Ok(Some(header)) = headers.next() {
            let mut entries = header.entries();
            while let Ok(Some(entry)) = entries.next() {
                // The linker has put the functions that it left out at 0.
                if entry.address() != 0 {
                    code.push((entry.address(), entry.length(), header.debug_info_offset().0));
                }
            }
        }
        code.sort_unstable();
        Self { sections, info: section(".debug_info"), unit_starts, code, units: BTreeMap::new() }
    }

    fn unit_of(&mut self, offset: Offset) -> Option<Arc<Unit>> {
        let after = self.unit_starts.partition_point(|&start| start <= offset);
        let start = *self.unit_starts.get(after.checked_sub(1)?)?;
        let read = || Unit::read(&self.sections, start).map(Arc::new);
        self.units.entry(start).or_insert_with(read).clone()
    }

    pub fn entry(&mut self, offset: Offset) -> Option<Entry> {
        let unit = self.unit_of(offset)?;
        unit.next_entry(&self.sections, &mut unit.entries_from(offset)?)
    }

    /// The entries below one, down to `depth` levels, each with its level.
    pub fn below(&mut self, offset: Offset, depth: isize) -> Vec<(isize, Entry)> {
        self.below_if(offset, |level, _| level < depth)
    }

    /// It goes into only those entries that `enters` chooses.
    fn below_if(
        &mut self,
        offset: Offset,
        enters: impl Fn(isize, &Entry) -> bool,
    ) -> Vec<(isize, Entry)> {
        let mut found = Vec::new();
        let mut read = || {
            let unit = self.unit_of(offset)?;
            let (mut entries, mut wanted) = (unit.entries_from(offset)?, 1);
            skip(&mut entries)?;
            while let level @ 1.. = entries.next_depth() {
                if level > wanted {
                    skip(&mut entries)?;
                    continue;
                }
                let entry = unit.next_entry(&self.sections, &mut entries)?;
                if entry.tag.is_some() {
                    wanted = level + isize::from(enters(level, &entry));
                    found.push((level, entry));
                }
            }
            Some(())
        };
        read();
        found
    }

    /// The module path around an entry, as in `alloc::vec`. A type around it is left out.
    pub fn namespace(&mut self, mut offset: Offset) -> String {
        let mut names = Vec::new();
        let unit = self.unit_of(offset);
        while let Some(&(_, tag, parent)) = unit.as_ref().and_then(|unit| unit.item(offset)) {
            if tag == gimli::DW_TAG_namespace {
                names.extend(self.entry(offset).map(|entry| entry.name));
            }
            offset = parent;
        }
        names.reverse();
        names.join("::")
    }

    /// The function at `address`, and then the entries in those of its scopes that are running.
    fn scopes_at(&mut self, address: u64) -> Option<Vec<Entry>> {
        let after = self.code.partition_point(|&(start, ..)| start <= address);
        let unit = self.unit_of(self.code.get(after.checked_sub(1)?)?.2)?;
        let &(_, offset) = unit.functions.iter().find(|(code, _)| code.contains(&address))?;
        let inner =
            self.below_if(offset, |_, entry| entry.runs_at(address)).into_iter().map(|it| it.1);
        Some([self.entry(offset)?].into_iter().chain(inner).collect())
    }

    /// The functions that are running at `address`, innermost first. All but the last are inlined.
    pub fn functions_at(&mut self, address: u64) -> Vec<Entry> {
        let entries = self.scopes_at(address).unwrap_or_default().into_iter().rev();
        entries
            .filter(|it| it.tag != Some(gimli::DW_TAG_lexical_block) && it.runs_at(address))
            .collect()
    }

    /// The variables that are in scope at `address`, and can be found from the stack pointer.
    pub fn locals_at(&mut self, address: u64) -> Vec<(Entry, Location)> {
        let entries = self.scopes_at(address).unwrap_or_default();
        let stack_pointer = entries.first().and_then(|function| function.stack_pointer);
        let locate = |entry: Entry| {
            let (unit, location) = (&self.unit_of(entry.offset)?.unit, entry.location?);
            let expression = location.exprloc_value().or_else(|| {
                let mut list = self.sections.attr_locations(unit, location).ok()??;
                let mut all = std::iter::from_fn(|| list.next().ok()?);
                Some(all.find(|it| (it.range.begin..it.range.end).contains(&address))?.data)
            })?;
            let location = Location::parse(expression, unit.encoding(), stack_pointer?)?;
            Some((entry.origin.and_then(|at| self.entry(at)).unwrap_or(entry), location))
        };
        entries.into_iter().filter_map(locate).collect()
    }

    /// How many variables are in scope at `address`, wherever they lie.
    pub fn count_locals_at(&mut self, address: u64) -> Option<usize> {
        let is_local = |it: &&Entry| {
            matches!(it.tag, Some(gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter))
        };
        Some(self.scopes_at(address)?.iter().filter(is_local).count())
    }

    /// The type of the static at this address, or of the thread-local at this offset.
    pub fn type_of_variable(&mut self, address: u64, is_thread_local: bool) -> Option<Offset> {
        // Only the units that have the bytes of its location are read.
        let operation = if is_thread_local { gimli::DW_OP_const8u } else { gimli::DW_OP_addr };
        let end = if is_thread_local { &[gimli::DW_OP_GNU_push_tls_address.0][..] } else { &[] };
        let location = [&[operation.0][..], &address.to_ne_bytes(), end].concat();
        memchr::memmem::find_iter(self.info, &location).take(8).find_map(|at| {
            let unit = self.unit_of(at)?;
            let before = unit.items.partition_point(|&(offset, ..)| offset <= at).checked_sub(1)?;
            let entry = self.entry(unit.items[before].0)?;
            entry.of_type.filter(|_| entry.address == Some((address, is_thread_local)))
        })
    }

    /// The file and line of the function with this path, if it is in a unit that has been read.
    pub fn declaration_of(&mut self, namespace: &str, name: &str) -> Option<(String, u64)> {
        let innermost = namespace.rsplit("::").next()?;
        for unit in Vec::from_iter(self.units.values().flatten().cloned()) {
            for &(around, ..) in unit.items.iter().filter(|it| it.1 == gimli::DW_TAG_namespace) {
                if self.entry(around)?.name != innermost || self.namespace(around) != namespace {
                    continue;
                }
                let inside = unit
                    .items
                    .iter()
                    .filter(|it| (it.1, it.2) == (gimli::DW_TAG_subprogram, around));
                let mut entries = inside.filter_map(|&(offset, ..)| self.entry(offset));
                if let Some(entry) = entries.find(|it| it.name.split('<').next() == Some(name)) {
                    let (file, line) = self.place_of(entry.offset)?;
                    return Some((file.file_name()?.to_string_lossy().into_owned(), line));
                }
            }
        }
        None
    }

    /// The file and line at which an entry is declared.
    pub fn place_of(&mut self, offset: Offset) -> Option<(PathBuf, u64)> {
        let (unit, (file, line)) = (self.unit_of(offset)?, self.entry(offset)?.declared_at);
        let header = unit.unit.line_program.as_ref()?.header();
        let (file, text) =
            (header.file(file)?, |value| self.sections.attr_string(&unit.unit, value).ok());
        let parts =
            [unit.unit.comp_dir, file.directory(header).and_then(text), text(file.path_name())];
        Some((parts.iter().flatten().map(|it| it.to_string_lossy().into_owned()).collect(), line))
    }
}

fn skip(entries: &mut EntriesRaw<Bytes>) -> Option<()> {
    let Some(abbreviation) = entries.read_abbreviation().ok()? else { return Some(()) };
    entries.skip_attributes(abbreviation.attributes()).ok()
}

impl Unit {
    fn read(sections: &gimli::Dwarf<Bytes>, start: Offset) -> Option<Self> {
        use gimli::{DW_AT_low_pc, DW_AT_ranges};
        let header = sections.debug_info.header_from_offset(DebugInfoOffset(start)).ok()?;
        let unit = sections.unit(header).ok()?;
        let mut this = Self { start, unit, items: Vec::new(), functions: Vec::new() };
        let (mut items, mut functions, mut parents) = (Vec::new(), Vec::new(), Vec::new());
        let mut entries = this.unit.entries_raw(None).ok()?;
        while !entries.is_empty() {
            let offset = start + entries.next_offset().0;
            parents.truncate(usize::try_from(entries.next_depth()).ok()?);
            let Some(abbreviation) = entries.read_abbreviation().ok()? else { continue };
            let (tag, attributes) = (abbreviation.tag(), abbreviation.attributes());
            entries.skip_attributes(attributes).ok()?;
            let parent = parents.last().copied();
            if abbreviation.has_children() {
                parents.push((offset, tag));
            }
            let is_item = match tag {
                gimli::DW_TAG_variable => {
                    parent.is_some_and(|it| it.1 == gimli::DW_TAG_namespace) || parents.len() == 1
                }
                gimli::DW_TAG_namespace
                | gimli::DW_TAG_subprogram
                | gimli::DW_TAG_structure_type
                | gimli::DW_TAG_union_type
                | gimli::DW_TAG_enumeration_type => true,
                _ => false,
            };
            if let Some((parent, _)) = parent.filter(|_| is_item) {
                items.push((offset, tag, parent));
            }
            let has_code =
                || attributes.iter().any(|it| [DW_AT_low_pc, DW_AT_ranges].contains(&it.name()));
            if tag == gimli::DW_TAG_subprogram && has_code() {
                let entry = this.next_entry(sections, &mut this.entries_from(offset)?)?;
                let kept = entry.code.into_iter().filter(|code| code.start != 0);
                functions.extend(kept.map(|code| (code, offset)));
            }
        }
        (this.items, this.functions) = (items, functions);
        Some(this)
    }

    fn item(&self, offset: Offset) -> Option<&(Offset, DwTag, Offset)> {
        self.items.get(self.items.binary_search_by_key(&offset, |item| item.0).ok()?)
    }

    #[allow(
        unknown_lints,
        mismatched_lifetime_syntaxes,
        reason = "their number depends on gimli's version"
    )]
    fn entries_from(&self, offset: Offset) -> Option<EntriesRaw<Bytes>> {
        self.unit.entries_raw(Some(UnitOffset(offset.checked_sub(self.start)?))).ok()
    }

    /// At the end of a list of children, the entry has no tag.
    fn next_entry(
        &self,
        sections: &gimli::Dwarf<Bytes>,
        entries: &mut EntriesRaw<Bytes>,
    ) -> Option<Entry> {
        let mut entry = Entry { offset: self.start + entries.next_offset().0, ..Entry::default() };
        let Some(abbreviation) = entries.read_abbreviation().ok()? else { return Some(entry) };
        entry.tag = Some(abbreviation.tag());
        let mut low = 0;
        for &specification in abbreviation.attributes() {
            let attribute = entries.read_attribute(specification).ok()?;
            let number =
                || attribute.udata_value().or_else(|| Some(attribute.sdata_value()? as u64));
            let reference = || match attribute.raw_value() {
                AttributeValue::UnitRef(offset) => self.start.checked_add(offset.0),
                AttributeValue::DebugInfoRef(offset) => Some(offset.0),
                _ => None,
            };
            match attribute.name() {
                gimli::DW_AT_name => {
                    let name = sections.attr_string(&self.unit, attribute.value()).ok()?;
                    entry.name = name.to_string().ok()?;
                }
                gimli::DW_AT_type => entry.of_type = reference(),
                gimli::DW_AT_abstract_origin | gimli::DW_AT_specification => {
                    entry.origin = reference()
                }
                gimli::DW_AT_containing_type => entry.containing_type = reference(),
                gimli::DW_AT_byte_size | gimli::DW_AT_count => entry.size = number(),
                gimli::DW_AT_data_member_location | gimli::DW_AT_discr_value => {
                    entry.value = number()
                }
                gimli::DW_AT_decl_file => entry.declared_at.0 = number()?,
                gimli::DW_AT_decl_line => entry.declared_at.1 = number()?,
                gimli::DW_AT_location => {
                    let bytes = attribute.exprloc_value().map_or(&[][..], |it| it.0.slice());
                    entry.location = Some(attribute.value());
                    let operand = bytes.get(1..).and_then(<[u8]>::first_chunk);
                    entry.address = operand.map(|it| (u64::from_ne_bytes(*it), bytes.len() > 9));
                }
                gimli::DW_AT_frame_base => {
                    // These are the stack pointers of x86-64 and of 64-bit Arm.
                    let is_base = |&number: &u8| {
                        attribute
                            .exprloc_value()
                            .is_some_and(|it| it.0.slice() == [gimli::DW_OP_reg0.0 + number])
                    };
                    entry.stack_pointer =
                        [7, 31].into_iter().find(is_base).map(|it| Register(it.into()));
                }
                gimli::DW_AT_low_pc => {
                    low = sections.attr_address(&self.unit, attribute.value()).ok()??
                }
                gimli::DW_AT_high_pc => {
                    entry.code.extend(number().map(|it| low..low.saturating_add(it)))
                }
                gimli::DW_AT_ranges => {
                    let mut ranges = sections.attr_ranges(&self.unit, attribute.value()).ok()??;
                    while let Ok(Some(range)) = ranges.next() {
                        entry.code.push(range.begin..range.end);
                    }
                }
                _ => {}
            }
        }
        Some(entry)
    }
}
