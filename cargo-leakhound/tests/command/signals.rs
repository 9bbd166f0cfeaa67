//! Servers, which end by a signal.

use std::fs::File;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::time::{Duration, Instant};

use wait_timeout::ChildExt;

use crate::project::{Project, leak, main};
use crate::support::TIMEOUT;

/// Sends the signal once the output has `ready`, to the command alone or to its group. Returns the
/// status and the output.
pub fn interrupt(
    project: &Project,
    line: &str,
    ready: &str,
    (signal, to_group): (i32, bool),
) -> (std::process::ExitStatus, String) {
    let (output, mut command) =
        (File::create(project.root().join("output")).unwrap(), project.leakhound(line));
    command.stdout(output.try_clone().unwrap()).stderr(output).process_group(0);
    // SAFETY: `signal` may follow a `fork`. A background job inherits SIGINT as ignored.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
    let (mut child, started) =
        (command.env("LEAKHOUND_OPTIONS", "report_interval=0.1").spawn().unwrap(), Instant::now());
    while !project.read("output").contains(ready) && started.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(20));
    }
    let pid = child.id() as i32;
    // SAFETY: these are our own children.
    let status = unsafe {
        libc::kill(if to_group { -pid } else { pid }, signal);
        let status = child.wait_timeout(TIMEOUT).unwrap();
        let running = std::fs::read_dir("/proc")
            .unwrap()
            .filter_map(|it| it.ok()?.path().join("exe").read_link().ok());
        let left = Vec::from_iter(running.filter(|it| it.starts_with(project.root())));
        libc::kill(-pid, libc::SIGKILL);
        status.filter(|_| left.is_empty())
    };
    child.wait().unwrap();
    (status.expect("a process is left"), project.read("output"))
}

#[test]
fn an_interrupt_gives_the_summary_after_the_live_reports_and_leaves_nothing_running() {
    let body = format!(
        "std::thread::spawn(|| {{ {} }}).join().unwrap(); loop {{ std::thread::park() }}",
        leak(421)
    );
    let project = Project::new(&[("src/main.rs", &main(&body)), ("wrap", "#!/bin/sh\n\"$@\"\n")]);
    for (line, how) in [
        ("run", (libc::SIGINT, true)),
        ("run", (libc::SIGTERM, false)),
        ("run --config target.'cfg(unix)'.runner='./wrap'", (libc::SIGTERM, false)),
    ] {
        let (status, output) = interrupt(&project, line, "live report 2", how);
        assert!(output.contains("1 cause of 421 leaked bytes"), "{output}");
        assert_eq!(status.code(), Some(128 + how.0));
    }
    let (status, _) =
        interrupt(&project, "exec target/debug/app", "live report 2", (libc::SIGTERM, false));
    assert_eq!(status.signal(), Some(libc::SIGTERM));
}

#[test]
fn an_interrupt_names_what_main_has_lost_and_nothing_that_is_in_use() {
    let source = r#"
        struct Server(Vec<u8>);
        impl Server {
            fn serve(&self, _given: Vec<u8>) { loop { std::thread::park() } }
        }
        fn main() {
            let _named = vec![1_u8; 501];
            let moved = vec![1_u8; 502];
            std::thread::spawn(move || loop { std::hint::black_box((&moved, vec![1_u8; 503], vec![0_u8; 504])); });
            std::mem::forget(std::hint::black_box(vec![1_u8; 421]));
            for _ in vec![1_u8; 505].iter() {
                println!("ready");
                Server(vec![1_u8; 506]).serve(vec![1_u8; 507]);
            }
        }"#;
    let project = Project::new(&[("src/main.rs", source)]);
    let named = |line: &str| {
        let (_, output) = interrupt(&project, line, "ready\n", (libc::SIGINT, true));
        let lines = output.lines().filter_map(|it| Some(it.split_once(" may have leaked")?.0));
        Vec::from_iter(lines.map(str::to_owned))
    };
    assert_eq!(named("run"), ["leakhound: 421 bytes in 1 block from app::main at src/main.rs:10"]);
    assert_eq!(named("run --config profile.dev.debug=1"), [""; 0]);
    assert!(named("run --config profile.dev.opt-level=3").iter().all(|it| it.contains(" 421 ")));
}

#[test]
fn a_program_that_handles_the_signal_gets_it_once() {
    let body = r#"unsafe extern "C" { fn signal(number: i32, handler: extern "C" fn(i32)); }
        extern "C" fn on_signal(_: i32) { SEEN.fetch_add(1, std::sync::atomic::Ordering::SeqCst); }
        static SEEN: std::sync::atomic::AtomicU8 = std::sync::atomic::AtomicU8::new(0);
        unsafe { signal(2, on_signal) };
        println!("ready");
        while format!("{SEEN:?}") == "0" {}
        std::thread::sleep(std::time::Duration::from_millis(300));
        println!("seen {SEEN:?}");"#;
    let project = Project::new(&[("src/main.rs", &main(body))]);
    for to_group in [true, false] {
        let (status, output) = interrupt(&project, "run", "ready\n", (libc::SIGINT, to_group));
        assert!(status.success() && output.contains("seen 1\n"), "{output}");
    }
}
