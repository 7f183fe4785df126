//! A window whose whole quota returns at the reset. It promises nothing earlier, so it is the default.

use super::interface::{
    Availability, Evidence, LimiterModel, ModelKind, get_safe_reset_time, get_unit_interval,
    is_usage_carried_over, measure_external_rate,
};
use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::reported::history::{Demand, QuotaHistory};
use crate::pacing::reported::reset_tracker::WindowTransition;
use crate::pacing::reported::sample::{Observation, QuotaSample};
use crate::time::Seconds;

/// A sliding counter returns nothing at its reset. Until one is ruled out, the probe waits this
/// many unit intervals longer.
const COUNTER_MARGIN_INTERVALS: f64 = 1.3;

/// That wait is skipped if it exceeds this fraction of the window or `MAX_COUNTER_MARGIN`, because
/// one throttled probe then costs less than delaying every fixed window.
const MAX_COUNTER_MARGIN_FRACTION: f64 = 0.1;
const MAX_COUNTER_MARGIN: Seconds = Seconds::new(3.0);

#[derive(Clone, Copy, Debug, Default)]
pub struct FixedWindow {
    /// Whether a reset has been observed after most of the quota was used.
    pub(crate) is_tested: bool,
}

impl FixedWindow {
    fn get_counter_margin(self, history: &QuotaHistory) -> Seconds {
        let margin = COUNTER_MARGIN_INTERVALS * get_unit_interval(history);
        let window = history.get_window().unwrap_or_default();
        let is_cheap = margin <= MAX_COUNTER_MARGIN.min(window * MAX_COUNTER_MARGIN_FRACTION);
        if is_cheap && !self.is_tested { margin } else { Seconds::ZERO }
    }
}

impl LimiterModel for FixedWindow {
    fn get_kind(&self) -> ModelKind {
        ModelKind::FixedWindow
    }

    fn estimate_external_rate(&self, history: &QuotaHistory) -> f64 {
        measure_external_rate(history, 0.0)
    }

    fn get_upper_bound(
        &self,
        history: &QuotaHistory,
        baseline: Observation,
        round_trip: RoundTrip,
    ) -> f64 {
        let is_pending = history.resets.get_pending_reset(round_trip.received_at).is_some();
        if is_pending { baseline.remaining } else { history.get_limit() }
    }

    fn predict_availability(&self, history: &QuotaHistory, demand: Demand) -> Availability {
        // If every reset passes before its response arrives, no probe could show a current count.
        let is_window_known = self.is_tested
            || history.key.window.is_some()
            || history.resets.get_max_delay() < history.get_rtt();
        let window =
            history.get_window().filter(|_| is_window_known && history.has_slow_responses());
        let margin = self.get_counter_margin(history);
        // With a limit of one, no unit is left with which to test the reset without a throttle.
        let resets = &history.resets;
        let needs_probe =
            resets.is_disputed() || history.get_limit() < 2.0 && resets.is_test_worthwhile();
        let untested_end = resets.get_untested_end().filter(|_| needs_probe);
        Availability {
            guaranteed_at: window.and_then(|window| history.predict_log_expiry(demand, window)),
            probe_at: get_safe_reset_time(history).map(|reset_at| reset_at + margin),
            early_probe_at: untested_end.map(|ends_at| ends_at + margin),
        }
    }

    fn observe_sample(
        &mut self,
        history: &QuotaHistory,
        sample: &QuotaSample,
        transition: WindowTransition,
    ) -> Evidence {
        let is_reset = matches!(transition, WindowTransition::Advanced { .. });
        self.is_tested |= is_reset && is_usage_carried_over(history, sample).is_some();
        Evidence::Neutral
    }
}
