//! Decides when a request may be charged to a quota: by its lower bound, or else as a probe.

use super::count_lag::MAX_COUNT_LAG;
use super::enforcement::Enforcement;
use super::estimator::QuotaEstimator;
use super::history::{Demand, QuotaHistory};
use super::models::LimiterModel;
use super::policy::{ChargeRequest, PacingPolicy};
use crate::pacing::delay::{Delay, DelayReason};
use crate::time::{Seconds, Timestamp};

/// A count of this age rejects no request without a probe, because plans and servers change.
const STALE_COUNT_AGE: Seconds = Seconds::new(600.0);

/// A probe is presumed lost after this many round trips, and at least `MIN_PROBE_TIMEOUT`.
const PROBE_TIMEOUT_RTTS: f64 = 3.0;
const MIN_PROBE_TIMEOUT: Seconds = Seconds::new(1.0);

/// Margins for random usage cover this many standard deviations of a Poisson count.
const MARGIN_DEVIATIONS: f64 = 2.0;

/// The margin for external usage is at most this fraction of the limit, so that requests continue.
const MAX_EXTERNAL_MARGIN_FRACTION: f64 = 0.25;

/// Returns why `request` cannot be sent at `now`, or `None` if it can.
pub fn check_charge(
    estimator: &QuotaEstimator,
    now: Timestamp,
    request: ChargeRequest,
) -> Option<Delay> {
    if request.min_cost == 0.0 || estimator.enforcement == Enforcement::Refuted {
        return None;
    }
    let (history, model) = (&estimator.history, estimator.get_model());
    let check = ChargeCheck { estimator, history, model, now, request };
    let (lower_bound, required) =
        (model.get_lower_bound(history, now), check.compute_required_amount());
    let delay = if lower_bound >= required {
        let available = lower_bound + estimator.count_lag.get_assumed_cost()
            - history.in_flight_cost
            - request.reserved;
        PacingPolicy { history, model, request, available }.check_request(now)
    } else {
        check.check_exhausted(lower_bound, required)
    };
    let pause = estimator.pause.check(now, DelayReason::RetryAfter);
    Delay::select_longest(pause.into_iter().chain(delay))
}

/// The arguments of [`check_charge`], with the estimator's history and selected model.
struct ChargeCheck<'a> {
    estimator: &'a QuotaEstimator,
    history: &'a QuotaHistory,
    model: &'a dyn LimiterModel,
    now: Timestamp,
    request: ChargeRequest,
}

impl ChargeCheck<'_> {
    /// Returns the lower bound at which the request certainly fits.
    fn compute_required_amount(&self) -> f64 {
        let Self { estimator, history, request, .. } = *self;
        let add_margin = |mean: f64| mean + MARGIN_DEVIATIONS * mean.sqrt();
        let excess_cost = estimator.estimate_excess_cost() * add_margin(history.in_flight_cost);
        let max_external_margin = history.get_limit() * MAX_EXTERNAL_MARGIN_FRACTION;
        (history.in_flight_cost + excess_cost + request.cost) * request.instance_count
            + request.reserved
            + add_margin(self.estimate_unseen_usage()).min(max_external_margin)
    }

    /// Returns the external usage that is expected during one round trip.
    fn estimate_unseen_usage(&self) -> f64 {
        self.model.estimate_external_rate(self.history) * self.history.get_rtt().get()
    }

    /// Returns the delay of a request for which `lower_bound` is below `required`.
    fn check_exhausted(&self, lower_bound: f64, required: f64) -> Option<Delay> {
        let Self { estimator, history, model, now, request } = *self;
        let ChargeRequest { cost, reserved, instance_count, .. } = request;
        let availability =
            model.predict_availability(history, Demand { cost, reserved, instance_count });
        let probe_times = [
            availability.probe_at,
            availability.early_probe_at.filter(|_| request.is_retryable),
            self.get_count_test_time(),
            self.get_retry_time().filter(|_| request.is_retryable),
        ];
        let probe_at = probe_times.into_iter().flatten().min();
        let probe_timeout = (PROBE_TIMEOUT_RTTS * history.get_rtt()).max(MIN_PROBE_TIMEOUT);
        let probe_expiry = estimator.probe.get_expiry(probe_timeout);
        let ready_times = [
            model.predict_refill_time(history, required),
            availability.guaranteed_at,
            probe_at.and(probe_at.max(probe_expiry)),
        ];
        let Some(ready_at) = ready_times.into_iter().flatten().min() else {
            let has_response_pending = history.in_flight_cost > 0.0;
            return has_response_pending
                .then(|| Delay::until_response(None, DelayReason::QuotaExhausted));
        };
        if probe_at.is_some_and(|probe_at| probe_at <= now) && now < ready_at {
            // The quota has probably returned, so a slow probe must not cause a rejection.
            return (!request.is_at_deadline)
                .then(|| Delay::until_response(Some(ready_at), DelayReason::Probing));
        }
        // Requests in flight reserve their maximum cost, so a response may release enough.
        if history.in_flight_cost > 0.0 && lower_bound >= request.min_cost.max(1.0) {
            // Requests with slow responses may have left the upstream's count long ago.
            let may_fit = request.is_at_deadline && history.has_slow_responses();
            return Delay::until_estimate(now, ready_at, DelayReason::QuotaExhausted)
                .filter(|_| !may_fit);
        }
        Delay::until(now, ready_at, DelayReason::QuotaExhausted)
    }

    /// Returns the `Retry-After` of the last sample, if that was throttled. It can precede the
    /// reset, as for a bucket whose reset is when it is full.
    fn get_retry_time(&self) -> Option<Timestamp> {
        self.history.throttled_since?;
        self.estimator.pause.get_end(self.estimator.get_last_observed_at()?)
    }

    /// Returns when the request may be sent as a probe because the lower bound may be too low.
    fn get_count_test_time(&self) -> Option<Timestamp> {
        let Self { estimator, history, now, request, .. } = *self;
        let last = history.recent.get_latest().last()?;
        let is_stale = now > last.received_at + STALE_COUNT_AGE;
        if is_stale && request.is_at_deadline
            || estimator.enforcement.is_suspect() && request.is_retryable
        {
            return Some(now);
        }
        if history.in_flight_cost > 0.0 || estimator.is_refilling() {
            return None;
        }
        let required = request.min_cost + request.reserved + self.estimate_unseen_usage().ceil();
        if history.remaining.get_minimum() + estimator.unreported_cost >= required {
            // Only margins and assumed costs are in the way.
            return Some(now);
        }
        let reported_remaining =
            history.remaining.get_minimum() + estimator.count_lag.get_assumed_cost();
        (reported_remaining >= required).then_some(last.received_at + MAX_COUNT_LAG)
    }
}
