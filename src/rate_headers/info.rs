//! The quotas and the throttle that one response reports, independent of its dialect.

use std::time::Duration;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::http_syntax::time::ServerTime;

/// What one response reports about rate limits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RateLimitInfo {
    /// The HTTP status.
    pub status: u16,
    /// Whether the request was throttled.
    pub throttle: ThrottleStatus,
    /// Whether the response asks the client to retry, as `x-should-retry: true` does.
    pub should_retry: bool,
    /// The delay before a retry or, if the request was not throttled, before the next request.
    pub retry_after: Option<ServerTime>,
    /// Whether `retry_after` follows from the provider's documentation, and is not in the response.
    pub is_retry_after_implied: bool,
    /// The quotas that the response reports.
    pub quotas: SmallVec<Quota, 2>,
    /// The `Date` header, as a Unix time on the server's clock.
    pub date: Option<Duration>,
    /// Whether the throttle declares that it covers every endpoint.
    pub is_global: bool,
    /// The account or address that the server counts against. It is never displayed.
    pub quota_owner: Option<CompactString>,
    /// Whether the request used no quota, if the cache has measured that for its revalidation.
    pub is_free: Option<bool>,
}

impl RateLimitInfo {
    /// Returns whether the request used its quotas, or `None` for a 304 of unknown cost.
    pub fn is_charged(&self) -> Option<bool> {
        match self.is_free {
            _ if self.throttle != ThrottleStatus::NotThrottled => Some(false),
            Some(is_free) => Some(!is_free),
            None => (self.status != 304).then_some(true),
        }
    }
}

/// Whether a request was throttled and, if so, whether a retry can succeed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ThrottleStatus {
    /// Any response but a throttle, including other errors.
    #[default]
    NotThrottled,
    /// Throttled because of a rate, a quota or overload.
    Retryable,
    /// Throttled, and waiting does not help: a billing cap, or a request larger than the limit.
    Permanent,
    /// The client is banned: no request may be sent until `retry_after`, not even a probe.
    Banned,
}

/// The state of one quota. A field is `None` if the response does not report it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quota {
    /// A name from a header's value (`core`) or name (`anthropic-input-tokens`).
    /// It is not unique, since one header can list several windows.
    pub name: Option<CompactString>,
    /// What the quota counts.
    pub unit: Unit,
    /// The capacity.
    pub limit: Option<u64>,
    /// The amount that remains after this request.
    pub remaining: Option<u64>,
    /// When some or all of the quota is restored. Servers differ on which.
    pub reset: Option<ServerTime>,
    /// The length of the window.
    pub window: Option<Duration>,
    /// The amount that this request needs.
    pub cost: Option<u64>,
    /// A `Retry-After` on a success that is slightly earlier than `reset`, which shows that the
    /// reset is rounded up.
    pub retry_after: Option<Duration>,
    /// Whether the usage exceeds `limit`. On a success, that suggests a limit that is not enforced.
    pub is_overdrawn: bool,
}

impl Quota {
    /// Returns whether `remaining` is 0.
    pub fn is_exhausted(&self) -> bool {
        self.remaining == Some(0)
    }
}

/// What a quota counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unit {
    /// Requests, or points that requests cost.
    #[default]
    Requests,
    /// A language model's tokens.
    Tokens,
    /// Bytes of content.
    ContentBytes,
    /// Requests in flight.
    ConcurrentRequests,
}

impl Unit {
    /// Returns the unit's name in JSON, in metrics and in the IETF's fields.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Requests => "requests",
            Self::Tokens => "tokens",
            Self::ContentBytes => "content-bytes",
            Self::ConcurrentRequests => "concurrent-requests",
        }
    }
}
