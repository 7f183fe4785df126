//! An account's reported quotas, the routes that use them, and which quota a sample belongs to.

use smallvec::SmallVec;

use super::attempts::{Attempt, AttemptTable};
use super::quota::ReportedQuota;
use super::samples::{Observation, build_quota_key};
use crate::ids::{QuotaId, RouteId};
use crate::pacing::charge::{DiscoveryKey, LimitId};
use crate::pacing::id_table::IdTable;
use crate::pacing::primitives::server_clock::TimeBounds;
use crate::pacing::profile::RequestProfile;
use crate::pacing::reported::{CostEvidence, QuotaSample, SampleMatch};
use crate::pacing::request_info::StaticLimit;
use crate::pacing::routes::{
    MatchKind, PathPattern, QuotaBinding, QuotaEvidence, Route, RouteMatch, RouteTable,
};
use crate::rate_headers::Unit;
use crate::time::Timestamp;

/// A quota that this many routes use probably covers unknown paths too.
const MIN_COMMON_ROUTE_COUNT: usize = 2;

/// How many requests to unknown paths may be in flight at first, if similar paths have no quota.
const UNMETERED_PROBE_LIMIT: u32 = 4;

/// Only a lone response tells two equal quotas apart. That matters if less than this many times
/// the queue's length remains.
const SCARCE_QUOTA_FACTOR: f64 = 10.0;

/// With how many quotas of its kind a sample is compared. An account has more only if each id has
/// its own, and a match among them is then a coincidence.
const MAX_COMPARED_QUOTA_COUNT: usize = 64;

/// What one response has shown about the reported quotas.
#[derive(Debug, Default)]
pub struct QuotaAttribution {
    /// The quotas that the response reported.
    pub quota_ids: SmallVec<QuotaId, 2>,
    /// The route that the request belongs to.
    pub route_id: Option<RouteId>,
    /// Whether an exhausted quota explains the throttle.
    pub is_throttle_explained: bool,
    /// When the response says to retry.
    pub retry_at: Option<TimeBounds>,
}

/// The routes and reported quotas of one account.
#[derive(Clone, Debug, Default)]
pub struct ReportedLimits {
    pub routes: RouteTable,
    pub quotas: IdTable<QuotaId, ReportedQuota>,
}

impl ReportedLimits {
    /// Returns the quotas that a request with `route_match` is assumed to use.
    pub fn list_quotas(
        &self,
        route_match: RouteMatch,
    ) -> impl Iterator<Item = (&QuotaBinding, &ReportedQuota)> {
        let bindings =
            self.routes.get(route_match.route_id).into_iter().flat_map(|route| &route.bindings);
        bindings.filter_map(|binding| Some((binding, self.quotas.get(binding.quota_id)?)))
    }

    /// Returns whether `limit_id` is a quota of which an unanswered attempt has reserved a part.
    pub fn has_pending_response(&self, limit_id: LimitId) -> bool {
        let LimitId::Reported(quota_id) = limit_id else { return false };
        self.quotas.get(quota_id).is_some_and(|quota| quota.estimator.history.in_flight_cost > 0.0)
    }

    /// Returns the limits that the route of `route_match` declares.
    pub fn list_declared_limits(&self, route_match: RouteMatch) -> &[StaticLimit] {
        self.routes.get(route_match.route_id).map_or(&[], |route| &route.declared_limits)
    }

    /// Returns how many requests to unknown paths may be in flight at first, if that is limited.
    pub fn get_probe_limit(
        &self,
        now: Timestamp,
        route_match: RouteMatch,
        queue_length: usize,
    ) -> Option<u32> {
        let Some(route) = self.routes.get(route_match.route_id) else { return Some(1) };
        if route.bindings.is_empty() {
            return Some(UNMETERED_PROBE_LIMIT);
        }
        let is_ambiguous = self.list_quotas(route_match).any(|(binding, quota)| {
            quota.estimator.get_available(now) < SCARCE_QUOTA_FACTOR * queue_length as f64
                && !self.routes.has_routes_using(binding.quota_id, MIN_COMMON_ROUTE_COUNT)
        });
        is_ambiguous.then_some(1)
    }

