//! What each client group has used of each of an account's limits, on this instance.

use std::ops::AddAssign;

use super::request_usage::RequestUsage;
use super::status::UsageCounts;
use super::usage_window::{UsageWindow, WindowKind};
use crate::group_counts::GroupCounts;
use crate::pacing::account::AccountLimits;
use crate::pacing::charge::LimitId;
use crate::pacing::shares::{LimitOutline, Renewal};
use crate::time::{Seconds, Timestamp};

/// The window of a limit that has none, which matches the traffic history.
const DEFAULT_WINDOW: Seconds = Seconds::new(300.0);

/// The shares of a shorter window would change faster than a person can read them.
const MIN_SLIDING_WINDOW: Seconds = Seconds::new(60.0);

/// The usage of an account's limits.
#[derive(Default)]
pub struct QuotaUsage(Vec<LimitUsage>);

struct LimitUsage {
    /// `None` stands for requests that have no reported or configured limit.
    limit_id: Option<LimitId>,
    window: UsageWindow,
    groups: GroupCounts<WindowCounts>,
}

#[derive(Default)]
struct WindowCounts {
    /// Its `recent_cost` is that of the current window.
    counts: UsageCounts,
    previous_cost: f64,
}

impl AddAssign for WindowCounts {
    fn add_assign(&mut self, other: Self) {
        self.counts += other.counts;
        self.previous_cost += other.previous_cost;
    }
}

impl QuotaUsage {
    /// Counts a request of the client group `group_name` for each limit in its `usage`.
    pub fn record_request(
        &mut self,
        now: Timestamp,
        limits: &AccountLimits,
        group_name: &str,
        usage: &RequestUsage,
    ) {
        for &(limit_id, cost) in &usage.costs {
            let is_configured = matches!(limit_id, Some(LimitId::Configured(_)));
            let counts = UsageCounts {
                requests: 1,
                cost,
                recent_cost: cost,
                held_s: usage.queue_time.get(),
                refused: usage.is_rejected.into(),
                cache_hits: usage.is_cache_hit.into(),
                quota_saved: (usage.has_saved_quota && !is_configured).into(),
            };
            let LimitUsage { window, groups, .. } = self.get_or_insert(now, limits, limit_id);
            if let Some(fraction) =
                window.advance_to(now, || get_window_kind(now, limits, limit_id))
            {
                for group in groups.values_mut() {
                    group.previous_cost = fraction * std::mem::take(&mut group.counts.recent_cost);
                }
            }
            let group_usage = WindowCounts { counts, previous_cost: 0.0 };
            groups.add_counts(group_name, group_usage);
        }
    }

    /// Returns each client group's usage of a limit.
    pub fn iter_groups(
        &self,
        now: Timestamp,
        limit_id: Option<LimitId>,
    ) -> impl Iterator<Item = (&str, UsageCounts)> {
        let limit = self.0.iter().find(|limit| limit.limit_id == limit_id);
        limit.into_iter().flat_map(move |LimitUsage { window, groups, .. }| {
            groups.iter().map(move |(name, WindowCounts { counts, previous_cost })| {
                let recent_cost = window.estimate_cost(now, counts.recent_cost, *previous_cost);
                (name, UsageCounts { recent_cost, ..*counts })
            })
        })
    }

    fn get_or_insert(
        &mut self,
        now: Timestamp,
        limits: &AccountLimits,
        limit_id: Option<LimitId>,
    ) -> &mut LimitUsage {
        let search =
            |usages: &[LimitUsage]| usages.binary_search_by_key(&limit_id, |usage| usage.limit_id);
        let index = search(&self.0).unwrap_or_else(|_| {
            self.0.retain(|usage| is_limit_known(limits, usage.limit_id));
            let (Ok(index) | Err(index)) = search(&self.0);
            // Most accounts never get a second limit.
            self.0.reserve_exact(1);
            let (window, groups) = (UsageWindow::new(now), GroupCounts::default());
            self.0.insert(index, LimitUsage { limit_id, window, groups });
            index
        });
        &mut self.0[index]
    }
}

fn is_limit_known(limits: &AccountLimits, limit_id: Option<LimitId>) -> bool {
    match limit_id {
        Some(LimitId::Reported(quota_id)) => limits.reported.quotas.get(quota_id).is_some(),
        Some(LimitId::Configured(limit_id)) => limits.configured.get(limit_id).is_some(),
        _ => true,
    }
}

fn get_window_kind(
    now: Timestamp,
    limits: &AccountLimits,
    limit_id: Option<LimitId>,
) -> WindowKind {
    match limit_id.and_then(|limit_id| limits.read_shares().get_outline(now, limit_id, 0.0)) {
        Some(LimitOutline { renewal: Renewal::Reset(reset_at), .. }) => WindowKind::Fixed(reset_at),
        Some(outline) => WindowKind::Sliding(outline.window.max(MIN_SLIDING_WINDOW)),
        None => WindowKind::Sliding(DEFAULT_WINDOW),
    }
}
