//! Whether an account's limits admit a request, and otherwise what delays it.

use super::discovery::MAX_DISCOVERY_DELAY;
use super::limits::AccountLimits;
use super::quota::ReportedQuota;
use crate::ids::{LimiterId, QuotaId, StaticLimitId};
use crate::pacing::charge::{AdmissionContext, Charge, Charges, DiscoveryKey, LimitDelay, LimitId};
use crate::pacing::delay::{Delay, DelayReason};
use crate::pacing::profile::RequestProfile;
use crate::pacing::request_info::StaticLimit;
use crate::pacing::routes::MatchKind;
use crate::pacing::static_limits::{StaticLimits, find_static_limit};
use crate::time::{Seconds, Timestamp};

/// A long pause is probed this often, since plans change and servers send wrong values.
const PAUSE_PROBE_INTERVAL: Seconds = Seconds::new(600.0);

/// After this many throttled probes of other routes, an exhausted quota covers all unknown paths.
const MAX_ROUTE_PROBE_COUNT: u8 = 2;

/// Returns the longest delay that any of `limits` causes, or `None` if the request may be sent.
pub fn check_charges(
    limits: &AccountLimits,
    now: Timestamp,
    profile: &RequestProfile,
    charges: &Charges,
    context: &AdmissionContext<'_>,
) -> Option<LimitDelay> {
    let check = AdmissionCheck { limits, now, profile, charges, context };
    (charges.items.iter().filter_map(|charge| check.check_charge(charge)))
        .chain(limits.read_shares().check_shares(now, &profile.share, charges, context))
        .chain(check.check_pauses().map(|delay| LimitDelay::new(LimitId::Pause, delay)))
        .max_by_key(|limit_delay| limit_delay.delay.get_rank())
}

/// The arguments of [`check_charges`].
struct AdmissionCheck<'a> {
    limits: &'a AccountLimits,
    now: Timestamp,
    profile: &'a RequestProfile,
    charges: &'a Charges,
    context: &'a AdmissionContext<'a>,
}

