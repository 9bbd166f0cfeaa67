//! Causes say what to fix.

use std::hint::black_box;

use crate::harness::Need::Scan;
use crate::harness::{Test, leak, on_a_thread, run, run_with};
use crate::leaks::{adopt, lose_records};

#[inline(never)]
fn ring(size: usize) {
    let first = Box::into_raw(Box::new(0_usize));
    let last =
        (1..size).fold(first, |previous, _| Box::into_raw(Box::new(previous.expose_provenance())));
    // SAFETY: the block is still allocated.
    unsafe { black_box(first).write(last.expose_provenance()) };
}

fn on_thread(name: &str, work: fn()) {
    std::thread::Builder::new().name(name.into()).spawn(work).unwrap().join().unwrap();
}

pub const TESTS: &[Test] = &[
    test!(a_block_that_holds_itself_is_a_cycle, Scan),
    test!(one_fault_is_one_cause_however_many_ways_lead_to_it, Scan),
    test!(a_hash_table_from_a_dependency_is_no_site, Scan),
    test!(a_cycle_is_one_finding_with_its_edges, Scan),
    test!(causes_follow_the_summary_unless_turned_off, Scan),
    test!(alike_causes_are_counted_together, Scan),
    test!(a_large_cycle_is_cut_short, Scan),
    test!(a_threads_name_stays_text_and_its_break_works_as_printed, Scan),
    test!(a_threads_own_numbers_repeat_among_racing_threads, Scan),
];

fn a_cycle_is_one_finding_with_its_edges() {
    let run = run_with("format=causes", || on_thread("tree::adopts", adopt)).exits(23).says(concat!(
            r"\Aleakhound: 1 cause of 580 leaked bytes in 3 blocks\n",
            r"1\. A reference cycle of 2 blocks, which owns 1 more, in test tree::adopts \(580 bytes\)\n",
            r"     \{\d+\} Rc<Parent> \(32 bytes\) from \S*adopt at \S*leaks\.rs:\d+\n",
            r"     -> \{\d+\} Rc<Child> \(48 bytes\) from \S*adopt at \S*leaks\.rs:\d+\n",
            r"     -> back to \{\d+\}\n",
            r"     keeps alive: 500 bytes in 1 block of Vec<u8> from \S*adopt at \S*leaks\.rs:\d+\n",
            r#"   break:    LEAKHOUND_OPTIONS="break_alloc='tree::adopts#\d+'"\n"#,
            r"   suppress: leak:@scenarios::leaks::adopt\n\z",
        ));
    let numbers = run.all(r"\{(\d+)\}");
    assert!(numbers[0] == numbers[2] && numbers[0] != numbers[1]);
}

fn causes_follow_the_summary_unless_turned_off() {
    run(|| on_a_thread(adopt)).says("^SUMMARY: .*\n\nleakhound: 1 cause");
    run_with("print_causes=0", || on_a_thread(adopt)).says(r"^SUMMARY: .*\n\z");
}

fn alike_causes_are_counted_together() {
    run(|| {
        let ((), report) = leakhound::find_leaks(|| {
            (0..black_box(1000)).for_each(|_| adopt());
            lose_records();
        });
        let causes = report
            .causes()
            .iter()
            .map(|cause| (cause.is_cycle(), cause.count(), cause.bytes(), cause.blocks()));
        assert_eq!(Vec::from_iter(causes), [(true, 1000, 580_000, 3000), (false, 100, 3200, 200)]);
        assert_eq!(report.causes()[0].thread(), Some("main"));
    })
    .runs_clean();
}

fn a_large_cycle_is_cut_short() {
    let run = run_with("format=causes", || on_a_thread(|| ring(50_000)));
    let run = run.says("A reference cycle of 50000 blocks").says("through 49993 more blocks");
    assert!(run.stderr.lines().count() < 16, "{}", run.stderr);
}

fn a_threads_name_stays_text_and_its_break_works_as_printed() {
    let program = || on_thread("bad\x1b[2J'$(name)',\nlonger than fifteen", || leak(33));
    let setting = run(program).never_says("\x1b").first(r#"LEAKHOUND_OPTIONS="(.*)""#);
    assert!(
        setting.starts_with("break_alloc='bad_[2J__(name)___longer than fifteen#"),
        "{setting}"
    );
    run_with(&setting, program).says("break on allocation .*: 33 bytes");
}

fn a_threads_own_numbers_repeat_among_racing_threads() {
    let run = run_with("format=causes max_leaks=0", || {
        static ALL: std::sync::Barrier = std::sync::Barrier::new(40);
        let spawn = |id| {
            std::thread::Builder::new().name(format!("worker-{id}")).spawn(|| {
                ALL.wait();
                (0..2000).for_each(|n| drop(black_box(Box::new(n))));
                leak(33);
            })
        };
        Vec::from_iter((0..40).map(spawn))
            .into_iter()
            .for_each(|worker| worker.unwrap().join().unwrap());
    });
    let ordinals = run.all(r"break_alloc='worker-\d+#(\d+)'");
    assert_eq!(ordinals, vec![ordinals[0].clone(); 40]);
}

fn a_block_that_holds_itself_is_a_cycle() {
    struct Node(std::cell::OnceCell<std::rc::Rc<Node>>);
    run_with("format=causes", || {
        on_a_thread(|| {
            let node = std::rc::Rc::new(Node(std::cell::OnceCell::new()));
            let _ = black_box(&node).0.set(node.clone());
            let own = crate::harness::block(8).cast::<usize>();
            // SAFETY: the block has room for its own address.
            unsafe { own.write_volatile(own.addr()) };
        });
    })
    .says(r"^1\. A reference cycle of 1 block\b")
    .says(r"^2\. A block that nothing else points at")
    .exits(23);
}

fn one_fault_is_one_cause_however_many_ways_lead_to_it() {
    #[inline(never)]
    fn branch(depth: u32) {
        let Some(depth) = black_box(depth).checked_sub(1) else { return crate::harness::leak(10) };
        branch(depth);
        branch(depth);
        black_box(());
    }
    let run = run_with("", || on_a_thread(|| branch(11))).leaks(20_480, 2048);
    let run = run.says("^leakhound: 1 cause of").says(r"^1\. 2048 blocks that nothing points at");
    assert_eq!(run.says(r"^Omitting \d+ more leak").all("^(Direct) leak").len(), 50);
    let all = run_with("max_leaks=0 print_causes=0", || on_a_thread(|| branch(10)));
    assert_eq!(all.all("^(Direct) leak of 10 ").len(), 1024);
}

fn a_hash_table_from_a_dependency_is_no_site() {
    // A build for Windows is made on Linux, so its paths are not under Wine's working folder.
    let folder = if cfg!(windows) { r"\S*" } else { "" };
    run_with("format=causes", || {
        on_a_thread(|| {
            std::mem::forget(black_box(hashbrown::HashTable::<u64>::with_capacity(100)))
        });
    })
    .says(&format!(
        r"\) from scenarios::causes::a_hash_table\S* at {folder}tests.scenarios.causes.rs:\d+$"
    ))
    .exits(23);
}
