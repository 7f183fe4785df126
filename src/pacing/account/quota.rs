//! One reported quota of an account, and what requests cost of it.

use std::collections::VecDeque;

use crate::pacing::charge::{AdmissionContext, Capacity, Charge, LimitId};
use crate::pacing::delay::Delay;
use crate::pacing::primitives::server_clock::TimeBounds;
use crate::pacing::profile::RequestProfile;
use crate::pacing::reported::enforcement::Enforcement;
use crate::pacing::reported::history::DEFAULT_WINDOW;
use crate::pacing::reported::{
    ChargeRequest, CostEvidence, ModelKind, QuotaEstimator, QuotaKey, QuotaSample, check_charge,
};
use crate::pacing::routes::{MatchKind, QuotaBinding};
use crate::pacing::shares::{GroupTable, LimitOutline, Renewal};
use crate::rate_headers::RateLimitInfo;
use crate::time::{Seconds, Timestamp};

/// How many operations' reported costs are kept. A program rarely has more distinct queries.
const MAX_REPORTED_COST_COUNT: usize = 64;

/// How long a throttle of an unknown path counts as evidence, if the quota reports no reset.
const PATH_THROTTLE_LIFETIME: Seconds = Seconds::new(60.0);

/// A reported quota.
#[derive(Clone, Debug)]
pub struct ReportedQuota {
    pub estimator: QuotaEstimator,
    /// The hash of the model that the quota belongs to, or 0.
    pub model_hash: u32,
    pub last_sent_at: Timestamp,
    /// The path digests and costs of recent requests whose responses stated a cost, oldest first.
    pub(crate) reported_costs: VecDeque<(u32, f64)>,
    pub(crate) groups: GroupTable,
    /// The part of the cost in flight whose requests are only assumed to use the quota.
    pub(crate) inherited_cost: f64,
    /// After the quota has throttled an unknown path: how many probes have each found another route
    /// under it, and when that count expires.
    pub(crate) throttled_probes: Option<(u8, Timestamp)>,
}

impl ReportedQuota {
    pub fn new(key: QuotaKey, model_hash: u32, sent_at: Timestamp) -> Self {
        Self {
            estimator: QuotaEstimator::new(key),
            model_hash,
            last_sent_at: sent_at,
            reported_costs: VecDeque::new(),
            groups: GroupTable::default(),
            inherited_cost: 0.0,
            throttled_probes: None,
        }
    }

    /// Returns what a request on a route with `binding` needs of the quota.
    pub fn compute_charge(&self, binding: &QuotaBinding, profile: &RequestProfile) -> Charge {
        let charge = self.compute_usual_charge(binding, profile);
        let is_free = profile.is_expected_free && profile.throttle_count == 0;
        Charge { min_cost: if is_free { 0.0 } else { charge.min_cost }, ..charge }
    }

    /// Like [`Self::compute_charge`], for a request that is not expected to be free.
    pub fn compute_usual_charge(&self, binding: &QuotaBinding, profile: &RequestProfile) -> Charge {
        let (limit_id, key) = (LimitId::Reported(binding.quota_id), self.estimator.get_key());
        let limit = self.estimator.get_limit();
        if let Some(cost) = self.find_reported_cost(profile) {
            return Charge::new(limit_id, cost.min(limit));
        }
        match profile.estimate_cost(key.unit, key.name.as_deref()) {
            Some(estimate) => Charge::new(limit_id, self.estimator.scale_cost_estimate(estimate)),
            None => Charge {
                limit_id,
                cost: binding.cost.get_upper_bound().min(limit),
                min_cost: binding.cost.get_lower_bound(),
            },
        }
    }

    /// Returns whether the request that got the response `info` has used the quota.
    pub fn is_charged_for(&self, info: &RateLimitInfo) -> bool {
        info.is_charged().unwrap_or(self.groups.is_revalidation_charged)
    }

    /// Returns the delay of `charge`, as if `ignored_cost` of the cost in flight were not reserved.
    pub fn check_charge(
        &self,
        now: Timestamp,
        charge: &Charge,
        context: &AdmissionContext<'_>,
        ignored_cost: f64,
    ) -> Option<Delay> {
        let limit = self.estimator.get_limit();
        let request = ChargeRequest {
            cost: charge.cost,
            min_cost: charge.min_cost,
            queue_length: if context.is_at_deadline {
                0.0
            } else {
                context.client_queue_length as f64
            },
            reserved: (context.reserve_fraction * limit).ceil().min(limit - charge.cost)
                - ignored_cost,
            instance_count: context.instance_count.into(),
            is_evenly_paced: context.is_evenly_paced && !context.is_at_deadline,
            is_at_deadline: context.is_at_deadline,
            is_retryable: context.is_retryable,
        };
        check_charge(&self.estimator, now, request)
    }

    /// Returns whether `charge` certainly fits, so that its request would not be a probe.
    pub fn covers_charge(&self, now: Timestamp, charge: &Charge) -> bool {
        charge.min_cost == 0.0
            || !self.estimator.is_paused(now) && self.estimator.get_available(now) >= charge.cost
    }

    /// Reserves `cost` for a request with `match_kind` that was sent at `sent_at`.
    pub fn reserve_cost(&mut self, sent_at: Timestamp, cost: f64, match_kind: MatchKind) {
        self.last_sent_at = self.last_sent_at.max(sent_at);
        // Requests that may use another quota must not keep replacing this one's probe.
        if match_kind == MatchKind::Exact || self.inherited_cost == 0.0 {
            self.estimator.reserve_cost(sent_at, cost);
        } else {
            self.estimator.adopt_reservation(sent_at, cost);
        }
        self.reclassify_cost(cost, MatchKind::Exact, match_kind);
    }

