//! Puts a page together from its parts and its data. `cargo-leakhound` has this folder too, through a link.

use std::io::{self, Write};

/// The causes take at most so many bytes, and so do the watched runs.
const BUDGET: usize = 4 << 20;

const HEAD: &str = concat!(
    r#"<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">"#,
    r#"<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:">"#,
    r#"<title>leakhound</title><link rel="icon" href="data:,"><style>"#,
    include_str!("vendor/uplot.css"),
    include_str!("page.css"),
    r#"</style><body><noscript>This page needs JavaScript.</noscript><script type="application/json" id="data">"#,
);
const TAIL: &str = concat!(
    "</script><script>",
    include_str!("vendor/htm-preact.js"),
    "</script><script>",
    include_str!("vendor/uplot.js"),
    r#"</script><script type="module">"#,
    include_str!("common.js"),
    include_str!("timeline.js"),
    include_str!("flames.js"),
    include_str!("causes.js"),
    include_str!("page.js"),
    "</script></html>\n",
);

/// Each text is a JSON object. The lists come largest first, and are cut where they would make the page too large.
pub fn write(
    summary: &str,
    causes: impl Iterator<Item = String>,
    watches: impl Iterator<Item = String>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (causes, watches) = (within_budget(causes), within_budget(watches));
    let data = format!(r#"{{"summary":{summary},"causes":[{causes}],"watches":[{watches}]}}"#);
    // Nothing else can end a script element, or start a comment in one.
    write!(out, "{HEAD}{}{TAIL}", data.replace('<', "\\u003c"))
}

fn within_budget(items: impl Iterator<Item = String>) -> String {
    let mut bytes = 0;
    let fits = |item: &String| {
        bytes += item.len() + 5 * item.matches('<').count();
        bytes <= BUDGET
    };
    Vec::from_iter(items.take_while(fits)).join(",")
}

#[test]
fn a_page_is_bounded_and_names_stay_text() {
    let cause = format!(r#"{{"name":"{}"}}"#, "</script><img>".repeat(100));
    let many = || std::iter::repeat_n(cause.clone(), 10_000);
    let mut page = Vec::new();
    write("{}", many(), many(), &mut page).unwrap();
    let page = String::from_utf8(page).unwrap();
    assert!((8_000_000..10_000_000).contains(&page.len()) && !page.contains("<img"));
}
