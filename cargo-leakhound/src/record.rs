//! The files through which the command, the relay and the tracker talk. `docs/architecture.md`
//! describes them, and `config/launch.rs` in the library has the tracker's side.
//!
//! Each is a header that is changed in place, and then fields `name=value`, each ended by a zero byte.
#![allow(dead_code, reason = "the command and the relay each use a part")]

/// A scan knows by this ending that a mapped file holds no pointers.
pub const SUFFIX: &str = ".leakhound";
pub const PLAN: &str = "plan.leakhound";
pub const RELAY: &str = "relay.so";
pub const TRACKER: &str = "tracker.so";
/// Tells the next process's relay what it is part of.
pub const VARIABLE: &str = "LEAKHOUND_LAUNCH";

pub const HEADER: usize = 512;
// Places in a launch record's header.
pub const STATE: usize = 0;
pub const HAS_HEAP_ERRORS: usize = 1;
/// The value of the option `exitcode`.
pub const LEAK_STATUS: usize = 2;
pub const PID: usize = 4;
pub const REASON: usize = 8;
/// In the plan's header: set once the relay has had to go through a program that cannot load it.
pub const WENT_BLIND: usize = 0;

// The states. Until a tracker has started, the state is 0.
pub const STARTED: u8 = b'S';
pub const CHECKED: u8 = b'C';
pub const UNCHECKED: u8 = b'U';
/// Not checked, as the user has chosen.
pub const EXCUSED: u8 = b'X';

/// The value of a plan's `target` is a mark, the target's name, a slash and its package.
pub const NOT_MISSED: u8 = b'-';
/// The target was started where no launch record could be written.
pub const MISSED: u8 = b'!';

/// The values of all the fields of this name. `fields` is what follows the header.
pub fn values<'a>(fields: &'a [u8], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let value = |field: &'a [u8]| field.strip_prefix(name.as_bytes())?.strip_prefix(b"=");
    fields.split(|&byte| byte == 0).filter_map(value)
}

/// The target's name in that of an executable, and whether cargo has added a hash to it.
pub fn target_of(file_name: &[u8]) -> (&[u8], bool) {
    let stem = [".exe", ".wasm"].iter().find_map(|end| file_name.strip_suffix(end.as_bytes()));
    let stem = stem.unwrap_or(file_name);
    match stem.split_at(stem.len().saturating_sub(17)) {
        (name @ [_, ..], [b'-', hash @ ..]) if hash.iter().all(u8::is_ascii_hexdigit) => {
            (name, true)
        }
        _ => (stem, false),
    }
}

/// Cargo writes a target's dashes as underscores in some file names.
pub fn is_same_target(a: &[u8], b: &[u8]) -> bool {
    let plain = |&byte: &u8| if byte == b'-' { b'_' } else { byte };
    a.iter().map(plain).eq(b.iter().map(plain))
}

#[test]
fn only_a_whole_hash_is_taken_from_a_name() {
    assert_eq!(target_of(b"my-app-0123456789abcdef"), (&b"my-app"[..], true));
    assert_eq!(target_of(b"app-0123456789abcdef.exe"), (&b"app"[..], true));
    for name in ["-0123456789abcdef", "app-0123456789abcdeg", "-a", ""] {
        assert_eq!(target_of(name.as_bytes()), (name.as_bytes(), false));
    }
}
