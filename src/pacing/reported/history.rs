//! The measurements of one quota, which do not depend on the limiter's algorithm.

use super::recent_samples::RecentSamples;
use super::remaining_bound::RemainingBound;
use super::reset_tracker::{ResetRounding, ResetTracker};
use super::sample::{Observation, QuotaKey, QuotaSample};
use super::usage_residual::UsageResidual;
use crate::pacing::primitives::rtt::{RoundTrip, RttEstimator};
use crate::pacing::primitives::send_log::SendLog;
use crate::pacing::primitives::window_length::WindowLength;
use crate::time::{Seconds, Timestamp};

/// The window that is assumed until one is known: the most common one.
pub const DEFAULT_WINDOW: Seconds = Seconds::new(60.0);

/// A request with a slow response is assumed to be counted within this time after it is sent.
const MAX_TRANSIT: Seconds = Seconds::new(0.5);

/// Responses are slow if waiting for a probe's response wastes this fraction of each window.
const SLOW_RESPONSE_WINDOW_FRACTION: f64 = 0.08;

/// A round trip up to this may be a new connection's, after which the request is counted late.
const MAX_HANDSHAKE_TIME: Seconds = Seconds::new(1.0);

/// One delayed request lengthens the window by at most this fraction, or by `MAX_TRANSIT`.
const MAX_TRANSIT_WINDOW_FRACTION: f64 = 0.25;

/// `max_rtt` decays over this many windows, because a delayed request counts for a whole window.
const MAX_RTT_WINDOW_COUNT: f64 = 20.0;

/// The factor by which a round trip may exceed `max_rtt`.
const MAX_RTT_MARGIN: f64 = 1.1;

/// A reset's rounding is negligible if it is at most this fraction of the window.
const NEGLIGIBLE_ROUNDING_FRACTION: f64 = 0.02;

/// What a request needs of a quota before it can be sent as a probe.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub cost: f64,
    /// The quota that must remain after the request.
    pub reserved: f64,
    /// How many instances use the quota without seeing each other's requests.
    pub instance_count: f64,
}

#[derive(Clone, Debug, Default)]
pub struct QuotaHistory {
    pub key: QuotaKey,
    pub remaining: RemainingBound,
    pub recent: RecentSamples,
    pub resets: ResetTracker,
    pub residual: UsageResidual,
    pub sends: SendLog,
    /// The search for the length of a window that has neither a declared length nor a reset.
    pub window_search: Option<WindowLength>,
    /// The cost of the requests that no count is known to include.
    pub in_flight_cost: f64,
    /// When the first request of the current run of throttled requests was sent.
    pub throttled_since: Option<Timestamp>,
    /// The highest count plus its request's cost, which stands in for an undeclared limit.
    pub max_observed_capacity: f64,
    pub(crate) rtt: RttEstimator,
    /// The maximum round-trip time of the last `MAX_RTT_WINDOW_COUNT` windows.
    pub(crate) max_rtt: Seconds,
    /// For the last request that found the quota unused: when its response arrived, and until when
    /// it certainly counts.
    pub(crate) first_use: Option<(Timestamp, Timestamp)>,
}

impl QuotaHistory {
    pub fn new(key: QuotaKey) -> Self {
        Self { key, ..Self::default() }
    }

    pub fn get_limit(&self) -> f64 {
        self.key.limit.unwrap_or(self.max_observed_capacity).max(1.0)
    }

    pub fn get_rtt(&self) -> Seconds {
        self.rtt.get()
    }

    /// Returns the best estimate of the window's length.
    pub fn get_window(&self) -> Option<Seconds> {
        let search = self.window_search.filter(|_| !self.resets.is_rolling());
        let declared_or_searched = self.key.window.or(search.map(WindowLength::get_next_estimate));
        declared_or_searched.or_else(|| self.resets.get_window())
    }

    /// Returns the time by which the quota certainly resets.
    pub fn get_reset_time(&self) -> Option<Timestamp> {
        let reset = self.resets.get_bounds()?;
        let is_length_known = match self.resets.get_rounding() {
            ResetRounding::Up => true,
            ResetRounding::Unreliable => false,
            _ => self.key.window.is_some(),
        };
        // No window outlasts its first response by more than its length. A sliding log's date can.
        let earliest = self
            .remaining
            .get_latest_sent_at()
            .map_or(reset.earliest, |sent_at| sent_at.max(reset.earliest));
        let ends_at = self.get_anchored_end().filter(|&end| is_length_known && end > earliest);
        Some(ends_at.map_or(reset.latest, |ends_at| ends_at.min(reset.latest)))
    }

    /// Returns the time that is one window after the current window's first response.
    pub fn get_anchored_end(&self) -> Option<Timestamp> {
        Some(self.resets.get_window_start()? + self.get_window()?)
    }

    pub fn is_rounding_negligible(&self) -> bool {
        let reset_and_window = self.resets.get_bounds().zip(self.get_window());
        reset_and_window.is_some_and(|(reset, window)| {
            reset.resolution <= window * NEGLIGIBLE_ROUNDING_FRACTION
        })
    }

    pub fn has_slow_responses(&self) -> bool {
        self.get_window().is_some_and(|window| {
            let threshold = MAX_HANDSHAKE_TIME.max(window * SLOW_RESPONSE_WINDOW_FRACTION);
            self.get_rtt() > threshold.min(get_max_transit(window))
        })
    }

    /// Returns a count that certainly precedes that of `sample`.
    pub fn find_baseline(&self, sample: &QuotaSample) -> Option<Observation> {
        self.recent.find_before(sample.round_trip.sent_at, self.get_rtt())
    }

