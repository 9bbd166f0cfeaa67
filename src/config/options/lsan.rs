//! The values that LeakSanitizer accepts, and `LEAKHOUND_OPTIONS` does not.

use super::{Color, Options};
use crate::config::MAX_CONTEXT;

/// Gives `value` the meaning that it has there. Returns false if it needs no special treatment.
pub fn set_leniently(options: &mut Options, name: &str, value: &str) -> bool {
    match (name, value.parse::<i64>()) {
        // The kernel keeps only the low byte of a status.
        ("exitcode", Ok(code)) => options.exitcode = code as u8,
        ("max_leaks", Ok(..0)) => options.max_leaks = Some(0),
        ("malloc_context_size", Ok(size)) => {
            options.malloc_context_size =
                usize::try_from(size).unwrap_or(MAX_CONTEXT).min(MAX_CONTEXT);
        }
        ("color", _) if !matches!(value, "auto" | "always") => options.color = Color::Never,
        _ => return false,
    }
    true
}
