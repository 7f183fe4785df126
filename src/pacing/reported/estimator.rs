//! Estimates one reported quota from its samples and the requests that are charged to it.

use super::cost::CostEvidence;
use super::count_lag::CountLag;
use super::enforcement::Enforcement;
use super::history::QuotaHistory;
use super::matching::{self, SampleMatch};
use super::models::{LimiterModel, ModelKind};
use super::reset_tracker::WindowTransition;
use super::sample::{QuotaKey, QuotaSample};
use super::selection::ModelCandidates;
use super::usage_residual::Checkpoint;
use crate::pacing::primitives::pause::Pause;
use crate::pacing::primitives::probe_gate::ProbeGate;
use crate::rate_headers::Unit;
use crate::time::{Seconds, Timestamp};

/// The prior that a size estimate is exact weighs at most this fraction of the limit.
const MAX_COST_PRIOR_FRACTION: f64 = 0.1;

/// The factor by which a request's charge may exceed the mean for its size.
const COST_VARIATION_FACTOR: f64 = 1.1;

/// An estimated cost is capped at this fraction of the limit, so that it fits a full quota.
const MAX_COST_FRACTION: f64 = 0.95;

/// One request may exceed its usual cost by this multiple of the mean excess, and by at most
/// `MAX_EXCESS_COST_FRACTION` of the limit.
const MAX_EXCESS_COST_FACTOR: f64 = 4.0;
const MAX_EXCESS_COST_FRACTION: f64 = 0.05;

/// A cost in flight below this is the rounding error of fractional costs.
const MIN_IN_FLIGHT_COST: f64 = 1e-3;

/// A quota's state, for an instance that must keep to a share of it without the store.
#[derive(Clone, Copy, Debug)]
pub struct QuotaSummary {
    pub limit: f64,
    pub used: f64,
    pub observed_at: Timestamp,
    /// Whether the limit refills steadily over `window`. Otherwise each unit returns that long
    /// after it is counted.
    pub is_refilling: bool,
    pub window: Seconds,
    /// The time at which `used` is counted.
    pub used_at: Timestamp,
    /// The time at which a request that is sent now is counted.
    pub charged_at: Timestamp,
}

/// Everything that is known about one counter of an upstream.
#[derive(Clone, Debug)]
pub struct QuotaEstimator {
    pub(crate) history: QuotaHistory,
    pub(crate) candidates: ModelCandidates,
    pub(crate) enforcement: Enforcement,
    pub(crate) count_lag: CountLag,
    pub(crate) probe: ProbeGate,
    pub(crate) pause: Pause,
    /// What was deducted since the last sample, for responses that had no count.
    pub(crate) unreported_cost: f64,
    pub(crate) last_path_digest: u32,
}

impl QuotaEstimator {
    pub fn new(key: QuotaKey) -> Self {
        Self {
            history: QuotaHistory::new(key),
            candidates: ModelCandidates::default(),
            enforcement: Enforcement::default(),
            count_lag: CountLag::default(),
            probe: ProbeGate::default(),
            pause: Pause::default(),
            unreported_cost: 0.0,
            last_path_digest: 0,
        }
    }

    pub fn get_key(&self) -> &QuotaKey {
        &self.history.key
    }

    pub fn get_limit(&self) -> f64 {
        self.history.get_limit()
    }

    pub fn get_window(&self) -> Option<Seconds> {
        self.history.get_window()
    }

    /// Returns the time in which the whole limit returns. A bucket's resets are shorter than that.
    pub fn estimate_window(&self) -> Option<Seconds> {
        let rate = self.get_model().estimate_bucket_rate();
        let refill_time = rate.map(|rate| Seconds::new(self.get_limit() / rate));
        self.get_key().window.or(refill_time).or_else(|| self.get_window())
    }

    pub fn get_reset_time(&self) -> Option<Timestamp> {
        self.history.get_reset_time()
    }

    pub fn get_last_observed_at(&self) -> Option<Timestamp> {
        self.history.remaining.get_last_observed_at()
    }

    pub fn get_model_kind(&self) -> ModelKind {
        self.get_model().get_kind()
    }

