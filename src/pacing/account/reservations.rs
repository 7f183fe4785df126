//! Corrects what unanswered attempts have reserved, as other responses show more.

use super::attempts::{Attempt, AttemptTable};
use super::discovery::Discovery;
use super::reported_limits::ReportedLimits;
use crate::ids::RouteId;
use crate::pacing::charge::{Charge, DiscoveryKey, LimitId};
use crate::pacing::routes::{MatchKind, RouteMatch};
use crate::pacing::shares::ClientShare;
use crate::rate_headers::Unit;
use crate::time::{Seconds, Timestamp};

/// A request that was sent this long before another was counted first, even with no response yet.
pub const MAX_COUNTING_DELAY: Seconds = Seconds::new(3.0);

/// The charges that have left a quota or joined one, each with the share of its client.
#[derive(Default)]
pub struct MovedCharges {
    pub removed_charges: Vec<(ClientShare, Charge)>,
    pub added_charges: Vec<(ClientShare, Charge)>,
}

/// Moves reservations to the quotas that their attempts use, now that the route `changed_id` has
/// changed and the routes `removed_ids` are gone.
pub fn move_reservations(
    now: Timestamp,
    attempts: &mut AttemptTable,
    reported: &mut ReportedLimits,
    discovery: &mut Discovery,
    changed_id: Option<RouteId>,
    removed_ids: Vec<RouteId>,
) -> MovedCharges {
    let ReportedLimits { routes, quotas, .. } = reported;
    let changed_pattern = routes.get(changed_id).map(|route| &route.pattern);
    let route_ids = removed_ids.into_iter().map(Some).chain([changed_id, None]);
    let mut moved = MovedCharges::default();
    attempts.update_unanswered(changed_pattern, route_ids, |attempt| {
        let &mut Attempt { ref profile, ref mut charges, sent_at, .. } = attempt;
        let RouteMatch { route_id, kind: old_kind } = charges.route_match;
        let is_new_resource = matches!(old_kind, MatchKind::NewResource { .. });
        let is_affected = changed_pattern
            .is_some_and(|pattern| pattern.matches_path(&profile.path))
            || !is_new_resource && (route_id == changed_id || routes.get(route_id).is_none());
        if !is_affected {
            return;
        }
        charges.route_match = routes.match_path(&profile.path);
        let RouteMatch { route_id, kind } = charges.route_match;
        let route = routes.get(route_id);
        charges.items.retain(|charge| match charge.limit_id {
            LimitId::Reported(quota_id) => {
                let is_kept = route.is_some_and(|route| route.uses_quota(quota_id));
                match quotas.get_mut(quota_id) {
                    Some(quota) if is_kept => quota.reclassify_cost(charge.cost, old_kind, kind),
                    Some(quota) => quota.release_cost(sent_at, charge.cost, old_kind),
                    None => {}
                }
                moved.removed_charges.extend((!is_kept).then_some((profile.share, *charge)));
                is_kept
            }
            LimitId::Discovery(key @ (DiscoveryKey::NewRoute | DiscoveryKey::InheritedQuota))
                if kind != MatchKind::Similar =>
            {
                discovery.record_release(now, key);
                false
            }
            _ => true,
        });
        for binding in route.into_iter().flat_map(|route| &route.bindings) {
            if !charges.contains_limit(LimitId::Reported(binding.quota_id))
                && let Some(quota) = quotas.get_mut(binding.quota_id)
            {
                let charge = quota.compute_charge(binding, profile);
                quota.estimator.adopt_reservation(sent_at, charge.cost);
                quota.reclassify_cost(charge.cost, MatchKind::Exact, kind);
                charges.items.push(charge);
                moved.added_charges.push((profile.share, charge));
            }
        }
    });
    moved
}

/// Releases the reservations of long polls, which a request sent at `sent_at` was counted after.
pub fn release_counted_reservations(
    attempts: &mut AttemptTable,
    reported: &mut ReportedLimits,
    sent_at: Timestamp,
) {
    let is_old = |attempt: &&mut Attempt| attempt.sent_at < sent_at - MAX_COUNTING_DELAY;
    for attempt in attempts.iter_unanswered().filter(is_old) {
        let match_kind = attempt.charges.route_match.kind;
        attempt.charges.items.retain(|charge| {
            let LimitId::Reported(quota_id) = charge.limit_id else { return true };
            let Some(quota) = reported.quotas.get_mut(quota_id) else { return true };
            // Tokens are charged only when the response is complete.
            let is_counted = quota.estimator.get_key().unit == Unit::Requests
                && quota.estimator.get_last_observed_at() > Some(sent_at);
            if is_counted {
                quota.release_cost(attempt.sent_at, charge.cost, match_kind);
            }
            !is_counted
        });
    }
}