    /// Returns how well the response to another account's request continues this account's counts,
    /// or `None` if they have no quota with the same key.
    pub fn match_observation(
        &self,
        profile: &RequestProfile,
        observation: &Observation<'_>,
    ) -> Option<SampleMatch> {
        let request_quotas =
            observation.info.quotas.iter().filter(|quota| quota.unit == Unit::Requests);
        let matches = request_quotas.filter_map(|quota| {
            let sample = observation.build_sample(quota, build_quota_key(quota)?, profile, None);
            let sample = QuotaSample { cost: 1.0, path_digest: 0, is_throttled: false, ..sample };
            let candidates =
                self.quotas.iter().filter(|(_, known)| is_same_kind(known, &sample, profile));
            candidates.map(|(_, known)| known.estimator.match_sample(&sample)).max()
        });
        matches.min()
    }

    /// Passes each quota in a response to its estimator, and the request's path to the routes.
    pub fn record_observation(
        &mut self,
        attempt: &Attempt,
        attempts: &AttemptTable,
        observation: &Observation<'_>,
    ) -> QuotaAttribution {
        let Attempt { profile, charges, .. } = attempt;
        let now = observation.round_trip.received_at;
        let route_match = match charges.route_match.kind {
            MatchKind::Exact => charges.route_match,
            MatchKind::Similar | MatchKind::NewResource { .. } => {
                self.routes.match_path(&profile.path)
            }
        };
        let has_bindings = self.list_quotas(route_match).next().is_some();
        let mut samples = self.build_samples(profile, route_match, observation);
        let mut attribution = QuotaAttribution {
            retry_at: observation.get_retry_time(),
            ..QuotaAttribution::default()
        };
        if observation.is_throttled() && route_match.kind == MatchKind::Exact && !has_bindings {
            // A quota that only throttled responses report cannot be tracked, but says when to retry.
            let resets = samples
                .drain(..)
                .filter_map(|(sample, _)| sample.reset.filter(|_| sample.is_throttled));
            attribution.retry_at = attribution.retry_at.or(resets.max_by_key(|reset| reset.latest));
        }

        let mut cost_gaps = SmallVec::<Option<CostEvidence>, 2>::new();
        let (mut evidence, mut is_exhausted) = (QuotaEvidence::Conclusive, false);
        // The quotas that have throttled an unknown path because of the requests to other paths.
        let mut throttling_ids = Vec::new();
        for (mut sample, reported_cost) in samples {
            let is_new_resource = matches!(route_match.kind, MatchKind::NewResource { .. });
            let known_id = if is_new_resource && is_own_usage(&sample, 0, attempts, &profile.path) {
                None
            } else {
                self.find_quota(profile, route_match, &sample, &attribution.quota_ids)
            };
            if let Some(quota_id) = known_id {
                let sample_evidence =
                    self.classify_evidence(&profile.path, route_match, quota_id, &sample, attempts);
                evidence = evidence.max(sample_evidence);
            }
            is_exhausted |= sample.remaining < 1.0;
            let quota_id = known_id.unwrap_or_else(|| {
                let (model_hash, sent_at) = (profile.path.get_model_hash(), attempt.sent_at);
                self.quotas.insert(ReportedQuota::new(sample.key.clone(), model_hash, sent_at))
            });
            let Some(quota) = self.quotas.get_mut(quota_id) else { continue };
            if let Some(cost) = reported_cost {
                quota.record_reported_cost(profile, cost as f64);
            }
            if !charges.contains_limit(LimitId::Reported(quota_id)) {
                quota.estimator.record_send(attempt.sent_at, sample.cost);
            }
            let cost_gap = quota.observe_sample(&mut sample, attribution.retry_at);
            // A 304 is often free, which says nothing about the route's other requests.
            let is_usual =
                observation.is_throttled() || observation.info.is_charged() == Some(true);
            cost_gaps.push(cost_gap.filter(|_| is_usual));
            attribution.quota_ids.push(quota_id);
            if sample.is_throttled {
                attribution.is_throttle_explained |= quota.estimator.has_pending_reset(now);
                if charges.route_match.kind == MatchKind::Similar
                    && !is_own_usage(&sample, 0, attempts, &profile.path)
                {
                    throttling_ids.push(quota_id);
                }
            }
        }

        let route_count = self.routes.len();
        // An error often comes from in front of the limiter, so its lack of quotas means nothing.
        let is_uninformative = attribution.quota_ids.is_empty() && observation.info.status >= 400;
        if is_uninformative && observation.info.status >= 500 {
            evidence = QuotaEvidence::Ambiguous;
        }
        attribution.route_id =
            if is_uninformative && (route_match.kind != MatchKind::Similar || has_bindings) {
                route_match.route_id
            } else {
                Some(self.record_route(
                    profile,
                    route_match,
                    observation,
                    &attribution.quota_ids,
                    &cost_gaps,
                    evidence,
                ))
            };
        if is_exhausted && let Some(route) = self.routes.get_mut(attribution.route_id) {
            route.has_reached_limit = true;
        }
        if !throttling_ids.is_empty() && evidence == QuotaEvidence::Conclusive {
            let is_route_probe = self.routes.len() > route_count
                && charges.contains_limit(LimitId::Discovery(DiscoveryKey::InheritedQuota));
            for quota_id in throttling_ids {
                let is_inherited = charges.contains_limit(LimitId::Reported(quota_id));
                if let Some(quota) = self.quotas.get_mut(quota_id) {
                    quota.record_path_throttle(now, is_route_probe && is_inherited);
                }
            }
        }
        attribution
    }

