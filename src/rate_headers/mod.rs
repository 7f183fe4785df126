//! Parses a response into a [`RateLimitInfo`]. Dialects are recognised by syntax, never by host.
//!
//! `inspection` is the entry point. `quota_parser` builds quotas from the headers that
//! `header_name` recognises, `graphql` reads the body of a GraphQL response, and `throttle`
//! distinguishes throttles from other errors. Facts about particular APIs are in `providers`.

mod body_end;
mod content_coding;
mod dialect;
mod error_body;
mod explain;
mod graphql;
mod header_name;
mod info;
mod inspection;
mod providers;
mod quota_builder;
mod quota_parser;
mod response_view;
mod retry_after;
#[cfg(test)]
mod tests;
mod throttle;
mod transcript;
mod usage_header;

pub use body_end::BodyEndScanner;
pub use content_coding::{ContentCoding, MAX_INSPECTED_BODY_BYTES};
pub use dialect::Dialect;
pub use explain::{ExplainOutput, ExplainQuota};
pub use info::{Quota, RateLimitInfo, ThrottleStatus, Unit};
pub use inspection::{
    BodyInspection, inspect_body, inspect_head, is_cached_response, is_rate_limit_header,
    parse_response,
};
pub use response_view::ResponseView;
pub use transcript::{TranscriptError, parse_header, parse_transcript};

pub use crate::http_syntax::time::ServerTime;
