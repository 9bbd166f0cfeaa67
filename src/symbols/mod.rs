//! Turns return addresses into names, files and lines, and blocks into types and fields. It
//! knows nothing of leaks.

mod canonical;
mod doc_test;
mod frame;
mod oneshot;
mod owner;
mod program;
mod resolve;
mod stack;
mod types;

pub use canonical::is_same_function;
pub use frame::Frame;
pub use program::program_name;
pub use resolve::{Stacks, can_look_up, note_fork};
pub use stack::{HOW_TO_GET_STACKS, Stack};
pub use types::{
    BlockType, BlockTypeId, Blocks, Chain, Field, Hold, InUse, Types, Value, Variable,
};
