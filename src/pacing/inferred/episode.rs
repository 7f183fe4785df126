//! The throttled responses between two success periods.

use super::event::ThrottleEvent;
use crate::pacing::primitives::rtt::RoundTrip;
use crate::time::{Seconds, Timestamp};

/// 5xx responses that last longer than this may be an outage.
pub const MIN_OUTAGE_DURATION: Seconds = Seconds::new(1.0);

/// Consecutive throttled responses.
#[derive(Clone, Copy, Debug)]
pub struct ThrottleEpisode {
    /// The first throttled request.
    pub first: RoundTrip,
    /// When the latest throttled request was sent.
    pub last_sent_at: Timestamp,
    /// The latest time at which the upstream is known to have had no capacity.
    pub blocked_until: Timestamp,
    /// How many requests that were in flight at the first throttled response succeeded.
    pub concurrent_success_count: u32,
    pub failed_probe_count: u32,
    pub is_overload: bool,
    /// Whether the latest throttled response named a time.
    pub has_retry_after: bool,
    /// Whether broken resources could explain the episode, and its latest probe is for another.
    pub is_resource_specific: bool,
}

impl ThrottleEpisode {
    pub fn new(event: &ThrottleEvent) -> Self {
        Self {
            first: event.round_trip,
            last_sent_at: event.round_trip.sent_at,
            blocked_until: event.round_trip.sent_at,
            concurrent_success_count: 0,
            failed_probe_count: 0,
            is_overload: event.is_overload,
            has_retry_after: false,
            is_resource_specific: false,
        }
    }

    pub fn record_throttle(&mut self, event: &ThrottleEvent) {
        let sent_at = event.round_trip.sent_at;
        self.failed_probe_count =
            self.failed_probe_count.saturating_add(self.is_probe(sent_at).into());
        self.last_sent_at = self.last_sent_at.max(sent_at);
        let named_time = event.retry_at.map_or(sent_at, |retry_at| retry_at.earliest);
        self.blocked_until = self.blocked_until.max(sent_at).max(named_time);
        self.has_retry_after = event.retry_at.is_some();
        self.is_resource_specific = false;
    }

    /// Returns whether a request sent at `sent_at` tests the upstream anew, instead of belonging
    /// to a burst that is already known to be throttled.
    pub fn is_probe(&self, sent_at: Timestamp) -> bool {
        sent_at >= self.first.received_at && sent_at > self.last_sent_at
    }

    /// Returns how many requests the upstream served at once, or zero if probes kept failing after
    /// responses that take `rtt` had ended, which rules out a concurrency limit.
    pub fn get_burst_concurrency(&self, rtt: Seconds) -> u32 {
        let is_brief =
            self.failed_probe_count == 0 || self.last_sent_at - self.first.sent_at <= rtt * 2.0;
        let may_be_outage = self.is_overload && self.get_blocked_duration() > MIN_OUTAGE_DURATION;
        if is_brief && !may_be_outage { self.concurrent_success_count } else { 0 }
    }

    /// Returns how long the upstream is known to have had no capacity.
    pub fn get_blocked_duration(&self) -> Seconds {
        self.blocked_until - self.first.sent_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pacing::inferred::fixtures::create_episode;

    #[test]
    fn slow_responses_that_span_an_outage_suggest_no_concurrency_limit() {
        let get_concurrency = |is_overload| {
            let episode = create_episode(&[0.0, 2.0]);
            ThrottleEpisode { is_overload, concurrent_success_count: 4, ..episode }
                .get_burst_concurrency(Seconds::new(5.0))
        };
        assert_eq!([false, true].map(get_concurrency), [4, 0]);
    }
}
