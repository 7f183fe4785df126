//! What one request has used, which its permit records when the request ends.

use smallvec::SmallVec;

use crate::ids::RouteId;
use crate::pacing::account::{AccountLimits, iter_attempt_costs};
use crate::pacing::charge::LimitId;
use crate::pacing::profile::RequestProfile;
use crate::rate_headers::RateLimitInfo;
use crate::time::Seconds;

#[derive(Debug, Default)]
pub struct RequestUsage {
    /// How long the request has been queued, over all of its attempts.
    pub queue_time: Seconds,
    /// The limits of its last attempt, each with the cost of all attempts. `None` stands for no
    /// reported or configured limit.
    pub costs: SmallVec<(Option<LimitId>, f64), 1>,
    /// How many of its attempts may have reached the upstream, and are not in `costs` yet.
    pub unanswered_count: u32,
    pub is_rejected: bool,
    pub is_cache_hit: bool,
    /// Whether the upstream did not charge for it, because of the cache.
    pub has_saved_quota: bool,
}

impl RequestUsage {
    /// Adds the cost of an attempt whose response `info` has shown its route.
    pub fn record_response(
        &mut self,
        limits: &AccountLimits,
        profile: &RequestProfile,
        route_id: Option<RouteId>,
        info: &RateLimitInfo,
    ) {
        self.unanswered_count = self.unanswered_count.saturating_sub(1);
        let costs = iter_attempt_costs(limits, profile, route_id, Some(info));
        self.add_costs(costs, f64::from(info.is_charged() != Some(false)));
    }

    /// Adds the cost of the unanswered attempts, and lists the limits of a request with no response.
    pub fn complete_costs(&mut self, limits: &AccountLimits, profile: &RequestProfile) {
        if self.unanswered_count > 0 || self.costs.is_empty() {
            let attempt_count = f64::from(self.unanswered_count);
            let route_id = limits.reported.routes.match_path(&profile.path).route_id;
            let costs = iter_attempt_costs(limits, profile, route_id, None);
            self.add_costs(costs.map(|(id, cost)| (id, cost * attempt_count)), attempt_count);
        }
    }

    /// `unlimited_cost` applies if `costs` is empty.
    fn add_costs(&mut self, costs: impl Iterator<Item = (LimitId, f64)>, unlimited_cost: f64) {
        let earlier_costs = std::mem::take(&mut self.costs);
        self.costs.extend(costs.map(|(limit_id, cost)| (Some(limit_id), cost)));
        if self.costs.is_empty() {
            self.costs.push((None, unlimited_cost));
        }
        for (limit_id, cost) in &mut self.costs {
            *cost += earlier_costs.iter().find(|it| it.0 == *limit_id).map_or(0.0, |it| it.1);
        }
    }
}
