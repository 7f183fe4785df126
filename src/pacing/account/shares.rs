//! Applies the client groups' shares to an account's reported and static limits.

use smallvec::SmallVec;

use super::attempts::Attempt;
use super::reported_limits::ReportedLimits;
use crate::ids::QuotaId;
use crate::pacing::charge::{AdmissionContext, Charge, Charges, LimitDelay, LimitId};
use crate::pacing::delay::DelayReason;
use crate::pacing::routes::MatchKind;
use crate::pacing::shares::{Allowance, ClientShare, GroupTable, LimitOutline};
use crate::pacing::static_limits::StaticLimits;
use crate::rate_headers::RateLimitInfo;
use crate::time::{Seconds, Timestamp};

/// Reads the limits of one account that client groups share.
#[derive(Clone, Copy)]
pub struct ShareReader<'a> {
    pub(super) reported: &'a ReportedLimits,
    pub(super) configured: &'a StaticLimits,
    pub(super) declared: &'a StaticLimits,
    pub(super) rtt: Seconds,
}

impl<'a> ShareReader<'a> {
    /// Returns how much of a limit a client with `share` may use, if other groups restrict that.
    pub fn get_allowance(
        self,
        now: Timestamp,
        limit_id: LimitId,
        share: &ClientShare,
        reserve_fraction: f64,
    ) -> Option<f64> {
        Some(self.build_allowance(now, limit_id, share, reserve_fraction)?.get_amount())
    }

    /// Returns the state of a reported quota or a static rate, above `reserve_fraction`.
    pub fn get_outline(
        self,
        now: Timestamp,
        limit_id: LimitId,
        reserve_fraction: f64,
    ) -> Option<LimitOutline<'a>> {
        match limit_id {
            LimitId::Reported(id) => {
                self.reported.quotas.get(id)?.get_outline(now, self.rtt, reserve_fraction)
            }
            LimitId::Configured(id) => self.configured.get(id)?.get_outline(now, self.rtt),
            LimitId::Declared(id) => self.declared.get(id)?.get_outline(now, self.rtt),
            LimitId::Inferred(_) | LimitId::Discovery(_) | LimitId::Pause => None,
        }
    }

    /// Returns the delays that other groups' shares, and the client's own cap, cause.
    pub fn check_shares(
        self,
        now: Timestamp,
        share: &ClientShare,
        charges: &Charges,
        context: &AdmissionContext<'_>,
    ) -> impl Iterator<Item = LimitDelay> {
        let is_path_known = charges.route_match.kind == MatchKind::Exact;
        charges.items.iter().filter(|charge| charge.min_cost > 0.0).filter_map(move |charge| {
            let limit_id = charge.limit_id;
            let allowance = self.build_allowance(now, limit_id, share, context.reserve_fraction)?;
            let (delay, capacity) = allowance.check_cost(charge.min_cost, context)?;
            // A request to an unknown path may use another quota. If it does use this one, a fair
            // share makes up for that later, whereas a reserve or a cap would be exceeded.
            let is_inherited = !is_path_known && !matches!(limit_id, LimitId::Configured(_));
            if is_inherited
                && (delay.reason == DelayReason::FairShare || allowance.allows_path_probe())
            {
                return None;
            }
            Some(LimitDelay { capacity: Some(capacity), ..LimitDelay::new(limit_id, delay) })
        })
    }

    /// Returns what each quota of `attempt` will have available if the attempt is charged.
    pub fn list_expected_amounts(self, now: Timestamp, attempt: &Attempt) -> Vec<(QuotaId, f64)> {
        (self.reported.list_quotas(attempt.charges.route_match))
            .map(|(binding, quota)| (binding.quota_id, quota.estimator.get_available(now)))
            .collect()
    }

    /// Returns the charges that `attempt` has incurred, according to its response `info`.
    pub fn list_actual_charges(
        self,
        attempt: &Attempt,
        info: &RateLimitInfo,
    ) -> SmallVec<Charge, 2> {
        (self.reported.list_quotas(attempt.charges.route_match))
            .filter(|(_, quota)| quota.is_charged_for(info))
            .map(|(binding, quota)| quota.compute_usual_charge(binding, &attempt.profile))
            .collect()
    }

    fn build_allowance(
        self,
        now: Timestamp,
        limit_id: LimitId,
        share: &'a ClientShare,
        reserve_fraction: f64,
    ) -> Option<Allowance<'a>> {
        let table = match limit_id {
            LimitId::Reported(id) => &self.reported.quotas.get(id)?.groups,
            LimitId::Configured(id) => &self.configured.get(id)?.groups,
            LimitId::Declared(id) => &self.declared.get(id)?.groups,
            LimitId::Inferred(_) | LimitId::Discovery(_) | LimitId::Pause => return None,
        };
        if !table.applies_to(share) {
            return None;
        }
        Some(Allowance {
            table,
            outline: self.get_outline(now, limit_id, reserve_fraction)?,
            share,
        })
    }
}

