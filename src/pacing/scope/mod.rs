//! Which requests a throttled response covers, when no reported quota explains it.
//!
//! Each such throttle starts a hypothesis: an inferred limiter whose scope is the throttled request
//! alone. Requests outside the scope are sent as probes. A throttled probe widens the scope, and a
//! successful one excludes the requests that differ in the same way.

pub(crate) mod broken_requests;
pub(crate) mod scoped_limiter;
pub(crate) mod table;
#[cfg(test)]
mod tests;
pub(crate) mod throttle_scope;

pub use table::{InferredLimits, LimiterMemberships};
