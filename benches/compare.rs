//! Measures leakhound beside other checkers, as ratios from one run. It needs Linux and an idle
//! machine. `cargo bench -- release`, `debug`, `production`, `c`, `costs` or `growth` runs one part.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

const WORKLOADS: [&str; 10] =
    ["churn", "churn2", "churn16", "handoff", "retain", "json", "syn", "regex", "trees", "buffers"];
const RUNS: usize = 3;

#[derive(Clone)]
struct Checker {
    name: &'static str,
    program: PathBuf,
    options: &'static str,
    /// What `env` is given before the program: variables, or a command.
    prefix: Vec<String>,
    /// A very slow checker runs this share of each workload, and its time is scaled back up.
    share: f64,
}

/// Builds the workloads with a cargo feature or a sanitizer. `None` if the toolchain cannot.
fn build(
    name: &'static str,
    profile: &str,
    feature: &str,
    sanitizer: Option<&str>,
) -> Option<Checker> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(sanitizer.unwrap_or("workloads"));
    let host = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/workloads"));
    cargo.args([
        "build",
        "--quiet",
        "--profile",
        profile,
        "--features",
        feature,
        "--target",
        &host,
    ]);
    if let Some(sanitizer) = sanitizer {
        cargo.env("RUSTC_BOOTSTRAP", "1");
        cargo.env("RUSTFLAGS", format!("-Zsanitizer={sanitizer} -Cforce-frame-pointers=yes"));
    }
    if !cargo.env("CARGO_TARGET_DIR", &folder).status().ok()?.success() {
        println!("{name} does not build here, and is left out");
        return None;
    }
    let built = folder.join(host).join(if profile == "dev" { "debug" } else { profile });
    let program = built.join(format!("workloads-{feature}"));
    std::fs::copy(built.join("workloads"), &program).ok()?;
    Some(Checker { name, program, options: "", prefix: Vec::new(), share: 1.0 })
}

struct Measured {
    /// What the workload printed.
    figure: f64,
    wall_seconds: f64,
    peak_bytes: f64,
}

impl Measured {
    fn exit_seconds(&self) -> f64 {
        self.wall_seconds - self.figure
    }
}

impl Checker {
    fn with(&self, name: &'static str, options: &'static str) -> Self {
        Self { name, options, ..self.clone() }
    }

    fn under(&self, name: &'static str, prefix: &[&str]) -> Self {
        Self { name, prefix: prefix.iter().map(|&word| word.to_owned()).collect(), ..self.clone() }
    }

    fn run(&self, workload: &str, scale: f64) -> Measured {
        let mut command = Command::new("/usr/bin/time");
        command
            .args(["-f", "%M", "env"])
            .args(&self.prefix)
            .arg(&self.program)
            .args([workload, &(scale * self.share).to_string()]);
        let start = Instant::now();
        let output = command
            .env("LEAKHOUND_OPTIONS", self.options)
            .stdin(Stdio::null())
            .output()
            .expect("GNU time");
        let last_line = |bytes: &[u8]| -> Option<f64> {
            String::from_utf8_lossy(bytes).lines().last()?.parse().ok()
        };
        let figures = last_line(&output.stdout).zip(last_line(&output.stderr));
        let (figure, kibibytes) =
            figures.unwrap_or_else(|| panic!("{} failed on {workload}: {output:?}", self.name));
        Measured {
            figure: figure / self.share,
            wall_seconds: start.elapsed().as_secs_f64(),
            peak_bytes: kibibytes * 1024.0,
        }
    }

    /// A virtual machine can take many times longer to supply fresh pages, but never less.
    fn quickest_exit(&self, workload: &str, scale: f64) -> Measured {
        let runs = (0..5).map(|_| self.run(workload, scale));
        runs.min_by(|a, b| a.exit_seconds().total_cmp(&b.exit_seconds())).unwrap()
    }

    fn median_run(&self, workload: &str, scale: f64) -> Measured {
        let mut runs = [(); RUNS].map(|()| self.run(workload, scale));
        runs.sort_by(|a, b| a.wall_seconds.total_cmp(&b.wall_seconds));
        runs.into_iter().nth(RUNS / 2).unwrap()
    }
}

