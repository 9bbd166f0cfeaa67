//! The formats that other programs read.

use std::hint::black_box;

use serde_json::Value;

use crate::harness::Need::{Native, Profile, Scan, Tool};
use crate::harness::{Test, leak, leak_once, on_a_thread, run_with};
use crate::leaks::adopt;

fn json(options: &str, program: fn()) -> Value {
    serde_json::from_str(&run_with(&format!("format=json {options}"), program).stderr).unwrap()
}

/// Every field of `stored` is in `current`, with the same type.
fn assert_extends(current: &Value, stored: &Value) {
    match (current, stored) {
        (Value::Object(current), Value::Object(stored)) => {
            stored.iter().for_each(|(name, value)| assert_extends(&current[name], value))
        }
        (Value::Array(current), Value::Array(stored)) => assert_extends(&current[0], &stored[0]),
        _ => assert_eq!(
            std::mem::discriminant(current),
            std::mem::discriminant(stored),
            "{current} {stored}"
        ),
    }
}

#[inline(never)]
fn many_small() -> Vec<Box<[u8]>> {
    black_box(Vec::from_iter((0..50_000).map(|_| Box::from([0; 40]))))
}

#[inline(never)]
fn few_large() -> Vec<Vec<u8>> {
    black_box(Vec::from_iter((0..1000).map(|_| vec![1; 3000])))
}

pub const TESTS: &[Test] = &[
    test!(json_keeps_the_shape_of_version_1, Scan),
    test!(json_has_the_largest_group_first_and_nothing_for_a_clean_run, Scan),
    test!(estimates_from_samples_are_close),
    test!(
        go_pprof_shows_the_same_totals_and_the_guilty_function_first,
        Scan,
        Native,
        Profile,
        Tool("go", "version")
    ),
    test!(the_flame_graph_keeps_names_as_text_and_owns_up_to_sampling, Scan, Profile),
    test!(a_page_has_the_verdict_the_causes_and_the_watch, Scan, Profile),
    test!(a_profile_that_cannot_be_stored_becomes_text, Scan, Profile),
    test!(
        binary_output_never_goes_to_a_terminal,
        Scan,
        Native,
        Profile,
        Tool("script", "--version")
    ),
];

fn json_keeps_the_shape_of_version_1() {
    let report = json("suppression_rules='leak:harness::leak'", || {
        std::thread::Builder::new()
            .name("tests::\"<\\>\u{1}".into())
            .spawn(adopt)
            .unwrap()
            .join()
            .unwrap();
        leak_once();
    });
    let stored: Value = serde_json::from_str(include_str!("../samples/report-v1.json")).unwrap();
    assert_extends(&report, &stored);
    for path in [
        "/version",
        "/subject",
        "/complete",
        "/bytes",
        "/blocks",
        "/groups/0/bytes",
        "/groups/0/kind",
        "/causes/0/kind",
        "/causes/0/thread",
        "/suppressions",
    ] {
        assert_eq!(report.pointer(path).unwrap(), stored.pointer(path).unwrap(), "{path}");
    }
}

fn json_has_the_largest_group_first_and_nothing_for_a_clean_run() {
    let report =
        json("", || on_a_thread(|| [adopt, || leak(100)].iter().for_each(|step: &fn()| step())));
    assert_eq!(
        Vec::from_iter(report["groups"].as_array().unwrap().iter().map(|group| &group["bytes"])),
        [500, 100, 48, 32]
    );
    run_with("format=json", || {}).runs_clean();
}

fn estimates_from_samples_are_close() {
    for sampling in ["sample_bytes=2000", "sample_every=7"] {
        let report = json(&format!("{sampling} leak_check_at_exit=0"), || {
            let _kept = (many_small(), few_large());
            eprint!("{}", leakhound::live());
        });
        assert_eq!(report["sampled"], true);
        for (size, count) in [(40, 50_000), (3000, 1000)] {
            let has_size = |group: &&Value| {
                group["bytes"].as_u64() == group["blocks"].as_u64().map(|blocks| blocks * size)
            };
            let groups = report["groups"].as_array().unwrap().iter().filter(has_size);
            let estimate: f64 = groups.filter_map(|group| group["estimated_bytes"].as_f64()).sum();
            assert!(
                (estimate / (size * count) as f64 - 1.0).abs() < 0.1,
                "{sampling}: {estimate} for {count} of {size}"
            );
        }
    }
}

