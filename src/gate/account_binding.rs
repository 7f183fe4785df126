//! Which account paces a request: its credential's own, or that of the credential's group.

use std::sync::Arc;

use super::account::{Account, AccountKey};
use super::origin_group::FirstRequestGuard;
use super::registry::AccountRegistry;
use crate::ids::{AccountId, AttemptId};
use crate::pacing::RequestInfo;
use crate::pacing::account::AttemptOutcome;
use crate::pacing::grouping::{Assignment, GroupingAction, GroupingEvidence};
use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::profile::RequestProfile;
use crate::rate_headers::RateLimitInfo;
use crate::time::Timestamp;

/// An attempt that has been admitted and not yet released.
#[derive(Clone, Copy)]
pub struct AdmittedAttempt {
    pub id: AttemptId,
    pub sent_at: Timestamp,
    /// Whether it was sent although its group's quota is exhausted, to test the group.
    pub is_group_probe: bool,
}

/// The accounts of one request.
pub struct AccountBinding {
    pub registry: Arc<AccountRegistry>,
    /// The account of the request's credential.
    pub own_account: Arc<Account>,
    /// Present if the credential is in another account's group.
    group_account: Option<Arc<Account>>,
    first_request: Option<Box<FirstRequestGuard>>,
}

impl AccountBinding {
    pub fn new(registry: Arc<AccountRegistry>, info: &RequestInfo<'_>) -> Self {
        let own_account = find_own_account(&registry, info);
        Self { registry, own_account, group_account: None, first_request: None }
    }

    /// Switches to the account of a new classification.
    pub fn reclassify(&mut self, info: &RequestInfo<'_>) {
        self.own_account = find_own_account(&self.registry, info);
    }

    pub fn get_pacing_account(&self) -> &Arc<Account> {
        self.group_account.as_ref().unwrap_or(&self.own_account)
    }

    /// Selects the pacing account. Returns `None` if [`Self::register_account`] must be called first.
    pub fn select_account(&mut self, profile: &RequestProfile) -> Option<Assignment> {
        let account_id = self.own_account.id;
        let assignment = if is_groupable(profile) {
            self.own_account.origin_group.grouper.lock().get_assignment(account_id)?
        } else {
            Assignment { account_id, probe_threshold: None }
        };
        self.set_group(assignment.account_id);
        Some(assignment)
    }

    pub async fn register_account(&mut self) {
        let Account { id, credential, origin_group, .. } = &*self.own_account;
        self.first_request =
            origin_group.register_account(*id, credential.is_some()).await.map(Box::new);
    }

    pub fn record_probe(&self) {
        self.own_account.origin_group.grouper.lock().record_probe(self.own_account.id);
    }

    /// Lets the origin's next new credential start, once the response `info` has been recorded.
    pub fn finish_first_request(&mut self, info: &RateLimitInfo) {
        if let Some(mut first_request) = self.first_request.take() {
            first_request.has_no_quota = self.own_account.credential.is_some()
                && info.quotas.is_empty()
                && info.status < 400;
        }
    }

    /// Passes a response to the grouper. If another account now paces the request, `attempt` leaves
    /// the previous one.
    pub fn update_group(
        &mut self,
        attempt: AdmittedAttempt,
        profile: &RequestProfile,
        info: &RateLimitInfo,
    ) {
        let has_evidence =
            info.quota_owner.is_some() || info.quotas.iter().any(|quota| quota.remaining.is_some());
        if !has_evidence || !is_groupable(profile) {
            return;
        }
        let (action, group_id) = self.observe_response(attempt, profile, info);
        let account = &self.own_account;
        match action {
            GroupingAction::Keep => {}
            GroupingAction::Move { previous_id } => {
                let (origin, is_grouped) = (account.origin.as_str(), group_id != account.id);
                tracing::debug!(origin, is_grouped, "account has changed its group");
                if let Some(previous) = self.registry.get_account(previous_id) {
                    previous.update(|state, _| state.requeue_all());
                }
            }
            GroupingAction::Dissolve => account.update(|state, now| {
                state.requeue_all();
                state.scheduler.forget_observations(now);
            }),
        }
        if group_id != self.get_pacing_account().id {
            self.get_pacing_account().update(|state, _| {
                state.scheduler.release_attempt(attempt.id, AttemptOutcome::NotSent)
            });
            self.set_group(group_id);
        }
    }

    /// Returns the grouper's action, and the account that it now assigns.
    fn observe_response(
        &self,
        attempt: AdmittedAttempt,
        profile: &RequestProfile,
        info: &RateLimitInfo,
    ) -> (GroupingAction, AccountId) {
        let (registry, account) = (&*self.registry, &self.own_account);
        let named_group = info.quota_owner.as_ref().map(|owner| {
            let credential = Some(registry.services.hash_key.get_key().hash(["source", owner]));
            registry.get_or_create_account(AccountKey { origin: &account.origin, credential })
        });
        let mut grouper = account.origin_group.grouper.lock();
        if named_group.is_none() && grouper.is_sole_account(account.id) {
            return (GroupingAction::Keep, account.id);
        }
        let state = self.get_pacing_account().state.lock();
        let overtaking_count = state.scheduler.limits.attempts.count_overtaking(attempt.id);
        drop(state);
        let received_at = registry.services.clock.now();
        let evidence = GroupingEvidence {
            profile,
            info,
            round_trip: RoundTrip { sent_at: attempt.sent_at, received_at },
            overtaking_count,
            is_probe: attempt.is_group_probe,
            named_group_id: named_group.as_ref().map(|group| group.id),
        };
        let action = grouper.observe_response(account.id, &evidence, registry);
        (action, grouper.get_assignment(account.id).map_or(account.id, |it| it.account_id))
    }

    fn set_group(&mut self, group_id: AccountId) {
        let is_own = group_id == self.own_account.id;
        self.group_account = if is_own { None } else { self.registry.get_account(group_id) };
    }
}

/// A configured limit counts each credential apart, and its usage must stay in one account.
pub fn is_groupable(profile: &RequestProfile) -> bool {
    profile.configured_limits.is_empty()
}

fn find_own_account(registry: &AccountRegistry, info: &RequestInfo<'_>) -> Arc<Account> {
    let account = registry
        .get_or_create_account(AccountKey { origin: info.origin, credential: info.credential });
    account.register_model(info.model.as_deref());
    account
}
