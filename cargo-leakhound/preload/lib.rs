//! The tracker that the relay loads into each program that is to be checked. `build.rs` builds it.

#[global_allocator]
static TRACKER: leakhound::Tracker = leakhound::Tracker::new();
leakhound::track_malloc!();

/// The tracker of a program that has the allocator line calls this when it starts. It returns whether
/// the calls that this library passes on reach glibc's `malloc`.
#[unsafe(no_mangle)]
pub extern "C" fn leakhound_stand_down_1() -> bool {
    leakhound::__private::malloc::stand_down()
}
