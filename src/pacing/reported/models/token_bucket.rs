//! A bucket that refills at a constant rate. The reset is when it is full.

use super::interface::{
    Availability, Evidence, LimiterModel, ModelKind, get_safe_reset_time, measure_external_rate,
};
use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::reported::history::{Demand, QuotaHistory};
use crate::pacing::reported::reset_tracker::WindowTransition;
use crate::pacing::reported::sample::{Observation, QuotaSample};
use crate::rate_headers::Unit;
use crate::time::{Seconds, Timestamp};

/// Anthropic rounds token counts to a multiple of this.
const TOKEN_COUNT_RESOLUTION: f64 = 1000.0;

/// The finest resolution of a reset, by which one that is truncated may be early.
const MIN_RESET_RESOLUTION: Seconds = Seconds::new(0.001);

/// The rate is known once its bounds are within this ratio. A reset that is always one second
/// away gives no upper bound, and also fits a fixed window.
const MAX_RATE_RATIO: f64 = 4.0;

/// Bounds on the refill per second that explain every sample.
#[derive(Clone, Copy, Debug)]
pub struct TokenBucket {
    pub(crate) min_rate: f64,
    pub(crate) max_rate: f64,
}

impl Default for TokenBucket {
    fn default() -> Self {
        Self { min_rate: 0.0, max_rate: f64::MAX }
    }
}

impl TokenBucket {
    /// Returns whether some rate explains every sample.
    pub fn is_possible(self) -> bool {
        self.min_rate <= self.max_rate
    }

    /// Returns whether the samples determine the rate.
    pub fn is_rate_known(self) -> bool {
        self.is_possible() && self.max_rate < MAX_RATE_RATIO * self.min_rate
    }

    /// Returns the bounds narrowed by `sample`: its usage refills in the time until its reset.
    pub fn intersect_with_sample(self, history: &QuotaHistory, sample: &QuotaSample) -> Self {
        let Some(reset) = history.resets.correct_reset(sample) else { return self };
        let Some(limit) = sample.key.limit else {
            return Self { min_rate: f64::MAX, max_rate: 0.0 };
        };
        let used = limit - sample.remaining;
        let is_rounded =
            sample.key.unit == Unit::Tokens && sample.remaining % TOKEN_COUNT_RESOLUTION == 0.0;
        let error = if is_rounded { TOKEN_COUNT_RESOLUTION } else { 1.0 };
        let (min_time, max_time) = match reset.unix_time {
            Some(_) => (
                reset.earliest - sample.round_trip.received_at,
                reset.latest - sample.round_trip.sent_at,
            ),
            None => (reset.delay - reset.resolution, reset.delay + MIN_RESET_RESOLUTION),
        };
        // An empty bucket may be overdrawn by any amount.
        let has_upper_bound = min_time > Seconds::ZERO && sample.remaining > 0.0;
        let max_rate = if has_upper_bound { (used + error) / min_time.get() } else { f64::MAX };
        Self {
            min_rate: self.min_rate.max((used - error) / max_time.max(MIN_RESET_RESOLUTION).get()),
            max_rate: self.max_rate.min(max_rate),
        }
    }
}

/// Returns whether a dated reset moved before the window's first unit could have expired. That
/// identifies a bucket that fills too fast for its resets to bound the rate from above.
fn is_date_moved_by_burst(history: &QuotaHistory, sample: &QuotaSample) -> bool {
    let (Some(reset), Some(started_at)) = (sample.reset, history.resets.get_local_window_start())
    else {
        return false;
    };
    reset.unix_time.is_some()
        && reset.delay <= 2.0 * reset.resolution
        && sample.round_trip.received_at - started_at < reset.resolution / 2.0
}

impl LimiterModel for TokenBucket {
    fn get_kind(&self) -> ModelKind {
        ModelKind::TokenBucket
    }

    fn get_refill_rate(&self, _: &QuotaHistory) -> f64 {
        self.min_rate
    }

    fn estimate_bucket_rate(&self) -> Option<f64> {
        self.is_rate_known().then(|| self.min_rate.midpoint(self.max_rate))
    }

    fn get_refill_end(&self, _: &QuotaHistory) -> Option<Timestamp> {
        None
    }

    fn estimate_external_rate(&self, history: &QuotaHistory) -> f64 {
        measure_external_rate(history, self.min_rate)
    }

    fn get_upper_bound(
        &self,
        history: &QuotaHistory,
        baseline: Observation,
        round_trip: RoundTrip,
    ) -> f64 {
        let elapsed = round_trip.received_at - baseline.received_at + history.get_rtt();
        // The baseline is rounded down by up to one unit.
        (baseline.remaining + 1.0 + self.max_rate * elapsed.get()).min(history.get_limit())
    }

    fn predict_availability(&self, history: &QuotaHistory, demand: Demand) -> Availability {
        // A bucket allows its whole limit in any time that it takes to fill.
        let fill_time = (self.is_rate_known() && history.has_slow_responses())
            .then(|| Seconds::new(history.get_limit() / self.min_rate));
        Availability {
            guaranteed_at: fill_time.and_then(|window| history.predict_log_expiry(demand, window)),
            probe_at: get_safe_reset_time(history),
            early_probe_at: None,
        }
    }

    fn observe_sample(
        &mut self,
        history: &QuotaHistory,
        sample: &QuotaSample,
        transition: WindowTransition,
    ) -> Evidence {
        *self = self.intersect_with_sample(history, sample);
        match transition {
            _ if !self.is_possible() => Evidence::Contradicts,
            _ if sample.is_throttled && !self.is_rate_known() => Evidence::Contradicts,
            WindowTransition::Postponed
                if self.is_rate_known() || is_date_moved_by_burst(history, sample) =>
            {
                Evidence::Confirms
            }
            _ => Evidence::Neutral,
        }
    }
}
