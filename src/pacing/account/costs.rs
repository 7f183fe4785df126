//! What an attempt has probably cost. Unlike a charge, that has no safety margin.

use super::limits::AccountLimits;
use crate::ids::RouteId;
use crate::pacing::charge::LimitId;
use crate::pacing::profile::RequestProfile;
use crate::pacing::routes::{MatchKind, RouteMatch};
use crate::rate_headers::RateLimitInfo;

/// Returns the cost of one attempt on `route_id` to each reported quota and configured limit.
/// An attempt with no `response` is assumed to be charged, and a configured limit counts every one.
pub fn iter_attempt_costs(
    limits: &AccountLimits,
    profile: &RequestProfile,
    route_id: Option<RouteId>,
    response: Option<&RateLimitInfo>,
) -> impl Iterator<Item = (LimitId, f64)> {
    let quotas = limits.reported.list_quotas(RouteMatch { route_id, kind: MatchKind::Exact });
    let reported_costs = quotas.map(move |(binding, quota)| {
        let limit_id = LimitId::Reported(binding.quota_id);
        if response.is_some_and(|info| !quota.is_charged_for(info)) {
            return (limit_id, 0.0);
        }
        let key = quota.estimator.get_key();
        let cost_by_size = profile.estimate_cost(key.unit, key.name.as_deref());
        let cost = quota.compute_usual_charge(binding, profile).min_cost;
        (limit_id, cost_by_size.map_or(cost, |cost_by_size| cost.min(cost_by_size)))
    });
    let configured_costs = (profile.configured_limits.iter())
        .map(|limit| (LimitId::Configured(limit.id), profile.estimate_static_cost(limit)));
    reported_costs.chain(configured_costs)
}
