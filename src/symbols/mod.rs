//! Turns return addresses into names, files and lines. It knows nothing of leaks.

mod frame;
mod oneshot;
mod resolve;
mod stack;

pub use frame::Frame;
pub use resolve::{Stacks, note_fork};
pub use stack::{HOW_TO_GET_STACKS, Stack};
