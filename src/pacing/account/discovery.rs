//! Limits the requests in flight while their first response is needed to pace the rest.

use std::ops::Range;

use foldhash::HashMap;

use crate::pacing::charge::DiscoveryKey;
use crate::pacing::delay::Delay;
use crate::pacing::primitives::slow_start::SlowStart;
use crate::time::{Seconds, Timestamp};

/// How long requests wait for the first response, which is longer than most round trips.
pub const FIRST_RESPONSE_TIMEOUT: Seconds = Seconds::new(0.25);

/// After that, requests in flight double about as fast as a throttled response can arrive.
const DOUBLING_INTERVAL: Seconds = Seconds::new(0.1);

/// The longest that a request waits for the responses that show which quotas it uses.
pub const MAX_DISCOVERY_DELAY: Seconds = Seconds::new(1.0);

/// A time in which requests for one [`DiscoveryKey`] are in flight almost without interruption.
#[derive(Clone, Copy, Debug)]
pub struct DiscoveryPeriod {
    pub(crate) started_at: Timestamp,
    pub(crate) last_active_at: Timestamp,
    pub(crate) in_flight_count: u32,
}

impl DiscoveryPeriod {
    /// A period outlasts short gaps, or a stream of new paths would be sent one at a time for ever.
    fn is_active(self, now: Timestamp) -> bool {
        self.in_flight_count > 0 || now - self.last_active_at < FIRST_RESPONSE_TIMEOUT
    }
}

/// An account's unanswered discovery requests.
#[derive(Clone, Debug, Default)]
pub struct Discovery {
    pub(crate) periods: HashMap<DiscoveryKey, DiscoveryPeriod>,
}

impl Discovery {
    pub fn count_in_flight(&self, key: DiscoveryKey) -> u32 {
        self.periods.get(&key).map_or(0, |period| period.in_flight_count)
    }

    /// Returns the time in which requests for `key` may be delayed, if any is in flight.
    pub fn get_period(&self, key: DiscoveryKey) -> Option<Range<Timestamp>> {
        let period = self.periods.get(&key).filter(|period| period.in_flight_count > 0)?;
        Some(period.started_at..period.started_at + MAX_DISCOVERY_DELAY)
    }

    /// Returns the delay of another request for `key`. `initial_limit` may be in flight at first,
    /// and the limit does not grow before `min_growth_time`.
    pub fn check_request(
        &self,
        now: Timestamp,
        key: DiscoveryKey,
        initial_limit: u32,
        min_growth_time: Option<Timestamp>,
    ) -> Option<Delay> {
        let period = self.periods.get(&key)?;
        let growth_starts_at = (period.started_at + FIRST_RESPONSE_TIMEOUT)
            .max(min_growth_time.unwrap_or(period.started_at));
        let ends_at = growth_starts_at + (MAX_DISCOVERY_DELAY - FIRST_RESPONSE_TIMEOUT);
        let slow_start = SlowStart::new(growth_starts_at, DOUBLING_INTERVAL, ends_at);
        slow_start.check(now, period.in_flight_count.saturating_sub(initial_limit - 1))
    }

    /// Records a request that is sent at `now`. A new period counts from `started_at`.
    pub fn record_send(&mut self, now: Timestamp, key: DiscoveryKey, started_at: Timestamp) {
        // A resource's period is removed with its last request, and there may be many of them.
        if !matches!(key, DiscoveryKey::NewResource(_)) && self.count_in_flight(key) == 0 {
            self.periods.retain(|_, period| period.is_active(now));
        }
        let period = self.periods.entry(key).or_insert(DiscoveryPeriod {
            started_at,
            last_active_at: now,
            in_flight_count: 0,
        });
        period.in_flight_count += 1;
    }

    pub fn record_release(&mut self, now: Timestamp, key: DiscoveryKey) {
        let Some(period) = self.periods.get_mut(&key) else { return };
        period.in_flight_count = period.in_flight_count.saturating_sub(1);
        period.last_active_at = period.last_active_at.max(now);
        if period.in_flight_count == 0 && matches!(key, DiscoveryKey::NewResource(_)) {
            self.periods.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stream_of_new_paths_is_limited_for_one_second_only() {
        let (mut discovery, key) = (Discovery::default(), DiscoveryKey::NewRoute);
        let delayed_steps = (0..30).filter(|&step| {
            let now = Timestamp::new(f64::from(step) / 10.0);
            (0..1000).for_each(|_| discovery.record_send(now, key, now));
            let is_delayed = discovery.check_request(now, key, 1, None).is_some();
            (0..1000).for_each(|_| discovery.record_release(now, key));
            is_delayed
        });
        assert_eq!(delayed_steps.max(), Some(9));
    }
}