impl AdmissionCheck<'_> {
    fn check_charge(&self, charge: &Charge) -> Option<LimitDelay> {
        let Self { limits, profile, charges, .. } = *self;
        match charge.limit_id {
            LimitId::Reported(quota_id) => self.check_quota(quota_id, charge),
            LimitId::Configured(id) => {
                self.check_static_limit(&limits.configured, &profile.configured_limits, id, charge)
            }
            LimitId::Declared(id) => {
                let declared_limits = limits.reported.list_declared_limits(charges.route_match);
                self.check_static_limit(&limits.declared, declared_limits, id, charge)
            }
            LimitId::Inferred(limiter_id) => self.check_inferred_limit(limiter_id),
            LimitId::Discovery(key) => {
                Some(LimitDelay::new(charge.limit_id, self.check_discovery(key)?))
            }
            LimitId::Pause => None,
        }
    }

    fn check_quota(&self, quota_id: QuotaId, charge: &Charge) -> Option<LimitDelay> {
        let quota = self.limits.reported.quotas.get(quota_id)?;
        let delay = if self.charges.route_match.kind == MatchKind::Exact {
            self.check_known_quota(quota, charge)?
        } else {
            self.check_inherited_quota(quota_id, quota, charge)?
        };
        let capacity = Some(quota.get_capacity());
        let limit_delay = LimitDelay { capacity, ..LimitDelay::new(charge.limit_id, delay) };
        self.allow_pause_probe(limit_delay, quota.last_sent_at)
    }

    /// Checks a quota that the request's route has reported.
    fn check_known_quota(&self, quota: &ReportedQuota, charge: &Charge) -> Option<Delay> {
        let check = |ignored_cost| quota.check_charge(self.now, charge, self.context, ignored_cost);
        let Some(delay) = check(0.0) else { return self.find_blocking_delay(charge) };
        if quota.inherited_cost == 0.0 {
            return Some(delay);
        }
        // The requests to unknown paths that are in flight may not use the quota at all.
        check(quota.inherited_cost)
            .or_else(|| self.find_blocking_delay(charge))
            .or_else(|| self.limit_discovery_delay(delay.ready.get_wake_time(), None))
    }

    /// Checks a quota that the request is only assumed to use, because a similar route does.
    fn check_inherited_quota(
        &self,
        quota_id: QuotaId,
        quota: &ReportedQuota,
        charge: &Charge,
    ) -> Option<Delay> {
        // A request that may have another quota is not delayed for the sake of spreading.
        let context = AdmissionContext { client_queue_length: 0, ..*self.context };
        let delay = quota.check_charge(self.now, charge, &context, 0.0);
        let delay = delay.or_else(|| self.find_blocking_delay(charge));
        if quota.covers_charge(self.now, charge)
            || delay.is_some_and(|delay| !self.may_probe_quota(quota_id, quota, delay))
        {
            return delay;
        }
        // The responses to unknown paths that are in flight already may make a probe needless.
        let route_period = self.limits.discovery.get_period(DiscoveryKey::NewRoute);
        match route_period.filter(|period| delay.is_some() && self.now < period.end) {
            Some(period) => self.limit_discovery_delay(Some(period.end), Some(period.start)),
            None => self.check_probe_count(DiscoveryKey::InheritedQuota, 1),
        }
    }

    /// Returns whether the request may test if an inherited quota applies, instead of `delay`.
    fn may_probe_quota(&self, quota_id: QuotaId, quota: &ReportedQuota, delay: Delay) -> bool {
        let AdmissionContext { is_retryable, is_at_deadline, .. } = *self.context;
        let (reported, route_match) = (&self.limits.reported, self.charges.route_match);
        let ends_after = |time| {
            is_at_deadline || delay.ready.get_wake_time().is_none_or(|wake_time| wake_time > time)
        };
        let deadline = self.get_discovery_deadline();
        let is_worthwhile = match quota.count_throttled_probes(self.now) {
            None => ends_after(deadline),
            // One throttle already supports the assumption, so a probe has to save more time.
            Some(..MAX_ROUTE_PROBE_COUNT) => ends_after(deadline + MAX_DISCOVERY_DELAY),
            Some(_) => false,
        };
        // A request that cannot be retried is not risked against evidence, unless it would be rejected.
        is_worthwhile
            && (is_retryable
                || is_at_deadline
                || !reported.routes.is_quota_shared_by_ids(
                    quota_id,
                    route_match,
                    &self.profile.path,
                ))
    }

    fn check_static_limit(
        &self,
        usages: &StaticLimits,
        static_limits: &[StaticLimit],
        limit_id: StaticLimitId,
        charge: &Charge,
    ) -> Option<LimitDelay> {
        let limit = find_static_limit(static_limits, limit_id)?;
        let (delay, capacity) = usages
            .check_cost(self.now, limit, charge.cost, self.limits.rtt.get(), self.context)
            .or_else(|| Some((self.find_blocking_delay(charge)?, None)))?;
        Some(LimitDelay { capacity, ..LimitDelay::new(charge.limit_id, delay) })
    }

    fn check_inferred_limit(&self, limiter_id: LimiterId) -> Option<LimitDelay> {
        let scoped = self.limits.inferred.get(limiter_id)?;
        let delay = scoped.check_request(self.now)?;
        if scoped.needs_control_probe(self.profile) {
            return None;
        }
        // Without paceline the request would be sent, so an estimate must not reject it.
        if self.context.is_at_deadline && delay.reason != DelayReason::RetryAfter {
            return None;
        }
        let limit_delay = LimitDelay::new(LimitId::Inferred(limiter_id), delay);
        self.allow_pause_probe(limit_delay, scoped.last_sent_at)
    }

    fn check_discovery(&self, key: DiscoveryKey) -> Option<Delay> {
        let Self { limits, now, charges, context, .. } = *self;
        if context.is_at_deadline || limits.discovery.count_in_flight(key) == 0 {
            return None;
        }
        match key {
            DiscoveryKey::NewRoute => {
                let queue_length = context.client_queue_length;
                let limit = limits.reported.get_probe_limit(now, charges.route_match, queue_length);
                self.check_probe_count(key, limit?)
            }
            DiscoveryKey::NewResource(_) | DiscoveryKey::InheritedQuota => {
                self.check_probe_count(key, 1)
            }
            DiscoveryKey::ThrottleScope(limiter_id) => {
                let scoped =
                    limits.inferred.get(limiter_id).filter(|scoped| scoped.is_throttling())?;
                scoped.check_request(now)?;
                // Each throttled probe gives the next one the time that a throttle takes to arrive.
                let ready_at =
                    scoped.get_last_throttle().received_at + scoped.get_scope_probe_timeout();
                limits.discovery.check_request(now, key, 1, Some(ready_at))
            }
        }
    }

    /// Returns the delay of another probe for `key`, of which `initial_limit` may be in flight at first.
    fn check_probe_count(&self, key: DiscoveryKey, initial_limit: u32) -> Option<Delay> {
        let discovery = &self.limits.discovery;
        let delay = discovery.check_request(self.now, key, initial_limit, None)?;
        // The probes of an inherited quota are part of the discovery of their routes.
        let key = if key == DiscoveryKey::InheritedQuota { DiscoveryKey::NewRoute } else { key };
        let started_at = discovery.get_period(key).map(|period| period.start);
        self.limit_discovery_delay(delay.ready.get_wake_time(), started_at)
    }

    /// Returns a delay for the responses of probes, until `timeout` or the discovery deadline. That
    /// deadline is ignored if it precedes `probes_started_at`, or a backlog would be sent at once.
    fn limit_discovery_delay(
        &self,
        timeout: Option<Timestamp>,
        probes_started_at: Option<Timestamp>,
    ) -> Option<Delay> {
        let deadline =
            Some(self.get_discovery_deadline()).filter(|&it| Some(it) > probes_started_at);
        let timeout = timeout.into_iter().chain(deadline).min()?;
        (self.now < timeout && !self.context.is_at_deadline)
            .then(|| Delay::until_response(Some(timeout), DelayReason::Probing))
    }

    /// Returns until when an untested assumption about a path's quota may delay the request.
    fn get_discovery_deadline(&self) -> Timestamp {
        self.profile.last_throttled_at.unwrap_or(self.context.arrived_at) + MAX_DISCOVERY_DELAY
    }

    /// Checks what delays requests without being used up by them.
    fn check_pauses(&self) -> Option<Delay> {
        let Self { limits, now, .. } = *self;
        let ban = limits.ban.check(now, DelayReason::RetryAfter);
        // The upstream is still serving requests, so no other delay may cause a rejection.
        if ban.is_some() || self.context.is_at_deadline {
            return ban;
        }
        let route = limits.reported.routes.get_exact(self.charges.route_match);
        let route_delay = route.and_then(|route| {
            let ends_at =
                route.pause.get_end(now)?.min(route.last_response_at + PAUSE_PROBE_INTERVAL);
            Delay::until_estimate(now, ends_at, DelayReason::RetryAfter)
        });
        route_delay.or_else(|| limits.resume_slow_start?.check(now, limits.attempts.len() as u32))
    }

    /// Returns the delay of an earlier request that is waiting for the limit which `charge` would use.
    fn find_blocking_delay(&self, charge: &Charge) -> Option<Delay> {
        let mut blocking_delays = self.context.blocking_delays.iter();
        let blocking = blocking_delays.find(|blocking| blocking.limit_id == charge.limit_id)?;
        let wake_time = blocking.get_wake_time().map(|wake_time| wake_time.max(self.now));
        (charge.min_cost > 0.0).then(|| Delay::until_response(wake_time, blocking.delay.reason))
    }

    /// Lets one request through a `Retry-After` pause once nothing has been sent for a long time.
    fn allow_pause_probe(
        &self,
        limit_delay: LimitDelay,
        last_sent_at: Timestamp,
    ) -> Option<LimitDelay> {
        if limit_delay.delay.reason != DelayReason::RetryAfter {
            return Some(limit_delay);
        }
        let probe_at = last_sent_at + PAUSE_PROBE_INTERVAL;
        (self.now < probe_at).then_some(LimitDelay { probe_at: Some(probe_at), ..limit_delay })
    }
}
