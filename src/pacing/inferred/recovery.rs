//! Raises concurrency gradually after an episode that has not yet revealed a limit.

use super::attempts::AttemptCounts;
use super::period::PreviousEpisode;
use crate::pacing::delay::Delay;
use crate::pacing::primitives::backoff::MIN_BACKOFF;
use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::primitives::slow_start::SlowStart;
use crate::time::{Seconds, Timestamp};

/// What each success adds to the concurrency while a limit is suspected. Every request that is
/// pending when the limit is reached is throttled.
const CAUTIOUS_INCREASE: f64 = 0.34;

/// What each success adds after an outage, which doubles the concurrency in each round trip.
const OUTAGE_INCREASE: f64 = 1.0;

/// How long it takes for the concurrency to double after an outage, even if successes are slow.
const OUTAGE_DOUBLING_INTERVAL: Seconds = Seconds::new(0.2);

/// How many times the concurrency doubles before slow start ends.
const DOUBLING_COUNT: f64 = 10.0;

/// How many successes beyond the expected count end the recovery.
const MAX_EXCESS_COUNT: u32 = 200;

/// Returns how many requests may be pending after `success_count` successes, if the upstream may
/// throttle after `expected_count`: the remainder, then one, then gradually more.
pub fn compute_max_pending(success_count: u32, expected_count: u32) -> u32 {
    let excess_count = success_count.saturating_sub(expected_count);
    let grown_count = 1 + (f64::from(excess_count) * CAUTIOUS_INCREASE) as u32;
    expected_count.saturating_sub(success_count).max(grown_count)
}

/// A slow start that measures how much the upstream serves, with few requests at risk.
#[derive(Clone, Copy, Debug)]
pub struct Recovery {
    /// What each success adds to the concurrency.
    pub(crate) increase: f64,
    /// The successes before the episode, if a window may allow as many again.
    pub(crate) expected_count: Option<u32>,
    pub(crate) success_count: u32,
    pub(crate) started_at: Timestamp,
    /// How long it takes for the concurrency to double while a limit is suspected.
    pub(crate) probe_timeout: Seconds,
    pub(crate) slow_start_ends_at: Timestamp,
    pub(crate) ends_at: Timestamp,
}

impl Recovery {
    /// Starts after the successful `probe` that ended `episode`, which is `None` for an outage.
    pub fn new(probe: RoundTrip, probe_timeout: Seconds, episode: Option<PreviousEpisode>) -> Self {
        let now = probe.received_at;
        let min_window_pause = MIN_BACKOFF.max(probe.get_duration()) * 2.0;
        let window = episode.filter(|episode| episode.duration > min_window_pause);
        let slow_start_ends_at = now + probe_timeout * DOUBLING_COUNT;
        Self {
            increase: if episode.is_some() { CAUTIOUS_INCREASE } else { OUTAGE_INCREASE },
            expected_count: window.map(|episode| episode.success_count),
            success_count: 1,
            started_at: now,
            probe_timeout,
            slow_start_ends_at,
            ends_at: slow_start_ends_at
                .max(window.map_or(now, |episode| now + episode.cycle_duration)),
        }
    }

    pub fn check_request(&self, now: Timestamp, attempts: &AttemptCounts) -> Option<Delay> {
        let timeout = self.probe_timeout;
        let interval =
            if self.increase < OUTAGE_INCREASE { timeout } else { OUTAGE_DOUBLING_INTERVAL };
        let mut slow_start =
            SlowStart::new(self.started_at + interval, interval, self.slow_start_ends_at);
        slow_start.increase_limit(f64::from(self.success_count) * self.increase);
        slow_start.check(now, attempts.get_pending_count()).or_else(|| {
            let expected_count = self.expected_count.filter(|_| now < self.ends_at)?;
            attempts.check_pending(
                now,
                compute_max_pending(self.success_count, expected_count),
                timeout,
            )
        })
    }

    pub fn record_success(&mut self) {
        self.success_count = self.success_count.saturating_add(1);
    }

    pub fn has_ended(&self, now: Timestamp) -> bool {
        let excess_count = self.success_count.saturating_sub(self.expected_count.unwrap_or(0));
        now >= self.ends_at || excess_count > MAX_EXCESS_COUNT
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pacing::inferred::fixtures::create_round_trip;

    #[test]
    fn slow_responses_do_not_stall_the_recovery_from_an_outage() {
        let mut recovery = Recovery::new(create_round_trip(0.0), Seconds::new(0.5), None);
        let mut attempts = AttemptCounts::default();
        (0..32).for_each(|_| attempts.record_send(Timestamp::new(0.1)));
        recovery.record_success();
        let is_delayed = |now| recovery.check_request(Timestamp::new(now), &attempts).is_some();
        assert_eq!([0.5, 1.25].map(is_delayed), [true, false]);
    }
}