    /// Returns a lower bound on the quota that new requests can use at `now`.
    pub fn get_available(&self, now: Timestamp) -> f64 {
        self.get_model().get_lower_bound(&self.history, now) - self.history.in_flight_cost
    }

    /// Like [`Self::get_available`], but assumes that a past reset has returned the whole limit.
    pub fn estimate_available(&self, now: Timestamp) -> f64 {
        let reset_at = self
            .get_reset_time()
            .or_else(|| Some(self.get_last_observed_at()? + self.get_window()?));
        if reset_at.is_some_and(|reset_at| reset_at <= now) {
            self.get_limit() - self.history.in_flight_cost
        } else {
            self.get_available(now)
        }
    }

    /// Returns the quota's state, if it is known how usage returns.
    pub fn get_summary(&self, now: Timestamp) -> Option<QuotaSummary> {
        let (history, limit, kind) = (&self.history, self.get_limit(), self.get_model_kind());
        let rate = self.get_model().get_refill_rate(history);
        let is_refilling = rate > 0.0 && kind != ModelKind::SlidingCounter;
        let window = if is_refilling { Seconds::new(limit / rate) } else { self.get_window()? };
        let pending_reset = self.get_reset_time().filter(|&reset_at| reset_at > now);
        let used_at = pending_reset.map_or(now, |reset_at| now.min(reset_at - window));
        // The estimate deducts external usage since the last sample, which a share already does.
        let last_available = history.remaining.get_minimum() - history.in_flight_cost;
        let available = self.estimate_available(now).max(last_available);
        Some(QuotaSummary {
            limit,
            used: (limit - available).clamp(0.0, limit),
            observed_at: self.get_last_observed_at()?,
            is_refilling,
            window,
            used_at,
            charged_at: if self.is_assumed_fixed() { used_at } else { now },
        })
    }

    /// Returns whether the quota is known to refill between resets.
    pub fn is_refilling(&self) -> bool {
        self.get_model().get_refill_rate(&self.history) > 0.0
    }

    pub fn has_external_usage(&self) -> bool {
        self.get_model().estimate_external_rate(&self.history) > 0.0
    }

    /// Returns whether a delay is known to help, so that a throttle needs no other explanation.
    pub fn has_pending_reset(&self, now: Timestamp) -> bool {
        self.get_reset_time().is_none_or(|reset_at| reset_at > now) || self.is_paused(now)
    }

    pub fn is_paused(&self, now: Timestamp) -> bool {
        self.pause.get_end(now).is_some()
    }

    /// Converts an `estimate` of tokens or bytes into what the upstream has been charging.
    pub fn scale_cost_estimate(&self, estimate: f64) -> f64 {
        let (history, limit) = (&self.history, self.get_limit());
        let prior_cost = estimate.min(limit * MAX_COST_PRIOR_FRACTION).max(1.0);
        let refill_rate = self.get_model().get_refill_rate(history);
        let ratio =
            history.residual.estimate_cost_ratio(refill_rate, history.get_rtt(), prior_cost);
        (estimate * ratio * COST_VARIATION_FACTOR).min(limit * MAX_COST_FRACTION)
    }

    /// Returns the most that a request may have needed, if it usually costs `cost`.
    pub fn estimate_max_cost(&self, cost: f64) -> f64 {
        let max_excess = MAX_EXCESS_COST_FACTOR * self.estimate_excess_cost();
        cost + max_excess.min(self.get_limit() * MAX_EXCESS_COST_FRACTION).floor()
    }

    pub fn match_sample(&self, sample: &QuotaSample) -> SampleMatch {
        // A count that lags can repeat or stay high on any path.
        let is_other_path =
            sample.path_digest != self.last_path_digest && !self.count_lag.is_lagging();
        matching::match_sample(&self.history, &self.candidates, sample, is_other_path)
    }

    /// Returns whether `sample` has an earlier reset than the known one. It has then been overtaken,
    /// or comes from another counter.
    pub fn has_earlier_reset(&self, sample: &QuotaSample) -> bool {
        let resets = &self.history.resets;
        (resets.get_bounds().zip(resets.correct_reset(sample)))
            .is_some_and(|(known, reset)| known.get_min_offset_to(reset) < Seconds::ZERO)
    }

