//! One request's admission, attempts and retries.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::account_binding::{AccountBinding, AdmittedAttempt, is_groupable};
use super::account_state::AccountState;
use super::delay_watcher::DelayWatcher;
use super::registry::AccountRegistry;
use super::request_usage::RequestUsage;
use super::services::GateServices;
use super::traffic_history::RouteLabel;
use crate::ids::RequestId;
use crate::pacing::account::AttemptOutcome;
use crate::pacing::scheduler::{AdmissionResult, PendingRequest};
use crate::pacing::{
    AttemptFailure, DelayReason, NoRetry, Rejection, RejectionCause, RequestInfo, RequestPolicy,
};
use crate::rate_headers::RateLimitInfo;
use crate::time::{Seconds, Timestamp};

/// A wait for a sync that is shorter than this is not reported as queue time, since no limit caused it.
const MAX_UNREPORTED_SYNC_TIME: Seconds = Seconds::new(0.1);

/// How a request has entered its queue.
#[derive(Clone, Copy)]
struct QueueEntry {
    has_slot: bool,
    is_waiting_for_sync: bool,
}

enum Admission {
    Admitted(AdmittedAttempt),
    Queued(oneshot::Receiver<AdmissionResult>, QueueEntry),
}

/// One request's right to be sent: call [`admit`](Self::admit), send the request, report the result,
/// and repeat while that returns `Ok`. The request is in flight until the permit is dropped, so keep
/// it until the response body has ended.
pub struct Permit {
    accounts: AccountBinding,
    request: PendingRequest,
    label: Option<Box<RouteLabel>>,
    attempt: Option<AdmittedAttempt>,
    usage: RequestUsage,
    /// The part of the queue time that [`Self::take_queue_time`] has returned.
    taken_queue_time: Seconds,
}

impl Permit {
    pub(super) fn new(
        registry: Arc<AccountRegistry>,
        request_id: RequestId,
        info: &RequestInfo<'_>,
        mut policy: RequestPolicy,
    ) -> Self {
        let GateServices { clock, instance_id, hash_key, .. } = &*registry.services;
        let (now, hash_key) = (clock.now(), hash_key.get_key());
        Self {
            label: RouteLabel::create(policy.label.take(), &info.model),
            request: PendingRequest::new(now, *instance_id, request_id, info, policy, &hash_key),
            accounts: AccountBinding::new(registry, info),
            attempt: None,
            usage: RequestUsage::default(),
            taken_queue_time: Seconds::ZERO,
        }
    }

    /// Waits until the request may be sent. Dropping the future removes the request from its queue.
    pub async fn admit(&mut self) -> Result<(), Rejection> {
        self.release_previous_attempt();
        let attempt = loop {
            let Some(assignment) = self.accounts.select_account(&self.request.profile) else {
                Box::pin(self.accounts.register_account()).await;
                continue;
            };
            let admission = (self.accounts.get_pacing_account()).update(|state, now| {
                self.request_admission(state, now, assignment.probe_threshold)
            });
            let (receiver, entry) = match admission.map_err(|it| self.record_rejection(it))? {
                Admission::Admitted(attempt) => break attempt,
                Admission::Queued(receiver, entry) => (receiver, entry),
            };
            let mut guard =
                QueueGuard { permit: self, entry, queued_at: Instant::now(), is_woken: false };
            let result = receiver.await;
            guard.is_woken = true;
            drop(guard);
            // The sender is dropped if the request must ask for admission again.
            if let Ok(result) = result {
                result.map_err(|rejection| self.record_rejection(rejection))?;
                break self.build_attempt(self.get_services().clock.now(), false);
            }
        };
        if attempt.is_group_probe {
            self.accounts.record_probe();
        }
        self.attempt = Some(attempt);
        self.usage.unanswered_count += 1;
        Ok(())
    }

    /// Applies a new classification and policy after a reload. The request keeps its queue position.
    pub fn reclassify(&mut self, info: &RequestInfo<'_>, mut policy: RequestPolicy) {
        self.release_previous_attempt();
        self.label = RouteLabel::create(policy.label.take(), &info.model);
        self.accounts.reclassify(info);
        let hash_key = self.get_services().hash_key.get_key();
        self.request.reclassify(info, policy, &hash_key);
    }

    /// Reports an attempt that got no response. `Ok` means to call [`Permit::admit`] again.
    pub fn observe_failure(
        &mut self,
        failure: AttemptFailure,
        is_body_buffered: bool,
    ) -> Result<(), NoRetry> {
        let AdmittedAttempt { sent_at, .. } = self.attempt.take().ok_or(NoRetry::Permanent)?;
        let Self { accounts, request, usage, .. } = self;
        usage.unanswered_count = usage.unanswered_count.saturating_sub(failure.is_unsent().into());
        let jitter = rand::random();
        accounts.get_pacing_account().update(|AccountState { scheduler, .. }, now| {
            scheduler.observe_failure(now, sent_at, request, failure, is_body_buffered, jitter)
        })
    }

