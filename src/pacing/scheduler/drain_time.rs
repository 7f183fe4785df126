//! Estimates when the requests that are queued for a limit will all have been sent.

use super::checker::RequestChecker;
use super::hook::AdmissionHook;
use super::queue_set::{QueueKey, QueueSet};
use super::request::PendingRequest;
use crate::pacing::account::get_inferred_rate;
use crate::pacing::charge::{Charges, LimitDelay, LimitId};
use crate::pacing::delay::DelayReason;
use crate::pacing::routes::MatchKind;
use crate::time::Seconds;

/// Estimates how long the requests in `queues` for a limit take, if that is known.
pub fn estimate_drain_time<W, H: AdmissionHook>(
    checker: &RequestChecker<'_, H>,
    queues: &QueueSet<W>,
    limit_id: LimitId,
) -> Option<Seconds> {
    let RequestChecker { now, limits, .. } = *checker;
    let (mut total_cost, mut reserve_fraction) = (0.0, 0.0_f64);
    let (mut starts_at, mut ends_at) = (None, now);
    for queue in queues.iter_views().filter(|queue| queue.uses_limit(limit_id)) {
        let delay = queue.delay.filter(|delay| delay.limit_id == limit_id);
        if delay.is_some_and(|delay| delay.delay.reason == DelayReason::FairShare) {
            // It depends on when the other groups end.
            return None;
        }
        let wake_time = delay.and_then(|delay| delay.delay.ready.get_wake_time());
        starts_at = starts_at.max(wake_time).max(Some(now));
        for (request, count) in queues.iter_group_heads(queue.requests) {
            let charges = limits.resolve_route_charges(&request.profile, queue.route_match);
            let charge = charges.items.iter().find(|charge| charge.limit_id == limit_id);
            let cost = charge.map_or(0.0, |charge| charge.min_cost);
            let own_delay = (request.profile.share.max_share < 1.0)
                .then(|| checker.find_delay(request))
                .flatten()
                .filter(|delay| delay.delay.reason == DelayReason::MaxShare);
            // A group at its cap drains at its own rate, and leaves the limit to the others.
            match own_delay.and_then(|it| it.delay.ready.get_wake_time().zip(it.capacity)) {
                Some((ready_at, capacity)) => {
                    let drain_time = capacity.estimate_drain_time(cost * (count - 1) as f64);
                    ends_at = ends_at.max(ready_at + drain_time);
                }
                None => total_cost += cost * count as f64,
            }
            reserve_fraction = reserve_fraction.max(request.reserve_fraction);
        }
    }
    let starts_at = starts_at?;
    let available_at = match limits.read_shares().get_outline(now, limit_id, reserve_fraction) {
        Some(outline) => outline.predict_available_at(total_cost),
        None => {
            let rate = get_inferred_rate(limits, limit_id)?;
            starts_at + rate.estimate_drain_time((total_cost - 1.0).max(0.0))
        }
    };
    Some(ends_at.max(starts_at).max(available_at) - now)
}

/// Estimates how long the requests that the client of `request` has queued take, once `delay` has ended.
pub fn estimate_backlog_time<W>(
    queues: &QueueSet<W>,
    request: &PendingRequest,
    charges: &Charges,
    delay: &LimitDelay,
) -> Seconds {
    // Requests to unknown paths may each have their own quota, and a retry keeps its position.
    let is_last_in_queue =
        charges.route_match.kind == MatchKind::Exact && request.attempt_id.attempt_index == 0;
    let queue = queues.get_queue(&QueueKey::new(request, charges));
    let charge = charges.items.iter().find(|charge| charge.limit_id == delay.limit_id);
    match (queue, charge, delay.capacity) {
        (Some(queue), Some(charge), Some(capacity)) if is_last_in_queue => capacity
            .estimate_drain_time(queue.count_client_requests(request) as f64 * charge.min_cost),
        _ => Seconds::ZERO,
    }
}
