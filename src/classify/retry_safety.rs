//! Decides after which throttles a request may be sent again. A doubtful request is not retried.

use http::Method;
use http::request::Parts;

use super::parameters::{get_path_action, is_any_of};
use super::providers::IDEMPOTENCY_KEY_HEADERS;
use crate::pacing::RetrySafety;

/// The idempotent methods of RFC 9110, then QUERY and the WebDAV methods that only read.
const IDEMPOTENT_METHODS: &[&str] =
    &["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY", "PROPFIND", "REPORT", "SEARCH"];
/// The last path segments of searches. `query` is not one, because it often executes SQL.
const SEARCH_ACTIONS: &[&str] = &["search", "_search", "_msearch"];
/// The last path segment of a Git fetch.
const GIT_FETCH_ACTION: &str = "git-upload-pack";

/// What the body of a POST is known to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PostEffect {
    Unknown,
    /// A GraphQL document whose selected operations are all queries.
    ReadOnly,
    /// A call to a language model, whose only effect is its charge.
    Inference,
}

/// Returns the safety of a request that has no single-use proof, before any `retry_posts`.
pub fn classify_retry_safety(head: &Parts, effect: PostEffect) -> RetrySafety {
    if IDEMPOTENT_METHODS.contains(&head.method.as_str()) || has_idempotency_key(head) {
        return RetrySafety::Idempotent;
    }
    if head.method != Method::POST {
        return RetrySafety::OnlyOnRequest;
    }
    let action = get_path_action(head.uri.path());
    if effect == PostEffect::ReadOnly || action == GIT_FETCH_ACTION {
        RetrySafety::Idempotent
    } else if effect == PostEffect::Inference || is_any_of(action, SEARCH_ACTIONS) {
        RetrySafety::OnlyAfter429
    } else {
        RetrySafety::OnlyOnRequest
    }
}

fn has_idempotency_key(head: &Parts) -> bool {
    head.headers.iter().any(|(name, value)| {
        IDEMPOTENCY_KEY_HEADERS.contains(&name.as_str())
            && !value.as_bytes().trim_ascii().is_empty()
    })
}