    /// Removes the quotas that no route uses. Returns the routes removed since the last call.
    pub fn remove_unused_quotas(&mut self) -> Vec<RouteId> {
        let removals = self.routes.take_removals();
        for quota_id in removals.quota_ids {
            self.quotas.remove(quota_id);
        }
        removals.route_ids
    }

    /// Returns each tracked quota's sample, with the request's cost if the response states it.
    fn build_samples(
        &self,
        profile: &RequestProfile,
        route_match: RouteMatch,
        observation: &Observation<'_>,
    ) -> SmallVec<(QuotaSample, Option<u64>), 2> {
        let samples = observation.info.quotas.iter().filter_map(|quota| {
            let key = build_quota_key(quota)?;
            let known =
                self.list_quotas(route_match).find(|(_, known)| *known.estimator.get_key() == key);
            Some((observation.build_sample(quota, key, profile, known), quota.cost))
        });
        samples.collect()
    }

    /// Returns how well `sample` shows that `path` shares the known quota `quota_id` with other paths.
    fn classify_evidence(
        &self,
        path: &PathPattern,
        route_match: RouteMatch,
        quota_id: QuotaId,
        sample: &QuotaSample,
        attempts: &AttemptTable,
    ) -> QuotaEvidence {
        let route =
            self.routes.get(route_match.route_id).filter(|it| it.pattern.matches_path(path));
        let is_bound = route.is_some_and(|route| route.uses_quota(quota_id));
        if is_bound && route.is_some_and(Route::is_confirmed) {
            return QuotaEvidence::Conclusive;
        }
        let own_route = route.filter(|route| route.pattern == *path);
        let response_count = own_route.map_or(0, |route| route.response_count);
        let is_own_usage = is_own_usage(sample, response_count, attempts, path);
        let Some(ReportedQuota { estimator, .. }) = self.quotas.get(quota_id) else {
            return QuotaEvidence::Ambiguous;
        };
        if sample.remaining >= 1.0 && (is_own_usage || estimator.has_earlier_reset(sample)) {
            QuotaEvidence::Ambiguous
        } else if is_own_usage || !is_bound && estimator.has_later_window(sample) {
            QuotaEvidence::PathOnly
        } else {
            QuotaEvidence::Conclusive
        }
    }

