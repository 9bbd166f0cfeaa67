//! The format of the Microsoft CRT's debug heap.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::{Block, Report, Subject};
use crate::base::Escaped;
use crate::symbols::{HOW_TO_GET_STACKS, Stack};

pub const ADDRESS_DIGITS: usize = 2 * size_of::<usize>();

/// `file(line)` of the user's own code.
pub fn location(stack: &Stack) -> Option<String> {
    let frame = stack.users_frame()?;
    Some(format!("{}({})", Escaped(frame.file()?), frame.line()?))
}

pub fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let is_since = report.subject == Subject::Since;
    if report.is_empty() && !is_since {
        return Ok(());
    }
    let prefixes: Vec<String> = report
        .groups
        .iter()
        .map(|group| location(&group.stack).map_or_else(String::new, |at| at + " : "))
        .collect();
    let groups = report.groups.iter().zip(&prefixes);
    let mut blocks: Vec<_> = groups
        .flat_map(|(group, prefix)| group.members.iter().map(move |block| (prefix, block)))
        .collect();
    blocks.sort_unstable_by_key(|(_, block)| Reverse(block.number));

    writeln!(out, "{}Dumping objects ->", if is_since { "" } else { "Detected memory leaks!\n" })?;
    for (prefix, block) in blocks {
        out.write_all(prefix.as_bytes())?;
        write_block(block, out)?;
    }
    writeln!(out, "Object dump complete.")?;
    if report.groups.iter().any(|group| group.stack.depth() == 0) {
        writeln!(out, "leakhound: some blocks have no stack: {HOW_TO_GET_STACKS}")?;
    }
    Ok(())
}

fn write_block(Block { record, number, preview }: &Block, out: &mut dyn Write) -> io::Result<()> {
    let (address, size) = (record.address(), record.size());
    writeln!(
        out,
        "{{{number}}} normal block at 0x{address:0ADDRESS_DIGITS$X}, {size} bytes long."
    )?;
    let bytes = preview.bytes();
    let bytes = &bytes[..size.min(bytes.len())];
    let text: String = bytes
        .iter()
        .map(|&byte| if byte.is_ascii_graphic() { byte as char } else { ' ' })
        .collect();
    write!(out, " Data: <{text}> ")?;
    bytes.iter().try_for_each(|byte| write!(out, "{byte:02X} "))?;
    writeln!(out)
}
