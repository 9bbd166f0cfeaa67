//! Writes the name of a type as a person would.

/// A longer name loses its innermost arguments.
const MAX_LENGTH: usize = 100;

/// Gives the file and line of a function, from its namespace and its name.
type Locate<'a> = &'a mut dyn FnMut(&str, &str) -> Option<(String, u64)>;

/// The items in the first brackets of `name`: a type's arguments, or a tuple's members.
pub fn arguments(name: &str) -> Vec<&str> {
    let (mut found, mut depth, mut start) = (Vec::new(), 0, 0);
    for (at, character) in name.char_indices() {
        match character {
            '<' | '(' | '[' => {
                depth += 1;
                start = if depth == 1 { at + 1 } else { start };
            }
            '>' if name[..at].ends_with('-') => {}
            '>' | ')' | ']' | ',' if depth == 1 => {
                found.push(name[start..at].trim());
                start = at + 1;
                if character != ',' {
                    break;
                }
            }
            '>' | ')' | ']' => depth -= 1,
            _ => {}
        }
    }
    found
}

pub fn first_argument(name: &str) -> Option<&str> {
    arguments(name).first().copied()
}

/// Leaves out paths and default arguments. A closure or a future is named by where it is written.
pub fn shorten(name: &str, locate: Locate<'_>) -> String {
    let is_in_path = |character: char| character.is_alphanumeric() || "_:{}#".contains(character);
    let (mut short, mut rest) = (String::new(), name);
    while let Some(first) = rest.chars().next() {
        let length = rest.find(|it| !is_in_path(it)).unwrap_or(rest.len()).max(first.len_utf8());
        let path;
        (path, rest) = rest.split_at(length);
        let (namespace, last) = path.rsplit_once("::").unwrap_or(("", path));
        let Some((kind, index)) = last.strip_prefix('{').and_then(|it| it.split_once("_env#"))
        else {
            short += last;
            continue;
        };
        // Its arguments are those of the function around it.
        if rest.starts_with('<') {
            let end = arguments(rest)
                .last()
                .map(|it| it.as_ptr().addr() - rest.as_ptr().addr() + it.len());
            rest = end.and_then(|end| rest.get(end + 1..)).unwrap_or_default();
        }
        let function = namespace.rsplit("::").find(|it| !it.starts_with('{')).unwrap_or_default();
        let place = locate(namespace, &format!("{{{kind}#{index}"));
        let place = place.map(|(file, line)| format!(" at {file}:{line}"));
        short += &match (kind.replace('_', " "), place) {
            (kind, place) if kind == "async fn" => {
                format!("{{{kind} {function}{}}}", place.unwrap_or_default())
            }
            (kind, Some(place)) => format!("{{{kind}{place}}}"),
            (kind, None) => format!("{{{kind} in {function}}}"),
        };
    }
    for default in [", Global>", ", RandomState>", ", DefaultHashBuilder>"] {
        short = short.replace(default, ">");
    }
    short = short.replace("<(), Output=()>", "()");
    let mut cuts = (1..8).rev().map(|depth| cut_below(&short, depth));
    cuts.find(|cut| cut.len() <= MAX_LENGTH).unwrap_or_else(|| cut_below(&short, 1))
}

fn cut_below(name: &str, max_depth: isize) -> String {
    let (mut cut, mut depth) = (String::new(), 0);
    for (at, character) in name.char_indices() {
        depth -= isize::from(character == '>' && !name[..at].ends_with('-'));
        if depth <= max_depth {
            cut.push(character);
            cut += if character == '<' && depth == max_depth { ".." } else { "" };
        }
        depth += isize::from(character == '<');
    }
    cut
}

#[test]
fn names_lose_their_paths_and_closures_gain_a_line() {
    let locate = &mut |namespace: &str, name: &str| {
        ((namespace, name) == ("a::{impl#2}::attach", "{closure#1}")).then(|| ("a.rs".into(), 67))
    };
    for (full, short) in [
        ("alloc::vec::Vec<(u8, &a::B), alloc::alloc::Global>", "Vec<(u8, &B)>"),
        (
            "HashMap<u8, fn(u8) -> a::B, std::hash::RandomState, alloc::alloc::Global>",
            "HashMap<u8, fn(u8) -> B>",
        ),
        ("Box<a::{impl#2}::attach::{closure_env#1}<u8, b::C<u8>>>", "Box<{closure at a.rs:67}>"),
        ("Box<a::run::{async_fn#0}::{closure_env#0}>", "Box<{closure in run}>"),
        ("a::Task<a::serve::{async_fn_env#0}, u8>", "Task<{async fn serve}, u8>"),
        (&format!("A<B<C<{}>>, D>", "E".repeat(200)), "A<B<C<..>>, D>"),
        ("é<<>,{x_env#<", "é<<>,{x in }"),
    ] {
        assert_eq!(shorten(full, locate), short);
    }
}
