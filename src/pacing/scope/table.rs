//! An account's inferred limiters, and the choice of which one a throttled response belongs to.

use smallvec::SmallVec;

use super::scoped_limiter::{DeferredThrottle, ScopedLimiter};
use super::throttle_scope::{Attributes, Relation, ThrottleScope};
use crate::ids::LimiterId;
use crate::pacing::charge::{Charge, Charges, DiscoveryKey, LimitId, ProbeRank};
use crate::pacing::id_table::IdTable;
use crate::pacing::inferred::{InferredLimiter, ThrottleEvent};
use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::profile::RequestProfile;
use crate::time::{Seconds, Timestamp};

/// Above this many limiters, the narrowest and oldest is removed. Every request is compared with
/// each of them, and a request whose limiter is gone still has its own backoff.
const MAX_LIMITER_COUNT: usize = 64;

/// After this many consecutive throttles of new requests, the cause is not broken resources.
const MAX_UNRELATED_THROTTLE_COUNT: u32 = 8;

/// Three different requests on one route that are throttled within this time are assumed to share a limit.
const COINCIDENCE_INTERVAL: Seconds = Seconds::new(0.25);

/// The limiters that count one attempt.
#[derive(Clone, Debug, Default)]
pub struct LimiterMemberships {
    /// The attempt's sequence number in the account.
    pub(crate) sequence: u64,
    /// How many of the account's requests were in flight when it was sent.
    pub(crate) account_concurrency: u32,
    /// The same for each limiter that existed then, or that its throttle was passed to.
    pub(crate) limiter_concurrencies: SmallVec<(LimiterId, u32), 1>,
}

impl LimiterMemberships {
    /// Returns the limiter's concurrency at the attempt's send, if the limiter counts the attempt.
    fn get_concurrency(&self, limiter_id: LimiterId, scoped: &ScopedLimiter) -> Option<u32> {
        if self.sequence < scoped.first_sequence {
            return Some(self.account_concurrency);
        }
        self.limiter_concurrencies.iter().find(|entry| entry.0 == limiter_id).map(|entry| entry.1)
    }

    /// Makes the limiter count the attempt, and returns its concurrency at the attempt's send.
    fn join_limiter(
        &mut self,
        limiter_id: LimiterId,
        scoped: &mut ScopedLimiter,
        sent_at: Timestamp,
    ) -> u32 {
        self.get_concurrency(limiter_id, scoped).unwrap_or_else(|| {
            let concurrency = scoped.limiter.get_in_flight_count();
            scoped.limiter.record_send(sent_at);
            self.limiter_concurrencies.push((limiter_id, concurrency));
            concurrency
        })
    }
}

/// The limits of one account that no header reports.
#[derive(Clone, Debug, Default)]
pub struct InferredLimits {
    /// Sees every send and success but no throttle, so that a new limiter knows what preceded it.
    pub(crate) baseline: InferredLimiter,
    pub(crate) limiters: IdTable<LimiterId, ScopedLimiter>,
    pub(crate) next_sequence: u64,
    /// How many first attempts have been throttled since the last success.
    pub(crate) consecutive_throttle_count: u32,
    /// Changes whenever the limiters that apply to a request may have changed.
    pub(crate) revision: u32,
}