    /// Ends a reservation that [`Self::reserve_cost`] made with the same arguments.
    pub fn release_cost(&mut self, sent_at: Timestamp, cost: f64, match_kind: MatchKind) {
        self.estimator.release_cost(sent_at, cost);
        self.reclassify_cost(cost, match_kind, MatchKind::Exact);
    }

    /// Records that the request which has reserved `cost` now has `new_kind` in place of `old_kind`.
    pub fn reclassify_cost(&mut self, cost: f64, old_kind: MatchKind, new_kind: MatchKind) {
        let get_inherited_cost = |kind| if kind == MatchKind::Exact { 0.0 } else { cost };
        let change = get_inherited_cost(new_kind) - get_inherited_cost(old_kind);
        self.inherited_cost =
            (self.inherited_cost + change).min(self.estimator.history.in_flight_cost).max(0.0);
    }

    /// Returns how many probes of other routes the quota has throttled, or `None` if it has throttled
    /// no unknown path since its reset.
    pub fn count_throttled_probes(&self, now: Timestamp) -> Option<u8> {
        let (count, expires_at) = self.throttled_probes?;
        (now < expires_at).then_some(count)
    }

    /// Records that the quota has throttled an unknown path, which `is_route_probe` if it was sent
    /// to test that and belongs to no earlier route.
    pub fn record_path_throttle(&mut self, now: Timestamp, is_route_probe: bool) {
        let count = self.count_throttled_probes(now).unwrap_or(0);
        let expires_at = self.estimator.get_reset_time().unwrap_or(now + PATH_THROTTLE_LIFETIME);
        self.throttled_probes = Some((count.saturating_add(is_route_probe.into()), expires_at));
    }

    /// Returns whether the upstream is expected to throttle a request that costs `min_cost`.
    pub fn is_exhausted(&self, now: Timestamp, min_cost: f64) -> bool {
        self.estimator.is_paused(now) || self.estimator.estimate_available(now) < min_cost
    }

    pub fn get_capacity(&self) -> Capacity {
        let limit = self.estimator.get_limit();
        match self.estimator.estimate_window() {
            Some(window) if self.estimator.get_model_kind() == ModelKind::FixedWindow => {
                Capacity::Window { limit, window }
            }
            window => Capacity::Gradual { limit, window },
        }
    }

    /// Returns the state of the quota above `reserve_fraction`, unless it is not enforced.
    pub fn get_outline(
        &self,
        now: Timestamp,
        rtt: Seconds,
        reserve_fraction: f64,
    ) -> Option<LimitOutline<'_>> {
        let (estimator, history) = (&self.estimator, &self.estimator.history);
        if estimator.enforcement == Enforcement::Refuted {
            return None;
        }
        let (limit, mut available) = (estimator.get_limit(), estimator.estimate_available(now));
        let mut window = estimator.get_window().unwrap_or(DEFAULT_WINDOW);
        let renewal = if estimator.get_model_kind() == ModelKind::FixedWindow {
            let pending_reset = estimator.get_reset_time().filter(|&reset_at| reset_at > now);
            Renewal::Reset(pending_reset.unwrap_or(now + window))
        } else if let Some(summary) = estimator.get_summary(now).filter(|it| it.is_refilling) {
            window = summary.window;
            Renewal::Refill(limit / window.get())
        } else {
            // The reset of a sliding window returns only part of it.
            let sum_window_before = |time| history.sends.sum_since(time - window);
            let observed_at = estimator.get_last_observed_at().unwrap_or(now);
            let expired_cost = sum_window_before(observed_at) - sum_window_before(now);
            available = available.min(estimator.get_available(now) + expired_cost);
            Renewal::Expiry(&history.sends)
        };
        let reserved = limit * reserve_fraction;
        Some(LimitOutline {
            now,
            limit: limit - reserved,
            window,
            available: available - reserved,
            has_cost_in_flight: history.in_flight_cost > 0.0,
            renewal,
            rtt,
        })
    }

    /// Updates the estimate by `sample`, whose response says to retry at `retry_at`. Returns what it
    /// shows about its request's cost.
    pub fn observe_sample(
        &mut self,
        sample: &mut QuotaSample,
        retry_at: Option<TimeBounds>,
    ) -> Option<CostEvidence> {
        let retry_at = retry_at.filter(|_| sample.is_throttled);
        if retry_at.is_some() && sample.reset.is_none() && !self.estimator.is_refilling() {
            sample.reset = retry_at;
        }
        let cost_evidence = self.estimator.observe_sample(sample);
        if let Some(retry_at) = retry_at {
            self.estimator.extend_pause(retry_at.latest);
        }
        cost_evidence
    }

    pub fn record_reported_cost(&mut self, profile: &RequestProfile, cost: f64) {
        let digest = profile.path.get_digest();
        self.reported_costs.retain(|entry| entry.0 != digest);
        if self.reported_costs.len() == MAX_REPORTED_COST_COUNT {
            self.reported_costs.pop_front();
        }
        self.reported_costs.push_back((digest, cost));
    }

    /// Returns the cost last reported for the request's operation, or else the highest of any.
    fn find_reported_cost(&self, profile: &RequestProfile) -> Option<f64> {
        let max_cost = self.reported_costs.iter().map(|entry| entry.1).reduce(f64::max)?;
        let digest = profile.path.get_digest();
        Some(
            self.reported_costs
                .iter()
                .find(|entry| entry.0 == digest)
                .map_or(max_cost, |entry| entry.1),
        )
    }
}
