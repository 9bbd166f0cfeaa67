//! Wires the layers together: the start, the exit, forks, heap errors and live reports.

pub mod coverage;
mod exit;
mod fork;
mod growth;
mod heap_events;
mod history;
mod monitor;
mod query;
mod start;
mod status;

pub use exit::cancel as cancel_reports;
pub use growth::{Judge, Settings};
pub use query::{Query, with_snapshot};
pub use start::{Role, start};
pub use status::{is_active, is_global_allocator, require_tracker, why_disabled, why_not_exact};
