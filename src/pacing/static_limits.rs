//! Limits whose usage paceline counts itself: configured ones, and those that a header declares.

use super::charge::{AdmissionContext, Capacity};
use super::delay::{Delay, DelayReason};
use super::primitives::send_log::SendLog;
use super::request_info::StaticLimit;
use super::shares::{GroupTable, LimitOutline, Renewal};
use crate::ids::StaticLimitId;
use crate::time::{Seconds, Timestamp};

/// Two requests can reach the upstream closer together than they were sent, by up to a round trip.
/// A window is extended by that much, but by no more than this fraction or [`MAX_TRANSIT_MARGIN`].
const MAX_TRANSIT_FRACTION: f64 = 0.05;

/// Most of a longer round trip is spent after the upstream has counted the request.
const MAX_TRANSIT_MARGIN: Seconds = Seconds::new(0.5);

/// The usage of one [`StaticLimit`].
#[derive(Clone, Debug)]
pub struct StaticLimitUsage {
    /// The limit, as the most recent request had it.
    pub limit: StaticLimit,
    pub in_flight_count: u32,
    pub(crate) sends: SendLog,
    pub(crate) groups: GroupTable,
}

impl StaticLimitUsage {
    pub fn new(limit: StaticLimit) -> Self {
        Self { limit, in_flight_count: 0, sends: SendLog::default(), groups: GroupTable::default() }
    }

    /// Returns the state of the limit's rate, if it has one.
    pub fn get_outline(&self, now: Timestamp, rtt: Seconds) -> Option<LimitOutline<'_>> {
        let (count, window) = self.limit.rate?;
        let (limit, window) = (f64::from(count), extend_window(window.into(), rtt));
        let available = limit - self.sends.sum_since(now - window);
        let renewal = Renewal::Expiry(&self.sends);
        Some(LimitOutline {
            now,
            limit,
            window,
            available,
            has_cost_in_flight: false,
            renewal,
            rtt,
        })
    }

    /// Returns how much more the limit certainly allows at `now`.
    pub fn get_available(&self, now: Timestamp) -> f64 {
        let by_rate = self.limit.rate.map(|(count, window)| {
            f64::from(count)
                - self.sends.sum_since(now - extend_window(window.into(), MAX_TRANSIT_MARGIN))
        });
        let by_concurrency =
            self.limit.concurrency.map(|max| f64::from(max) - f64::from(self.in_flight_count));
        by_rate.into_iter().chain(by_concurrency).reduce(f64::min).unwrap_or(0.0).max(0.0)
    }

    /// Returns when the last recorded request stops counting.
    pub fn get_expiry(&self) -> Option<Timestamp> {
        let (_, window) = self.limit.rate?;
        Some(self.sends.get_last_sent_at()? + extend_window(window.into(), MAX_TRANSIT_MARGIN))
    }

    fn is_active(&self, now: Timestamp) -> bool {
        self.in_flight_count > 0 || self.get_expiry() > Some(now) || self.groups.is_restrictive(now)
    }
}

/// The usage of an account's static limits.
#[derive(Clone, Debug, Default)]
pub struct StaticLimits {
    pub(crate) usages: Vec<StaticLimitUsage>,
}

impl StaticLimits {
    pub fn iter(&self) -> impl Iterator<Item = &StaticLimitUsage> {
        self.usages.iter()
    }

    pub fn get(&self, limit_id: StaticLimitId) -> Option<&StaticLimitUsage> {
        self.iter().find(|usage| usage.limit.id == limit_id)
    }

    pub fn get_mut(&mut self, limit_id: StaticLimitId) -> Option<&mut StaticLimitUsage> {
        self.usages.iter_mut().find(|usage| usage.limit.id == limit_id)
    }

    /// Returns when the last recorded request of any limit stops counting.
    pub fn get_expiry(&self) -> Option<Timestamp> {
        self.iter().filter_map(StaticLimitUsage::get_expiry).max()
    }

    /// Returns the delay until `limit` allows `cost`, and its capacity if the rate causes the delay.
    pub fn check_cost(
        &self,
        now: Timestamp,
        limit: StaticLimit,
        cost: f64,
        rtt: Seconds,
        context: &AdmissionContext<'_>,
    ) -> Option<(Delay, Option<Capacity>)> {
        let usage = self.get(limit.id)?;
        if let Some((count, window)) = limit.rate {
            let window = extend_window(window.into(), rtt);
            let share = f64::from(count) / f64::from(context.instance_count);
            let by_log = usage.sends.predict_available_at(share - cost, window);
            let is_spaced = context.is_evenly_paced || share < cost;
            let by_interval =
                usage.sends.get_last_sent_at().map(|sent_at| sent_at + window * (cost / share));
            let ready_at = if is_spaced { by_log.max(by_interval) } else { by_log };
            if let Some(delay) =
                ready_at.and_then(|ready_at| Delay::until(now, ready_at, DelayReason::Configured))
            {
                return Some((delay, Some(Capacity::Window { limit: share, window })));
            }
        }
        let max_in_flight_count = (limit.concurrency? / context.instance_count).max(1);
        (usage.in_flight_count >= max_in_flight_count)
            .then(|| (Delay::until_response(None, DelayReason::Concurrency), None))
    }

