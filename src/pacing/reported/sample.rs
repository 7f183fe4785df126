//! What one response reports about one quota.

use compact_str::CompactString;

use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::primitives::server_clock::TimeBounds;
use crate::rate_headers::Unit;
use crate::time::{Seconds, Timestamp};

/// How a response identifies a quota. Two distinct counters may have the same key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QuotaKey {
    pub name: Option<CompactString>,
    pub unit: Unit,
    pub limit: Option<f64>,
    pub window: Option<Seconds>,
}

/// The state of a quota in one response.
#[derive(Clone, Debug)]
pub struct QuotaSample {
    pub key: QuotaKey,
    pub remaining: f64,
    pub reset: Option<TimeBounds>,
    pub round_trip: RoundTrip,
    /// The estimate of what the request was charged.
    pub cost: f64,
    /// How many other local requests were in flight at some time during the round trip.
    pub concurrent_count: f64,
    /// A digest of the request's path.
    pub path_digest: u32,
    /// Whether the request was throttled because this quota is exhausted.
    pub is_throttled: bool,
    /// A `Retry-After` on a served response that is shortly before `reset`, and so disputes it.
    pub retry_after: Option<Seconds>,
    /// Whether the headers show more usage than the limit.
    pub is_overdrawn: bool,
}

impl QuotaSample {
    /// Returns how much of the limit is used, if the limit is reported.
    pub fn get_usage(&self) -> Option<f64> {
        Some(self.key.limit? - self.remaining)
    }

    /// Returns the most that this request and the concurrent ones can have been charged.
    pub(super) fn get_concurrent_cost(&self) -> f64 {
        self.cost * (1.0 + self.concurrent_count)
    }
}

/// A remaining count, and when its response arrived.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    pub received_at: Timestamp,
    pub remaining: f64,
}
