//! What an origin's responses have shown about its revalidations.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::fast::FixedState;
use parking_lot::Mutex;
use quick_cache::unsync::Cache;

use super::cost::{CostEvidence, CountSample, Counter, RevalidationCost};
use super::pagination::Pagination;
use super::validator::Validator;
use crate::http_syntax::time::{YEAR, to_unix_time};
use crate::rate_headers::{Quota, RateLimitInfo, ThrottleStatus, Unit};

/// How many counts of one origin are kept. Only those of the jobs that are running matter.
const MAX_COUNTER_COUNT: usize = 256;

/// Which cost applies to a revalidation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CostClass {
    /// GitHub charges for a 304 only if the request has no credential.
    AnonymousEtag,
    AuthenticatedEtag,
    Manifest,
}

/// What is sent to the origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    /// The client's request.
    Plain,
    /// The client's request with `If-None-Match`.
    Conditional,
    /// A HEAD in place of the client's GET.
    Head,
}

/// The state of one origin.
pub struct OriginState {
    /// Replaced by each write, which ends the freshness of the responses that were requested before.
    pub generation: u64,
    /// Whether any ETag was a hash of its body. One that is not then probably covers only a part.
    pub has_hash_etags: bool,
    /// Whether a 304 has the `Link` of the 200, if one has shown that.
    pub repeats_link: Option<bool>,
    /// By [`CostClass`].
    costs: [RevalidationCost; 3],
    counters: Cache<u64, Counter>,
    /// The hash of the account that had the last response.
    last_account: u64,
}

impl OriginState {
    pub fn new(generation: u64) -> Self {
        // Docker Hub documents that a HEAD is not a pull.
        let costs = [Default::default(), Default::default(), RevalidationCost::assume_free()];
        let counters = Cache::new(MAX_COUNTER_COUNT);
        Self {
            generation,
            has_hash_etags: false,
            repeats_link: None,
            costs,
            counters,
            last_account: 0,
        }
    }

    pub fn get_cost(&mut self, class: CostClass) -> &mut RevalidationCost {
        &mut self.costs[class as usize]
    }

    /// Returns whether the origin has a quota, and a revalidation uses none of it.
    pub fn saves_quota(&mut self, class: CostClass) -> bool {
        self.get_cost(class).is_free() && !self.counters.is_empty()
    }

    /// Returns whether a confirmation would cover the whole response.
    pub fn can_confirm(&self, validator: Validator, pagination: Pagination) -> bool {
        match (validator, pagination) {
            // The response to a HEAD has every header.
            (Validator::ManifestDigest, _) => true,
            (Validator::OpaqueEtag, _) if self.has_hash_etags => false,
            (_, Pagination::Complete) => true,
            (_, Pagination::Possible) => self.repeats_link == Some(true),
            (_, Pagination::Present) => self.repeats_link != Some(false),
        }
    }
}

/// Records the counts in the responses to one request.
#[derive(Clone)]
pub struct CostObserver {
    pub(super) origin: Arc<Mutex<OriginState>>,
    pub(super) class: CostClass,
    /// The account's hash, which only tells counts apart.
    pub(super) account: Option<u64>,
}

impl CostObserver {
    /// Records the response to a request of `kind`, and returns whether it was free if it is a
    /// confirmation whose cost is known.
    pub fn observe_response(
        &self,
        now: SystemTime,
        kind: RequestKind,
        info: &RateLimitInfo,
    ) -> Option<bool> {
        let origin = &mut *self.origin.lock();
        let is_exhausted = info.quotas.iter().any(Quota::is_exhausted);
        if info.throttle != ThrottleStatus::NotThrottled {
            if kind != RequestKind::Plain && is_exhausted {
                origin.get_cost(self.class).record_throttle(now);
            }
            return None;
        }
        let account = FixedState::default().hash_one(info.quota_owner.as_ref().ok_or(self.account));
        // Accounts may share a quota, so another's response may be why this one's count fell.
        let is_consecutive = std::mem::replace(&mut origin.last_account, account) == account;
        let evidence = info.quotas.iter().filter_map(|quota| {
            let sample = build_sample(now, info, quota)?;
            let key = FixedState::default().hash_one((account, &quota.name, quota.limit));
            if let Some(mut counter) = origin.counters.get_mut(&key) {
                return Some(counter.observe_sample(now, sample));
            }
            origin.counters.insert(key, Counter::new(now, sample));
            Some(CostEvidence::Inconclusive)
        });
        let evidence: Vec<_> = evidence.collect();
        let is_confirmation = matches!(
            (kind, info.status),
            (RequestKind::Conditional, 304) | (RequestKind::Head, 200)
        );
        // Free requires every quota to be unchanged, and charged requires every one to fall.
        let combined = match (evidence.iter().min(), evidence.iter().max()) {
            (Some(CostEvidence::Charged), _) if is_consecutive => CostEvidence::Charged,
            (_, Some(&evidence)) => evidence.min(CostEvidence::Inconclusive),
            _ => CostEvidence::Inconclusive,
        };
        if !is_confirmation {
            return None;
        }
        let cost = origin.get_cost(self.class);
        cost.record_confirmation(now, combined, is_exhausted);
        (cost.is_free() || combined == CostEvidence::Charged).then_some(cost.is_free())
    }
}

fn build_sample(now: SystemTime, info: &RateLimitInfo, quota: &Quota) -> Option<CountSample> {
    let remaining = quota.remaining.filter(|_| quota.unit == Unit::Requests)?;
    let server_now = info.date.unwrap_or_else(|| to_unix_time(now));
    let reset_delay = quota.reset.map(|reset| reset.get_delay(server_now).min(YEAR));
    let refill_interval = quota.limit.and_then(|limit| {
        let (duration, unit_count) = match quota.window {
            Some(window) => (window, limit),
            None => (reset_delay?, limit.saturating_sub(remaining)),
        };
        Some(duration.div_f64(unit_count.max(1) as f64))
    });
    Some(CountSample { remaining, reset_at: reset_delay.map(|delay| now + delay), refill_interval })
}
