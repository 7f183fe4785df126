//! Selects the request of one queue that is sent or rejected next.

use super::checker::RequestChecker;
use super::fair_queue::{FairQueue, GroupPosition};
use super::hook::AdmissionHook;
use super::queue_set::{QueueKey, QueueSet};
use super::request::PendingRequest;
use crate::ids::RequestId;
use crate::pacing::charge::{Charges, LimitDelay};
use crate::pacing::delay::{DelayReason, Rejection, RejectionCause};
use crate::time::{Seconds, Timestamp};

/// How many clients of a queue are checked while the delay is [`DelayReason::Spreading`], which may
/// not apply to a client with fewer queued requests.
const MAX_CHECKED_CLIENT_COUNT: usize = 8;

/// The smallest `Retry-After` that can be written.
const MIN_RETRY_AFTER: Seconds = Seconds::new(1.0);

/// What to do with a queue.
pub enum Selection {
    Admit(RequestId, Charges),
    Reject(RequestId, Rejection),
    Wait { queue_delay: QueueDelay, wake_at: Option<Timestamp> },
}

/// What delays the next request of a queue, or of one client group in it.
#[derive(Clone, Copy)]
pub struct QueueDelay {
    pub delay: LimitDelay,
    /// Whether requests in other queues must leave the limit to this one.
    pub is_blocking: bool,
}

impl QueueDelay {
    /// Returns a key that is lowest for the delay that stands for the whole queue: one that needs
    /// a sync, then one that applies to every client, and then the shortest.
    fn get_rank(&self) -> impl Ord + use<> {
        let reason = self.delay.delay.reason;
        let wake_time = self.delay.get_wake_time();
        (reason != DelayReason::WaitingForSync, reason.is_client_specific(), wake_time)
    }
}

/// Decides on the queue with `key`.
pub struct QueueSelector<'a, W, H> {
    pub checker: RequestChecker<'a, H>,
    pub queues: &'a QueueSet<W>,
    pub key: &'a QueueKey,
    /// Whether the routes have not changed since `key` was computed.
    pub is_key_current: bool,
}

impl<W, H: AdmissionHook> QueueSelector<'_, W, H> {
    /// Decides on the next request of the queue, if that exists.
    pub fn select_request(&self) -> Option<Selection> {
        let (now, queue) = (self.checker.now, self.queues.get_queue(self.key)?);
        let (mut queue_delay, mut wake_at) = (None::<QueueDelay>, None);
        let (mut position, mut skipped_priority, mut spread_count) = (None, None, 0);
        // Only a group whose usage is counted can be delayed by it, which bounds this loop.
        while let Some(group) = queue.get_next_group(position, skipped_priority) {
            let group_delay = match self.check_group(queue, group)? {
                Ok((request_id, charges)) => return Some(Selection::Admit(request_id, charges)),
                Err(group_delay) => group_delay,
            };
            position = Some(group);
            wake_at = wake_at.into_iter().chain(group_delay.delay.get_wake_time()).min();
            queue_delay =
                queue_delay.into_iter().chain([group_delay]).min_by_key(QueueDelay::get_rank);
            match group_delay.delay.delay.reason {
                DelayReason::Reserved => skipped_priority = Some(group.get_priority()),
                DelayReason::FairShare | DelayReason::MaxShare => {}
                DelayReason::Spreading if spread_count < MAX_CHECKED_CLIENT_COUNT => {
                    spread_count += 1
                }
                _ => break,
            }
        }
        let queue_delay = queue_delay?;
        let delay = queue_delay.delay;
        let wait_until = |deadline: Option<Timestamp>| Selection::Wait {
            queue_delay,
            wake_at: wake_at.into_iter().chain(deadline).min(),
        };

        let (deadline, request_id) = queue.get_earliest_deadline()?;
        if deadline > now && delay.delay.ready.get_certain_time() <= Some(deadline) {
            return Some(wait_until(Some(deadline)));
        }
        let request = self.queues.get_request(request_id)?;
        let charges = self.resolve_charges(request);
        Some(match self.checker.check_at_deadline(request, &charges) {
            None => Selection::Admit(request_id, charges),
            // A sync takes milliseconds, which is no reason to reject a request.
            Some(delay) if delay.delay.reason == DelayReason::WaitingForSync => wait_until(None),
            // Only the head's delay is known to be too long, and this request may cost less.
            Some(own_delay)
                if deadline > now && own_delay.delay.ready.get_certain_time() <= Some(deadline) =>
            {
                wait_until(Some(deadline))
            }
            Some(delay) => Selection::Reject(
                request_id,
                build_rejection(now, request.deadline_source, Some(delay), Seconds::ZERO),
            ),
        })
    }

    /// Returns the first request of `group` that may be sent, or else what delays the group.
    fn check_group(
        &self,
        queue: &FairQueue,
        group: GroupPosition,
    ) -> Option<Result<(RequestId, Charges), QueueDelay>> {
        let mut group_delay = None;
        for head in queue.iter_heads(group).take(MAX_CHECKED_CLIENT_COUNT) {
            let request = self.queues.get_request(head.request_id)?;
            let charges = self.resolve_charges(request);
            let queue_length = queue.count_client_requests(request);
            let Some(delay) = self.checker.check_request(request, &charges, queue_length) else {
                return Some(Ok((head.request_id, charges)));
            };
            // `WaitingForSync` replaces an earlier client's delay, or no sync would be scheduled.
            if group_delay.is_none() || delay.delay.reason == DelayReason::WaitingForSync {
                let is_blocking = should_block_other_queues(request, &charges, &delay);
                group_delay = Some(QueueDelay { delay, is_blocking });
            }
            if delay.delay.reason != DelayReason::Spreading {
                break;
            }
        }
        group_delay.map(Err)
    }

    fn resolve_charges(&self, request: &PendingRequest) -> Charges {
        if self.is_key_current {
            self.checker.limits.resolve_route_charges(&request.profile, self.key.route_match)
        } else {
            self.checker.limits.resolve_charges(&request.profile)
        }
    }
}

/// Returns whether cheaper requests in other queues could keep taking the quota that `request`
/// waits for. A delay that its own policy causes must not affect them.
fn should_block_other_queues(
    request: &PendingRequest,
    charges: &Charges,
    delay: &LimitDelay,
) -> bool {
    matches!(delay.delay.reason, DelayReason::QuotaExhausted | DelayReason::Configured)
        && request.reserve_fraction == 0.0
        && !request.is_evenly_paced
        && charges
            .items
            .iter()
            .any(|charge| charge.limit_id == delay.limit_id && charge.min_cost > 1.0)
}

/// Builds the rejection of a request that would wait for `delay`, and then for `drain_time`.
pub fn build_rejection(
    now: Timestamp,
    cause: RejectionCause,
    delay: Option<LimitDelay>,
    drain_time: Seconds,
) -> Rejection {
    let ready_at = delay.and_then(|delay| delay.delay.ready.get_wake_time()).unwrap_or(now);
    let rejection = Rejection {
        cause,
        reason: delay.map_or(DelayReason::Probing, |delay| delay.delay.reason),
        retry_after: (ready_at + drain_time - now).max(MIN_RETRY_AFTER).to_duration(),
        limit: delay.and_then(|delay| delay.capacity).map(|capacity| capacity.get_limit() as u64),
    };
    let limit = delay.map(|delay| tracing::field::debug(delay.limit_id));
    let retry_after_s = rejection.retry_after.as_secs_f64();
    tracing::debug!(?cause, reason = ?rejection.reason, limit, retry_after_s, "request is rejected");
    rejection
}
