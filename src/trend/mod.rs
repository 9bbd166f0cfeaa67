//! Decides whether a level keeps rising. It works on plain numbers, and knows nothing of the process.

mod course;
mod series;
mod sum;

pub use course::{Course, Courses, discount_moves};
pub use series::{Schedule, Series};
pub use sum::{Rise, Sum};
