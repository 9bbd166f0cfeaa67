//! Turns return addresses into names, files and lines, and blocks into types and fields. It
//! knows nothing of leaks.

mod frame;
mod oneshot;
mod resolve;
mod stack;
mod types;

pub use frame::Frame;
pub use resolve::{Stacks, can_look_up, note_fork};
pub use stack::{HOW_TO_GET_STACKS, Stack};
pub use types::{BlockType, BlockTypeId, Field, Hold, InUse, Types, Variable};
