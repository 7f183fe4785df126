//! Whether an instance may send a request that its copy of the limits admits.

use super::fair_share::build_demand;
use super::replica::{Replica, StoreState};
use crate::pacing::account::AccountLimits;
use crate::pacing::charge::{AdmissionContext, Charge, Charges, LimitDelay, LimitId};
use crate::pacing::delay::{Delay, DelayReason};
use crate::pacing::routes::RouteMatch;
use crate::pacing::scheduler::PendingRequest;
use crate::time::Timestamp;

/// One request on one instance.
pub struct AdmissionCheck<'a> {
    pub replica: &'a Replica,
    pub now: Timestamp,
    pub limits: &'a AccountLimits,
    pub request: &'a PendingRequest,
    pub charges: &'a Charges,
    pub context: &'a AdmissionContext<'a>,
}

impl AdmissionCheck<'_> {
    /// Returns a delay unless a fair share, a lease or an offline share covers the request.
    pub fn find_delay(&self) -> Option<LimitDelay> {
        if self.context.is_at_deadline && self.iter_shared_charges().next().is_none() {
            return None;
        }
        let offline_delay = self.check_offline_share();
        if offline_delay.is_some() || self.replica.store_state != StoreState::Connected {
            return offline_delay;
        }
        if !self.replica.pending_imports.is_empty() {
            return Some(build_sync_delay(LimitId::Pause, None));
        }
        self.check_restore_probe().or_else(|| {
            let limit_id = self.find_leased_allowance().or_else(|| self.find_uncovered_limit())?;
            Some(build_sync_delay(limit_id, None))
        })
    }

    /// Returns the charges to limits that the instances divide. At its deadline a request may risk
    /// a throttle, but never exceed a configured limit.
    fn iter_shared_charges(&self) -> impl Iterator<Item = &Charge> {
        self.charges.items.iter().filter(|charge| {
            self.limits.is_limit_consumable(charge.limit_id)
                && (!self.context.is_at_deadline
                    || matches!(charge.limit_id, LimitId::Configured(_)))
        })
    }

    fn check_offline_share(&self) -> Option<LimitDelay> {
        let Self { replica, now, limits, context, .. } = *self;
        if context.instance_count <= 1 {
            return None;
        }
        let ready_times =
            self.iter_shared_charges().filter_map(|&Charge { limit_id, cost, .. }| {
                let total_cost = cost * f64::from(context.instance_count);
                let share = &replica.offline_share;
                Some((share.predict_available_at(now, limits, limit_id, total_cost)?, limit_id))
            });
        let (ready_at, limit_id) = ready_times.max().filter(|&(ready_at, _)| ready_at > now)?;
        let ready_at = replica.grace_period.map_or(ready_at, |grace| ready_at.min(grace.ends_at));
        Some(build_sync_delay(limit_id, Some(ready_at)))
    }

    fn check_restore_probe(&self) -> Option<LimitDelay> {
        let ends_at = (self.replica.restore_probe_ends_at)
            .filter(|&ends_at| self.now < ends_at && self.limits.attempts.len() > 0)?;
        let charge = (self.iter_shared_charges())
            .find(|charge| matches!(charge.limit_id, LimitId::Reported(_)))?;
        let delay = Delay::until_response(Some(ends_at), DelayReason::Probing);
        Some(LimitDelay::new(charge.limit_id, delay))
    }

    /// Returns a limit whose allowance the client group may be using through other members' leases.
    fn find_leased_allowance(&self) -> Option<LimitId> {
        let Self { replica, now, limits, request, context, .. } = *self;
        let share = &request.profile.share;
        let charge = self.iter_shared_charges().find(|charge| {
            let leased = replica.other_leases.sum_amounts(charge.limit_id);
            leased > 0.0
                && charge.min_cost > 0.0
                && limits
                    .read_shares()
                    .get_allowance(now, charge.limit_id, share, context.reserve_fraction)
                    .is_some_and(|allowance| allowance - leased < charge.min_cost)
        });
        Some(charge?.limit_id)
    }

    /// Returns a limit that the fair share does not cover or, between syncs, the lease.
    fn find_uncovered_limit(&self) -> Option<LimitId> {
        let Self { replica, now, limits, request, charges, context } = *self;
        let mut shared_charges = self.iter_shared_charges();
        let charge = if let Some(fair_share) = &replica.fair_share {
            shared_charges.find(|&&Charge { limit_id, cost, .. }| {
                let available = limits.get_available(now, limit_id, context.reserve_fraction);
                let (demand, leased) =
                    (build_demand(limit_id, request), replica.other_leases.sum_amounts(limit_id));
                !fair_share.allows_cost(now, demand, cost, available, leased)
            })
        } else if replica.is_lease_valid(now) && charges.route_match != RouteMatch::default() {
            shared_charges
                .find(|charge| context.is_evenly_paced || !replica.lease.covers_charge(charge))
        } else {
            // Only a sync can show which limits apply.
            return Some(LimitId::Pause);
        };
        Some(charge?.limit_id)
    }
}

fn build_sync_delay(limit_id: LimitId, timeout: Option<Timestamp>) -> LimitDelay {
    LimitDelay::new(limit_id, Delay::until_response(timeout, DelayReason::WaitingForSync))
}