    /// Returns how far the count of `sample` is above one that certainly precedes it.
    pub fn get_increase(&self, sample: &QuotaSample) -> Option<f64> {
        self.find_baseline(sample).map(|baseline| sample.remaining - baseline.remaining)
    }

    /// Returns the usage in `sample` that its own and the concurrent requests do not explain.
    pub fn get_carry_over(&self, sample: &QuotaSample) -> f64 {
        self.get_limit() - sample.remaining - sample.get_concurrent_cost()
    }

    /// Returns whether `sample` shows its request as the only usage while an earlier sample's request,
    /// which showed the same, must have counted too.
    pub fn is_first_use_repeated(&self, sample: &QuotaSample) -> bool {
        self.first_use.zip(self.find_first_use(sample)).is_some_and(
            |((earlier_start, earlier_end), (start, end))| {
                start <= earlier_end && earlier_start <= end
            },
        )
    }

    /// Returns the value of `first_use` for `sample`, if its request found the quota unused.
    pub fn find_first_use(&self, sample: &QuotaSample) -> Option<(Timestamp, Timestamp)> {
        if sample.cost == 0.0 || sample.get_usage() != Some(1.0) {
            return None;
        }
        // A count that is rounded may show a bucket's unit as returned once half of it has.
        let reset = self.resets.correct_reset(sample)?;
        Some((sample.round_trip.received_at, reset.earliest - reset.delay / 2.0))
    }

    /// Returns the usage at `observation` that local requests of the last `window` do not explain.
    pub fn get_unexplained_usage(&self, observation: Observation, window: Seconds) -> f64 {
        // One round trip for the observed request, and one for the logged requests.
        let logged_since = observation.received_at - window - 2.0 * self.get_rtt();
        (self.get_limit() - observation.remaining - self.sends.sum_since(logged_since)).max(0.0)
    }

    /// Returns when enough local usage is older than `window` for `demand` to fit. That holds for
    /// fixed windows and sliding logs alike.
    pub fn predict_log_expiry(&self, demand: Demand, window: Seconds) -> Option<Timestamp> {
        let observation = self.remaining.get_min_observation()?;
        let capacity = self.get_limit() - self.get_unexplained_usage(observation, window);
        let max_usage = (capacity - demand.reserved) / demand.instance_count - demand.cost;
        if max_usage < 0.0 || self.resets.get_rounding() == ResetRounding::Unreliable {
            return None;
        }
        // A request is counted before its response, which may have waited for a new connection.
        let transit = if self.has_slow_responses() {
            MAX_TRANSIT
        } else {
            (MAX_RTT_MARGIN * self.max_rtt).min(get_max_transit(window))
        };
        let expires_at = self.sends.predict_available_at(max_usage, window + transit);
        let expires_at = expires_at.unwrap_or(observation.received_at);
        Some(self.resets.get_bounds().map_or(expires_at, |reset| expires_at.max(reset.earliest)))
    }

    pub fn record_send(&mut self, sent_at: Timestamp, cost: f64) {
        self.sends.record_send(sent_at, cost, self.get_window().unwrap_or(DEFAULT_WINDOW));
    }

    pub fn observe_round_trip(&mut self, round_trip: RoundTrip) {
        self.rtt.observe_round_trip(round_trip);
        let last_observed_at = self.remaining.get_last_observed_at();
        let elapsed = last_observed_at.map(|observed_at| round_trip.received_at - observed_at);
        let window_count =
            elapsed.zip(self.get_window()).map_or(0.0, |(time, window)| time / window);
        let weight = (1.0 - window_count / MAX_RTT_WINDOW_COUNT).clamp(0.0, 1.0);
        self.max_rtt = round_trip.get_duration().max(self.max_rtt * weight);
    }

    /// Follows a quota that reports no reset, and narrows the search for its window. Returns
    /// whether `sample` shows that the quota is full again.
    pub fn observe_count_without_reset(&mut self, sample: &QuotaSample) -> bool {
        let (Some(started_at), Some(last_observed_at)) =
            (self.resets.get_window_start(), self.remaining.get_last_observed_at())
        else {
            return false;
        };
        let (limit, sent_at) = (self.get_limit(), sample.round_trip.sent_at);
        let has_increased = self.get_increase(sample).is_some_and(|increase| increase > 0.0);
        let is_full =
            has_increased && sample.remaining <= limit && self.get_carry_over(sample) <= 0.0;
        let elapsed = sent_at - started_at;

        // Some upstreams report a reset only when they throttle.
        if let Some(reset) =
            self.resets.take_reset_if(|reset| has_increased || reset.latest < sent_at)
        {
            self.window_search
                .get_or_insert_default()
                .raise_lower_bound(reset.earliest - started_at);
        } else if let Some(search) = self.window_search.as_mut().filter(|_| sample.is_throttled) {
            search.raise_lower_bound(elapsed);
        }
        // Up to a limit of two, a steady refill also goes from empty to full between two samples.
        if is_full && self.remaining.get_minimum() < 1.0 && limit > 2.0 {
            let mut search = self.window_search.unwrap_or_default();
            if self.window_search.is_none() && self.throttled_since.is_none() {
                search.raise_lower_bound(last_observed_at - started_at - self.get_rtt());
            }
            search.reduce_upper_bound(elapsed);
            self.window_search = Some(search);
        }
        is_full
    }
}

fn get_max_transit(window: Seconds) -> Seconds {
    MAX_TRANSIT.max(window * MAX_TRANSIT_WINDOW_FRACTION)
}
