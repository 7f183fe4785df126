//! How much of one limit a request may use, given what it must leave for other client groups.

use super::client_share::ClientShare;
use super::group_table::{GroupTable, get_active_time};
use super::group_usage::GroupUsage;
use super::outline::{LimitOutline, Renewal};
use crate::pacing::charge::{AdmissionContext, Capacity};
use crate::pacing::client::Priority;
use crate::pacing::delay::{Delay, DelayReason};
use crate::time::{Seconds, Timestamp};

/// The fraction of a limit that a low-priority request leaves.
const LOW_PRIORITY_RESERVE: f64 = 0.3;

/// The fraction that a normal request leaves, if a high-priority client is expected.
const NORMAL_PRIORITY_RESERVE: f64 = 0.1;

/// Held quota is released at this fraction of the rate at which the waiting group can use it.
const RELEASE_RATE_FRACTION: f64 = 0.5;

/// However slow that group is, the release takes at most this fraction of the window.
const MAX_RELEASE_WINDOW_FRACTION: f64 = 0.25;

/// However fast it is, the release takes this long, since a queue that has waited resumes slowly.
const MIN_RELEASE_TIME: Seconds = Seconds::new(10.0);

/// That minimum is at most this fraction of the window.
const MIN_RELEASE_WINDOW_FRACTION: f64 = 0.05;

/// The release ends this long and two round trips before the reset, which may be rounded up.
const RELEASE_MARGIN: Seconds = Seconds::new(1.0);

/// That margin is at most this fraction of the window.
const MAX_MARGIN_WINDOW_FRACTION: f64 = 0.3;

/// A group is expected to continue for this many times as long as it has been active, and for at
/// least `MIN_EXPECTED_ACTIVITY`. Most jobs end long before an hourly reset.
const EXPECTED_ACTIVITY_FACTOR: f64 = 2.0;
const MIN_EXPECTED_ACTIVITY: Seconds = Seconds::new(10.0);

/// A group whose rate is not known yet is expected to use this fraction of the limit.
const NEW_GROUP_DEMAND_FRACTION: f64 = 0.1;

/// The shortest delay. A refill rate is an estimate, so a shorter one may not be enough.
const MIN_DELAY: Seconds = Seconds::new(0.002);

/// A group may exceed a cap or a reserve by this many requests to unknown paths, which may use another
/// quota.
const MAX_UNKNOWN_PATH_COUNT: u8 = 2;

/// One client's view of one limit.
pub struct Allowance<'a> {
    pub table: &'a GroupTable,
    pub outline: LimitOutline<'a>,
    pub share: &'a ClientShare,
}

/// What the other active groups are owed.
#[derive(Default)]
struct Claims {
    /// The sum for each priority of what its groups need to catch up, and are expected to use.
    amounts: [f64; Priority::ALL.len()],
    /// The part of that for groups that have a request queued.
    queued_amount: f64,
    /// When the first of those groups becomes idle.
    expires_at: Option<Timestamp>,
    /// The highest priority of a group that has used more than its weight allows.
    leading_priority: Option<Priority>,
}