/// Prints each checker's time as a multiple of the first one's. They take turns.
fn compare(title: &str, workloads: &[&str], checkers: &[Checker], scale: f64) {
    println!(
        "\n| {title} | {} | mean |\n|---{}|",
        workloads.join(" | "),
        "|--:".repeat(workloads.len() + 1)
    );
    let times = Vec::from_iter(workloads.iter().map(|workload| {
        let rounds = [(); RUNS].map(|()| {
            Vec::from_iter(checkers.iter().map(|checker| checker.run(workload, scale).figure))
        });
        let median = |checker: usize| {
            let mut times = rounds.each_ref().map(|round| round[checker]);
            times.sort_by(f64::total_cmp);
            times[RUNS / 2]
        };
        Vec::from_iter((0..checkers.len()).map(median))
    }));
    for (at, checker) in checkers.iter().enumerate().skip(1) {
        let ratios = Vec::from_iter(times.iter().map(|times| times[at] / times[0]));
        let mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
        println!(
            "| {} | {} | **{mean:.2}** |",
            checker.name,
            Vec::from_iter(ratios.iter().map(|ratio| format!("{ratio:.1}"))).join(" | ")
        );
    }
}

fn release(system: &Checker, leakhound: &Checker) {
    let mut checkers = vec![
        system.clone(),
        leakhound.clone(),
        leakhound.with("`sample_bytes=524288`", "sample_bytes=524288"),
        leakhound.with("`stacks=0`", "stacks=0"),
        leakhound.with("`enabled=0`", "enabled=0"),
        leakhound.with("`debug_heap=1`", "debug_heap=1"),
    ];
    checkers.extend(build("LeakSanitizer", "release", "", Some("leak")));
    checkers.extend(build("AddressSanitizer", "release", "", Some("address")));
    checkers
        .extend(build("dhat", "release", "dhat", None).map(|dhat| Checker { share: 0.02, ..dhat }));
    compare("Release build", &WORKLOADS, &checkers, 0.2);
}

/// The workloads under `cargo leakhound exec`.
fn preloaded(system: &Checker) -> Option<Checker> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("command");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "-p", "cargo-leakhound", "--target-dir"]).arg(&folder);
    let command = cargo.status().ok()?.success().then(|| folder.join("debug/cargo-leakhound"))?;
    Some(system.under("`cargo leakhound exec`", &[command.to_str()?, "exec"]))
}

fn debug() {
    let system = build("system", "dev", "", None);
    let checkers = [
        system.clone(),
        build("leakhound", "dev", "leakhound", None),
        build("leakhound, optimised", "dev-tuned", "leakhound", None),
        system.as_ref().and_then(preloaded),
        build("LeakSanitizer", "dev", "", Some("leak")),
    ];
    compare("Debug build", &WORKLOADS, &Vec::from_iter(checkers.into_iter().flatten()), 0.02);
}

/// jemalloc is the system's shared library, which is built with its profiler.
fn production(system: &Checker, leakhound: &Checker) {
    const JEMALLOC: &str = "LD_PRELOAD=libjemalloc.so.2";
    let sampled = leakhound.with("`record_all=0`", "record_all=0 leak_check_at_exit=0");
    compare("Over glibc", &WORKLOADS, &[system.clone(), sampled.clone()], 0.3);
    if !Command::new("env").args([JEMALLOC, "true"]).output().is_ok_and(|run| run.stderr.is_empty())
    {
        return println!("libjemalloc.so.2 is not installed, and is left out");
    }
    let profiled = system.under("jemalloc's profiler", &[JEMALLOC, "MALLOC_CONF=prof:true"]);
    let checkers =
        [system.under("jemalloc", &[JEMALLOC]), sampled.under(sampled.name, &[JEMALLOC]), profiled];
    compare("Over jemalloc", &WORKLOADS, &checkers, 0.3);
}

/// It needs libxml2 and SQLite as shared libraries.
fn c() {
    let checkers = [
        build("system", "release", "c", None),
        build("`track_malloc!`", "release", "leakhound,c", None),
        build("LeakSanitizer", "release", "c", Some("leak")),
    ];
    compare(
        "C libraries",
        &["libxml", "sqlite"],
        &Vec::from_iter(checkers.into_iter().flatten()),
        0.3,
    );
}

