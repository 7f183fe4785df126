//! Classifies a request into the [`RequestInfo`](crate::pacing::RequestInfo) that pacing needs.
//!
//! `classifier` is the entry point. `credential` identifies the account, `model` and `graphql` read
//! the body, `retry_safety` decides what may be sent twice, and `deadline`, `signature` and
//! `client_timeouts` bound the queue time. Facts about particular APIs are in `providers`.

mod authorization;
mod classifier;
mod client_timeouts;
mod credential;
mod deadline;
mod graphql;
mod graphql_document;
mod jwt;
mod model;
mod parameters;
mod parse_cache;
mod providers;
mod request_view;
mod retry_safety;
mod signature;
#[cfg(test)]
mod tests;

pub use classifier::{ClassifiedRequest, Classifier, CredentialInfo};
pub use client_timeouts::get_timeout_hint;
pub use parameters::{has_any_suffix, list_query_parameters};
pub use request_view::{AccountSource, BODY_PREFIX_BYTES, RequestView};