    pub fn reserve_cost(&mut self, now: Timestamp, limit: StaticLimit, cost: f64) {
        let index =
            self.usages.iter().position(|usage| usage.limit.id == limit.id).unwrap_or_else(|| {
                self.usages.retain(|usage| usage.is_active(now));
                self.usages.push(StaticLimitUsage::new(limit));
                self.usages.len() - 1
            });
        let usage = &mut self.usages[index];
        usage.limit = limit;
        usage.in_flight_count += 1;
        if let Some((_, window)) = limit.rate {
            usage.sends.record_send(now, cost, window.into());
        }
    }

    /// Ends an attempt, and refunds `unsent`, the time and cost of its reservation, if given.
    pub fn release_attempt(&mut self, limit_id: StaticLimitId, unsent: Option<(Timestamp, f64)>) {
        let Some(usage) = self.get_mut(limit_id) else { return };
        usage.in_flight_count = usage.in_flight_count.saturating_sub(1);
        // An expired reservation may have left the log, and its refund would remove a later one.
        if let Some((reserved_at, cost)) = unsent
            && let Some((_, window)) = usage.limit.rate
            && usage.sends.get_last_sent_at() < Some(reserved_at + Seconds::from(window))
        {
            usage.sends.refund_send(reserved_at, cost);
        }
    }

    pub fn retain(&mut self, should_keep: impl Fn(StaticLimitId) -> bool) {
        self.usages.retain(|usage| should_keep(usage.limit.id));
    }
}

pub fn find_static_limit(limits: &[StaticLimit], limit_id: StaticLimitId) -> Option<StaticLimit> {
    limits.iter().copied().find(|limit| limit.id == limit_id)
}

fn extend_window(window: Seconds, rtt: Seconds) -> Seconds {
    window + rtt.min(window * MAX_TRANSIT_FRACTION).min(MAX_TRANSIT_MARGIN)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;
    use crate::test_support::create_seeded_config;

    #[test]
    fn refund_of_an_expired_reservation_keeps_later_usage() {
        let rate = Some((1, Duration::from_secs(1)));
        let limit = StaticLimit { rate, ..StaticLimit::default() };
        let (reserved_at, now) = (Timestamp::new(100.0), Timestamp::new(110.0));
        let mut limits = StaticLimits::default();
        limits.reserve_cost(reserved_at, limit, 1.0);
        limits.reserve_cost(now, limit, 1.0);

        limits.release_attempt(limit.id, Some((reserved_at, 1.0)));

        assert_eq!(limits.get(limit.id).unwrap().get_available(now), 0.0);
    }

    proptest! {
        #![proptest_config(create_seeded_config())]

        #[test]
        fn rate_is_never_exceeded_whatever_is_refunded(
            count in 5..40_u32,
            is_evenly_paced: bool,
            requests in prop::collection::vec((0.0..2.0, 1..5_u32, prop::bool::weighted(0.2)), 1..150),
        ) {
            let window = Duration::from_secs(10);
            let limit = StaticLimit { rate: Some((count, window)), ..StaticLimit::default() };
            let context = AdmissionContext {
                arrived_at: Timestamp::new(0.0),
                is_retryable: true,
                client_queue_length: 1,
                is_at_deadline: true,
                reserve_fraction: 0.0,
                is_evenly_paced,
                instance_count: 1,
                blocking_delays: &[],
            };
            let (mut limits, mut now, mut sends) = (StaticLimits::default(), Timestamp::new(1e9), Vec::new());
            for (interval, cost, is_unsent) in requests {
                now += Seconds::new(interval);
                if let Some((delay, _)) = limits.check_cost(now, limit, cost.into(), Seconds::ZERO, &context) {
                    now = delay.ready.get_certain_time().unwrap();
                }
                limits.reserve_cost(now, limit, cost.into());
                limits.release_attempt(limit.id, is_unsent.then_some((now, cost.into())));
                sends.extend((!is_unsent).then_some((now, cost)));
                let window_start = now - Seconds::from(window) + Seconds::new(1e-5);
                let used: u32 = sends.iter().filter(|send| send.0 > window_start).map(|send| send.1).sum();
                prop_assert!(used <= count, "{used} of {count}");
            }
        }
    }
}