    /// Reports the head of a response. `Ok` means to call [`Permit::admit`] again.
    pub fn observe_response(
        &mut self,
        info: &RateLimitInfo,
        is_body_buffered: bool,
    ) -> Result<(), NoRetry> {
        let attempt = self.attempt.ok_or(NoRetry::NotThrottled)?;
        let Self { accounts, request, label, usage, .. } = self;
        accounts.update_group(attempt, &request.profile, info);
        let (sent_at, jitter) = (attempt.sent_at, rand::random());
        let decision = accounts.get_pacing_account().update(|state, now| {
            let AccountState { scheduler, history, .. } = state;
            let (route_id, decision) =
                scheduler.observe_response(now, sent_at, request, info, is_body_buffered, jitter);
            usage.record_response(&scheduler.limits, &request.profile, route_id, info);
            let routes = &scheduler.limits.reported.routes;
            history.record_response(now, route_id, label.as_deref(), info.throttle, routes);
            decision
        });
        accounts.finish_first_request(info);
        decision
    }

    /// Returns how long the request has been queued since the last call.
    pub fn take_queue_time(&mut self) -> Duration {
        let total = self.usage.queue_time;
        (total - std::mem::replace(&mut self.taken_queue_time, total)).to_duration()
    }

    /// Counts the request as one whose stored response the upstream has confirmed.
    pub fn record_cache_hit(&mut self, has_saved_quota: bool) {
        (self.usage.is_cache_hit, self.usage.has_saved_quota) = (true, has_saved_quota);
    }

    /// Returns a view of the request's delay, which can be read during [`Self::admit`].
    pub fn watch_delay(&self) -> DelayWatcher {
        DelayWatcher {
            registry: self.accounts.registry.clone(),
            account: self.accounts.own_account.clone(),
            request_id: self.request.get_id(),
            retry_end: self.request.retry_time.map(|time| (time.ready_at, time.reason)),
            is_groupable: is_groupable(&self.request.profile),
        }
    }

    fn get_services(&self) -> &GateServices {
        &self.accounts.registry.services
    }

    fn record_rejection(&mut self, rejection: Rejection) -> Rejection {
        self.usage.is_rejected = true;
        rejection
    }

    fn build_attempt(&self, sent_at: Timestamp, is_group_probe: bool) -> AdmittedAttempt {
        AdmittedAttempt { id: self.request.attempt_id, sent_at, is_group_probe }
    }

    fn request_admission(
        &self,
        AccountState { scheduler, last_used_at, .. }: &mut AccountState,
        now: Timestamp,
        probe_threshold: Option<Seconds>,
    ) -> Result<Admission, Rejection> {
        *last_used_at = Some(now);
        let (request, services) = (&self.request, self.get_services());
        if scheduler.try_admit(now, request) {
            return Ok(Admission::Admitted(self.build_attempt(now, false)));
        }
        if probe_threshold.is_some_and(|it| scheduler.try_admit_probe(now, request, it)) {
            return Ok(Admission::Admitted(self.build_attempt(now, true)));
        }
        // Read under the account's lock, which `Gate::drain` takes after setting it.
        if services.is_draining.load(Relaxed) {
            return Err(scheduler.reject_request(now, request, RejectionCause::ShuttingDown));
        }
        let is_waiting_for_sync = services.store.is_some()
            && (scheduler.find_delay(now, request))
                .is_some_and(|it| it.delay.reason == DelayReason::WaitingForSync);
        let has_slot = services.queue_capacity.lock().try_acquire_slot(request.get_group_name());
        // A full queue must not reject the first request of an account that has no limit.
        let needs_slot = !is_waiting_for_sync || scheduler.count_waiting() > 0;
        if needs_slot && !has_slot {
            return Err(scheduler.reject_request(now, request, RejectionCause::QueueFull));
        }
        let entry = QueueEntry { has_slot, is_waiting_for_sync };
        let (sender, receiver) = oneshot::channel();
        scheduler.enqueue(now, request, sender).inspect_err(|_| self.release_slot(entry))?;
        Ok(Admission::Queued(receiver, entry))
    }

    fn release_slot(&self, entry: QueueEntry) {
        if entry.has_slot {
            self.get_services().queue_capacity.lock().release_slot(self.request.get_group_name());
        }
    }

    fn release_previous_attempt(&mut self) {
        if self.attempt.is_some() {
            self.release_attempt(|_, _, _, _| ());
        }
    }

    /// Ends any attempt, and calls `finish` under the same lock.
    fn release_attempt(
        &mut self,
        finish: impl FnOnce(&mut AccountState, Timestamp, &PendingRequest, &mut RequestUsage),
    ) {
        self.accounts.get_pacing_account().update(|state, now| {
            finish(state, now, &self.request, &mut self.usage);
            if let Some(attempt) = self.attempt.take() {
                state.scheduler.release_attempt(attempt.id, AttemptOutcome::MaybeSent);
            }
        });
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.release_attempt(|state, now, request, usage| {
            let limits = &state.scheduler.limits;
            usage.complete_costs(limits, &request.profile);
            state.usage.record_request(now, limits, request.get_group_name(), usage);
        });
    }
}

/// Releases a queued request's slot, and cancels the request if its future is dropped.
struct QueueGuard<'a> {
    permit: &'a mut Permit,
    entry: QueueEntry,
    queued_at: Instant,
    is_woken: bool,
}

impl Drop for QueueGuard<'_> {
    fn drop(&mut self) {
        let permit = &mut *self.permit;
        if !self.is_woken {
            let account = permit.accounts.get_pacing_account();
            account.update(|state, _| state.cancel_request(&permit.request));
        }
        permit.release_slot(self.entry);
        let elapsed = Seconds::from(self.queued_at.elapsed());
        if !self.entry.is_waiting_for_sync || elapsed > MAX_UNREPORTED_SYNC_TIME {
            permit.usage.queue_time += elapsed;
        }
    }
}
