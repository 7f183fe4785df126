//! What every limiter model provides: bounds on the remaining quota, and when more is expected.

use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::reported::history::{Demand, QuotaHistory};
use crate::pacing::reported::reset_tracker::{ResetRounding, WindowTransition};
use crate::pacing::reported::sample::{Observation, QuotaSample};
use crate::rate_headers::Unit;
use crate::time::{Seconds, Timestamp};

/// The fraction of a refill that is assumed to be left by external usage, so that requests continue.
const MIN_REFILL_SHARE: f64 = 0.05;

/// The algorithm that a quota is modeled as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelKind {
    FixedWindow,
    TokenBucket,
    SlidingLog,
    SlidingCounter,
    CountOnly,
}

/// What one sample shows about a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    Neutral,
    Confirms,
    Contradicts,
}

/// When a request that does not fit the lower bound may be sent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Availability {
    /// When it fits according to the send log, so that it need not wait for a probe's response.
    pub guaranteed_at: Option<Timestamp>,
    /// When it is expected to fit, and may be sent as the only probe.
    pub probe_at: Option<Timestamp>,
    /// An inferred time before the reported reset. Only a retryable request may test it.
    pub early_probe_at: Option<Timestamp>,
}

pub trait LimiterModel {
    fn get_kind(&self) -> ModelKind;

    /// Returns a lower bound on the units that return each second, until [`Self::get_refill_end`].
    fn get_refill_rate(&self, _history: &QuotaHistory) -> f64 {
        0.0
    }

    /// Returns the best estimate of a bucket's refill per second, which is above zero.
    fn estimate_bucket_rate(&self) -> Option<f64> {
        None
    }

    /// Returns the time after which only a new sample can raise the lower bound.
    fn get_refill_end(&self, history: &QuotaHistory) -> Option<Timestamp> {
        history.resets.get_bounds().map(|reset| reset.latest)
    }

    /// Returns the external usage per second, where the model can separate it from the refill.
    fn estimate_external_rate(&self, _history: &QuotaHistory) -> f64 {
        0.0
    }

    /// Returns a lower bound on the quota that remains at `now`, before requests in flight.
    fn get_lower_bound(&self, history: &QuotaHistory, now: Timestamp) -> f64 {
        let time = self.get_refill_end(history).map_or(now, |end| end.min(now));
        history.remaining.estimate_at(time, self.get_net_rate(history)).min(history.get_limit())
    }

    /// Returns an upper bound on the count during `round_trip`, given the earlier count `baseline`.
    fn get_upper_bound(
        &self,
        history: &QuotaHistory,
        baseline: Observation,
        round_trip: RoundTrip,
    ) -> f64;

    /// Returns when `demand` may be sent although the lower bound does not cover it.
    fn predict_availability(&self, history: &QuotaHistory, demand: Demand) -> Availability;

    /// Updates the model by `sample`, which `history` does not include yet.
    fn observe_sample(
        &mut self,
        history: &QuotaHistory,
        sample: &QuotaSample,
        transition: WindowTransition,
    ) -> Evidence;

    /// Returns the change of the lower bound per second.
    fn get_net_rate(&self, history: &QuotaHistory) -> f64 {
        let refill_rate = self.get_refill_rate(history);
        let net_rate = refill_rate - self.estimate_external_rate(history);
        if refill_rate > 0.0 { net_rate.max(refill_rate * MIN_REFILL_SHARE) } else { net_rate }
    }

    /// Returns when the lower bound reaches `amount`, if it does so without a new sample.
    fn predict_refill_time(&self, history: &QuotaHistory, amount: f64) -> Option<Timestamp> {
        let rate = Some(self.get_net_rate(history)).filter(|&rate| rate > 0.0)?;
        let time = history.remaining.predict_time_to_reach(amount, rate)?;
        let is_in_time = self.get_refill_end(history).is_none_or(|end| time <= end);
        (is_in_time && amount <= history.get_limit()).then_some(time)
    }
}

/// Returns when the reset has passed even if it is rounded down, where that wait is negligible.
pub fn get_safe_reset_time(history: &QuotaHistory) -> Option<Timestamp> {
    let may_be_early = history.resets.get_rounding() != ResetRounding::Down;
    let is_padded = may_be_early && history.is_rounding_negligible();
    let margin = if is_padded { history.resets.get_bounds()?.resolution } else { Seconds::ZERO };
    Some(history.get_reset_time()? + margin)
}

/// Returns the mean time for one unit to return.
pub fn get_unit_interval(history: &QuotaHistory) -> Seconds {
    history.get_window().unwrap_or_default() / history.get_limit()
}

/// Returns whether most of the usage before `sample` is still counted in it, or `None` if too
/// little was used to tell.
pub fn is_usage_carried_over(history: &QuotaHistory, sample: &QuotaSample) -> Option<bool> {
    let used = history.get_limit() - history.remaining.get_minimum();
    (used > history.get_limit() / 2.0).then(|| history.get_carry_over(sample) > used / 2.0)
}

/// Returns the external usage per second of a quota of requests that refills at `refill_rate`.
/// For other units, costs are estimates, and external usage is part of their correction.
pub fn measure_external_rate(history: &QuotaHistory, refill_rate: f64) -> f64 {
    if history.key.unit != Unit::Requests {
        return 0.0;
    }
    let rate = history.residual.estimate_external_rate(refill_rate, history.get_rtt());
    // A rate above the whole quota is a local burst that cost more than its estimate.
    let window = if rate > 0.0 { history.get_window() } else { None };
    window.map_or(rate, |window| rate.min(history.get_limit() / window.get()))
}
