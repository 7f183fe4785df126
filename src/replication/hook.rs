//! Replication's part in each admission, and its record of each change.

use super::admission::AdmissionCheck;
use super::journal::LimitEvent;
use super::lease::Lease;
use super::offline_share::OfflineShare;
use super::replica::{ImportKey, Replica, StoreState};
use super::write_history::WriteVersion;
use crate::ids::AttemptId;
use crate::pacing::account::{AccountLimits, AttemptOutcome};
use crate::pacing::charge::{AdmissionContext, Charges, LimitDelay, LimitId};
use crate::pacing::scheduler::{AdmissionHook, PendingRequest};
use crate::rate_headers::{RateLimitInfo, ThrottleStatus};
use crate::time::Timestamp;

/// The scheduler's hook, which does nothing unless the account is shared through a store.
#[derive(Debug, Default)]
pub struct Replication(pub(super) Option<Box<Replica>>);

impl Replication {
    /// Returns whether other instances use the account, so that its quotas may fall unexplained.
    pub fn has_other_instances(&self) -> bool {
        self.0.as_ref().is_some_and(|replica| {
            replica.last_sync.is_some_and(|last_sync| last_sync.member_count > 1)
                || matches!(replica.store_state, StoreState::Disconnected { instance_count: 2.. })
        })
    }

    /// Makes the next sync due at once.
    pub fn request_sync(&mut self) {
        if let Some(replica) = &mut self.0 {
            replica.needs_immediate_sync = true;
        }
    }

    /// Makes every change sync at once, and ends this instance's lease and membership.
    pub fn release_membership(&mut self) {
        if let Some(replica) = &mut self.0 {
            replica.is_leaving = true;
            replica.lease = Lease::default();
            replica.needs_immediate_sync |=
                replica.last_sync.is_some_and(|last_sync| last_sync.is_member);
        }
    }

    /// Delays the account's requests until a sync has imported the entry `key`.
    pub fn add_pending_import(&mut self, key: ImportKey) {
        if let Some(replica) = &mut self.0 {
            replica.pending_imports.push(key);
        }
    }

    /// Returns the version of the stored entry that the local limits are known to include.
    pub fn get_base_version(&self) -> Option<WriteVersion> {
        self.0.as_ref()?.base_version
    }

    /// Returns the entries that the next sync should read.
    pub fn list_pending_imports(&self) -> Vec<ImportKey> {
        self.0.as_ref().map(|replica| replica.pending_imports.clone()).unwrap_or_default()
    }
}

impl AdmissionHook for Replication {
    fn get_instance_count(&self, now: Timestamp) -> u32 {
        self.0.as_ref().map_or(1, |replica| replica.get_instance_count(now))
    }

    fn check_charges(
        &self,
        now: Timestamp,
        limits: &AccountLimits,
        request: &PendingRequest,
        charges: &Charges,
        context: &AdmissionContext<'_>,
    ) -> Option<LimitDelay> {
        let replica = self.0.as_ref()?;
        AdmissionCheck { replica, now, limits, request, charges, context }.find_delay()
    }

    fn record_reservation(
        &mut self,
        now: Timestamp,
        limits: &AccountLimits,
        request: &PendingRequest,
        charges: &Charges,
    ) {
        let Some(replica) = &mut self.0 else { return };
        replica.record_send_time(now);
        let instance_count = replica.get_instance_count(now);
        let shared_charges =
            charges.items.iter().filter(|charge| limits.is_limit_consumable(charge.limit_id));
        for &charge in shared_charges {
            if instance_count > 1 {
                let total_cost = charge.cost * f64::from(instance_count);
                replica.offline_share.record_send(now, limits, charge.limit_id, total_cost);
            }
            if let LimitId::Configured(limit_id) = charge.limit_id {
                replica.writer.add_cost(limit_id, charge.cost);
            }
            replica.lease.record_charge(now, charge, request);
            if let Some(fair_share) = &mut replica.fair_share {
                fair_share.record_admission(charge);
                replica.last_admitted_at = Some(now);
            }
        }
        let event = LimitEvent::Reserved {
            sent_at: now,
            profile: Box::new(request.profile.clone()),
            queue_time: now - request.arrived_at,
        };
        replica.record_event(request.attempt_id, event);
    }

    fn record_response(
        &mut self,
        now: Timestamp,
        attempt_id: AttemptId,
        info: &RateLimitInfo,
        jitter: f64,
    ) {
        let Some(replica) = &mut self.0 else { return };
        replica.provenance.last_response_at = Some(now);
        replica.restore_probe_ends_at = None;
        replica.needs_immediate_sync |= info.throttle != ThrottleStatus::NotThrottled;
        replica.record_event(
            attempt_id,
            LimitEvent::Observed { received_at: now, info: Box::new(info.clone()), jitter },
        );
    }

    fn record_release(
        &mut self,
        limits: &AccountLimits,
        attempt_id: AttemptId,
        outcome: AttemptOutcome,
    ) {
        let Some(replica) = &mut self.0 else { return };
        if outcome == AttemptOutcome::NotSent
            && let Some(attempt) = limits.attempts.get(attempt_id)
        {
            for charge in &attempt.charges.items {
                if let LimitId::Configured(limit_id) = charge.limit_id {
                    replica.writer.add_cost(limit_id, -charge.cost);
                }
            }
        }
        replica.record_event(attempt_id, LimitEvent::Released(outcome));
    }

    fn record_reset(&mut self) {
        if let Some(replica) = &mut self.0 {
            replica.is_authoritative = true;
            replica.lease = Lease::default();
            replica.offline_share = OfflineShare::default();
        }
    }
}
