//! Admits, queues and rejects the requests of one account.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::checker::RequestChecker;
use super::drain_time::{estimate_backlog_time, estimate_drain_time};
use super::fair_queue::FairQueue;
use super::hook::AdmissionHook;
use super::queue_set::{QueueKey, QueueSet, QueueView};
use super::request::PendingRequest;
use super::selection::{QueueDelay, QueueSelector, Selection, build_rejection};
use crate::ids::{AttemptId, RequestId, RouteId};
use crate::pacing::account::{AccountLimits, AttemptOutcome};
use crate::pacing::charge::{Capacity, Charges, LimitDelay, LimitId};
use crate::pacing::delay::{DelayReason, Rejection, RejectionCause};
use crate::pacing::retry::{AttemptFailure, AttemptResult, NoRetry};
use crate::rate_headers::{RateLimitInfo, ThrottleStatus};
use crate::time::{Seconds, Timestamp};

/// How many client groups of a queue are recorded as waiting. The rest are not next in any case.
const MAX_RECORDED_GROUP_COUNT: usize = 8;

/// Updating the queue keys compares each request with each route. The next update waits this long
/// for each comparison beyond [`FREE_COMPARISON_COUNT`], so that updates take a bounded share of the CPU.
const COMPARISON_COOLDOWN: Seconds = Seconds::new(1e-6);
const FREE_COMPARISON_COUNT: usize = 10_000;

/// Whether a request is admitted.
pub type AdmissionResult = Result<(), Rejection>;

/// The limits and the queues of one account. `W` wakes a waiting request.
///
/// Offer each request to [`try_admit`](Self::try_admit), and [`enqueue`](Self::enqueue) it if that
/// fails. While requests wait, call [`dispatch`](Self::dispatch) after every other call, and at the
/// time that it last returned.
#[derive(Debug)]
pub struct Scheduler<W, H> {
    /// What is known about the account. Call [`Self::invalidate_queue_keys`] after replacing it.
    pub limits: AccountLimits,
    /// The extension through which other instances share the account.
    pub hook: H,
    queues: QueueSet<W>,
    /// The revision of `limits` at which the queue keys were computed, if they are valid for any.
    key_revision: Option<u32>,
    next_key_update_at: Option<Timestamp>,
    /// The delays of expensive requests, whose quota later requests must not take.
    blocking_delays: Vec<LimitDelay>,
}

impl<W, H: Default> Default for Scheduler<W, H> {
    fn default() -> Self {
        Self {
            limits: AccountLimits::default(),
            hook: H::default(),
            queues: QueueSet::default(),
            key_revision: None,
            next_key_update_at: None,
            blocking_delays: Vec::new(),
        }
    }
}

impl<W, H: AdmissionHook> Scheduler<W, H> {
    /// Returns how many requests wait, in a queue or for their retry time.
    pub fn count_waiting(&self) -> usize {
        self.queues.len()
    }