fn costs(system: &Checker, leakhound: &Checker) {
    let run = |workload, scale| leakhound.median_run(workload, scale);
    let extra_bytes = |workload, scale| {
        run(workload, scale).peak_bytes - system.median_run(workload, scale).peak_bytes
    };
    println!("\n| Cost | Measured |\n|---|--:|");
    let [alike, mixed] = ["keep", "keep_mixed"].map(|workload| extra_bytes(workload, 5.0) / 5e6);
    println!(
        "| Memory for each of 5 million blocks, with the exit scan: of 32 bytes, of 8 to 64 | {alike:.0}, {mixed:.0} bytes |"
    );
    println!(
        "| Memory for a gibibyte that is never touched, and the tracker itself | {:.1} MiB |",
        extra_bytes("untouched", 1.0) / 1048576.0
    );
    let [freed, threads] = ["free_all", "threads"]
        .map(|it| (run(it, 1.0).figure - system.median_run(it, 1.0).figure) / 1048576.0);
    println!(
        "| More resident memory than on the system's allocator: after 1 GiB is freed, with 1,000 threads | {freed:.0}, {threads:.0} MiB |"
    );
    let (check, scan) = (run("check", 1.0).figure, run("scan", 1.0).figure);
    println!("| A scan of a million blocks | {:.0} ms |", scan * 1e3);
    println!("| A check that frees its 100 blocks, beside those | 1/{:.0} of that |", scan / check);
    for (workload, what) in [("keep", "reachable"), ("leak", "leaked")] {
        let [small, large] = [1.0, 10.0].map(|scale| leakhound.quickest_exit(workload, scale));
        let time = large.exit_seconds() / small.exit_seconds();
        let memory = large.peak_bytes / small.peak_bytes;
        println!(
            "| The exit, from 1 to 10 million {what} blocks | {time:.1} times the time, {memory:.1} times the memory |"
        );
    }
    let [small, large] = [1.0, 10.0].map(|scale| run("retainers", scale));
    let bytes = (small.peak_bytes - run("check", 1.0).peak_bytes) / 1e6;
    println!(
        "| `retainers()` at a million blocks | {:.2} s, {bytes:.0} bytes a block |",
        small.figure
    );
    println!("| The same at ten million | {:.1} times the time |", large.figure / small.figure);
    // With no leak check, no block gets a fresh address.
    let recycling = leakhound.with("recycling", "detect_leaks=0");
    for (workload, scale, what) in [
        ("sieve", 10.49, "a check that allocates 10 GiB and keeps one block in 1,000"),
        ("suite", 0.01, "10,000 checks that each keep a block"),
    ] {
        let [fresh, recycled] = [leakhound, &recycling].map(|checker| checker.run(workload, scale));
        let mebibytes = (fresh.peak_bytes - recycled.peak_bytes) / 1048576.0;
        println!("| Memory for the fresh addresses of {what} | {mebibytes:.0} MiB |");
    }
    let monitored = leakhound.with("monitored", "report_interval=1");
    for (checker, workload, what) in [
        (&monitored, "census_pause", "live reports"),
        (leakhound, "live_pause", "`live()`"),
        (leakhound, "retainers_pause", "`retainers()`"),
    ] {
        let [small, large] = [1.0, 10.0].map(|scale| checker.run(workload, scale).figure * 1e3);
        println!(
            "| The longest pause from {what}, at 1 and 10 million blocks | {small:.1} ms, {large:.1} ms |"
        );
    }
    let growth = run("bytewise", 10.0).figure / run("bytewise", 1.0).figure;
    println!(
        "| A buffer grown byte by byte, from 1 to 10 million bytes | {growth:.1} times the time |"
    );
}

/// It has the allocator line in a debug build, which is the slowest way.
fn growth() {
    let Some(leakhound) = build("leakhound", "dev", "leakhound", None) else { return };
    let [flat, grows, beside] = [("flat", 1.0), ("grows", 0.0001), ("grows", 1.0)]
        .map(|(workload, scale)| leakhound.median_run(workload, scale).figure);
    println!("\n| `check_growth` in a debug build | Measured |\n|---|--:|");
    println!("| A clean round, beside a million live blocks | {flat:.2} s |");
    println!("| A round that grows, with the message | {grows:.1} s |");
    println!("| The same beside a million live blocks | {beside:.1} s |");
}

fn main() {
    // `cargo test --benches` runs this too, without `--bench`.
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    let chosen: Vec<String> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wants = |part: &str| chosen.is_empty() || chosen.iter().any(|name| name == part);
    let system = build("system", "release", "", None).expect("the workloads build");
    let leakhound = build("leakhound", "release", "leakhound", None).expect("the workloads build");
    if wants("release") {
        release(&system, &leakhound);
    }
    if wants("debug") {
        debug();
    }
    if wants("production") {
        production(&system, &leakhound);
    }
    if wants("c") {
        c();
    }
    if wants("growth") {
        growth();
    }
    if wants("costs") {
        costs(&system, &leakhound);
    }
}