fn go_pprof_shows_the_same_totals_and_the_guilty_function_first() {
    let folder = tempfile::tempdir().unwrap();
    let options = format!("format=pprof log_path='{}/heap'", folder.path().display());
    run_with(&options, || {
        on_a_thread(|| [adopt, || leak(100)].iter().for_each(|step: &fn()| step()))
    })
    .exits(23);
    let profile = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
    for (flags, total) in
        [(["-inuse_space", "-unit=B"], "680B"), (["-inuse_objects", "-flat"], "4")]
    {
        let mut pprof = std::process::Command::new("go");
        pprof.args(["tool", "pprof", "-top"]).args(flags).arg(&profile);
        let top =
            crate::support::Run::within(crate::fixtures::BUILD_TIMEOUT, &mut pprof).exits(0).stdout;
        assert!(
            crate::support::lines(&format!(r"of {total} total\n(.*\n)?.*flat%.*\n.*adopt"))
                .is_match(&top),
            "{top}"
        );
    }
}

fn the_flame_graph_keeps_names_as_text_and_owns_up_to_sampling() {
    run_with("format=svg sample_bytes=1", || on_a_thread(<[u8; 3] as Leaky>::leak))
        .says(r"\A<\?xml ")
        .says(r"<title>&lt;\[u8, 3\] as \S*Leaky&gt;::leak \(100 bytes")
        .says("Estimates from samples")
        .exits(23);
}

fn a_page_has_the_verdict_the_causes_and_the_watch() {
    let data = |options: &str, program: fn(), status| -> Value {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run");
        run_with(&format!("format=html log_path='{}' {options}", path.display()), program)
            .exits(status);
        let files = Vec::from_iter(folder.path().read_dir().unwrap());
        let [Ok(file)] = &files[..] else { panic!("{files:?}") };
        let page = std::fs::read_to_string(file.path()).unwrap();
        let data = page.split_once(r#"id="data">"#).unwrap().1.split_once("</script>").unwrap().0;
        serde_json::from_str(data).unwrap()
    };
    let clean = data("", || {}, 0);
    assert_eq!(clean["summary"]["cause_count"], 0);
    assert_eq!(clean["summary"]["checked"].as_array().unwrap().len(), 1);
    let leaks_slowly = || {
        leak_once();
        std::thread::sleep(std::time::Duration::from_millis(500));
    };
    let watched = data("watch=0.1", leaks_slowly, 23);
    assert_eq!(watched["causes"][0]["bytes"], 33);
    assert_eq!(watched["watches"].as_array().unwrap().len(), 1);
}

fn a_profile_that_cannot_be_stored_becomes_text() {
    let file = tempfile::NamedTempFile::new().unwrap();
    run_with(&format!("format=pprof log_path='{}/x'", file.path().display()), leak_once)
        .says("cannot write")
        .leaks(33, 1);
}

fn binary_output_never_goes_to_a_terminal() {
    let mut script = std::process::Command::new("script");
    script
        .args(["-qec", "\"$EXECUTABLE\"", "/dev/null"])
        .env("EXECUTABLE", std::env::current_exe().unwrap());
    let stdout = crate::harness::Program::started_by(script, leak_once)
        .options("format=pprof")
        .run()
        .exits(23)
        .stdout;
    assert!(stdout.contains("is binary") && stdout.contains("33 byte(s) leaked"), "{stdout}");
}

trait Leaky {
    fn leak();
}

impl Leaky for [u8; 3] {
    #[inline(never)]
    fn leak() {
        leak(100);
        black_box(());
    }
}
