//! A cause names its types and its fields.
#![cfg(all(not(leakhound_portable), any(target_os = "linux", all(windows, target_env = "gnu"))))]
#![allow(dead_code, reason = "the fields are there to be named")]

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hint::black_box;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

#[global_allocator]
static ALLOC: leakhound::Tracker = leakhound::Tracker::new();

/// The only cause of what `leak` does, without numbers, sizes and sites.
fn explained(leak: fn()) -> String {
    let ((), report) = leakhound::find_leaks(|| std::thread::spawn(leak).join().unwrap());
    let [cause] = report.causes() else { panic!("{report}") };
    let first = cause.members()[0].type_name().unwrap_or("?").to_owned();
    cause.edges().iter().fold(first, |text, edge| {
        let (field, arrow) =
            (edge.field().unwrap_or("?"), if edge.is_strong() { "->" } else { "~>" });
        format!("{text} {field} {arrow} {}", edge.target().type_name().unwrap_or("?"))
    })
}

#[derive(Default)]
struct Bus {
    me: Weak<RefCell<Bus>>,
    handlers: HashMap<u8, Vec<Box<dyn Fn() -> usize>>>,
}

#[test]
fn a_loop_goes_through_a_map_a_vec_and_a_closure() {
    const LINE: u32 = line!() + 4;
    let found = explained(|| {
        let bus = Rc::new_cyclic(|me| RefCell::new(Bus { me: me.clone(), ..Bus::default() }));
        let captured = bus.clone();
        let handler = Box::new(move || Rc::strong_count(&captured));
        black_box(&bus).borrow_mut().handlers.entry(1).or_default().push(handler);
    });
    let steps = Vec::from_iter(found.split(" -> "));
    assert_eq!(steps[0], "Rc<RefCell<Bus>> .handlers");
    assert!(
        steps[1].starts_with("HashMap<u8, Vec<Box<dyn Fn") && steps[1].ends_with(" [..]"),
        "{found}"
    );
    assert!(steps[2].starts_with("Vec<Box<dyn Fn") && steps[2].ends_with(" [..]"), "{found}");
    assert!(steps[3].ends_with(&format!("types.rs:{LINE}}}> .captured")), "{found}");
    assert_eq!(steps[4..], ["Rc<RefCell<Bus>>"]);
}

#[test]
fn a_future_names_its_saved_locals() {
    struct Job(Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>);
    let found = explained(|| {
        let job = Arc::new(Job(Mutex::new(None)));
        let weak = Arc::downgrade(&job);
        let mut future = Box::pin(async move {
            let held = weak.upgrade();
            std::future::pending::<()>().await;
            black_box(held);
        });
        let _ = future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        *black_box(&job).0.lock().unwrap() = Some(future);
    });
    assert!(
        found.starts_with("Arc<Job> .0 -> Box<{async block ")
            && found.ends_with(" .held -> Arc<Job>"),
        "{found}"
    );
}

struct Node {
    parent: Weak<Node>,
    state: RefCell<State>,
}

enum State {
    Leaf { count: usize },
    Queue { children: VecDeque<Rc<Node>> },
    Named { only: Rc<Node> },
}

fn node(parent: Weak<Node>) -> Rc<Node> {
    black_box(Rc::new(Node { parent, state: RefCell::new(State::Leaf { count: 1 }) }))
}

#[test]
fn an_enum_names_its_current_variant() {
    let found = explained(|| {
        let only = node(Weak::new());
        *only.state.borrow_mut() = State::Named { only: only.clone() };
    });
    assert_eq!(found, "Rc<Node> .state.Named.only -> Rc<Node>");
}

#[test]
fn a_forgotten_parent_is_not_blamed_on_its_childs_weak_pointer() {
    let found = explained(|| {
        let parent = node(Weak::new());
        let children = VecDeque::from([node(Rc::downgrade(&parent))]);
        *parent.state.borrow_mut() = State::Queue { children };
        std::mem::forget(parent);
    });
    let expected =
        "Rc<Node> .state.Queue.children -> VecDeque<Rc<Node>> [..] -> Rc<Node> .parent ~> Rc<Node>";
    assert_eq!(found, expected);
}

#[test]
fn a_block_that_nothing_points_at_has_the_type_that_allocated_it() {
    fn lose<T>(value: T) {
        std::mem::forget(black_box(value));
    }
    let leaks: [(fn(), &str); 5] = [
        (|| lose(Vec::<(u16, bool)>::with_capacity(3)), "Vec<(u16, bool)>"),
        (|| lose(format!("{}", black_box(1))), "String"),
        (|| lose(Box::new(Some(7_u64))), "Box<Option<u64>>"),
        (|| lose(HashMap::from([(1_u8, 2_u32)])), "HashMap<u8, u32>"),
        (|| lose(BTreeMap::from([(1_u8, 2_i64)])), "BTreeMap<u8, i64>"),
    ];
    for (leak, expected) in leaks {
        assert_eq!(explained(leak), expected);
    }
}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[test]
fn damaged_debug_information_costs_only_the_types() {
    use object::{Object, ObjectSection};

    let (mut random, folder) = (fastrand::Rng::with_seed(10), tempfile::tempdir().unwrap());
    let (original, path) = (std::env::current_exe().unwrap(), folder.path().join("damaged"));
    let bytes = std::fs::read(&original).unwrap();
    let file = object::read::elf::ElfFile64::<object::Endianness>::parse(&*bytes).unwrap();
    for (section, gap) in
        [(".debug_info", 5000), (".debug_info", 1), (".debug_abbrev", 300), (".debug_str", 30)]
    {
        let (start, length) = file.section_by_name(section).unwrap().file_range().unwrap();
        let mut damaged = bytes.clone();
        let part = &mut damaged[start as usize..(start + length) as usize][100..];
        part.iter_mut().step_by(gap).take(200_000).for_each(|byte| *byte = random.u8(..));
        std::fs::write(&path, damaged).unwrap();
        std::fs::set_permissions(&path, original.metadata().unwrap().permissions()).unwrap();
        let mut command = std::process::Command::new("timeout");
        let run =
            command.arg("120").arg(&path).args(["--ignored", "leaves_a_cycle"]).output().unwrap();
        let text = String::from_utf8_lossy(&run.stderr);
        assert!(
            run.status.code() == Some(23) && text.contains("1. A reference cycle of 3 blocks"),
            "{section}: {text}"
        );
    }
}

#[test]
#[ignore = "the test above runs it"]
fn leaves_a_cycle() {
    let parent = node(Weak::new());
    *parent.state.borrow_mut() =
        State::Queue { children: VecDeque::from([node(Rc::downgrade(&parent))]) };
    std::mem::forget(parent);
}
