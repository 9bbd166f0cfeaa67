//! What the user has set: options, suppression rules and a baseline. This layer parses and matches
//! them, and does not know when they apply.

mod baseline;
mod options;
mod rules;

#[cfg(fuzzing)]
pub use baseline::properties::fuzz_baseline;
pub use baseline::{Baseline, Key, baseline, load_baseline, plain};
#[cfg(fuzzing)]
pub use options::properties::fuzz_options;
pub use options::{
    Color, Format, Help, MAX_CONTEXT, Numbers, Options, has_options, options, set_options,
};
#[cfg(fuzzing)]
pub use rules::properties::fuzz_suppressions;
pub use rules::{Pattern, load_rules, rules};