    /// Returns whether `sample` is of a later window than the known counts, which then say nothing
    /// about it.
    pub fn has_later_window(&self, sample: &QuotaSample) -> bool {
        let bucket = self.candidates.get_token_bucket();
        match self.classify_sample(sample) {
            WindowTransition::Advanced { .. } => true,
            WindowTransition::Postponed => {
                !bucket.intersect_with_sample(&self.history, sample).is_possible()
            }
            _ => false,
        }
    }

    /// Updates the estimate by `sample`, and returns what it shows about its request's cost.
    pub fn observe_sample(&mut self, sample: &QuotaSample) -> Option<CostEvidence> {
        let previous_kind = self.get_model_kind();
        self.history.observe_round_trip(sample.round_trip);
        self.enforcement.observe_sample(&self.history, sample);
        if sample.is_throttled {
            self.history.resets.detect_rounding_down(sample);
            self.observe_throttle(sample);
        } else {
            self.observe_success(sample);
        }

        let transition = self.classify_sample(sample);
        if matches!(transition, WindowTransition::LateResponse) {
            return None;
        }
        let is_new_window = self.observe_transition(sample, transition);
        if sample.is_throttled {
            self.history.throttled_since.get_or_insert(sample.round_trip.sent_at);
        }
        let cost_evidence = self.measure_cost(sample);
        self.observe_count(sample, is_new_window);

        let kind = self.get_model_kind();
        if kind != previous_kind {
            let (name, window) =
                (self.get_key().name.as_deref(), self.get_window().map(Seconds::get));
            tracing::debug!(
                name,
                limit = self.get_limit(),
                window,
                ?kind,
                "limiter model selected"
            );
        }
        cost_evidence
    }

    pub fn extend_pause(&mut self, ends_at: Timestamp) {
        self.pause.extend_to(ends_at);
    }

    /// Reserves `cost` for a request that is sent at `now`.
    pub fn reserve_cost(&mut self, now: Timestamp, cost: f64) {
        if self.get_available(now) < cost {
            self.probe.record_send(now);
        }
        self.adopt_reservation(now, cost);
    }

    /// Reserves `cost` for a request in flight that is found to use this quota.
    pub fn adopt_reservation(&mut self, sent_at: Timestamp, cost: f64) {
        self.history.in_flight_cost += cost;
        self.record_send(sent_at, cost);
    }

    /// Logs a request that had no reservation.
    pub fn record_send(&mut self, sent_at: Timestamp, cost: f64) {
        self.history.record_send(sent_at, cost);
    }

    /// Ends the reservation of a request that was sent at `sent_at`.
    pub fn release_cost(&mut self, sent_at: Timestamp, cost: f64) {
        let in_flight_cost = self.history.in_flight_cost - cost;
        self.history.in_flight_cost =
            if in_flight_cost < MIN_IN_FLIGHT_COST { 0.0 } else { in_flight_cost };
        self.probe.record_release(sent_at);
    }

    /// Removes a request that did not reach the upstream from the log.
    pub fn refund_send(&mut self, sent_at: Timestamp, cost: f64) {
        self.history.sends.refund_send(sent_at, cost);
    }

    /// Deducts the `cost` of a request that was probably charged, but yielded no sample.
    pub fn deduct_unreported_cost(&mut self, cost: f64, has_response: bool) {
        // An early estimate of a request's cost is only an upper bound, and may be far too high.
        let cost = if self.get_key().unit == Unit::Requests { cost.min(1.0) } else { cost };
        if has_response {
            self.unreported_cost += cost;
        }
        self.history.remaining.deduct_cost(cost);
        self.history.residual.record_cost(cost);
    }

    pub(super) fn get_model(&self) -> &dyn LimiterModel {
        self.candidates.select_model(&self.history)
    }

    /// Returns whether no evidence shows that quota returns between resets.
    fn is_assumed_fixed(&self) -> bool {
        matches!(self.get_model_kind(), ModelKind::FixedWindow | ModelKind::CountOnly)
    }

