//! The successes between two throttle episodes.

use super::episode::ThrottleEpisode;
use crate::pacing::primitives::backoff::{MAX_BACKOFF, MIN_BACKOFF};
use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::primitives::send_log::SendLog;
use crate::time::{Seconds, Timestamp};

/// The longest time that a request is assumed to take to reach the limiter. The rest of a slow
/// round trip is spent behind it.
const MAX_INBOUND_LATENCY: Seconds = Seconds::new(0.25);

/// The same for the first request of all, which also opens a connection.
const MAX_FIRST_INBOUND_LATENCY: Seconds = Seconds::new(0.5);

/// Two counts are the same limit if they differ by at most one in this many.
const COUNT_TOLERANCE_DIVISOR: u32 = 10;

/// Returns the latest time at which the limiter is assumed to have counted a request.
pub fn estimate_counted_at(round_trip: RoundTrip) -> Timestamp {
    round_trip.received_at.min(round_trip.sent_at + MAX_INBOUND_LATENCY)
}

/// Returns whether `count` is not significantly below `expected_count`.
pub fn reaches_count(count: u32, expected_count: u32) -> bool {
    count >= expected_count - expected_count / COUNT_TOLERANCE_DIVISOR
}

/// What a period keeps of the episode before it, and of that episode's own period.
#[derive(Clone, Copy, Debug)]
pub struct PreviousEpisode {
    /// When the first throttled request was sent. The upstream had no capacity then.
    pub started_at: Timestamp,
    /// The time from then until the successful probe.
    pub duration: Seconds,
    /// How long the upstream is known to have throttled.
    pub blocked_duration: Seconds,
    /// A lower bound on the window, if a window caused the episode.
    pub min_window: Seconds,
    /// The time from the first success before the episode to the first success after it.
    pub cycle_duration: Seconds,
    pub success_count: u32,
}

impl PreviousEpisode {
    /// Summarises `episode`, which followed `period` and which the successful `probe` ended.
    pub fn new(period: &SuccessPeriod, episode: &ThrottleEpisode, probe: RoundTrip) -> Self {
        let blocked_duration = episode.get_blocked_duration();
        // A long period may have started several windows ago.
        let is_one_window = episode.first.sent_at - period.started_at <= blocked_duration;
        let window_start = if is_one_window { period.started_at } else { episode.first.sent_at };
        let max_cycle_duration = MAX_BACKOFF.max(probe.sent_at - window_start);
        Self {
            started_at: episode.first.sent_at,
            duration: probe.sent_at - episode.first.sent_at,
            blocked_duration,
            min_window: episode.blocked_until - window_start,
            cycle_duration: (probe.sent_at - period.started_at)
                .clamp(MIN_BACKOFF, max_cycle_duration),
            success_count: period.success_count,
        }
    }
}

/// Consecutive successes.
#[derive(Clone, Debug)]
pub struct SuccessPeriod {
    /// The episode before the period, unless the scope has been idle since.
    pub previous: Option<PreviousEpisode>,
    /// When the first success was counted.
    pub started_at: Timestamp,
    pub last_sent_at: Timestamp,
    pub success_count: u32,
    /// The longest time between two successes.
    pub max_gap: Seconds,
    /// The successes, recorded only after an episode so that unthrottled traffic allocates nothing.
    pub log: SendLog,
}

impl SuccessPeriod {
    pub fn new(first: RoundTrip, previous: Option<PreviousEpisode>) -> Self {
        let started_at = match previous {
            Some(_) => estimate_counted_at(first),
            None => first.received_at.min(first.sent_at + MAX_FIRST_INBOUND_LATENCY),
        };
        let mut period = Self {
            previous,
            started_at,
            last_sent_at: first.sent_at,
            success_count: 0,
            max_gap: Seconds::ZERO,
            log: SendLog::default(),
        };
        period.record_success(first);
        period
    }

    /// Creates the period of a scope whose first request, `throttled`, was throttled.
    pub fn create_empty(throttled: RoundTrip) -> Self {
        Self { success_count: 0, ..Self::new(throttled, None) }
    }

    pub fn record_success(&mut self, round_trip: RoundTrip) {
        self.success_count = self.success_count.saturating_add(1);
        self.max_gap = self.max_gap.max(round_trip.sent_at - self.last_sent_at);
        self.last_sent_at = self.last_sent_at.max(round_trip.sent_at);
        if let Some(previous) = self.previous {
            self.log.record_send(estimate_counted_at(round_trip), 1.0, previous.cycle_duration);
        }
    }

    /// Returns the successes per second from the previous episode until `throttled_at`. The
    /// upstream had no capacity at either end, so this is its rate unless capacity went unused.
    pub fn measure_rate(&self, throttled_at: Timestamp) -> Option<f64> {
        let elapsed = (throttled_at - self.previous?.started_at).get();
        (elapsed > 0.0).then(|| f64::from(self.success_count) / elapsed)
    }

    /// Returns whether the upstream served half as much again as before the previous episode.
    pub fn exceeds_previous_count(&self) -> bool {
        self.previous.is_some_and(|previous| {
            self.success_count.saturating_sub(previous.success_count) > previous.success_count / 2
        })
    }

    /// Returns whether the upstream served as much as before the previous episode, as a window does.
    pub fn repeats_previous_count(&self) -> bool {
        self.previous
            .is_some_and(|previous| reaches_count(self.success_count, previous.success_count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pacing::inferred::fixtures::*;

    #[test]
    fn period_bounds_the_window_only_if_it_is_shorter_than_its_episode() {
        let get_min_window = |period_start| {
            let period = create_period(period_start, 10, 0.0, None);
            let episode = create_episode(&[600.0, 605.0]);
            PreviousEpisode::new(&period, &episode, create_round_trip(606.0))
                .min_window
                .get()
                .round()
        };
        assert_eq!([598.0, 0.0].map(get_min_window), [7.0, 5.0]);
    }
}
