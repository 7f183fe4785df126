//! Corrects a fixed window's count that lags behind the usage, as one read from a replica does.

use super::history::QuotaHistory;
use super::sample::{Observation, QuotaSample};
use crate::time::Seconds;

/// The longest lag that is considered. Replicas and caches usually synchronize each second.
pub const MAX_COUNT_LAG: Seconds = Seconds::new(2.0);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LagState {
    #[default]
    Unknown,
    /// A request was throttled after counts had omitted local requests.
    Lagging,
    /// A count still omitted local requests after `MAX_COUNT_LAG`, so they were not charged.
    Current,
}

/// Sums the local cost in the current window, which limits what can remain of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct CountLag {
    pub(crate) state: LagState,
    pub(crate) local_cost: f64,
    /// The highest usage that a count of this window has shown.
    pub(crate) reported_usage: f64,
    /// Whether a count of this window has omitted a local request.
    pub(crate) has_stalled: bool,
}

impl CountLag {
    pub fn start_window(&mut self) {
        *self = Self { state: self.state, ..Self::default() };
    }

    /// Returns the count of `sample`, lowered to what local requests have left of the limit.
    pub fn correct_count(&mut self, history: &QuotaHistory, sample: &QuotaSample) -> f64 {
        let (resets, sent_at) = (&history.resets, sample.round_trip.sent_at);
        // A reset that is always near may be that of a bucket, which refills as fast as it is used.
        let may_lag = self.state != LagState::Current && resets.get_max_delay() > MAX_COUNT_LAG;
        let Some(limit) = history.key.limit.filter(|_| may_lag) else { return sample.remaining };
        // A request that was in flight at the reset may belong to the previous window.
        let may_precede_window = resets.get_ended_window_count() > 0
            && Some(sent_at) < resets.get_window_start()
            && !history.recent.get_latest().is_empty();
        if !may_precede_window {
            // A higher cost is only an estimate, and may be too high.
            self.local_cost = (self.local_cost + sample.cost.min(1.0)).min(limit);
        }
        self.reported_usage = self.reported_usage.max(limit - sample.remaining);

        let omitted_cost = self.local_cost - self.reported_usage;
        let is_settled = |older: Observation| sent_at >= older.received_at + MAX_COUNT_LAG;
        if sample.is_throttled && self.has_stalled {
            self.state = LagState::Lagging;
        } else if omitted_cost > sample.cost
            && history.find_baseline(sample).is_some_and(is_settled)
        {
            self.state = LagState::Current;
            return sample.remaining;
        }
        self.has_stalled |= omitted_cost > 0.0;
        if omitted_cost > 0.0 { limit - self.local_cost } else { sample.remaining }
    }

    pub fn is_lagging(self) -> bool {
        self.state == LagState::Lagging
    }

    /// Returns the cost that is deducted on the untested assumption that the count lags.
    pub fn get_assumed_cost(self) -> f64 {
        let omitted_cost = (self.local_cost - self.reported_usage).max(0.0);
        if self.state == LagState::Unknown { omitted_cost } else { 0.0 }
    }
}