    /// Returns the queues.
    pub fn iter_queues(&self) -> impl Iterator<Item = QueueView<'_>> {
        self.queues.iter_views()
    }

    /// Returns the requests that wait for their retry time, earliest first.
    pub fn iter_retries(&self) -> impl Iterator<Item = &PendingRequest> {
        self.queues.iter_retries()
    }

    /// Makes the next dispatch recompute which queue each request belongs to.
    pub fn invalidate_queue_keys(&mut self) {
        self.key_revision = None;
    }

    /// Starts an attempt, if no limit delays `request` and no request is ahead of it.
    pub fn try_admit(&mut self, now: Timestamp, request: &PendingRequest) -> bool {
        if request.retry_time.is_some_and(|retry_time| retry_time.ready_at > now) {
            return false;
        }
        let charges = self.limits.resolve_charges(&request.profile);
        let is_behind_queue = self.queues.has_queues()
            && self.queues.has_request_ahead(&QueueKey::new(request, &charges), request);
        let is_admitted =
            !is_behind_queue && self.get_checker(now).check_request(request, &charges, 1).is_none();
        if is_admitted {
            self.start_attempt(now, request, charges);
        }
        is_admitted
    }

    /// Starts an attempt if an exhausted quota would delay `request` for longer than `threshold`, so
    /// that its response shows whether that quota applies to its credential.
    pub fn try_admit_probe(
        &mut self,
        now: Timestamp,
        request: &PendingRequest,
        threshold: Seconds,
    ) -> bool {
        let is_admitted = request.retry_time.is_none_or(|retry_time| retry_time.ready_at <= now)
            // `find_delay` returns only the longest delay, which may not be the ban.
            && self.limits.ban.get_end(now).is_none()
            && self.find_delay(now, request).is_some_and(
                |LimitDelay { limit_id, delay, .. }| {
                    matches!(limit_id, LimitId::Reported(_))
                        && matches!(
                            delay.reason,
                            DelayReason::QuotaExhausted | DelayReason::RetryAfter
                        )
                        && delay.ready.get_wake_time() > Some(now + threshold)
                },
            );
        if is_admitted {
            self.register_attempt(now, request);
        }
        is_admitted
    }

    /// Makes `request` wait, unless its delay is already known to exceed its deadline.
    pub fn enqueue(
        &mut self,
        now: Timestamp,
        request: &PendingRequest,
        waker: W,
    ) -> AdmissionResult {
        if let Some(retry_time) = request.retry_time.filter(|retry_time| retry_time.ready_at > now)
        {
            // A reload may have shortened the deadline since the retry was scheduled.
            if retry_time.ready_at > request.deadline {
                return Err(self.reject_request(now, request, request.deadline_source));
            }
            self.queues.start_retry_timer(retry_time.ready_at, request.clone(), waker);
            return Ok(());
        }
        let charges = self.limits.resolve_charges(&request.profile);
        let mut request = request.clone();
        request.reserve_response_time(self.limits.get_route_rtt(charges.route_match));
        if let Some(delay) = self.get_checker(now).check_at_deadline(&request, &charges)
            && let Some(ready_at) = delay.delay.ready.get_certain_time()
        {
            let drain_time = estimate_backlog_time(&self.queues, &request, &charges, &delay);
            let is_drain_time_certain = matches!(delay.capacity, Some(Capacity::Window { .. }));
            if ready_at > request.deadline
                || is_drain_time_certain && ready_at + drain_time > request.deadline
            {
                return Err(build_rejection(now, request.deadline_source, Some(delay), drain_time));
            }
        }
        self.queues.enqueue(QueueKey::new(&request, &charges), request, waker);
        Ok(())
    }

    /// Returns what delays `request`, ignoring the requests that are queued.
    pub fn find_delay(&self, now: Timestamp, request: &PendingRequest) -> Option<LimitDelay> {
        self.get_checker(now).find_delay(request)
    }

    /// Estimates how long the requests that are queued for a limit take, if no more arrive. Returns
    /// `None` if there are none, or if it is not known how fast the limit admits them.
    pub fn estimate_drain_time(&self, now: Timestamp, limit_id: LimitId) -> Option<Seconds> {
        estimate_drain_time(&self.get_checker(now), &self.queues, limit_id)
    }

    /// Returns what delayed the queue of a request at the last dispatch.
    pub fn get_queue_delay(&self, request_id: RequestId) -> Option<LimitDelay> {
        self.queues.get_queue_delay(request_id)
    }

    /// Builds the rejection of a request that cannot wait because of `cause`.
    pub fn reject_request(
        &self,
        now: Timestamp,
        request: &PendingRequest,
        cause: RejectionCause,
    ) -> Rejection {
        let delay = self.find_delay(now, request);
        let charges = self.limits.resolve_charges(&request.profile);
        let drain_time =
            delay.map(|delay| estimate_backlog_time(&self.queues, request, &charges, &delay));
        let mut rejection = build_rejection(now, cause, delay, drain_time.unwrap_or_default());
        if let Some(retry_time) = request.retry_time {
            rejection.retry_after =
                rejection.retry_after.max((retry_time.ready_at - now).to_duration());
        }
        rejection
    }

    /// Removes a waiting request. Returns false if it is not waiting.
    pub fn cancel_request(&mut self, request_id: RequestId) -> bool {
        self.queues.remove(request_id, false).is_some()
    }

    /// Removes every waiting request, and returns them in order of arrival.
    pub fn drain_queues(&mut self) -> Vec<(PendingRequest, W)> {
        let request_ids = self.queues.list_request_ids().into_iter();
        request_ids.filter_map(|request_id| self.queues.remove(request_id, false)).collect()
    }

    /// Admits every request that can be sent, and rejects those that cannot meet their deadline.
    /// Returns when to call it again.
    pub fn dispatch(
        &mut self,
        now: Timestamp,
        mut wake: impl FnMut(W, AdmissionResult),
    ) -> Option<Timestamp> {
        while let Some((_, request_id)) =
            self.queues.get_next_retry().filter(|&(ready_at, _)| ready_at <= now)
        {
            let Some((request, waker)) = self.queues.remove(request_id, false) else { break };
            let key = QueueKey::new(&request, &self.limits.resolve_charges(&request.profile));
            self.queues.enqueue(key, request, waker);
        }
        let next_retry_at = self.queues.get_next_retry().map(|(ready_at, _)| ready_at);
        let mut wake_at = self.update_queue_keys(now).into_iter().chain(next_retry_at).min();

        self.blocking_delays.clear();
        let heads = self
            .queues
            .iter_queues()
            .filter_map(|(key, queue)| Some((key.probe_rank, queue.get_head()?, key.clone())));
        let mut heads: BinaryHeap<_> = heads.map(Reverse).collect();
        while let Some(Reverse((probe_rank, _, key))) = heads.pop() {
            self.record_waiting_groups(now, &key);
            let selector = QueueSelector {
                checker: self.get_checker(now),
                queues: &self.queues,
                key: &key,
                is_key_current: self.key_revision == Some(self.limits.get_revision()),
            };
            let (request_id, result) = match selector.select_request() {
                None => continue,
                Some(Selection::Admit(request_id, charges)) => (request_id, Ok(charges)),
                Some(Selection::Reject(request_id, rejection)) => (request_id, Err(rejection)),
                Some(Selection::Wait { queue_delay, wake_at: queue_wake_at }) => {
                    let QueueDelay { delay, is_blocking } = queue_delay;
                    self.queues.set_delay(&key, delay);
                    self.record_waiting_groups(now, &key);
                    self.blocking_delays.extend(is_blocking.then_some(delay));
                    wake_at = wake_at.into_iter().chain(queue_wake_at).min();
                    continue;
                }
            };
            let Some((request, waker)) = self.queues.remove(request_id, result.is_ok()) else {
                continue;
            };
            wake(waker, result.map(|charges| self.start_attempt(now, &request, charges)));
            let next_head = self.queues.get_queue(&key).and_then(FairQueue::get_head);
            heads.extend(next_head.map(|head| Reverse((probe_rank, head, key))));
        }
        wake_at
    }

    /// Counts an attempt that was sent at `sent_at` without admission, unless it is counted already.
    fn register_attempt(&mut self, sent_at: Timestamp, request: &PendingRequest) {
        if self.limits.attempts.get(request.attempt_id).is_none() {
            self.start_attempt(sent_at, request, self.limits.resolve_charges(&request.profile));
        }
    }

    /// Records the response head of the attempt that was sent at `sent_at`, which still has to be
    /// released. Returns its route, and `Ok` if `request` is to be admitted again.
    pub fn observe_response(
        &mut self,
        now: Timestamp,
        sent_at: Timestamp,
        request: &mut PendingRequest,
        info: &RateLimitInfo,
        is_body_buffered: bool,
        jitter: f64,
    ) -> (Option<RouteId>, Result<(), NoRetry>) {
        self.register_attempt(sent_at, request);
        let analysis = self.limits.observe_response(now, request.attempt_id, info, jitter);
        self.hook.record_response(now, request.attempt_id, info, jitter);
        if info.throttle == ThrottleStatus::Retryable
            && let Some(attempt) = self.limits.attempts.get(request.attempt_id)
        {
            // A retry after the deadline that a queue would apply is subject to no estimate.
            request.reserve_response_time(self.limits.get_route_rtt(attempt.charges.route_match));
        }
        let decision = request.record_result(
            now,
            sent_at,
            AttemptResult::Response(info, analysis),
            is_body_buffered,
            jitter,
        );
        if decision != Err(NoRetry::NotThrottled) {
            tracing::debug!(
                request_id = request.get_id().0,
                status = info.status,
                retry_in_s =
                    decision.ok().and(request.retry_time).map(|time| (time.ready_at - now).get()),
                no_retry = decision.err().map(tracing::field::display),
                "request was throttled"
            );
        }
        (analysis.route_id, decision)
    }

    /// Ends the attempt that was sent at `sent_at` and got no response. Returns `Ok` if `request`
    /// is to be admitted again.
    pub fn observe_failure(
        &mut self,
        now: Timestamp,
        sent_at: Timestamp,
        request: &mut PendingRequest,
        failure: AttemptFailure,
        is_body_buffered: bool,
        jitter: f64,
    ) -> Result<(), NoRetry> {
        let outcome =
            if failure.is_unsent() { AttemptOutcome::NotSent } else { AttemptOutcome::MaybeSent };
        self.release_attempt(request.attempt_id, outcome);
        let decision = request.record_result(
            now,
            sent_at,
            AttemptResult::Failure(failure),
            is_body_buffered,
            jitter,
        );
        let no_retry = decision.err().map(tracing::field::display);
        tracing::debug!(request_id = request.get_id().0, ?failure, no_retry, "attempt failed");
        decision
    }

    /// Ends an attempt.
    pub fn release_attempt(&mut self, attempt_id: AttemptId, outcome: AttemptOutcome) {
        self.hook.record_release(&self.limits, attempt_id, outcome);
        self.limits.release_attempt(attempt_id, outcome);
    }

    /// Forgets everything that responses have shown.
    pub fn forget_observations(&mut self, now: Timestamp) {
        self.limits.forget_observations(now);
        self.hook.record_reset();
    }

    /// Moves requests to their current queues if the limits have changed, or returns when it will.
    fn update_queue_keys(&mut self, now: Timestamp) -> Option<Timestamp> {
        if self.key_revision == Some(self.limits.get_revision()) {
            return None;
        }
        if self.next_key_update_at > Some(now) {
            return self.next_key_update_at;
        }
        self.queues.update_keys(|request| {
            QueueKey::new(request, &self.limits.resolve_charges(&request.profile))
        });
        let comparison_count = self.queues.len() * self.limits.count_matchers();
        let cooldown =
            COMPARISON_COOLDOWN * comparison_count.saturating_sub(FREE_COMPARISON_COUNT) as f64;
        self.next_key_update_at = Some(now + cooldown);
        self.key_revision = Some(self.limits.get_revision());
        None
    }

    /// Tells the limit that delays the queue with `key` which groups want their part of it.
    fn record_waiting_groups(&mut self, now: Timestamp, key: &QueueKey) {
        let Some((queue, delay)) = self.queues.get_queue(key).zip(self.queues.get_delay(key))
        else {
            return;
        };
        for group in queue.iter_groups().take(MAX_RECORDED_GROUP_COUNT) {
            if let Some(request) = self.queues.get_request(group.head.request_id) {
                self.limits.write_shares().record_waiting(
                    now,
                    delay.limit_id,
                    &request.profile.share,
                );
            }
        }
    }

    fn get_checker(&self, now: Timestamp) -> RequestChecker<'_, H> {
        // The delays of the last dispatch are obsolete once its queues are gone.
        let blocking_delays =
            if self.queues.has_queues() { &self.blocking_delays[..] } else { &[] };
        RequestChecker { now, limits: &self.limits, hook: &self.hook, blocking_delays }
    }

    fn start_attempt(&mut self, now: Timestamp, request: &PendingRequest, charges: Charges) {
        let queue_time = now - request.arrived_at;
        tracing::debug!(
            request_id = request.get_id().0,
            attempt_index = request.attempt_id.attempt_index,
            queue_time_s = queue_time.get(),
            charges = ?charges.items,
            "request is admitted"
        );
        self.hook.record_reservation(now, &self.limits, request, &charges);
        self.limits.reserve_charges(now, request.attempt_id, &request.profile, charges, queue_time);
    }
}