impl Allowance<'_> {
    /// Returns how much the client may use now.
    pub fn get_amount(&self) -> f64 {
        let claims = self.collect_claims();
        let held = self.compute_held_amount(&claims, claims.amounts);
        let held = match self.get_release_schedule(held) {
            Some((ends_at, rate)) => held.min(rate * (ends_at - self.outline.now).get().max(0.0)),
            None => held,
        };
        let cap_remainder = self.get_cap(1) - self.get_used();
        (self.outline.available - held.max(claims.queued_amount)).min(cap_remainder)
    }

    /// Returns whether a request to an unknown path may be sent to show which quota it uses.
    pub fn allows_path_probe(&self) -> bool {
        let group = self.get_group().filter(|_| self.get_used() > 0.0);
        group.is_none_or(|group| group.unknown_path_count < MAX_UNKNOWN_PATH_COUNT)
    }

    /// Returns why the client may not use `cost` now, and what it can use in each window.
    pub fn check_cost(
        &self,
        cost: f64,
        context: &AdmissionContext<'_>,
    ) -> Option<(Delay, Capacity)> {
        let LimitOutline { now, limit, window, .. } = self.outline;
        let (cap, used) = (self.get_cap(context.instance_count), self.get_used());
        // A request that costs more than the cap could otherwise never be sent.
        if used > 0.0 && used + cost > cap {
            let ends_at = self.get_group()?.get_period(&self.outline)?.ends_at;
            let delay = self.build_delay(now, ends_at, DelayReason::MaxShare)?;
            return Some((delay, Capacity::Window { limit: cap.max(cost), window }));
        }
        let claims = self.collect_claims();
        let reserve_delay = self.check_reserve(cost, &claims);
        // What other groups will send is an estimate, which must not cause a rejection.
        let delay = reserve_delay
            .or_else(|| self.check_claims(cost, &claims).filter(|_| !context.is_at_deadline))?;
        Some((delay, Capacity::Gradual { limit, window: Some(window) }))
    }

    fn check_reserve(&self, cost: f64, claims: &Claims) -> Option<Delay> {
        let (now, reason) = (self.outline.now, DelayReason::Reserved);
        let reserve = self.compute_held_amount(claims, Default::default());
        let ready_at = self.predict_ready_time(cost, reserve)?;
        match self.outline.renewal {
            Renewal::Reset(_) => self.build_delay(now, ready_at, reason),
            _ => Delay::until_estimate(now, ready_at, reason),
        }
    }

    fn check_claims(&self, cost: f64, claims: &Claims) -> Option<Delay> {
        let (now, expires_at) = (self.outline.now, claims.expires_at?);
        let held = self.compute_held_amount(claims, claims.amounts);
        // A queued request uses what is left for it, so that needs no release.
        let ready_at = (self.predict_ready_time(cost, held))
            .max(self.predict_surplus_time(cost, claims.queued_amount))?;
        Delay::until_estimate(now, ready_at.min(expires_at), DelayReason::FairShare)
    }

    /// Returns when `cost` may be taken, if that would leave less than `held` now.
    fn predict_ready_time(&self, cost: f64, held: f64) -> Option<Timestamp> {
        let surplus_at = self.predict_surplus_time(cost, held)?;
        let spare = (self.outline.available - cost).max(0.0);
        let release = self.get_release_schedule(held);
        Some(release.map_or(surplus_at, |(ends_at, rate)| {
            surplus_at.min(ends_at - Seconds::new(spare / rate))
        }))
    }

    /// Like [`Self::predict_ready_time`], for an amount that is never released.
    fn predict_surplus_time(&self, cost: f64, held: f64) -> Option<Timestamp> {
        let LimitOutline { now, limit, available, .. } = self.outline;
        let required = (cost + held).min(limit);
        (held > 0.0 && available < required)
            .then(|| self.outline.predict_available_at(required).max(now + MIN_DELAY))
    }

    /// Returns the time by which `held` must be released in order not to be wasted, and the rate
    /// per second at which that happens. A refill loses nothing while the limit is not full.
    fn get_release_schedule(&self, held: f64) -> Option<(Timestamp, f64)> {
        let LimitOutline { window, rtt, .. } = self.outline;
        match self.outline.renewal {
            Renewal::Reset(reset_at) => {
                let margin = (RELEASE_MARGIN + rtt * 2.0).min(window * MAX_MARGIN_WINDOW_FRACTION);
                let own_rate = self.compute_release_rate(self.get_group(), held);
                // If this group ends first, those that wait behind it need time to use the rest.
                let rates = self.list_yielding_groups().map(|group| {
                    let reserve = self.get_reserve(group.share.priority);
                    self.compute_release_rate(Some(group), held.max(reserve))
                });
                let rate = rates.fold(own_rate, f64::min);
                Some((reset_at - margin, rate))
            }
            Renewal::Expiry(_) => Some((self.outline.predict_shortage_end(), f64::MAX)),
            Renewal::Refill(_) => None,
        }
    }

    /// Returns how much of `held` is released to `group` in each second before a reset.
    fn compute_release_rate(&self, group: Option<&GroupUsage>, held: f64) -> f64 {
        let window = self.outline.window;
        let min_time = MIN_RELEASE_TIME.min(window * MIN_RELEASE_WINDOW_FRACTION);
        let max_time = window * MAX_RELEASE_WINDOW_FRACTION;
        let group_rate = group.and_then(|group| group.rate.get_cost_per_second()).unwrap_or(0.0);
        (group_rate * RELEASE_RATE_FRACTION).min(held / min_time.get()).max(held / max_time.get())
    }

    /// Returns the groups that have a request queued and must let this client's go first.
    fn list_yielding_groups(&self) -> impl Iterator<Item = &GroupUsage> {
        let own_time = self.table.get_virtual_time(&self.outline, self.share);
        self.table.groups.iter().filter(move |group| {
            group.is_queued(self.outline.now)
                && group.share.priority <= self.share.priority
                && get_active_time(&self.outline, group) > own_time
        })
    }

    /// Returns how much must be left for the reserve and for `amounts`. A higher priority can use
    /// the reserve of a lower one, so its claims overlap that.
    fn compute_held_amount(&self, claims: &Claims, amounts: [f64; Priority::ALL.len()]) -> f64 {
        // A limit with no reset stays below its reserve while a higher priority is busy. Only this
        // exemption then gives a lower priority the part that its weight entitles it to.
        let has_reset = matches!(self.outline.renewal, Renewal::Reset(_));
        let exempt_priority = claims.leading_priority.filter(|_| !has_reset);
        let (mut claimed, mut held) = (0.0, 0.0_f64);
        for priority in Priority::ALL.into_iter().filter(|&other| other >= self.share.priority) {
            claimed += amounts[priority as usize];
            let reserve = self.get_reserve(exempt_priority.map_or(priority, |it| it.max(priority)));
            held = held.max(reserve + claimed);
        }
        held
    }

    fn get_reserve(&self, priority: Priority) -> f64 {
        let is_high_expected = self.share.is_high_priority_configured
            || self.table.has_seen_high_priority(self.outline.now);
        match priority {
            Priority::Low => self.outline.get_part(LOW_PRIORITY_RESERVE),
            Priority::Normal if is_high_expected => self.outline.get_part(NORMAL_PRIORITY_RESERVE),
            Priority::Normal | Priority::High => 0.0,
        }
    }

    /// A request yields only to groups of its own or a higher priority, so it never waits for a
    /// slow group that matters less.
    fn collect_claims(&self) -> Claims {
        let (outline, mut claims) = (&self.outline, Claims::default());
        let mut competitors = (self.table.groups.iter())
            .filter(|group| group.share.group_id != self.share.group_id)
            .filter(|group| group.is_active(outline.now))
            .filter(|group| group.share.priority >= self.share.priority)
            .peekable();
        if competitors.peek().is_none() {
            return claims;
        }
        let own_time = self.table.get_virtual_time(outline, self.share);
        let horizon = outline.predict_shortage_end() - outline.now;
        for group in competitors {
            let ClientShare { priority, max_share, .. } = group.share;
            let lag = own_time - get_active_time(outline, group);
            if lag < 0.0 {
                claims.leading_priority = claims.leading_priority.max(Some(priority));
            }
            let cap_remainder = if max_share < 1.0 {
                outline.get_part(max_share) - group.get_used(outline)
            } else {
                f64::MAX
            };
            let amount = (lag * priority.get_weight())
                .min(estimate_demand(outline, group, horizon))
                .min(cap_remainder);
            if amount > 0.0 {
                claims.amounts[priority as usize] += amount;
                claims.queued_amount += if group.is_waiting { amount } else { 0.0 };
                let expires_at = claims.expires_at.get_or_insert(group.active_until);
                *expires_at = group.active_until.min(*expires_at);
            }
        }
        claims
    }

    /// Returns what the group may use in a period, if `instance_count` instances each count alone.
    fn get_cap(&self, instance_count: u32) -> f64 {
        match self.share.max_share {
            1.0.. => f64::MAX,
            max_share => self.outline.get_part(max_share / f64::from(instance_count)),
        }
    }

    fn get_group(&self) -> Option<&GroupUsage> {
        self.table.get_group(self.share.group_id)
    }

    fn get_used(&self) -> f64 {
        self.get_group().map_or(0.0, |group| group.get_used(&self.outline))
    }

    fn build_delay(
        &self,
        now: Timestamp,
        ready_at: Timestamp,
        reason: DelayReason,
    ) -> Option<Delay> {
        if self.outline.has_cost_in_flight {
            Delay::until_estimate(now, ready_at, reason)
        } else {
            Delay::until(now, ready_at, reason)
        }
    }
}

/// Estimates how much `group` would use within `horizon`.
fn estimate_demand(outline: &LimitOutline<'_>, group: &GroupUsage, horizon: Seconds) -> f64 {
    let activity = (outline.now - group.active_since) * EXPECTED_ACTIVITY_FACTOR;
    let horizon = horizon.min(activity.max(MIN_EXPECTED_ACTIVITY));
    match group.rate.get_cost_per_second() {
        _ if group.is_waiting => f64::MAX,
        Some(rate) => (rate * horizon.get()).floor(),
        None if horizon > Seconds::ZERO => outline.get_part(NEW_GROUP_DEMAND_FRACTION),
        None => 0.0,
    }
}
