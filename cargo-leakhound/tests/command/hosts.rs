//! Rust modules inside another language.

use crate::project::{Project, leak, manifest};
use crate::support::Run;

#[test]
fn a_python_modules_leaks_are_reported_without_the_hosts() {
    let library = "[lib]\ncrate-type = ['cdylib']\n[dependencies]\npyo3 = { version = '0.25', features = ['extension-module', 'abi3-py38'] }";
    let source = format!(
        "use pyo3::prelude::*;
        #[pyfunction] fn lose() {{ for _ in 0..9 {{ {} }} }}
        #[pyfunction] fn words() -> Vec<String> {{ vec!['a'.to_string(); 100] }}
        #[pymodule] fn app(module: &Bound<'_, PyModule>) -> PyResult<()> {{
            module.add_function(wrap_pyfunction!(lose, module)?)?;
            module.add_function(wrap_pyfunction!(words, module)?)
        }}",
        leak(431)
    );
    let script = "import app, ctypes, sys
malloc = ctypes.CDLL(None).malloc
malloc.restype = None
for _ in range(9): malloc(5000)
getattr(app, sys.argv[1])()
";
    let project = Project::new(&[
        ("Cargo.toml", &manifest("app", 2024, library)),
        ("src/lib.rs", &source),
        ("use.py", script),
    ]);
    Run::within(5 * crate::support::TIMEOUT, project.command("cargo").arg("build")).exits(0);
    project.shell("cp target/debug/libapp.so app.so");
    project.check("exec /usr/bin/python3 use.py words").says("that the host has leaked").exits(0);
    project
        .check("exec /usr/bin/python3 use.py lose")
        .says("app::lose at src/lib.rs:2")
        .never_says("ffi_call")
        .exits(23);
}
