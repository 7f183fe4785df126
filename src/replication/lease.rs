//! The part of a plentiful limit that an instance may use without a sync.

use std::collections::BTreeMap;

use super::entry::Member;
use crate::pacing::charge::{Charge, LimitId};
use crate::pacing::scheduler::PendingRequest;
use crate::pacing::shares::ClientShare;
use crate::time::Timestamp;

/// A lease is this many times what was used of the last one, so that it outlasts a rising load.
const LEASE_GROWTH: f64 = 4.0;

/// A lease keeps this fraction of the last one, so that a short idle time does not end it.
const LEASE_DECAY: f64 = 0.75;

/// The bounds on a lease, as fractions of what the instance could lease.
const MIN_LEASE_FRACTION: f64 = 0.02;
const MAX_LEASE_FRACTION: f64 = 0.25;

/// A lease for fewer requests than this would need a sync for each of them anyway.
const MIN_LEASE_REQUEST_COUNT: f64 = 2.0;

/// An instance's use of each limit since the last sync.
#[derive(Debug, Default)]
pub struct Lease {
    items: BTreeMap<LimitId, LeaseItem>,
    /// Saves a scan of `items`, which has every quota that is in use.
    is_low: bool,
}

#[derive(Debug, Default)]
struct LeaseItem {
    granted: f64,
    /// The part of `granted` that the store is known to hold, which is all that may be used.
    confirmed: f64,
    used: f64,
    last_cost: f64,
    last_used_at: Option<Timestamp>,
    terms: LeaseTerms,
}

impl LeaseItem {
    fn is_low(&self) -> bool {
        2.0 * self.used >= self.granted
    }
}

/// What restricted the last request that used a limit, and so probably restricts the next.
#[derive(Debug, Default)]
pub struct LeaseTerms {
    pub reserve_fraction: f64,
    pub share: ClientShare,
}

impl Lease {
    pub fn covers_charge(&self, charge: &Charge) -> bool {
        self.items
            .get(&charge.limit_id)
            .is_some_and(|item| item.used + charge.cost <= item.confirmed)
    }

    pub fn record_charge(&mut self, now: Timestamp, charge: Charge, request: &PendingRequest) {
        let item = self.items.entry(charge.limit_id).or_default();
        item.used += charge.cost;
        (item.last_cost, item.last_used_at) = (charge.cost, Some(now));
        item.terms =
            LeaseTerms { reserve_fraction: request.reserve_fraction, share: request.profile.share };
        self.is_low |= item.is_low();
    }

    /// Returns whether half of the lease on some limit is used, or none was granted.
    pub fn is_low(&self) -> bool {
        self.is_low
    }

    /// Takes a new lease on each limit that was used after `used_since`, and returns the amounts.
    /// `get_leasable` returns how much of a limit can be leased on the given terms.
    pub fn renew(
        &mut self,
        used_since: Timestamp,
        get_leasable: impl Fn(LimitId, &LeaseTerms) -> f64,
    ) -> Vec<(LimitId, f64)> {
        self.items.retain(|_, item| item.last_used_at > Some(used_since));
        for (&limit_id, item) in &mut self.items {
            let cost = item.last_cost;
            let leasable = get_leasable(limit_id, &item.terms);
            let demand = (LEASE_GROWTH * item.used.max(cost)).max(item.granted * LEASE_DECAY);
            let granted =
                demand.clamp(MIN_LEASE_FRACTION * leasable, MAX_LEASE_FRACTION * leasable).floor();
            item.granted = if granted < MIN_LEASE_REQUEST_COUNT * cost { 0.0 } else { granted };
            item.confirmed = (item.confirmed - item.used).min(item.granted);
            item.used = 0.0;
        }
        self.is_low = self.items.values().any(LeaseItem::is_low);
        let grants = self.items.iter().map(|(&limit_id, item)| (limit_id, item.granted));
        grants.filter(|&(_, granted)| granted > 0.0).collect()
    }

    /// Records that the store holds the amounts which [`Self::renew`] returned.
    pub fn confirm_renewal(&mut self) {
        self.items.values_mut().for_each(|item| item.confirmed = item.granted);
    }
}

/// What the other members had leased at the latest sync, which they may use unseen.
#[derive(Debug, Default)]
pub struct OtherLeases(Vec<(LimitId, f64)>);

impl OtherLeases {
    pub fn new(other_members: &[Member]) -> Self {
        Self(other_members.iter().flat_map(|member| &member.lease).copied().collect())
    }

    pub fn sum_amounts(&self, limit_id: LimitId) -> f64 {
        self.0.iter().filter(|lease| lease.0 == limit_id).map(|lease| lease.1).sum()
    }
}