    /// Returns the mean charge of a request beyond the cost that is reserved for it.
    pub(super) fn estimate_excess_cost(&self) -> f64 {
        let is_measurable = self.get_key().unit == Unit::Requests && self.is_assumed_fixed();
        if is_measurable { self.history.residual.estimate_excess_cost() } else { 0.0 }
    }

    /// Ends a run of throttles, and a pause, that a served request disproves.
    fn observe_success(&mut self, sample: &QuotaSample) {
        let sent_at = sample.round_trip.sent_at;
        self.history.throttled_since.take_if(|since| *since <= sent_at);
        if sample.cost > 0.0 && Some(sent_at) >= self.get_last_observed_at() {
            self.pause = Pause::default();
        }
    }

    /// Withdraws the inference on which a throttled request was sent.
    fn observe_throttle(&mut self, sample: &QuotaSample) {
        let (history, sent_at) = (&self.history, sample.round_trip.sent_at);
        if let Some(reset) = sample.reset.filter(|_| history.resets.is_rolling()) {
            self.pause.extend_to(reset.latest);
        }
        let Some(known) = history.resets.get_bounds().filter(|_| sample.reset.is_some()) else {
            if history.throttled_since.is_none() && self.is_refilling() {
                self.history.residual = Default::default();
            }
            return;
        };
        let inferred_ends =
            history.get_reset_time().into_iter().chain(history.resets.get_untested_end());
        let was_inferred = match self.get_model_kind() {
            ModelKind::SlidingLog => true,
            ModelKind::FixedWindow => {
                history.has_slow_responses() || inferred_ends.min() <= Some(sent_at)
            }
            _ => false,
        };
        // No inferred time precedes the reset's lower bound. Such a request was another kind of probe.
        if was_inferred && (known.earliest..known.latest).contains(&sent_at) {
            self.history.resets.mark_unreliable();
        }
    }

    fn classify_sample(&self, sample: &QuotaSample) -> WindowTransition {
        // A count that did not fall has regained the cost.
        let has_regained = || {
            let increase = self.history.get_increase(sample);
            increase.is_some_and(|increase| increase + sample.cost.min(1.0) > 0.0)
        };
        match self.history.resets.classify_sample(sample, has_regained) {
            WindowTransition::LateResponse if self.candidates.is_bucket_confirmed() => {
                WindowTransition::Same
            }
            transition => transition,
        }
    }

    /// Updates the models and the reset by `sample`. Returns whether it starts a window.
    fn observe_transition(&mut self, sample: &QuotaSample, transition: WindowTransition) -> bool {
        let history = &mut self.history;
        let is_first_sample = history.resets.get_window_start().is_none();
        let is_first_usage = history.key.limit.is_some() && history.get_carry_over(sample) <= 0.0;
        // Whether a window starts, and whether the earlier counts certainly precede it.
        let (is_new_window, are_counts_obsolete) =
            if matches!(transition, WindowTransition::NoReset) {
                let is_full = history.observe_count_without_reset(sample);
                (is_full, is_full)
            } else {
                self.candidates.observe_sample(history, sample, transition);
                if self.candidates.is_bucket_confirmed() {
                    // A response that others have overtaken has an obsolete reset.
                    if Some(sample.round_trip.sent_at) >= history.remaining.get_latest_sent_at()
                        || matches!(transition, WindowTransition::Postponed)
                    {
                        history.resets.replace_reset(sample);
                    }
                    return false;
                }
                history.resets.observe_reset(sample, transition, is_first_usage);
                match (transition, history.resets.get_bounds()) {
                    (WindowTransition::Advanced { previous }, Some(reset)) => {
                        (true, previous.get_min_offset_to(reset) > Seconds::ZERO)
                    }
                    _ => (false, false),
                }
            };
        if are_counts_obsolete {
            history.remaining = Default::default();
        }
        if is_new_window || is_first_sample {
            history.resets.start_window(sample.round_trip.received_at, is_first_usage);
            history.recent = Default::default();
            self.count_lag.start_window();
        } else if self.get_model_kind() == ModelKind::FixedWindow {
            self.history.resets.detect_rolling(self.history.get_rtt());
        }
        is_new_window
    }

