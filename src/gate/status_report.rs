//! Collects the accounts' state into a [`Status`].

use std::cmp::Reverse;

use compact_str::CompactString;
use foldhash::HashMap;

use super::account::Account;
use super::account_state::AccountState;
use super::registry::AccountRegistry;
use super::status::{ClientQueueStatus, QuotaLabels, QuotaStatus, Status};
use super::store_connection::StoreConnection;
use crate::group_counts::{MAX_LISTED_GROUP_COUNT, OTHER_GROUP};
use crate::ids::RouteId;
use crate::pacing::DelayReason;
use crate::pacing::account::{LimitKind, LimitStatus, list_limit_statuses};
use crate::pacing::charge::LimitId;
use crate::pacing::inferred::InferredLimitSummary;
use crate::pacing::reported::ModelKind;
use crate::replication::count_local_attempts;
use crate::time::{Seconds, Timestamp};

/// How many of a quota's clients are listed by name.
const MAX_LISTED_CLIENT_COUNT: usize = 50;

/// After this many pairs of client group and quota, no further quota has its usage listed.
const MAX_LISTED_USAGE_COUNT: usize = 2000;

/// A limit that is not reported shows a model only if it has at most this many routes. With more,
/// it probably covers several models.
const MAX_MODEL_ROUTE_COUNT: usize = 2;

/// The waiting requests of one row.
#[derive(Clone, Default)]
struct Backlog<'a> {
    client_counts: HashMap<&'a str, usize>,
    delays: Vec<(DelayReason, Option<Timestamp>)>,
}

/// Returns the totals, and the state of at most `max_quota_count` quotas.
pub fn build_status(registry: &AccountRegistry, max_quota_count: usize) -> Status {
    let services = &registry.services;
    let store = services.store.as_ref().and_then(StoreConnection::get_status);
    let mut status = Status {
        waiting: services.queue_capacity.lock().get_used_count(),
        store,
        ..Status::default()
    };
    let mut ranked_accounts = Vec::new();
    let mut client_counts = HashMap::<CompactString, usize>::default();
    for account in registry.list_accounts() {
        let assignment = account.origin_group.grouper.lock().get_assignment(account.id);
        let state = account.state.lock();
        if state.is_idle()
            && assignment.is_some_and(|assignment| assignment.account_id != account.id)
        {
            continue;
        }
        status.tracked += state.scheduler.limits.reported.quotas.len().max(1);
        status.in_flight += count_local_attempts(&state.scheduler);
        let retries = state.scheduler.iter_retries().map(|request| (request.get_group_name(), 1));
        for (client, count) in
            state.scheduler.iter_queues().flat_map(|queue| queue.iter_clients()).chain(retries)
        {
            *client_counts.entry(client.into()).or_default() += count;
        }
        let rank = Reverse((state.scheduler.count_waiting(), state.last_used_at));
        drop(state);
        ranked_accounts.push((rank, account));
    }
    status.client_queues = list_client_queues(client_counts, MAX_LISTED_GROUP_COUNT);
    ranked_accounts.sort_unstable_by_key(|&(rank, _)| rank);

    let now = services.clock.now();
    let mut usage_budget = MAX_LISTED_USAGE_COUNT;
    let quotas = ranked_accounts
        .iter()
        .flat_map(|(_, account)| list_quota_statuses(account, now, &mut usage_budget));
    status.quotas = quotas.take(max_quota_count).collect();
    status.quotas.sort_by_key(|quota| quota.waiters.is_empty());
    status.tracked = status.tracked.max(status.quotas.len());
    status
}

fn list_quota_statuses(
    account: &Account,
    now: Timestamp,
    usage_budget: &mut usize,
) -> Vec<QuotaStatus> {
    let digest = account.get_credential_digest().map(|hash| format!("{:08x}", hash >> 32));
    let state = account.state.lock();
    let limits = list_limit_statuses(&state.scheduler.limits, now);
    let backlogs = collect_backlogs(&state, &limits);
    let mut name_counts = HashMap::default();
    let quotas = limits.iter().zip(backlogs).map(|(limit, backlog)| {
        let label = state.history.find_label(&limit.route_ids).cloned().unwrap_or_default();
        let has_one_model = matches!(limit.kind, LimitKind::Reported(_))
            || limit.route_ids.len() <= MAX_MODEL_ROUTE_COUNT;
        let model = label.model.filter(|_| has_one_model);
        let name = limit
            .name
            .clone()
            .or(label.path)
            .unwrap_or_else(|| get_default_name(limit.kind).into());
        let name_count = *name_counts
            .entry((name.clone(), model.clone(), limit.unit))
            .and_modify(|count| *count += 1)
            .or_insert(1);
        // A delay with a known end comes first.
        let first_delay =
            backlog.delays.iter().min_by_key(|(_, ready_at)| (ready_at.is_none(), *ready_at));
        // Requests with no limit of their own are in the row that has their traffic history.
        let usage_key = if limit.route_ids.contains(&None) { None } else { limit.limit_id };
        let is_usage_listed = *usage_budget > 0;
        let usage = state.usage.iter_groups(now, usage_key).filter(|_| is_usage_listed);
        let usage = usage.inspect(|_| *usage_budget = usage_budget.saturating_sub(1));
        QuotaStatus {
            labels: QuotaLabels {
                origin: account.origin.to_string(),
                account: digest.clone(),
                model: model.map(Into::into),
                name: if name_count == 1 { name.into() } else { format!("{name} #{name_count}") },
                unit: limit.unit,
            },
            kind: get_kind_label(limit.kind).into(),
            limit: limit.limit.map(|limit| limit as u64),
            window_s: limit.window.map(Seconds::get),
            remaining: limit.remaining.map(|remaining| remaining as u64),
            reset_s: limit.reset_at.map(|reset_at| (reset_at - now).get()),
            in_flight: limit.in_flight_count,
            reason: first_delay.map(|&(reason, _)| reason),
            next_s: first_delay.and_then(|&(_, ready_at)| Some((ready_at? - now).get().max(0.0))),
            drain_s: first_delay
                .and(limit.limit_id)
                .and_then(|limit_id| state.scheduler.estimate_drain_time(now, limit_id))
                .map(Seconds::get),
            usage: usage.map(|(client, counts)| (client.into(), counts)).collect(),
            waiters: list_client_queues(backlog.client_counts, MAX_LISTED_CLIENT_COUNT),
            history: state.history.sum_traffic(now, &limit.route_ids),
        }
    });
    let mut quotas: Vec<_> = quotas.collect();
    quotas.sort_by_key(|quota| quota.waiters.is_empty());
    quotas
}

