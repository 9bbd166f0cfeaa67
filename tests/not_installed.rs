//! With no tracker as the global allocator, no verdict passes in silence.

use std::alloc::{GlobalAlloc, Layout};

#[test]
fn every_question_panics_and_says_why() {
    // One that is merely used does not count.
    static UNUSED: leakhound::Tracker = leakhound::Tracker::new();
    // SAFETY: the block is freed with its own layout.
    unsafe { UNUSED.dealloc(UNUSED.alloc(Layout::new::<u64>()), Layout::new::<u64>()) };

    let calls: Vec<fn()> = vec![
        || leakhound::check(|| {}),
        || leakhound::check_all_freed(|| {}),
        || drop(leakhound::find_leaks(|| {})),
        || drop(leakhound::leaks()),
        || drop(leakhound::live()),
        || _ = leakhound::Checkpoint::now(),
        || _ = leakhound::check_heap(),
        || _ = leakhound::set_break_alloc(1),
        || drop(leakhound::retainers()),
        || _ = leakhound::count_allocations(|| {}),
    ];
    for call in calls {
        let payload = std::panic::catch_unwind(call).unwrap_err();
        assert!(payload.downcast_ref::<&str>().unwrap().contains("is not the global allocator"));
    }
}

#[test]
fn a_library_can_mark_its_intended_leaks() {
    assert!(!leakhound::is_active());
    leakhound::ignore(&0);
    drop(leakhound::RootRegion::new(&0, 4));
    assert_eq!(leakhound::ignoring(|| 7), 7);
}
