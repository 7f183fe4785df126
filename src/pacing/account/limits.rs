//! The limits of one account: which apply to a request, and how each attempt changes them.

use super::attempts::{Attempt, AttemptOutcome, AttemptTable};
use super::discovery::{Discovery, FIRST_RESPONSE_TIMEOUT};
use super::reported_limits::ReportedLimits;
use super::reservations::{MAX_COUNTING_DELAY, move_reservations, release_counted_reservations};
use super::samples::Observation;
use super::shares::{ShareReader, ShareWriter};
use crate::ids::{AttemptId, RouteId};
use crate::pacing::charge::{Charge, Charges, DiscoveryKey, LimitId, ProbeRank};
use crate::pacing::inferred::ThrottleEvent;
use crate::pacing::primitives::pause::Pause;
use crate::pacing::primitives::rtt::{RoundTrip, RttEstimator};
use crate::pacing::primitives::server_clock::ServerClock;
use crate::pacing::primitives::slow_start::SlowStart;
use crate::pacing::profile::RequestProfile;
use crate::pacing::reported::{QuotaSummary, SampleMatch};
use crate::pacing::routes::{MatchKind, RouteMatch};
use crate::pacing::scope::InferredLimits;
use crate::pacing::static_limits::{StaticLimits, find_static_limit};
use crate::rate_headers::{RateLimitInfo, ThrottleStatus};
use crate::time::{Seconds, Timestamp};

/// A queue that has been delayed this long is released gradually, in case of a hidden burst limit.
const RESUME_THRESHOLD: Seconds = Seconds::new(30.0);
const RESUME_DOUBLING_INTERVAL: Seconds = Seconds::new(0.25);
const RESUME_DURATION: Seconds = Seconds::new(4.0);

/// A quota with less than this fraction left is worth remembering, since a burst would exceed it.
const LOW_QUOTA_FRACTION: f64 = 0.1;

/// What a response means for its request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ResponseAnalysis {
    /// When the upstream said to retry.
    pub retry_at: Option<Timestamp>,
    /// Whether the response is a throttle whose retry no limit will delay.
    pub needs_backoff: bool,
    /// Whether the upstream has throttled for so long that its responses are passed through.
    pub is_pass_through: bool,
    /// The route that the request belongs to.
    pub route_id: Option<RouteId>,
}

/// Everything that is known about the limits of one account.
///
/// [`resolve_charges`](Self::resolve_charges) says which limits apply to a request, and
/// [`check_charges`](super::check_charges) whether they admit it. Then call
/// [`reserve_charges`](Self::reserve_charges), [`observe_response`](Self::observe_response) if a
/// response arrives, and always [`release_attempt`](Self::release_attempt).
#[derive(Clone, Debug, Default)]
pub struct AccountLimits {
    pub(crate) reported: ReportedLimits,
    pub(crate) inferred: InferredLimits,
    /// The usage of the limits in the configuration.
    pub configured: StaticLimits,
    pub(crate) declared: StaticLimits,
    pub(crate) attempts: AttemptTable,
    pub(crate) discovery: Discovery,
    pub(crate) ban: Pause,
    pub(crate) resume_slow_start: Option<SlowStart>,
    pub(crate) clock: ServerClock,
    pub(crate) rtt: RttEstimator,
    /// When reservations of slow attempts were last released.
    pub(crate) last_expiry_scan_at: Option<Timestamp>,
}

impl AccountLimits {
    /// Returns a value that changes whenever the result of [`Self::resolve_charges`] may have other limits.
    pub fn get_revision(&self) -> u32 {
        self.reported.routes.get_revision().wrapping_add(self.inferred.get_revision())
    }

