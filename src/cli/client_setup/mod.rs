//! The variables and files that direct programs to the proxy. See `docs/clients.md`.

mod git_config;
mod java;
mod settings_file;
mod tool_trust;
mod trust_files;
mod variables;

pub use tool_trust::{ToolTrust, discover_tool_trust, warn_about_restricted_tools};
pub use trust_files::TrustFiles;
pub use variables::{ProxyEndpoint, build_variables};
