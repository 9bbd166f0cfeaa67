//! Watched runs, and pages, which a browser opens.

use std::path::Path;
use std::process::Command;

use crate::project::{FREES_TWICE, Project, leak, test};
use crate::signals::interrupt;
use crate::support::{Run, TIMEOUT};

const SERVER: &str = r#"
#[derive(Default)]
struct Server { sessions: Vec<String>, cache: Vec<Vec<u8>> }
impl Server {
    fn connect(&mut self) { self.sessions.push("s".repeat(4000)) }
    fn remember(&mut self) { self.cache.push(vec![1; 9000]) }
}
fn main() {
    let serve = || {
        let mut server = Server::default();
        (0..50).for_each(|_| server.remember());
        loop {
            server.connect();
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    };
    std::thread::Builder::new().name("</script><img src=x onerror=alert(1)>".into()).spawn(serve).unwrap().join().unwrap();
}
"#;
const CYCLE: &str = "
use std::{cell::RefCell, rc::Rc};
struct Window { on_close: Option<Rc<Dialog>> }
struct Dialog { parent: Rc<RefCell<Window>> }
#[test]
fn opens_a_dialog() {
    let window = Rc::new(RefCell::new(Window { on_close: None }));
    window.borrow_mut().on_close = Some(Rc::new(Dialog { parent: window.clone() }));
}
";

/// Runs the checks for that kind of page in `browser/check.mjs`.
fn browse(kind: &str, page: &Path) {
    if !Command::new("chromium").arg("--version").output().is_ok_and(|it| it.status.success()) {
        assert!(std::env::var_os("CI").is_none(), "chromium is missing");
        return eprintln!("skipped, since chromium is missing");
    }
    let tools = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("browser-{kind}"));
    let install = ["install", "--no-audit", "--no-fund", "puppeteer-core@24.10.0", "--prefix"];
    Run::within(3 * TIMEOUT, Command::new("npm").args(install).arg(&tools)).exits(0);
    std::fs::write(tools.join("check.mjs"), include_str!("../browser/check.mjs")).unwrap();
    std::fs::copy(page, tools.join("page.html")).unwrap();
    Run::of(Command::new("node").args(["check.mjs", kind]).current_dir(tools)).exits(0);
}

#[test]
fn a_watched_server_is_summed_up_on_ctrl_c() {
    let project = Project::new(&[("src/main.rs", SERVER)]);
    for line in
        ["run --watch=0.2 --html run.html", "exec --watch=0.2 --html exec.html target/debug/app"]
    {
        let (_, output) = interrupt(&project, line, "live report 5", (libc::SIGINT, true));
        let summary = output.split_once("leakhound: summary of ").expect(&output).1;
        let first = crate::support::lines(
            r"still rising: \d holders?\n1\. \+.* a second, .*\n.*\n +server\.sessions ",
        );
        assert!(first.is_match(summary) && summary.contains("descriptors"), "{output}");
    }
    assert!(project.read("exec.html").contains(r#""label":"server.sessions""#));
    browse("watch", &project.root().join("run.html"));
}

#[test]
fn a_page_has_the_causes_of_a_test_run() {
    let source =
        [CYCLE, FREES_TWICE, &test("forgets", &leak(432)), &test("frees", "free_twice()")].concat();
    let project = Project::new(&[("src/lib.rs", &source)]);
    project
        .check("test --html src/lib.rs/page.html")
        .says("cannot write --html")
        .never_says("Compiling")
        .exits(2);
    project.check("test --watch").says("--watch is for run and exec").exits(2);
    project.check("test --lib --html out/page.html").exits(23);
    browse("causes", &project.root().join("out/page.html"));
}

#[test]
fn profiles_work_under_the_command() {
    let project = Project::new(&[("src/lib.rs", &test("forgets", &leak(433)))]);
    Run::of(project.leakhound("test --lib").env("LEAKHOUND_OPTIONS", "format=svg log_path=flames"))
        .exits(23);
    assert!(project.shell("cat flames.*").stdout.contains("app::forgets (433 bytes"));
}
