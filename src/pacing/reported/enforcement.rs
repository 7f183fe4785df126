//! Whether the upstream throttles requests once a quota is exhausted. Some only report usage.

use super::history::QuotaHistory;
use super::sample::QuotaSample;
use crate::rate_headers::Unit;

/// After this many requests in a row are served at a count of zero, the next ones are not delayed.
/// A refill that is paced at its lower bound rarely shows zero so often.
const SUSPECT_SUCCESS_COUNT: u8 = 3;

/// After this many, of which the later ones were sent back to back, the limit is refuted.
const REFUTING_SUCCESS_COUNT: u8 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Enforcement {
    /// No request has been throttled, and the last one was within the limit.
    #[default]
    Assumed,
    /// No request has been throttled, and the last `success_count` were served at a count of zero.
    Unconfirmed { success_count: u8 },
    /// A request was throttled.
    Confirmed,
    /// Requests are served beyond the limit.
    Refuted,
}

impl Enforcement {
    /// Updates the state by `sample`, which `history` does not include yet.
    pub fn observe_sample(&mut self, history: &QuotaHistory, sample: &QuotaSample) {
        let is_charged_request = sample.key.unit == Unit::Requests && sample.cost > 0.0;
        let was_exhausted =
            || history.find_baseline(sample).is_some_and(|older| older.remaining < 1.0);
        if sample.is_throttled {
            *self = Self::Confirmed;
        } else if sample.remaining >= 1.0 {
            if matches!(self, Self::Unconfirmed { .. }) {
                *self = Self::Assumed;
            }
        } else if is_charged_request && sample.is_overdrawn {
            // Concurrent requests can overdraw a limit that is enforced.
            if *self != Self::Confirmed || was_exhausted() {
                *self = Self::Refuted;
            }
        } else if is_charged_request && history.get_window().is_none() && was_exhausted() {
            self.record_success_at_zero();
        }
    }

    /// Records a request that was served although the count was zero before and after it.
    fn record_success_at_zero(&mut self) {
        *self = match *self {
            Self::Assumed => Self::Unconfirmed { success_count: 1 },
            Self::Unconfirmed { success_count } if success_count + 1 < REFUTING_SUCCESS_COUNT => {
                Self::Unconfirmed { success_count: success_count + 1 }
            }
            Self::Unconfirmed { .. } | Self::Refuted => Self::Refuted,
            Self::Confirmed => Self::Confirmed,
        };
    }

    /// Returns whether probes should be sent back to back, to test the limit.
    pub fn is_suspect(self) -> bool {
        matches!(self, Self::Unconfirmed { success_count: SUSPECT_SUCCESS_COUNT.. })
    }
}
