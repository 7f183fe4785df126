//! What an account's limits need to know about a request. It contains nothing secret.

use smallvec::SmallVec;

use super::request_info::{RequestSize, StaticLimit};
use super::routes::PathPattern;
use super::shares::ClientShare;
use crate::rate_headers::Unit;
use crate::time::Timestamp;

/// English has about four bytes in a token, and code three. Responses correct the estimate.
const BYTES_PER_TOKEN: f64 = 3.5;

/// The properties of a request that select its limits and its costs.
#[derive(Clone, Debug, Default)]
pub struct RequestProfile {
    pub path: PathPattern,
    /// A hash of the query and the body.
    pub fingerprint: u64,
    pub size: RequestSize,
    pub configured_limits: SmallVec<StaticLimit, 1>,
    /// How many of the request's attempts have been throttled.
    pub throttle_count: u32,
    /// When the last of those responses arrived.
    pub last_throttled_at: Option<Timestamp>,
    pub share: ClientShare,
    /// Whether the request probably uses no reported quota, as a revalidation may not.
    pub is_expected_free: bool,
    /// Whether a throttled attempt would be retried.
    pub is_retryable: bool,
}

impl RequestProfile {
    /// Estimates the cost to `limit`, which is at most what one window allows.
    pub fn estimate_static_cost(&self, limit: &StaticLimit) -> f64 {
        let max_cost = limit.rate.map_or(1.0, |(count, _)| count.into());
        self.estimate_cost(limit.unit, None).unwrap_or(1.0).min(max_cost)
    }

    /// Estimates the cost in `unit` of a quota called `quota_name`, if that depends on the size.
    pub fn estimate_cost(&self, unit: Unit, quota_name: Option<&str>) -> Option<f64> {
        let RequestSize { body_bytes, encoded_bytes, max_output_tokens } = self.size;
        let input_tokens = body_bytes.saturating_sub(encoded_bytes) as f64 / BYTES_PER_TOKEN;
        let output_tokens = max_output_tokens as f64;
        let quota_name = quota_name.unwrap_or_default();
        let cost = match unit {
            Unit::Requests | Unit::ConcurrentRequests => return None,
            Unit::ContentBytes => body_bytes as f64,
            Unit::Tokens if quota_name.contains("input") => input_tokens,
            Unit::Tokens if quota_name.contains("output") => output_tokens,
            Unit::Tokens => input_tokens + output_tokens,
        };
        Some(cost.max(1.0))
    }
}
