//! What the user has set: options and suppression rules. This layer parses and matches them, and
//! does not know when they apply.

mod options;
mod rules;

#[cfg(fuzzing)]
pub use options::properties::fuzz_options;
pub use options::{
    Color, Format, Help, MAX_CONTEXT, Numbers, Options, has_options, options, set_options,
};
#[cfg(fuzzing)]
pub use rules::properties::fuzz_suppressions;
pub use rules::{Pattern, load_rules, rules};
