//! For platforms where every stack comes from `backtrace`.

use crate::sys::Rule;

pub const HAS_RULES: bool = false;

pub fn is_permanent_code(_: usize) -> bool {
    false
}

pub fn code_version(_: usize) -> u64 {
    0
}

pub fn read_rule(_: usize) -> Rule {
    Rule::Unusual
}

pub fn lacks_unwind_table(_: usize) -> bool {
    false
}

pub fn is_signal_return(_: usize) -> bool {
    false
}

pub fn may_unwind() -> bool {
    true
}

#[cfg(test)]
pub mod test_stacks {
    pub fn prepare() {}

    pub fn visit(usual: extern "C" fn(), _: extern "C" fn()) {
        usual();
    }
}