impl InferredLimits {
    pub fn get(&self, limiter_id: LimiterId) -> Option<&ScopedLimiter> {
        self.limiters.get(limiter_id)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (LimiterId, &ScopedLimiter)> + Clone {
        self.limiters.iter()
    }

    pub fn get_revision(&self) -> u32 {
        self.revision
    }

    /// Removes every limiter.
    pub fn clear(&mut self) {
        self.limiters.retain(|_, _| false);
        self.increment_revision();
    }

    /// Adds a charge for each limiter that covers the request, or that the request would test.
    pub fn append_charges(&self, profile: &RequestProfile, charges: &mut Charges) {
        if self.limiters.len() == 0 {
            return;
        }
        let attributes = Attributes::new(profile);
        for (limiter_id, scoped) in self.iter() {
            let limit_id = match scoped.scope.classify_request(&attributes) {
                Relation::Covered => {
                    if scoped.is_suspect(profile) {
                        charges.probe_rank = ProbeRank::Suspect;
                    }
                    LimitId::Inferred(limiter_id)
                }
                Relation::Untested { is_other_route } => {
                    // A resource that may be broken is a poor probe of any scope.
                    if is_other_route
                        && scoped.is_throttling()
                        && charges.probe_rank != ProbeRank::Suspect
                    {
                        charges.probe_rank = ProbeRank::NewRoute;
                    }
                    LimitId::Discovery(DiscoveryKey::ThrottleScope(limiter_id))
                }
                Relation::Excluded => continue,
            };
            charges.items.push(Charge::new(limit_id, 1.0));
        }
    }

    pub fn record_send(
        &mut self,
        now: Timestamp,
        profile: &RequestProfile,
        charges: &Charges,
    ) -> LimiterMemberships {
        let account_concurrency = self.baseline.get_in_flight_count();
        let mut memberships = LimiterMemberships {
            sequence: self.next_sequence,
            account_concurrency,
            limiter_concurrencies: SmallVec::new(),
        };
        self.next_sequence += 1;
        self.baseline.record_send(now);
        let mut has_changed = false;
        for (limiter_id, scoped) in self.limiters.iter_mut() {
            has_changed |= scoped.presume_exclusion(now);
            let discovery_id = LimitId::Discovery(DiscoveryKey::ThrottleScope(limiter_id));
            if charges.contains_limit(LimitId::Inferred(limiter_id)) {
                has_changed |= scoped.record_covered_send(now, profile);
                memberships.join_limiter(limiter_id, scoped, now);
            } else if charges.contains_limit(discovery_id) {
                let attributes = Attributes::new(profile);
                if scoped.is_throttling() {
                    scoped.record_scope_probe(now, &attributes, account_concurrency);
                } else if !scoped.scope.is_other_route(&attributes) {
                    // The request may turn out to be covered, so it counts towards the estimate.
                    memberships.join_limiter(limiter_id, scoped, now);
                }
            }
        }
        if has_changed || self.iter().any(|(_, scoped)| scoped.is_expired(now)) {
            self.limiters.retain(|_, scoped| !scoped.is_expired(now));
            self.increment_revision();
        }
        memberships
    }

    pub fn record_release(&mut self, memberships: &LimiterMemberships, sent_at: Timestamp) {
        self.baseline.record_release(sent_at);
        for (limiter_id, scoped) in self.limiters.iter_mut() {
            if memberships.get_concurrency(limiter_id, scoped).is_some() {
                scoped.limiter.record_release(sent_at);
            }
            scoped.record_release(sent_at, self.baseline.get_in_flight_count());
        }
    }

    /// Records a response that is not an unexplained throttle.
    pub fn record_success(
        &mut self,
        profile: &RequestProfile,
        memberships: &mut LimiterMemberships,
        round_trip: RoundTrip,
    ) {
        self.consecutive_throttle_count = 0;
        self.baseline.record_success(round_trip, memberships.account_concurrency);
        if self.limiters.len() == 0 {
            return;
        }
        let attributes = Attributes::new(profile);
        self.resolve_deferred_throttles(&attributes, memberships, round_trip.sent_at);
        let mut has_changed = false;
        for (limiter_id, scoped) in self.limiters.iter_mut() {
            has_changed |= scoped.record_success(
                profile,
                &attributes,
                memberships.account_concurrency,
                round_trip.sent_at,
            );
            if let Some(concurrency) = memberships.get_concurrency(limiter_id, scoped) {
                scoped.limiter.record_success(round_trip, concurrency);
            }
        }
        if has_changed {
            self.increment_revision();
        }
    }

    /// Records an unexplained throttle. Returns the limiter that it is attributed to.
    pub fn record_throttle(
        &mut self,
        profile: &RequestProfile,
        memberships: &mut LimiterMemberships,
        mut event: ThrottleEvent,
        is_account_wide: bool,
    ) -> Option<&ScopedLimiter> {
        self.consecutive_throttle_count += u32::from(profile.throttle_count == 0);
        self.increment_revision();
        let attributes = Attributes::new(profile);
        event.concurrency_at_send = memberships.account_concurrency;
        let limiter_id = if is_account_wide {
            let existing =
                self.iter().find(|(_, scoped)| scoped.scope.is_whole_account()).map(|(id, _)| id);
            existing.unwrap_or_else(|| self.add_limiter(ThrottleScope::for_account(), None, event))
        } else {
            self.select_limiter(profile, &attributes, event)
        };
        let scoped = self.limiters.get_mut(limiter_id)?;
        event.concurrency_at_send =
            memberships.join_limiter(limiter_id, scoped, event.round_trip.sent_at);
        scoped.throttled_concurrency = memberships.account_concurrency;
        scoped.record_throttle(&attributes, event);
        scoped.broken_requests.record_throttle(profile, event.round_trip.received_at);
        tracing::debug!(
            limiter_id = limiter_id.0,
            general_attribute_count = scoped.scope.count_general_attributes(),
            "attributed a throttle that no reported quota explains"
        );
        Some(scoped)
    }

    /// Returns the limiter that a throttle belongs to, which may be a new one.
    fn select_limiter(
        &mut self,
        profile: &RequestProfile,
        attributes: &Attributes,
        event: ThrottleEvent,
    ) -> LimiterId {
        let covering = self
            .iter_accepting(profile, attributes, &event)
            .filter(|(_, scoped)| scoped.scope.covers_request(attributes));
        if let Some((limiter_id, scoped)) =
            covering.min_by_key(|(_, scoped)| scoped.scope.count_general_attributes())
        {
            if !scoped.is_request_broken(profile) {
                return limiter_id;
            }
            if !scoped.has_successful_retry || scoped.is_overload {
                // Broken requests, and perhaps outages, explain all of this limiter's throttles.
                self.limiters.remove(limiter_id);
            }
            return self.add_limiter(ThrottleScope::for_request(attributes), None, event);
        }

        // Only a request that has not been throttled before is new evidence for a wider scope.
        if profile.throttle_count == 0 {
            let accepting = self.iter_accepting(profile, attributes, &event);
            if let Some((limiter_id, _)) =
                accepting.max_by_key(|(_, scoped)| scoped.get_last_throttle().received_at)
            {
                return limiter_id;
            }
            // For other requests, a successful retry removes the false exclusions.
            if !profile.is_retryable
                && let Some(limiter_id) = self.find_coincident_limiter(attributes, &event)
                && let Some(scoped) = self.limiters.get_mut(limiter_id)
            {
                scoped.scope.remove_all_exclusions();
                return limiter_id;
            }
        }
        let scope = self.build_initial_scope(attributes);
        self.add_limiter(scope, self.find_older_limiter(attributes, &event), event)
    }

    /// Returns the limiters whose whole scope the throttle `event` may delay.
    fn iter_accepting(
        &self,
        profile: &RequestProfile,
        attributes: &Attributes,
        event: &ThrottleEvent,
    ) -> impl Iterator<Item = (LimiterId, &ScopedLimiter)> {
        self.iter().filter(move |(_, scoped)| {
            scoped.accepts_throttle(profile, scoped.scope.classify_request(attributes), event)
        })
    }

    /// Returns the limiters whose scope is on the request's route.
    fn iter_on_route(
        &self,
        attributes: &Attributes,
    ) -> impl Iterator<Item = (LimiterId, &ScopedLimiter)> {
        self.iter().filter(|(_, scoped)| !scoped.scope.is_other_route(attributes))
    }

    /// Returns the first of several limiters whose throttles coincide with `event`. A token bucket
    /// causes those: it serves some requests between throttled ones, which look like exclusions.
    fn find_coincident_limiter(
        &self,
        attributes: &Attributes,
        event: &ThrottleEvent,
    ) -> Option<LimiterId> {
        let mut coincident = self.iter_on_route(attributes).filter(|(_, scoped)| {
            let interval = event.round_trip.received_at - scoped.get_last_throttle().received_at;
            scoped.is_overload == event.is_overload
                && scoped.retry_at.or(event.retry_at).is_none()
                && interval < COINCIDENCE_INTERVAL
        });
        let (limiter_id, _) = coincident.next()?;
        coincident.next().map(|_| limiter_id)
    }

    /// Returns the scope of a new limiter. Where resources are throttled one by one, it starts with
    /// their exclusions, so that each further resource does not delay the others again.
    fn build_initial_scope(&self, attributes: &Attributes) -> ThrottleScope {
        let mut scope = ThrottleScope::for_request(attributes);
        if self.consecutive_throttle_count < MAX_UNRELATED_THROTTLE_COUNT {
            let excluding = self.iter_on_route(attributes).filter(|(_, scoped)| {
                scoped.is_throttling()
                    && scoped.scope.classify_request(attributes) == Relation::Excluded
            });
            excluding.for_each(|(_, scoped)| scope.inherit_exclusions(&scoped.scope));
        }
        scope
    }

    /// Returns the limiter that `event` may belong to once its scope has been tested.
    fn find_older_limiter(
        &self,
        attributes: &Attributes,
        event: &ThrottleEvent,
    ) -> Option<LimiterId> {
        let candidates = self.iter().filter(|(_, scoped)| {
            let is_related = matches!(
                scoped.scope.classify_request(attributes),
                Relation::Covered | Relation::Untested { is_other_route: false }
            );
            is_related && !scoped.is_throttling() && scoped.is_overload == event.is_overload
        });
        let (limiter_id, _) = candidates.max_by_key(|(_, scoped)| {
            (scoped.scope.covers_request(attributes), scoped.scope.count_general_attributes())
        })?;
        Some(limiter_id)
    }

    fn add_limiter(
        &mut self,
        scope: ThrottleScope,
        older_limiter_id: Option<LimiterId>,
        event: ThrottleEvent,
    ) -> LimiterId {
        let get_rank = |scoped: &ScopedLimiter| (scoped.scope.is_general(), scoped.last_sent_at);
        if self.limiters.len() >= MAX_LIMITER_COUNT
            && let Some((evicted_id, _)) = self.iter().min_by_key(|(_, scoped)| get_rank(scoped))
        {
            self.limiters.remove(evicted_id);
        }
        let mut scoped =
            ScopedLimiter::new(self.baseline.clone(), scope, self.next_sequence, &event);
        scoped.deferred_throttle =
            older_limiter_id.map(|limiter_id| DeferredThrottle { limiter_id, event });
        self.limiters.insert(scoped)
    }

    /// Tests each deferred throttle against a success. If the success ends the throttle, the newer
    /// limiter is merged into the older one. If only the older one covers it, they are separate.
    fn resolve_deferred_throttles(
        &mut self,
        attributes: &Attributes,
        memberships: &mut LimiterMemberships,
        sent_at: Timestamp,
    ) {
        let pending = self.iter().filter(|(_, scoped)| scoped.was_sent_while_throttling(sent_at));
        let pending: SmallVec<_, 2> =
            pending.filter_map(|(id, scoped)| Some((id, scoped.deferred_throttle?))).collect();
        for (newer_id, deferred) in pending {
            let is_covered_by =
                |id| self.get(id).map(|scoped| scoped.scope.covers_request(attributes));
            match (is_covered_by(newer_id), is_covered_by(deferred.limiter_id)) {
                (Some(true), Some(_)) => {
                    if let Some(newer) = self.limiters.remove(newer_id)
                        && let Some(older) = self.limiters.get_mut(deferred.limiter_id)
                    {
                        older.scope.include_scope(&newer.scope);
                        older.record_throttle(attributes, deferred.event);
                        memberships.join_limiter(deferred.limiter_id, older, sent_at);
                    }
                    self.increment_revision();
                }
                (_, Some(false)) => {}
                _ => self
                    .limiters
                    .get_mut(newer_id)
                    .into_iter()
                    .for_each(|newer| newer.deferred_throttle = None),
            }
        }
    }

    fn increment_revision(&mut self) {
        self.revision = self.revision.wrapping_add(1);
    }
}