    /// Returns the limits that client groups share.
    pub fn read_shares(&self) -> ShareReader<'_> {
        let Self { reported, configured, declared, rtt, .. } = self;
        ShareReader { reported, configured, declared, rtt: rtt.get() }
    }

    /// Returns the same limits, to record a group's usage.
    pub fn write_shares(&mut self) -> ShareWriter<'_> {
        let Self { reported, configured, declared, rtt, .. } = self;
        ShareWriter { reported, configured, declared, rtt: rtt.get() }
    }

    /// Returns how many routes and inferred limiters a request is compared with.
    pub fn count_matchers(&self) -> usize {
        self.reported.routes.len() + self.inferred.iter().count()
    }

    /// Returns the limits that apply to a request. Nothing else decides that.
    pub fn resolve_charges(&self, profile: &RequestProfile) -> Charges {
        self.resolve_route_charges(profile, self.reported.routes.match_path(&profile.path))
    }

    /// Like [`Self::resolve_charges`], for a `route_match` found at the current revision.
    pub fn resolve_route_charges(
        &self,
        profile: &RequestProfile,
        route_match: RouteMatch,
    ) -> Charges {
        let mut charges = Charges { route_match, ..Charges::default() };
        let quotas = self.reported.list_quotas(route_match);
        charges.items.extend(quotas.map(|(binding, quota)| quota.compute_charge(binding, profile)));
        for limit in &profile.configured_limits {
            let cost = profile.estimate_static_cost(limit);
            charges.items.push(Charge::new(LimitId::Configured(limit.id), cost));
        }
        let declared_limits = self.reported.list_declared_limits(route_match).iter();
        charges
            .items
            .extend(declared_limits.map(|limit| Charge::new(LimitId::Declared(limit.id), 1.0)));
        let discovery_key = match route_match.kind {
            MatchKind::Exact => None,
            MatchKind::Similar => Some(DiscoveryKey::NewRoute),
            MatchKind::NewResource { digest } => Some(DiscoveryKey::NewResource(digest)),
        };
        if let Some(key) = discovery_key {
            charges.items.push(Charge::new(LimitId::Discovery(key), 1.0));
            charges.probe_rank = ProbeRank::NewRoute;
        }
        self.inferred.append_charges(profile, &mut charges);
        charges
    }

    /// Starts an attempt, after its request has been queued for `queue_time`.
    pub fn reserve_charges(
        &mut self,
        now: Timestamp,
        attempt_id: AttemptId,
        profile: &RequestProfile,
        mut charges: Charges,
        queue_time: Seconds,
    ) {
        self.release_attempt(attempt_id, AttemptOutcome::MaybeSent);
        let route_match = charges.route_match;
        if queue_time > RESUME_THRESHOLD
            && self.attempts.len() == 0
            && route_match.route_id.is_some()
        {
            self.resume_slow_start =
                Some(SlowStart::new(now, RESUME_DOUBLING_INTERVAL, now + RESUME_DURATION));
        }
        let memberships = self.inferred.record_send(now, profile, &charges);
        charges.items.retain(|charge| match charge.limit_id {
            LimitId::Discovery(DiscoveryKey::ThrottleScope(id)) => {
                self.inferred.get(id).is_some_and(|scoped| scoped.is_throttling())
            }
            _ => true,
        });
        if route_match.kind == MatchKind::Similar
            && charges.items.iter().any(|charge| self.is_quota_probe(now, charge))
        {
            charges.items.push(Charge::new(LimitId::Discovery(DiscoveryKey::InheritedQuota), 1.0));
        }
        // The time that a new account has already waited counts towards the bound on its cold start.
        let is_cold = self.attempts.get_started_count() == 0;
        let discovery_started_at =
            if is_cold { now - queue_time.min(FIRST_RESPONSE_TIMEOUT * 2.0) } else { now };

        for charge in &charges.items {
            match charge.limit_id {
                LimitId::Reported(quota_id) => {
                    if let Some(quota) = self.reported.quotas.get_mut(quota_id) {
                        quota.reserve_cost(now, charge.cost, route_match.kind);
                    }
                }
                LimitId::Configured(limit_id) => {
                    if let Some(limit) = find_static_limit(&profile.configured_limits, limit_id) {
                        self.configured.reserve_cost(now, limit, charge.cost);
                    }
                }
                LimitId::Declared(limit_id) => {
                    if let Some(limit) =
                        find_static_limit(self.reported.list_declared_limits(route_match), limit_id)
                    {
                        self.declared.reserve_cost(now, limit, charge.cost);
                    }
                }
                LimitId::Discovery(key) => {
                    self.discovery.record_send(now, key, discovery_started_at)
                }
                LimitId::Inferred(_) | LimitId::Pause => {}
            }
            self.write_shares().record_usage(
                now,
                now - queue_time,
                &profile.share,
                charge,
                route_match.kind,
            );
        }
        self.attempts.insert(attempt_id, now, profile.clone(), charges, memberships);
    }

    /// Records the head of an attempt's response. `jitter` is a random number from 0 to 1.
    pub fn observe_response(
        &mut self,
        now: Timestamp,
        attempt_id: AttemptId,
        info: &RateLimitInfo,
        jitter: f64,
    ) -> ResponseAnalysis {
        let Some(attempt) = self.attempts.get(attempt_id) else {
            return ResponseAnalysis::default();
        };
        let concurrent_count = self.attempts.count_concurrent(attempt);
        let expected_amounts = (info.is_charged().is_none() && concurrent_count == 0)
            .then(|| self.read_shares().list_expected_amounts(now, attempt));
        let round_trip =
            RoundTrip { sent_at: attempt.sent_at, received_at: now.max(attempt.sent_at) };
        let observation = Observation::new(info, round_trip, concurrent_count, self.clock);
        self.clock = observation.clock;
        self.rtt.observe_round_trip(round_trip);

        let route_revision = self.reported.routes.get_revision();
        let attribution = self.reported.record_observation(attempt, &self.attempts, &observation);
        let Some(attempt) = self.attempts.get_mut(attempt_id) else {
            return ResponseAnalysis::default();
        };
        let match_kind = attempt.charges.route_match.kind;
        let is_charged =
            info.throttle == ThrottleStatus::NotThrottled && match_kind == MatchKind::Exact;
        let is_as_reserved =
            is_charged && info.is_charged() == Some(true) && !attempt.profile.is_expected_free;
        let reserved_charges = (!is_as_reserved).then(|| attempt.charges.items.clone());
        for charge in
            attempt.charges.items.extract_if(.., |charge| is_released_by_response(charge.limit_id))
        {
            let is_reported = |quota_id| attribution.quota_ids.contains(&quota_id);
            match charge.limit_id {
                LimitId::Reported(quota_id)
                    if let Some(quota) = self.reported.quotas.get_mut(quota_id) =>
                {
                    quota.release_cost(round_trip.sent_at, charge.cost, match_kind);
                    if is_charged && !is_reported(quota_id) {
                        quota.estimator.deduct_unreported_cost(charge.cost, true);
                    }
                }
                LimitId::Discovery(key) => self.discovery.record_release(now, key),
                _ => {}
            }
        }
        attempt.has_response = true;
        attempt.charges.route_match.route_id = attribution.route_id;

        let mut analysis = ResponseAnalysis {
            retry_at: attribution.retry_at.map(|time| time.latest),
            route_id: attribution.route_id,
            ..ResponseAnalysis::default()
        };
        if info.throttle == ThrottleStatus::Banned {
            analysis.retry_at.into_iter().for_each(|ends_at| self.ban.extend_to(ends_at));
        } else if observation.is_throttled()
            && (info.is_global || !attribution.is_throttle_explained)
        {
            let is_overload = info.status >= 500;
            let event = ThrottleEvent {
                round_trip,
                concurrency_at_send: 0,
                retry_at: attribution.retry_at,
                is_overload,
                jitter,
            };
            if let Some(scoped) = self.inferred.record_throttle(
                &attempt.profile,
                &mut attempt.memberships,
                event,
                info.is_global,
            ) {
                analysis.is_pass_through = scoped.limiter.is_pass_through(now);
                analysis.needs_backoff = scoped.needs_request_backoff(now, &attempt.profile);
            }
        } else {
            // Even a throttle for a reported quota shows that no other limit was reached.
            self.inferred.record_success(&attempt.profile, &mut attempt.memberships, round_trip);
        }

        if let Some(amounts) = expected_amounts {
            self.write_shares().measure_revalidation(now, &amounts);
        }
        if let Some(reserved_charges) = reserved_charges
            && let Some(attempt) = self.attempts.get(attempt_id)
        {
            let share = attempt.profile.share;
            let actual_charges = self.read_shares().list_actual_charges(attempt, info);
            self.write_shares().settle_usage(now, &share, &reserved_charges, &actual_charges);
        }
        if self.reported.routes.get_revision() != route_revision {
            self.apply_route_change(now, attribution.route_id);
        }
        if self.last_expiry_scan_at <= Some(round_trip.sent_at - MAX_COUNTING_DELAY) {
            self.last_expiry_scan_at = Some(round_trip.sent_at);
            release_counted_reservations(
                &mut self.attempts,
                &mut self.reported,
                round_trip.sent_at,
            );
        }
        analysis
    }

    /// Ends an attempt, whether or not it had a response.
    pub fn release_attempt(&mut self, attempt_id: AttemptId, outcome: AttemptOutcome) {
        let Some(Attempt { profile, sent_at, charges, memberships, .. }) =
            self.attempts.remove(attempt_id)
        else {
            return;
        };
        self.inferred.record_release(&memberships, sent_at);
        for charge in &charges.items {
            let unsent = (outcome == AttemptOutcome::NotSent).then_some((sent_at, charge.cost));
            if unsent.is_some() {
                self.write_shares().refund_usage(&profile.share, charge);
            }
            match charge.limit_id {
                LimitId::Reported(quota_id) => {
                    let Some(quota) = self.reported.quotas.get_mut(quota_id) else { continue };
                    quota.release_cost(sent_at, charge.cost, charges.route_match.kind);
                    if unsent.is_some() {
                        quota.estimator.refund_send(sent_at, charge.cost);
                    } else {
                        quota.estimator.deduct_unreported_cost(charge.cost, false);
                    }
                }
                LimitId::Configured(limit_id) => self.configured.release_attempt(limit_id, unsent),
                LimitId::Declared(limit_id) => self.declared.release_attempt(limit_id, unsent),
                LimitId::Discovery(key) => self.discovery.record_release(sent_at, key),
                LimitId::Inferred(_) | LimitId::Pause => {}
            }
        }
    }

    /// Forgets everything that responses have shown. Configured limits keep their usage.
    pub fn forget_observations(&mut self, now: Timestamp) {
        self.reported.routes.clear();
        self.inferred.clear();
        self.ban = Pause::default();
        self.apply_route_change(now, None);
    }

    /// Returns how long the responses of a request with `route_match` have recently taken.
    pub fn get_route_rtt(&self, route_match: RouteMatch) -> Seconds {
        self.reported.routes.get_exact(route_match).map_or(Seconds::ZERO, |route| route.rtt.get())
    }

    /// Returns how much of a limit is certainly available above `reserve_fraction`.
    pub fn get_available(&self, now: Timestamp, limit_id: LimitId, reserve_fraction: f64) -> f64 {
        let available = match limit_id {
            LimitId::Reported(quota_id) => self.reported.quotas.get(quota_id).map(|quota| {
                quota.estimator.get_available(now) - reserve_fraction * quota.estimator.get_limit()
            }),
            LimitId::Configured(id) => {
                self.configured.get(id).map(|usage| usage.get_available(now))
            }
            LimitId::Declared(id) => self.declared.get(id).map(|usage| usage.get_available(now)),
            LimitId::Inferred(_) | LimitId::Discovery(_) | LimitId::Pause => None,
        };
        available.unwrap_or(0.0).max(0.0)
    }

    /// Returns whether requests use up the limit, so that instances must divide it among them.
    pub fn is_limit_consumable(&self, limit_id: LimitId) -> bool {
        match limit_id {
            LimitId::Reported(_) | LimitId::Configured(_) | LimitId::Declared(_) => true,
            LimitId::Inferred(id) => {
                self.inferred.get(id).is_some_and(|scoped| !scoped.limiter.is_unrestricted())
            }
            LimitId::Discovery(_) | LimitId::Pause => false,
        }
    }

    /// Returns the outline of a reported quota, if it is known how the quota refills.
    pub fn get_quota_summary(&self, now: Timestamp, limit_id: LimitId) -> Option<QuotaSummary> {
        let LimitId::Reported(quota_id) = limit_id else { return None };
        self.reported.quotas.get(quota_id)?.estimator.get_summary(now)
    }

    /// Returns whether forgetting the account could cause a throttle or lift a restriction.
    pub fn has_active_limit(&self, now: Timestamp) -> bool {
        let mut quotas = self.reported.quotas.iter().map(|(_, quota)| quota);
        quotas.any(|quota| {
            quota.is_exhausted(now, (quota.estimator.get_limit() * LOW_QUOTA_FRACTION).max(1.0))
                || quota.groups.is_restrictive(now)
        }) || self.inferred.iter().any(|(_, scoped)| scoped.check_request(now).is_some())
            || self.ban.get_end(now).is_some()
            || self.configured.get_expiry() > Some(now)
    }

    /// Returns whether someone else is seen to use one of the reported quotas.
    pub fn has_external_usage(&self) -> bool {
        self.reported.quotas.iter().any(|(_, quota)| quota.estimator.has_external_usage())
    }

    /// Returns how well a response continues this account's counts, if it reports a known quota.
    /// `unknown_count` attempts that the account has not counted may have been concurrent.
    pub fn match_response(
        &self,
        profile: &RequestProfile,
        info: &RateLimitInfo,
        round_trip: RoundTrip,
        unknown_count: u64,
    ) -> Option<SampleMatch> {
        let concurrent_count = self.attempts.len() as u64 + unknown_count;
        self.reported.match_observation(
            profile,
            &Observation::new(info, round_trip, concurrent_count, self.clock),
        )
    }

    fn is_quota_probe(&self, now: Timestamp, charge: &Charge) -> bool {
        let LimitId::Reported(quota_id) = charge.limit_id else { return false };
        self.reported.quotas.get(quota_id).is_some_and(|quota| !quota.covers_charge(now, charge))
    }

    /// Removes what no route uses any more, and moves the reservations of the unanswered attempts
    /// that the change to the route `changed_id` affects.
    fn apply_route_change(&mut self, now: Timestamp, changed_id: Option<RouteId>) {
        let removed_ids = self.reported.remove_unused_quotas();
        let routes = &self.reported.routes;
        self.declared.retain(|limit_id| {
            let mut routes = routes.iter();
            routes.any(|(_, route)| find_static_limit(&route.declared_limits, limit_id).is_some())
        });
        let Self { attempts, reported, discovery, .. } = self;
        let moved = move_reservations(now, attempts, reported, discovery, changed_id, removed_ids);
        for (share, charge) in moved.removed_charges {
            self.write_shares().refund_usage(&share, &charge);
        }
        for (share, charge) in moved.added_charges {
            self.write_shares().record_usage(now, now, &share, &charge, MatchKind::Exact);
        }
    }
}

/// Returns whether the response head ends a charge. Others last until the body ends.
fn is_released_by_response(limit_id: LimitId) -> bool {
    matches!(limit_id, LimitId::Reported(_) | LimitId::Discovery(_))
}