/// Records each client group's usage of those limits.
pub struct ShareWriter<'a> {
    pub(super) reported: &'a mut ReportedLimits,
    pub(super) configured: &'a mut StaticLimits,
    pub(super) declared: &'a mut StaticLimits,
    pub(super) rtt: Seconds,
}

impl ShareWriter<'_> {
    /// Records that a request with `share` is queued for a limit.
    pub fn record_waiting(&mut self, now: Timestamp, limit_id: LimitId, share: &ClientShare) {
        self.update_groups(now, limit_id, share, |groups, outline| {
            groups.record_waiting(outline, share);
        });
    }

    /// Adds `charge`, of a request that arrived at `arrived_at`, to the usage of its group.
    pub fn record_usage(
        &mut self,
        now: Timestamp,
        arrived_at: Timestamp,
        share: &ClientShare,
        charge: &Charge,
        match_kind: MatchKind,
    ) {
        if charge.min_cost > 0.0 {
            self.update_groups(now, charge.limit_id, share, |groups, outline| {
                let is_path_known = match_kind == MatchKind::Exact;
                groups.record_send(outline, share, charge.min_cost, arrived_at, is_path_known);
            });
        }
    }

    /// Removes `charge` from the usage of the group of `share`.
    pub fn refund_usage(&mut self, share: &ClientShare, charge: &Charge) {
        if let Some(groups) = self.get_groups_mut(charge.limit_id) {
            groups.refund_cost(share, charge.min_cost);
        }
    }

    /// Records whether a 304 was charged, by the `expected_amounts` from before its response.
    pub fn measure_revalidation(&mut self, now: Timestamp, expected_amounts: &[(QuotaId, f64)]) {
        for &(quota_id, expected) in expected_amounts {
            if let Some(quota) = self.reported.quotas.get_mut(quota_id) {
                quota.groups.is_revalidation_charged =
                    quota.estimator.get_available(now) <= expected;
            }
        }
    }

    /// Corrects the usage of a group, once a response shows which quotas its request has used.
    pub fn settle_usage(
        &mut self,
        now: Timestamp,
        share: &ClientShare,
        reserved_charges: &[Charge],
        actual_charges: &[Charge],
    ) {
        let counted_charges: SmallVec<Charge, 2> = (reserved_charges.iter().copied())
            .filter(|charge| {
                matches!(charge.limit_id, LimitId::Reported(_)) && charge.min_cost > 0.0
            })
            .collect();
        let is_missing = |charges: &[Charge], charge: &Charge| {
            charges.iter().all(|other| other.limit_id != charge.limit_id)
        };
        for charge in counted_charges.iter().filter(|charge| is_missing(actual_charges, charge)) {
            self.refund_usage(share, charge);
        }
        for charge in actual_charges.iter().filter(|charge| is_missing(&counted_charges, charge)) {
            self.record_usage(now, now, share, charge, MatchKind::Exact);
        }
    }

    fn update_groups(
        &mut self,
        now: Timestamp,
        limit_id: LimitId,
        share: &ClientShare,
        update: impl FnOnce(&mut GroupTable, &LimitOutline<'_>),
    ) {
        // The outline borrows the limit, so the table leaves it for the update.
        let groups = self.get_groups_mut(limit_id).filter(|groups| groups.applies_to(share));
        let Some(mut groups) = groups.map(std::mem::take) else { return };
        let Self { reported, configured, declared, rtt } = self;
        let reader = ShareReader { reported, configured, declared, rtt: *rtt };
        if let Some(outline) = reader.get_outline(now, limit_id, 0.0) {
            update(&mut groups, &outline);
        }
        if let Some(slot) = self.get_groups_mut(limit_id) {
            *slot = groups;
        }
    }

    fn get_groups_mut(&mut self, limit_id: LimitId) -> Option<&mut GroupTable> {
        match limit_id {
            LimitId::Reported(id) => Some(&mut self.reported.quotas.get_mut(id)?.groups),
            LimitId::Configured(id) => Some(&mut self.configured.get_mut(id)?.groups),
            LimitId::Declared(id) => Some(&mut self.declared.get_mut(id)?.groups),
            LimitId::Inferred(_) | LimitId::Discovery(_) | LimitId::Pause => None,
        }
    }
}
