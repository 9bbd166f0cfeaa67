//! The command, on small projects that know nothing of leakhound.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

#[path = "../../../tests/support/mod.rs"]
mod support;

mod baseline;
mod harm;
mod project;
mod signals;
mod summary;
mod verdict;
