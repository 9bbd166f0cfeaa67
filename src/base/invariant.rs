//! Assertions that only leakhound's own tests pay for. Users' debug builds leave them out.

use std::fmt::Arguments;

/// Aborts unless the condition holds, if the private feature `__invariants` is on.
macro_rules! invariant {
    ($condition:expr, $($message:tt)+) => {
        if cfg!(feature = "__invariants") && !$condition {
            crate::base::broken_invariant(format_args!($($message)+));
        }
    };
}

/// A panic would allocate, which the caller may be unable to allow.
#[cold]
pub fn broken_invariant(message: Arguments<'_>) -> ! {
    super::notice(format_args!("broken invariant: {message}"));
    std::process::abort()
}