    /// Returns the quota that `sample` belongs to: the route's own if it fits, or another whose
    /// counts it continues. `used_ids` belong to the response's other samples.
    fn find_quota(
        &self,
        profile: &RequestProfile,
        route_match: RouteMatch,
        sample: &QuotaSample,
        used_ids: &[QuotaId],
    ) -> Option<QuotaId> {
        let score_quota = |quota_id: QuotaId, quota: &ReportedQuota| {
            let is_candidate =
                is_same_kind(quota, sample, profile) && !used_ids.contains(&quota_id);
            is_candidate.then(|| (quota.estimator.match_sample(sample), quota_id))
        };
        let route_best = self
            .list_quotas(route_match)
            .filter_map(|(binding, quota)| score_quota(binding.quota_id, quota))
            .max();
        if let Some((SampleMatch::Consistent | SampleMatch::Inconclusive, quota_id)) = route_best {
            return Some(quota_id);
        }
        let is_new_resource = matches!(route_match.kind, MatchKind::NewResource { .. });
        let min_match = if route_best.is_some() || is_new_resource {
            SampleMatch::Consistent
        } else {
            SampleMatch::BelowExpected
        };
        let newest_first = self.quotas.iter().rev();
        let scores = newest_first.filter_map(|(quota_id, quota)| score_quota(quota_id, quota));
        let account_best = scores.take(MAX_COMPARED_QUOTA_COUNT).max();
        let account_best = account_best.filter(|&(sample_match, _)| sample_match >= min_match);
        let (sample_match, quota_id) = account_best.or(route_best)?;
        (sample_match != SampleMatch::Inconsistent).then_some(quota_id)
    }

    fn record_route(
        &mut self,
        profile: &RequestProfile,
        route_match: RouteMatch,
        observation: &Observation<'_>,
        quota_ids: &[QuotaId],
        cost_gaps: &[Option<CostEvidence>],
        evidence: QuotaEvidence,
    ) -> RouteId {
        let route_id = self.routes.record_response(
            observation.round_trip.received_at,
            &profile.path,
            route_match,
            quota_ids,
            evidence,
        );
        let Some(route) = self.routes.get_mut(Some(route_id)) else { return route_id };
        for (&quota_id, &cost_gap) in quota_ids.iter().zip(cost_gaps) {
            let binding = route.bindings.iter_mut().find(|binding| binding.quota_id == quota_id);
            if let Some((binding, cost_gap)) = binding.zip(cost_gap) {
                binding.cost.observe_gap(cost_gap);
            }
        }
        if !observation.is_throttled() {
            route.rtt.observe_round_trip(observation.round_trip);
        }
        if let Some(retry_at) = observation.get_retry_time()
            && observation.info.status < 300
            && !observation.is_throttled()
        {
            route.pause.extend_to(retry_at.latest);
        }
        if !observation.info.quotas.is_empty()
            && !observation.list_declared_limits().eq(route.declared_limits.iter().copied())
        {
            route.declared_limits = observation.list_declared_limits().collect();
            self.routes.increment_revision();
        }
        route_id
    }
}

/// Returns whether requests to `path` explain all usage in `sample`: its own, `response_count`
/// earlier ones, and those among `attempts`. A count that shows no usage at all lags.
fn is_own_usage(
    sample: &QuotaSample,
    response_count: u32,
    attempts: &AttemptTable,
    path: &PathPattern,
) -> bool {
    sample.get_usage().is_some_and(|used| {
        let other_count = (used - sample.cost) / sample.cost.max(1.0);
        let required_count = other_count - f64::from(response_count);
        used > 0.0
            && (required_count <= 0.0
                || required_count <= sample.concurrent_count
                    && required_count + 1.0 <= attempts.count_unanswered(path) as f64)
    })
}

/// Returns whether `sample` could come from `quota`, judging by its key and its model alone.
fn is_same_kind(quota: &ReportedQuota, sample: &QuotaSample, profile: &RequestProfile) -> bool {
    *quota.estimator.get_key() == sample.key && quota.model_hash == profile.path.get_model_hash()
}
