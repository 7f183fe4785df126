//! The links and examples of the manual, read from its pages.
//!
//! `cases.toml` has a test case for each example, and `sandbox` runs it against a mock API.

#[cfg(target_os = "linux")]
mod cases;
mod links;
#[cfg(target_os = "linux")]
mod mock_api;
mod pages;
#[cfg(target_os = "linux")]
mod sandbox;

pub use pages::find_example;
