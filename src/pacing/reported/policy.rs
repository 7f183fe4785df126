//! Delays requests that would fit, so that a quota lasts through its window.

use super::history::QuotaHistory;
use super::models::{LimiterModel, ModelKind};
use super::reset_tracker::ResetRounding;
use crate::pacing::delay::{Delay, DelayReason};
use crate::time::{Seconds, Timestamp};

/// The fraction of a window's quota that is spread out when a job does not fit in it.
const TAIL_FRACTION: f64 = 0.1;

/// The tail is sent at whole seconds before the reset, which is the step of a rounded reset.
const TAIL_STEP: Seconds = Seconds::new(1.0);

/// What a request asks of a quota.
#[derive(Clone, Copy, Debug)]
pub struct ChargeRequest {
    /// The cost to reserve for the request.
    pub cost: f64,
    /// What the request is known to cost. A free request is never delayed.
    pub min_cost: f64,
    /// How many requests of the same client are queued, including this one.
    pub queue_length: f64,
    /// The quota that must be left for others.
    pub reserved: f64,
    /// How many instances use the quota without seeing each other's requests, including this one.
    pub instance_count: f64,
    pub is_evenly_paced: bool,
    /// Whether the request is rejected unless it is sent now.
    pub is_at_deadline: bool,
    /// Whether the request would be retried if it were throttled.
    pub is_retryable: bool,
}

/// Decides when a request that fits the lower bound is sent.
pub struct PacingPolicy<'a> {
    pub history: &'a QuotaHistory,
    pub model: &'a dyn LimiterModel,
    pub request: ChargeRequest,
    /// The lower bound, less requests in flight and the reserve.
    pub available: f64,
}

impl PacingPolicy<'_> {
    pub fn check_request(&self, now: Timestamp) -> Option<Delay> {
        if self.request.is_evenly_paced {
            return Delay::until(now, self.get_even_send_time()?, DelayReason::Spreading);
        }
        let tail_size = (self.history.get_limit() * TAIL_FRACTION).floor().max(1.0);
        let is_in_tail = self.available <= tail_size
            && self.request.queue_length > 0.0
            && self.model.get_kind() == ModelKind::FixedWindow
            && self.model.estimate_external_rate(self.history) == 0.0
            && !self.history.has_slow_responses();
        if !is_in_tail {
            return None;
        }
        let queued_cost = self.request.queue_length * self.request.cost;
        // A disputed reset is too uncertain to spread up to.
        let may_spread = !self.history.resets.is_disputed();
        let is_spread = may_spread && queued_cost > self.available;
        let spread_at =
            if is_spread { self.get_tail_send_time(tail_size.min(queued_cost)) } else { None };
        if let Some(send_at) = spread_at.max(self.get_reset_test_time(is_spread)) {
            return Delay::until_estimate(now, send_at, DelayReason::Spreading);
        }
        // The responses in flight show whether their clients send more than still fits.
        let timeout =
            self.history.sends.get_last_sent_at()? + self.history.get_rtt().min(TAIL_STEP);
        let may_not_fit = queued_cost + self.history.in_flight_cost > self.available;
        (may_spread && may_not_fit && now < timeout)
            .then(|| Delay::until_response(Some(timeout), DelayReason::Spreading))
    }

    fn get_even_send_time(&self) -> Option<Timestamp> {
        let (history, cost) = (self.history, self.request.cost);
        let last_sent_at = history.sends.get_last_sent_at()?;
        let interval = match (self.model.get_refill_rate(history), history.get_reset_time()) {
            (rate, _) if rate > 0.0 => Seconds::new(cost / rate),
            (_, Some(reset_at)) => (reset_at - last_sent_at) * (cost / (self.available + cost)),
            (_, None) => history.get_window()? * (cost / history.get_limit()),
        };
        Some(last_sent_at + interval)
    }

    /// Spreads the last `tail_size` units of a job that cannot finish in this window, so that a
    /// light client finds some. Each step is a whole number of seconds before the midpoint of the
    /// reset's bounds, so that its response halves them.
    fn get_tail_send_time(&self, tail_size: f64) -> Option<Timestamp> {
        let (resets, transit) = (&self.history.resets, self.history.get_rtt() / 2.0);
        let reset = resets.get_bounds()?;
        let ends_at = reset.get_midpoint().min(self.history.get_reset_time()?) - transit;
        let step_count = ((ends_at - resets.get_window_start()?) / TAIL_STEP).floor();
        let fraction_left = (self.available - self.request.cost) / tail_size;
        let send_at = ends_at - TAIL_STEP * (1.0 + (fraction_left * step_count).floor());
        // A unit that arrives after the window's end would be lost.
        let earliest_end =
            resets.get_untested_end().map_or(reset.earliest, |end| end.max(reset.earliest));
        let may_be_lost =
            resets.get_rounding() == ResetRounding::Unknown && send_at + transit > earliest_end;
        Some(if may_be_lost { send_at - TAIL_STEP } else { send_at })
    }

    /// Returns when to send a window's last unit, to test whether the reset is reported late. That
    /// cannot be throttled, but the unit is lost if the window has ended.
    fn get_reset_test_time(&self, is_spread: bool) -> Option<Timestamp> {
        let (history, resets) = (self.history, &self.history.resets);
        let is_last_unit = self.available < 2.0 * self.request.cost;
        // A retryable request tests a disputed reset as a probe, which loses nothing.
        if !is_last_unit
            || resets.is_disputed() && self.request.is_retryable
            || history.is_rounding_negligible()
        {
            return None;
        }
        // A job that cannot finish in this window is spread anyway.
        resets.get_untested_end().filter(|_| is_spread || resets.is_test_worthwhile())
    }
}
