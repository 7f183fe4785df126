//! The part of an account that is behind its lock.

use tokio::sync::oneshot;

use super::delay_notifier::NoticeState;
use super::drain_time_cache::DrainTimeCache;
use super::quota_usage::QuotaUsage;
use super::timer::Timer;
use super::traffic_history::TrafficHistory;
use crate::pacing::account::AttemptOutcome;
use crate::pacing::charge::LimitDelay;
use crate::pacing::scheduler::{AdmissionResult, PendingRequest};
use crate::pacing::{DelayReason, RejectionCause};
use crate::replication::{ReplicatedScheduler, count_local_attempts};
use crate::time::{Seconds, Timestamp};

/// Wakes a waiting permit. Dropping it tells the permit to ask for admission again.
pub type AdmissionSender = oneshot::Sender<AdmissionResult>;

#[derive(Default)]
pub struct AccountState {
    pub scheduler: ReplicatedScheduler<AdmissionSender>,
    pub history: TrafficHistory,
    pub usage: QuotaUsage,
    /// When a request last asked for admission. Syncs and timers do not count.
    pub last_used_at: Option<Timestamp>,
    pub notice: NoticeState,
    /// Exists once a delay has been reported to a relay.
    pub drain_times: Option<Box<DrainTimeCache>>,
    pub dispatch_timer: Timer,
    pub sync_timer: Timer,
    /// Until when changes share one dispatch, because the account has many queues.
    pub cooldown_ends_at: Option<Timestamp>,
}

impl AccountState {
    pub fn is_idle(&self) -> bool {
        self.scheduler.count_waiting() + count_local_attempts(&self.scheduler) == 0
    }

    /// Removes a request whose client has disconnected. It may just have been admitted.
    pub fn cancel_request(&mut self, request: &PendingRequest) {
        if !self.scheduler.cancel_request(request.get_id()) {
            self.scheduler.release_attempt(request.attempt_id, AttemptOutcome::NotSent);
        }
    }

    pub fn reject_all(&mut self, now: Timestamp, cause: RejectionCause) {
        for (request, sender) in self.scheduler.drain_queues() {
            send_result(sender, Err(self.scheduler.reject_request(now, &request, cause)));
        }
    }

    /// Makes every waiting request ask again, in order, since another account may now pace it.
    pub fn requeue_all(&mut self) {
        drop(self.scheduler.drain_queues());
    }

    /// Returns the end and the reason of the longest delay whose end is known.
    pub fn find_longest_delay(&self) -> Option<(Timestamp, DelayReason)> {
        let queue_delays = self.scheduler.iter_queues().filter_map(|queue| {
            let LimitDelay { limit_id, delay, .. } = queue.delay?;
            // A pending response may show that the queue fits into the quota after all.
            if self.scheduler.limits.reported.has_pending_response(limit_id) {
                return None;
            }
            Some((delay.ready.get_end_time()?, delay.reason))
        });
        let first_retry = self.scheduler.iter_retries().find_map(|request| request.retry_time);
        queue_delays
            .chain(first_retry.map(|time| (time.ready_at, time.reason)))
            .max_by_key(|&(ready_at, _)| ready_at)
    }

    /// Estimates the drain time of the limit that delays a queue longest.
    pub fn estimate_drain_time(&self, now: Timestamp) -> Option<Seconds> {
        let delays = self.scheduler.iter_queues().filter_map(|queue| queue.delay);
        let longest = delays.max_by_key(|limit_delay| limit_delay.delay.ready.get_end_time())?;
        self.scheduler.estimate_drain_time(now, longest.limit_id)
    }
}

pub fn send_result(sender: AdmissionSender, result: AdmissionResult) {
    // A permit whose receiver is gone is waiting for the account's lock, to cancel its request.
    sender.send(result).ok();
}
