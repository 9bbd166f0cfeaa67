//! One name for each function, whatever the mangling: with no hash and no generic arguments.
//!
//! It is spelt as under the legacy mangling, so that rules which were written for that match too.

/// Stands for a type that the manglings do not agree on, such as a parameter.
const ANY_TYPE: &str = "_";
/// MSVC's names number an `impl` block, and give neither its type nor its trait.
const ANY_IMPL: &str = "{impl}";

/// Splits at each `separator` that is in no brackets.
fn split<'a>(name: &'a str, separator: &str) -> Vec<&'a str> {
    let (mut parts, mut start, mut depth) = (Vec::new(), 0, 0);
    for (at, character) in name.char_indices() {
        match character {
            '<' | '(' | '[' | '{' => depth += 1,
            '>' if name[..at].ends_with('-') => {}
            '>' | ')' | ']' | '}' => depth -= 1,
            _ if depth == 0 && at >= start && name[at..].starts_with(separator) => {
                parts.push(&name[start..at]);
                start = at + separator.len();
            }
            _ => {}
        }
    }
    parts.push(&name[start..]);
    parts
}

pub fn canonical(name: &str) -> String {
    let mut parts = Vec::new();
    for (at, part) in split(name, "::").into_iter().enumerate() {
        let bracketed = |start| part.strip_prefix(start)?.strip_suffix('>');
        let kind = part.trim_start_matches('{').split(['#', '$', '}']).next().unwrap_or_default();
        let is_generated = part.starts_with('{') || part.contains('$');
        if let Some(inner) = bracketed("<impl ") {
            parts = vec![qualified(split(inner, " for ").into_iter().rev())];
        } else if let Some(inner) = bracketed("<").filter(|_| at == 0).or(bracketed("enum2$<")) {
            parts = vec![qualified(split(inner, " as ").into_iter())];
        } else if is_generated && matches!(kind, "closure" | "async_fn" | "async_block") {
            parts.push("{{closure}}".to_owned());
        } else if is_generated && kind == "impl" {
            parts.push(ANY_IMPL.to_owned());
        } else if part.starts_with("_doctest_main_") || part.starts_with("__doctest_") {
            // These end in a line or a count, which an edit elsewhere changes.
            parts.push(
                part.trim_end_matches(|it: char| it.is_ascii_digit() || it == '_').to_owned(),
            );
        } else if !part.starts_with(['<', '{']) && !is_hash(part) {
            parts.push(part.split('<').next().unwrap_or_default().to_owned());
        }
    }
    parts.join("::")
}

fn is_hash(part: &str) -> bool {
    part.strip_prefix('h')
        .is_some_and(|it| it.len() == 16 && it.bytes().all(|it| it.is_ascii_hexdigit()))
}

/// It is given a type, and perhaps a trait.
fn qualified<'a>(mut parts: impl Iterator<Item = &'a str>) -> String {
    let mut own = parts.next().unwrap_or_default();
    while let Some(rest) =
        ["&", "mut ", "*const ", "*mut ", "dyn "].iter().find_map(|it| own.strip_prefix(it))
    {
        own = rest;
    }
    let is_parameter = own.starts_with(char::is_uppercase) && !own.contains("::");
    let own = match is_parameter || own.starts_with(['[', '(', '<']) || own.starts_with("fn(") {
        true => ANY_TYPE.to_owned(),
        false => canonical(split(own, "+")[0].trim()),
    };
    parts.next().map_or(own.clone(), |of_trait| format!("<{own} as {}>", canonical(of_trait)))
}

/// Whether two canonical names may be one function's. Some spellings leave out its type.
pub fn is_same_function(a: &str, b: &str) -> bool {
    let stands_for = |vague: &str, exact: &str| {
        if let Some((module, method)) = vague.split_once(ANY_IMPL) {
            return exact.strip_suffix(method).is_some_and(|owner| owner.contains(module));
        }
        // Under the legacy mangling, a trait's own method and a blanket one name no type.
        let Some((_, rest)) = exact.strip_prefix('<').and_then(|it| it.split_once(" as ")) else {
            return false;
        };
        vague == format!("<{ANY_TYPE} as {rest}") || vague == rest.replacen('>', "", 1)
    };
    a == b || stands_for(a, b) || stands_for(b, a)
}

#[test]
fn each_spelling_of_a_function_has_one_name() {
    let functions: [&[&str]; 7] = [
        &[
            "a::Tree::leaf",
            "a::Tree<T>::leaf::h0123456789abcdef",
            "<a::Tree<fn() -> u8>>::leaf",
            "enum2$<a::Tree>::leaf",
        ],
        &["a::Node::new", "a::other::<impl a::Node>::new", "a::Node<tuple$<u8,b::C> >::new<u8>"],
        &[
            "a::all::{{closure}}",
            "a::all::<[u8; 2], b::C>::{closure#1}",
            "a::all::closure$0",
            "a::all::async_fn$0",
        ],
        &[
            "<a::P as b::Show>::fmt",
            "<&a::P<u8> as b::Show<b::C>>::fmt::<u8>",
            "a::m::<impl b::Show for a::P<T>>::fmt",
        ],
        &["<_ as a::Ext>::run", "<T as a::Ext>::run", "<[u8] as a::Ext>::run"],
        &[
            "a::Plugin::name",
            "<dyn a::Plugin + core::marker::Send>::name",
            "<dyn a::Plugin+core::marker::Send>::name",
        ],
        &[
            "rust_out::main::_doctest_main_src_lib_rs",
            "rust_out::main::_doctest_main_src_lib_rs_12_0",
        ],
    ];
    for spellings in functions {
        spellings.iter().for_each(|spelling| assert_eq!(canonical(spelling), spellings[0]));
    }
}

#[test]
fn a_spelling_that_lacks_the_type_matches_only_its_own_method() {
    let exact = "<a::m::P as b::Show>::fmt";
    for vague in ["a::m::impl$2::fmt", "<T as b::Show>::fmt", "b::Show::fmt"].map(canonical) {
        assert!(is_same_function(&vague, exact) && is_same_function(exact, &vague), "{vague}");
    }
    for other in [
        "a::n::impl$2::fmt",
        "a::m::impl$2::new",
        "<a::m::Q as b::Show>::fmt",
        "a::m::P::fmt",
        "fmt",
    ] {
        assert!(!is_same_function(&canonical(other), exact), "{other}");
    }
}
