//! Settings in the manifest.

use crate::project::{Project, leak, manifest, test};
use crate::support::Run;

#[test]
fn settings_hold_from_any_folder_and_flags_come_first() {
    let project = Project::new(&[
        ("src/lib.rs", &test("known", &leak(428))),
        ("known.txt", "leak:known\n"),
        ("none.txt", "leak:nothing\n"),
    ]);
    let set = |table: &str| project.write("Cargo.toml", &manifest("app", 2024, table));
    set("[package.metadata.leakhound]\nsuppressions = 'known.txt'");
    Run::of(project.leakhound("test --lib").current_dir(project.root().join("src")))
        .says("1 known")
        .exits(0);
    project.check("test --lib --suppressions none.txt").exits(23);

    set("[workspace.metadata.leakhound]\nbaseline = 'leaks.txt'\noptions = 'exitcode=7'");
    project.check("test --lib --write-baseline").exits(0);
    project.write("src/lib.rs", &test("known", &leak(429).repeat(9)));
    project.check("test --lib").exits(7);
    Run::of(project.leakhound("test --lib").env("LEAKHOUND_OPTIONS", "exitcode=8")).exits(8);

    set("[workspace.metadata.leakhound]\noptions = 'debug_hep=1'");
    project.check("test --lib").says("'debug_hep'").says("NOT CHECKED: app: an option").exits(23);

    set("[workspace.metadata.leakhound]\nbaselin = 'leaks.txt'");
    project.check("test --lib").says("unknown key `baselin`").never_says("Compiling").exits(2);
}
