//! The command, on small projects that know nothing of leakhound.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

#[path = "../../../tests/support/mod.rs"]
mod support;

mod baseline;
mod harm;
mod hosts;
mod page;
mod project;
mod settings;
mod signals;
mod summary;
mod verdict;
