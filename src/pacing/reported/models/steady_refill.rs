//! A bucket or sliding counter whose reset is the return of its next unit.
//!
//! Such a reset is usually rounded to a second, which is too coarse to pace by. So the rate is
//! measured between two counts of zero, and is used only to schedule probes.

use super::interface::{Availability, Evidence, LimiterModel, ModelKind, get_safe_reset_time};
use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::reported::history::{Demand, QuotaHistory};
use crate::pacing::reported::reset_tracker::{ResetRounding, WindowTransition};
use crate::pacing::reported::sample::{Observation, QuotaSample};
use crate::time::{Seconds, Timestamp};

/// The cost over which the rate is measured, so that one unit of rounding is at most 25% of it.
const MIN_MEASURED_COST: f64 = 4.0;

/// The fraction of the measured rate that is relied on, because a counter's rate varies by window.
const RATE_SAFETY_FACTOR: f64 = 0.85;

/// A measurement within this many steps of the reset's resolution spans consecutive resets.
const MAX_RETURN_RESOLUTIONS: f64 = 1.5;

#[derive(Clone, Copy, Debug, Default)]
pub struct SteadyRefill {
    /// When the count of zero that starts the current measurement arrived.
    pub(crate) exhausted_at: Option<Timestamp>,
    /// The cost of the served requests that were sent since then.
    pub(crate) served_cost: f64,
    /// The units per second in the last measurement.
    pub(crate) measured_rate: Option<f64>,
}

impl LimiterModel for SteadyRefill {
    fn get_kind(&self) -> ModelKind {
        ModelKind::TokenBucket
    }

    fn estimate_bucket_rate(&self) -> Option<f64> {
        self.measured_rate
    }

    fn get_upper_bound(&self, history: &QuotaHistory, _: Observation, _: RoundTrip) -> f64 {
        history.get_limit()
    }

    fn predict_availability(&self, history: &QuotaHistory, demand: Demand) -> Availability {
        let amount =
            (demand.cost + history.in_flight_cost) * demand.instance_count + demand.reserved;
        let predict_time = |rate| history.remaining.predict_time_to_reach(amount, rate);
        Availability {
            guaranteed_at: None,
            probe_at: get_safe_reset_time(history),
            early_probe_at: self
                .measured_rate
                .and_then(|rate| predict_time(rate * RATE_SAFETY_FACTOR)),
        }
    }

    fn observe_sample(
        &mut self,
        history: &QuotaHistory,
        sample: &QuotaSample,
        _: WindowTransition,
    ) -> Evidence {
        let (sent_at, received_at) = (sample.round_trip.sent_at, sample.round_trip.received_at);
        if sample.is_throttled {
            *self = Self { exhausted_at: Some(received_at), ..Self::default() };
            return Evidence::Contradicts;
        }
        if self.exhausted_at.is_some_and(|exhausted_at| exhausted_at <= sent_at) {
            self.served_cost += sample.cost;
        }
        if sample.remaining >= 1.0 {
            return Evidence::Neutral;
        }
        let elapsed = received_at - *self.exhausted_at.get_or_insert(received_at);
        if self.served_cost < MIN_MEASURED_COST || elapsed <= Seconds::ZERO {
            return Evidence::Neutral;
        }
        let measured_rate = Some((self.served_cost - 1.0) / (elapsed + history.get_rtt()).get());
        *self = Self { exhausted_at: Some(received_at), served_cost: 0.0, measured_rate };

        // A window or log would have returned whatever is older than its longest reset.
        let window = history.key.window.unwrap_or(history.resets.get_max_delay());
        let observation = Observation { received_at, remaining: sample.remaining };
        let is_steady =
            history.get_unexplained_usage(observation, window) > history.get_limit() / 2.0;
        // That window may be too long. Then a log's prediction fails while units return each second.
        let is_returning = history.resets.get_rounding() == ResetRounding::Unreliable
            && sample
                .reset
                .is_some_and(|reset| elapsed < MAX_RETURN_RESOLUTIONS * reset.resolution);
        if is_steady || is_returning { Evidence::Confirms } else { Evidence::Neutral }
    }
}