/// Returns the backlog of each of `limits`. A request is listed under the limit that delays it if
/// that has a row, and otherwise under the rows of its route.
fn collect_backlogs<'a>(state: &'a AccountState, limits: &[LimitStatus]) -> Vec<Backlog<'a>> {
    let mut route_rows = HashMap::<Option<RouteId>, Vec<usize>>::default();
    let mut limit_rows = HashMap::<LimitId, [usize; 1]>::default();
    for (row_index, limit) in limits.iter().enumerate() {
        limit
            .route_ids
            .iter()
            .for_each(|&route_id| route_rows.entry(route_id).or_default().push(row_index));
        limit_rows.extend(limit.limit_id.map(|limit_id| (limit_id, [row_index])));
    }
    let find_rows = |limit_id: Option<LimitId>, route_id| {
        let limit_row = limit_id.and_then(|limit_id| limit_rows.get(&limit_id)).map(|row| &row[..]);
        limit_row.or_else(|| route_rows.get(&route_id).map(Vec::as_slice)).unwrap_or(&[0])
    };

    let (scheduler, mut backlogs) = (&state.scheduler, vec![Backlog::default(); limits.len()]);
    for queue in scheduler.iter_queues() {
        for &row_index in
            find_rows(queue.delay.map(|delay| delay.limit_id), queue.route_match.route_id)
        {
            let backlog = &mut backlogs[row_index];
            queue.iter_clients().for_each(|(client, count)| {
                *backlog.client_counts.entry(client).or_default() += count
            });
            backlog.delays.extend(
                queue.delay.map(|delay| (delay.delay.reason, delay.delay.ready.get_wake_time())),
            );
        }
    }
    for request in scheduler.iter_retries() {
        for &row_index in find_rows(
            None,
            scheduler.limits.reported.routes.match_path(&request.profile.path).route_id,
        ) {
            let backlog = &mut backlogs[row_index];
            *backlog.client_counts.entry(request.get_group_name()).or_default() += 1;
            backlog
                .delays
                .extend(request.retry_time.map(|time| (time.reason, Some(time.ready_at))));
        }
    }
    backlogs
}

/// Lists the `max_count` longest queues, and the sum of the others.
fn list_client_queues(
    client_counts: HashMap<impl Ord + Into<String>, usize>,
    max_count: usize,
) -> Vec<ClientQueueStatus> {
    let mut counts: Vec<_> =
        client_counts.into_iter().map(|(client, count)| (Reverse(count), client)).collect();
    counts.sort_unstable();
    let other_count = counts.iter().skip(max_count).map(|(count, _)| count.0).sum();
    let queues = counts.into_iter().take(max_count).map(|(count, client)| (client.into(), count.0));
    queues
        .chain((other_count > 0).then(|| (OTHER_GROUP.into(), other_count)))
        .map(|(client, requests)| ClientQueueStatus { client, requests })
        .collect()
}

fn get_default_name(kind: LimitKind) -> &'static str {
    if kind == LimitKind::Configured { "rule" } else { "/" }
}

fn get_kind_label(kind: LimitKind) -> &'static str {
    match kind {
        LimitKind::Reported(ModelKind::FixedWindow) => "window",
        LimitKind::Reported(ModelKind::TokenBucket) => "refilling",
        LimitKind::Reported(ModelKind::SlidingLog) => "sliding log",
        LimitKind::Reported(ModelKind::SlidingCounter) => "sliding counter",
        LimitKind::Reported(ModelKind::CountOnly) => "count only",
        LimitKind::Inferred(InferredLimitSummary::Concurrency { .. }) => "learned concurrency",
        LimitKind::Inferred(InferredLimitSummary::Rate { .. }) => "learned rate",
        LimitKind::Inferred(InferredLimitSummary::Window { .. }) => "learned window",
        LimitKind::Configured => "configured",
        LimitKind::Unknown => "none reported",
    }
}
