//! An account's limits as the status shows them.

use compact_str::CompactString;

use super::limits::AccountLimits;
use crate::ids::RouteId;
use crate::pacing::charge::{Capacity, LimitId};
use crate::pacing::inferred::InferredLimitSummary;
use crate::pacing::reported::ModelKind;
use crate::rate_headers::Unit;
use crate::time::{Seconds, Timestamp};

/// How paceline knows of a limit, and how the limit works.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LimitKind {
    /// A quota that responses report.
    Reported(ModelKind),
    /// A limit that is inferred from throttled responses.
    Inferred(InferredLimitSummary),
    /// A limit in the configuration.
    Configured,
    /// Routes that have no known limit.
    #[default]
    Unknown,
}

/// One limit, or the routes that have none.
#[derive(Clone, Debug, Default)]
pub struct LimitStatus {
    /// The limit, unless `kind` is unknown.
    pub limit_id: Option<LimitId>,
    /// How the limit works.
    pub kind: LimitKind,
    /// The upstream's name for the limit.
    pub name: Option<CompactString>,
    /// What the limit counts.
    pub unit: Unit,
    /// The capacity.
    pub limit: Option<f64>,
    /// The time in which `limit` is allowed.
    pub window: Option<Seconds>,
    /// How much is available now.
    pub remaining: Option<f64>,
    /// When the limit resets.
    pub reset_at: Option<Timestamp>,
    /// How many requests that the limit counts are in flight.
    pub in_flight_count: usize,
    /// The routes whose traffic is shown with the limit. `None` stands for requests with no route.
    pub route_ids: Vec<Option<RouteId>>,
}

/// Returns a row for each limit, and one for the routes that have neither a quota nor a limiter.
pub fn list_limit_statuses(limits: &AccountLimits, now: Timestamp) -> Vec<LimitStatus> {
    let mut statuses = list_reported_statuses(limits, now);
    let first_unreported_index = statuses.len();
    statuses.extend(list_inferred_statuses(limits));

    let unmetered_routes =
        limits.reported.routes.iter().filter(|(_, route)| route.bindings.is_empty());
    let mut route_ids: Vec<_> = unmetered_routes.map(|(route_id, _)| Some(route_id)).collect();
    if statuses.len() == first_unreported_index && (statuses.is_empty() || !route_ids.is_empty()) {
        statuses.push(LimitStatus::default());
    }
    route_ids.push(None);
    if let Some(status) = statuses.get_mut(first_unreported_index) {
        status.route_ids = route_ids;
    }

    let mut in_flight_counts = foldhash::HashMap::<Option<RouteId>, usize>::default();
    for (_, attempt) in limits.attempts.iter() {
        *in_flight_counts.entry(attempt.charges.route_match.route_id).or_default() += 1;
    }
    for status in &mut statuses {
        status.in_flight_count =
            status.route_ids.iter().filter_map(|route_id| in_flight_counts.get(route_id)).sum();
    }
    statuses.extend(list_configured_statuses(limits, now));
    statuses
}

/// Returns how fast an inferred limit admits requests, if it is a rate or a window.
pub fn get_inferred_rate(limits: &AccountLimits, limit_id: LimitId) -> Option<Capacity> {
    let LimitId::Inferred(limiter_id) = limit_id else { return None };
    match limits.inferred.get(limiter_id)?.limiter.get_summary()? {
        InferredLimitSummary::Concurrency { .. } => None,
        InferredLimitSummary::Window { limit, window } => {
            Some(Capacity::Window { limit: limit.into(), window })
        }
        InferredLimitSummary::Rate { per_second } => {
            Some(Capacity::Gradual { limit: 1.0, window: Some(Seconds::new(1.0 / per_second)) })
        }
    }
}

fn list_reported_statuses(limits: &AccountLimits, now: Timestamp) -> Vec<LimitStatus> {
    let statuses = limits.reported.quotas.iter().map(|(quota_id, quota)| {
        let (estimator, key) = (&quota.estimator, quota.estimator.get_key());
        LimitStatus {
            limit_id: Some(LimitId::Reported(quota_id)),
            kind: LimitKind::Reported(estimator.get_model_kind()),
            name: key.name.clone(),
            unit: key.unit,
            limit: key.limit,
            window: estimator.estimate_window(),
            remaining: Some(estimator.estimate_available(now).max(0.0)),
            reset_at: estimator.get_reset_time().filter(|&reset_at| reset_at > now),
            ..LimitStatus::default()
        }
    });
    let mut statuses: Vec<_> = statuses.collect();
    for (route_id, route) in limits.reported.routes.iter() {
        for binding in &route.bindings {
            let limit_id = Some(LimitId::Reported(binding.quota_id));
            if let Ok(index) = statuses.binary_search_by_key(&limit_id, |status| status.limit_id) {
                statuses[index].route_ids.push(Some(route_id));
            }
        }
    }
    statuses
}

fn list_inferred_statuses(limits: &AccountLimits) -> impl Iterator<Item = LimitStatus> {
    limits.inferred.iter().rev().filter_map(|(limiter_id, scoped)| {
        let summary = scoped.limiter.get_summary()?;
        let (unit, limit, window) = match summary {
            InferredLimitSummary::Concurrency { limit } => {
                (Unit::ConcurrentRequests, f64::from(limit), None)
            }
            InferredLimitSummary::Window { limit, window } => {
                (Unit::Requests, f64::from(limit), Some(window))
            }
            InferredLimitSummary::Rate { per_second } => {
                // The limit is shown as a whole number, so the window takes up the fraction.
                let limit = per_second.round().max(1.0);
                (Unit::Requests, limit, Some(Seconds::new(limit / per_second)))
            }
        };
        let (limit_id, kind) = (Some(LimitId::Inferred(limiter_id)), LimitKind::Inferred(summary));
        Some(LimitStatus {
            limit_id,
            kind,
            unit,
            limit: Some(limit),
            window,
            ..LimitStatus::default()
        })
    })
}

fn list_configured_statuses(
    limits: &AccountLimits,
    now: Timestamp,
) -> impl Iterator<Item = LimitStatus> {
    limits.configured.iter().map(move |usage| {
        let rate = usage.limit.rate;
        LimitStatus {
            limit_id: Some(LimitId::Configured(usage.limit.id)),
            kind: LimitKind::Configured,
            unit: if rate.is_some() { usage.limit.unit } else { Unit::ConcurrentRequests },
            limit: rate.map(|(count, _)| count).or(usage.limit.concurrency).map(f64::from),
            window: rate.map(|(_, window)| window.into()),
            remaining: Some(usage.get_available(now)),
            reset_at: usage.get_expiry().filter(|&expires_at| expires_at > now),
            in_flight_count: usage.in_flight_count as usize,
            ..LimitStatus::default()
        }
    })
}
