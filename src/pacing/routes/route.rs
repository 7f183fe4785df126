//! A path pattern, and the limits that its responses report.

use smallvec::SmallVec;

use super::path_pattern::PathPattern;
use crate::ids::QuotaId;
use crate::pacing::primitives::pause::Pause;
use crate::pacing::primitives::rtt::RttEstimator;
use crate::pacing::reported::CostEstimator;
use crate::pacing::request_info::StaticLimit;
use crate::time::Timestamp;

/// A quota is unbound from a route after this many consecutive responses without it. Some servers
/// report only their tightest quota, so one miss proves nothing.
const MAX_MISS_COUNT: u8 = 12;

/// The same for a route whose responses report one of several quotas at random.
const MAX_VARIABLE_MISS_COUNT: u8 = 64;

/// A contradicted route matches exactly again after this many consistent responses.
const REQUIRED_CONFIRMATION_COUNT: u8 = 8;

/// How well a response shows which quotas its request uses, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QuotaEvidence {
    /// Each quota is new, or shows the usage of requests to other paths.
    Conclusive,
    /// A known quota applies to this path, but nothing shows that it is the counter of other paths:
    /// this path's requests may have exhausted it alone, or it has reset since their responses.
    PathOnly,
    /// A known quota shows no more usage than this path's requests explain, or an earlier reset, as a
    /// separate one would.
    Ambiguous,
}

/// A pattern of requests whose responses report the same quotas.
#[derive(Clone, Debug)]
pub struct Route {
    pub pattern: PathPattern,
    pub bindings: SmallVec<QuotaBinding, 2>,
    /// The limits that responses declare without reporting how much remains.
    pub declared_limits: Vec<StaticLimit>,
    /// The pause that a successful response asked for.
    pub pause: Pause,
    pub last_response_at: Timestamp,
    /// The round-trip time of its successful requests.
    pub rtt: RttEstimator,
    /// Whether it shares a quota with other routes without [`QuotaEvidence::Conclusive`] evidence.
    pub(crate) is_provisional: bool,
    pub(crate) response_count: u32,
    /// Whether the path does not determine the quota, so that a request must fit all bindings.
    pub(crate) has_variable_quota: bool,
    pub(crate) pending_confirmation_count: u8,
    /// Whether a response has shown its quota as exhausted, so that a probe would be throttled.
    pub(crate) has_reached_limit: bool,
}

/// A route's use of one quota.
#[derive(Clone, Copy, Debug)]
pub struct QuotaBinding {
    pub quota_id: QuotaId,
    pub cost: CostEstimator,
    pub(crate) miss_count: u8,
}

impl Route {
    pub fn new(now: Timestamp, pattern: PathPattern) -> Self {
        Self {
            pattern,
            bindings: SmallVec::new(),
            declared_limits: Vec::new(),
            pause: Pause::default(),
            last_response_at: now,
            rtt: RttEstimator::default(),
            is_provisional: true,
            response_count: 0,
            has_variable_quota: false,
            pending_confirmation_count: 0,
            has_reached_limit: false,
        }
    }

    pub fn list_quota_ids(&self) -> impl Iterator<Item = QuotaId> {
        self.bindings.iter().map(|binding| binding.quota_id)
    }

    pub fn uses_quota(&self, quota_id: QuotaId) -> bool {
        self.bindings.iter().any(|binding| binding.quota_id == quota_id)
    }

    /// Returns whether the route uses all of `quota_ids` and no other quota.
    pub fn has_quota_set(&self, quota_ids: &[QuotaId]) -> bool {
        self.bindings.len() == quota_ids.len() && quota_ids.iter().all(|&id| self.uses_quota(id))
    }

    /// Returns whether a response to `path` that reports `quota_ids` belongs to this route.
    pub fn accepts_response(&self, path: &PathPattern, quota_ids: &[QuotaId]) -> bool {
        self.has_quota_set(quota_ids)
            || self.has_variable_quota
            || self.is_provisional
            || self.pattern == *path
    }

    pub fn is_confirmed(&self) -> bool {
        self.pending_confirmation_count == 0 && !self.is_provisional
    }

    /// Records that a path which the pattern matches has reported other quotas.
    pub fn record_contradiction(&mut self) {
        self.pending_confirmation_count = REQUIRED_CONFIRMATION_COUNT;
    }

    /// Records that an inconclusive response has made it share a quota with another route.
    pub fn record_ambiguous_sharing(&mut self) {
        self.is_provisional |= !self.has_reached_limit;
    }

    /// Records that the same pattern has led to different quotas.
    pub fn mark_quota_variable(&mut self) {
        self.has_variable_quota = true;
        self.pending_confirmation_count = 0;
    }

    /// Records a response that reports `quota_ids`. Returns whether that changes which limits
    /// apply to the route's requests.
    pub fn record_response(
        &mut self,
        now: Timestamp,
        quota_ids: &[QuotaId],
        evidence: QuotaEvidence,
    ) -> bool {
        self.last_response_at = now;
        self.response_count = self.response_count.saturating_add(1);
        let mut has_changed = self.pending_confirmation_count == 1;
        self.pending_confirmation_count = self.pending_confirmation_count.saturating_sub(1);

        let max_miss_count = if self.is_provisional {
            1
        } else if self.has_variable_quota {
            MAX_VARIABLE_MISS_COUNT
        } else {
            MAX_MISS_COUNT
        };
        if self.is_provisional && evidence != QuotaEvidence::Ambiguous {
            self.is_provisional = false;
            has_changed = true;
        }
        self.bindings.retain_mut(|binding| {
            let is_reported = quota_ids.contains(&binding.quota_id);
            binding.miss_count = if is_reported { 0 } else { binding.miss_count + 1 };
            has_changed |= binding.miss_count >= max_miss_count;
            binding.miss_count < max_miss_count
        });
        for &quota_id in quota_ids {
            if !self.uses_quota(quota_id) {
                self.bindings.push(QuotaBinding {
                    quota_id,
                    cost: CostEstimator::default(),
                    miss_count: 0,
                });
                has_changed = true;
            }
        }
        has_changed
    }
}