    /// Returns what the gap between `sample` and the previous counts shows about its cost.
    fn measure_cost(&self, sample: &QuotaSample) -> Option<CostEvidence> {
        if sample.key.unit != Unit::Requests {
            return None;
        }
        if sample.is_throttled {
            return Some(CostEvidence::Throttled);
        }
        if self.count_lag.is_lagging() {
            return Some(CostEvidence::AtMost(1.0));
        }
        let (history, sent_at) = (&self.history, sample.round_trip.sent_at);
        let (latest, used) = (history.recent.get_latest(), self.get_limit() - sample.remaining);
        if latest
            .last()
            .is_some_and(|last| last.received_at <= sent_at && last.remaining == sample.remaining)
        {
            // A count that may have refilled, or that is at the limit, hides a cost.
            let is_static = self.get_model_kind() == ModelKind::FixedWindow
                && !self.candidates.get_token_bucket().is_rate_known()
                && history.resets.get_pending_reset(sample.round_trip.received_at).is_some();
            return Some(if is_static && used > 1.0 {
                CostEvidence::Free
            } else {
                CostEvidence::AtMost(1.0)
            });
        }
        let refill_rate = self.get_bucket_rate();
        let gaps = latest.iter().map(|older| {
            let refill = refill_rate * (sent_at - older.received_at).get().max(0.0);
            (older.remaining + refill - sample.remaining).floor()
        });
        let is_first_of_window =
            latest.is_empty() && sample.key.limit.is_some() && self.is_assumed_fixed();
        let gaps = gaps.chain(is_first_of_window.then_some(used));
        gaps.filter(|&gap| gap > 0.0).reduce(f64::min).map(CostEvidence::AtMost)
    }

    /// Returns the refill per second of a confirmed token bucket, and otherwise zero.
    fn get_bucket_rate(&self) -> f64 {
        let is_bucket = self.candidates.is_bucket_confirmed();
        if is_bucket {
            self.candidates.get_token_bucket().get_refill_rate(&self.history)
        } else {
            0.0
        }
    }

    fn observe_count(&mut self, sample: &QuotaSample, is_new_window: bool) {
        let received_at = sample.round_trip.received_at;
        let (bucket_rate, kind) = (self.get_bucket_rate(), self.get_model_kind());
        let history = &mut self.history;
        // A full bucket discards its refill, which would be mistaken for external usage.
        let may_have_filled = bucket_rate > 0.0
            && history.remaining.estimate_at(received_at, bucket_rate) >= history.get_limit();
        // The requests that discover a quota of tokens or bytes have no reservation on it yet.
        let is_discovery = history.remaining.get_last_observed_at().is_none()
            && !is_new_window
            && sample.key.unit != Unit::Requests;
        let used = sample.get_usage().unwrap_or(f64::MAX);
        let unreserved_cost =
            if is_discovery { sample.get_concurrent_cost().min(used) } else { 0.0 };
        let may_lag = kind == ModelKind::FixedWindow && sample.key.unit == Unit::Requests;
        let remaining = if may_lag {
            self.count_lag.correct_count(history, sample)
        } else {
            self.count_lag.start_window();
            sample.remaining
        };

        history.max_observed_capacity =
            history.max_observed_capacity.max(sample.remaining + sample.cost);
        history.first_use = history.find_first_use(sample).or(history.first_use);
        history.remaining.observe_count(sample.round_trip, remaining);
        history.recent.observe_count(sample.round_trip, sample.remaining);
        (self.last_path_digest, self.unreported_cost) = (sample.path_digest, 0.0);

        // The request's own cost is still in flight, and stands for the rounding of the count.
        let checkpoint = Checkpoint {
            time: received_at,
            remaining: history.remaining.get_minimum(),
            uncertainty: history.in_flight_cost.max(unreserved_cost).max(1.0),
        };
        history.residual.record_cost(sample.cost);
        if is_new_window || may_have_filled {
            history.residual.restart_at(checkpoint);
        } else {
            history.residual.observe_checkpoint(checkpoint);
        }
    }
}
