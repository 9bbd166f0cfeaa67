//! What the user has set: options, suppression rules and a baseline. This layer parses and matches
//! them, and does not know when they apply.

mod baseline;
mod launch;
mod options;
mod rules;

#[cfg(fuzzing)]
pub use baseline::properties::fuzz_baseline;
pub use baseline::{
    Allowance, Baseline, DOC_TESTS, Key, MAIN, Target, baseline, doc_test_name, load_baseline,
};
pub use launch::{State, command_makes_page, find_launch, is_quiet, launch};
#[cfg(fuzzing)]
pub use options::properties::fuzz_options;
pub use options::{
    Color, Format, Help, MAX_CONTEXT, Numbers, Options, has_options, options, set_options,
};
#[cfg(fuzzing)]
pub use rules::properties::fuzz_suppressions;
pub use rules::{Pattern, load_rules, rules};
