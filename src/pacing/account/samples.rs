//! Converts the quotas in a response into samples for the estimators, and into declared limits.

use super::quota::ReportedQuota;
use crate::ids::StaticLimitId;
use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::primitives::server_clock::{ServerClock, TimeBounds};
use crate::pacing::profile::RequestProfile;
use crate::pacing::reported::{QuotaKey, QuotaSample};
use crate::pacing::request_info::StaticLimit;
use crate::pacing::routes::QuotaBinding;
use crate::rate_headers::{Quota, RateLimitInfo, ServerTime, ThrottleStatus, Unit};
use crate::time::Seconds;

/// A reset or a `Retry-After` beyond the longest month is invalid.
pub const MAX_DELAY: Seconds = Seconds::new(32.0 * 86_400.0);

/// A request may cost this many times its estimate by size, and so explain a throttle.
const MAX_COST_ESTIMATE_ERROR: f64 = 2.0;

/// A response head, with what is needed to interpret it.
#[derive(Clone, Copy, Debug)]
pub struct Observation<'a> {
    pub info: &'a RateLimitInfo,
    pub round_trip: RoundTrip,
    /// How many other attempts were in flight at some time during `round_trip`.
    pub concurrent_count: u64,
    /// The upstream's clock, including what this response says about it.
    pub clock: ServerClock,
}

impl<'a> Observation<'a> {
    pub fn new(
        info: &'a RateLimitInfo,
        round_trip: RoundTrip,
        concurrent_count: u64,
        mut clock: ServerClock,
    ) -> Self {
        if let Some(date) = info.date {
            clock.observe_date(date.into(), round_trip);
        }
        Self { info, round_trip, concurrent_count, clock }
    }

    pub fn is_throttled(&self) -> bool {
        self.info.throttle == ThrottleStatus::Retryable
    }

    /// Returns the time at which the response asks the client to retry.
    pub fn get_retry_time(&self) -> Option<TimeBounds> {
        self.convert_time(self.info.retry_after?)
    }

    /// Returns whether the response has a quota whose remaining amount can be tracked.
    pub fn has_tracked_quota(&self) -> bool {
        self.info.quotas.iter().any(|quota| build_quota_key(quota).is_some())
    }

    /// Builds the sample of `quota`, whose key is `key`. `known` is the route's quota with that key.
    pub fn build_sample(
        &self,
        quota: &Quota,
        key: QuotaKey,
        profile: &RequestProfile,
        known: Option<(&QuotaBinding, &ReportedQuota)>,
    ) -> QuotaSample {
        let reported_cost = quota.cost.map(|cost| cost as f64);
        let cost_by_size = profile.estimate_cost(quota.unit, quota.name.as_deref());
        let cost_by_route = known.map_or(1.0, |(binding, _)| binding.cost.get_lower_bound());
        let cost = reported_cost.or(cost_by_size).unwrap_or(cost_by_route);
        let max_cost = match (reported_cost, cost_by_size) {
            (Some(cost), _) => cost,
            (None, Some(estimate)) => MAX_COST_ESTIMATE_ERROR * estimate,
            (None, None) => {
                known.map_or(1.0, |(_, known)| known.estimator.estimate_max_cost(cost.max(1.0)))
            }
        };
        let mut remaining = quota.remaining.unwrap_or_default() as f64;
        let is_throttled = self.is_throttled() && remaining < max_cost;
        if is_throttled && cost_by_size.is_none() && remaining >= cost {
            // What remains was too little, and must not admit the same request again.
            remaining = 0.0;
        }
        let mut reset = quota.reset.and_then(|reset| self.convert_time(reset));
        if !self.is_throttled() && remaining < 1.0 {
            // `Retry-After` takes precedence over a reset (draft-ietf-httpapi-ratelimit-headers).
            reset = self.get_retry_time().filter(|time| time.delay > Seconds::ZERO).or(reset);
        }
        let is_charged = self.info.is_charged() == Some(true);
        QuotaSample {
            key,
            remaining,
            reset,
            round_trip: self.round_trip,
            cost: if is_charged { cost } else { 0.0 },
            concurrent_count: self.concurrent_count as f64,
            path_digest: profile.path.get_digest(),
            retry_after: quota.retry_after.map(Seconds::from),
            is_overdrawn: quota.is_overdrawn,
            is_throttled,
        }
    }

    /// Returns the concurrency limits and, if no quota can be tracked, the rates that are declared.
    pub fn list_declared_limits(&self) -> impl Iterator<Item = StaticLimit> {
        let has_tracked_quota = self.has_tracked_quota();
        self.info.quotas.iter().filter_map(move |quota| {
            let limit = u32::try_from(quota.limit?).ok().filter(|&limit| limit > 0)?;
            let id =
                StaticLimitId(u64::from(limit) << 32 | quota.window.unwrap_or_default().as_secs());
            match quota.unit {
                Unit::ConcurrentRequests => {
                    Some(StaticLimit { id, concurrency: Some(limit), ..StaticLimit::default() })
                }
                Unit::Requests if !has_tracked_quota => Some(StaticLimit {
                    id,
                    rate: Some((limit, quota.window?)),
                    ..StaticLimit::default()
                }),
                _ => None,
            }
        })
    }

    fn convert_time(&self, time: ServerTime) -> Option<TimeBounds> {
        let bounds = self.clock.convert_to_local_bounds(
            time,
            self.info.date.map(Seconds::from),
            self.round_trip,
        );
        (bounds.delay < MAX_DELAY).then_some(bounds)
    }
}

/// Returns the key of `quota`, if it has a remaining amount that can be tracked.
pub fn build_quota_key(quota: &Quota) -> Option<QuotaKey> {
    let remaining = quota.remaining?;
    // Okta reports a concurrency limit as a limit of 0.
    if quota.unit == Unit::ConcurrentRequests || quota.limit == Some(0) {
        return None;
    }
    Some(QuotaKey {
        name: quota.name.clone(),
        unit: quota.unit,
        limit: quota.limit.filter(|&limit| limit >= remaining).map(|limit| limit as f64),
        window: quota.window.filter(|window| !window.is_zero()).map(Seconds::from),
    })
}
