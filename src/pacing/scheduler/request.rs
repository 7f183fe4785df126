//! A request through all of its attempts.

use compact_str::CompactString;

use crate::hash::HashKey;
use crate::ids::{AttemptId, InstanceId, RequestId};
use crate::pacing::client::ClientGroup;
use crate::pacing::delay::RejectionCause;
use crate::pacing::profile::RequestProfile;
use crate::pacing::request_info::{RequestInfo, RequestPolicy};
use crate::pacing::retry::{AttemptResult, NoRetry, RetryState, RetryTime, decide_retry};
use crate::pacing::retry_safety::RetrySafety;
use crate::pacing::routes::PathPattern;
use crate::pacing::shares::ClientShare;
use crate::rate_headers::ThrottleStatus;
use crate::time::{Seconds, Timestamp};

/// The fraction of a client's timeout that an idempotent request may be queued. The upstream needs
/// the rest to respond.
const IDEMPOTENT_TIMEOUT_FRACTION: f64 = 0.8;

/// The same for any other request, since a client that times out after it was sent may repeat it.
const NON_IDEMPOTENT_TIMEOUT_FRACTION: f64 = 0.5;

/// However slow a route's responses are, a request may be queued for this fraction of its timeout.
const MIN_TIMEOUT_FRACTION: f64 = 0.2;

/// A response may take this many times as long as the route's recent ones.
const RTT_MARGIN: f64 = 1.1;

/// A request that has been throttled this often rejoins its queue at the back, so that a request
/// that always fails is not sent as every probe.
const DEMOTION_THROTTLE_COUNT: u32 = 2;

/// A request that is being paced.
#[derive(Clone, Debug)]
pub struct PendingRequest {
    /// The id of its current or next attempt.
    pub attempt_id: AttemptId,
    /// The name under which it is queued.
    pub client: CompactString,
    /// The group of that client, if it has a name.
    pub(super) group: Option<ClientGroup>,
    /// The properties that determine which limits apply to it.
    pub profile: RequestProfile,
    /// When it arrived.
    pub arrived_at: Timestamp,
    /// When it must have been sent or rejected.
    pub deadline: Timestamp,
    /// The fraction of each reported quota that it must leave unused.
    pub reserve_fraction: f64,
    /// When it may rejoin the queue after its last attempt.
    pub retry_time: Option<RetryTime>,
    /// Orders it among its client's requests.
    pub(super) queued_at: Timestamp,
    pub(super) deadline_source: RejectionCause,
    pub(super) is_evenly_paced: bool,
    pub(super) retry_safety: RetrySafety,
    client_timeout: Option<Seconds>,
    first_admitted_at: Option<Timestamp>,
}

impl PendingRequest {
    /// Creates a request that arrives at `now`. Its path is hashed under `key`.
    pub fn new(
        now: Timestamp,
        instance_id: InstanceId,
        request_id: RequestId,
        info: &RequestInfo<'_>,
        policy: RequestPolicy,
        key: &HashKey,
    ) -> Self {
        let is_idempotent = info.retry_safety == RetrySafety::Idempotent;
        let fraction = if is_idempotent {
            IDEMPOTENT_TIMEOUT_FRACTION
        } else {
            NON_IDEMPOTENT_TIMEOUT_FRACTION
        };
        let max_wait = Seconds::from(policy.max_wait);
        let (max_queue_time, deadline_source) =
            match info.client_timeout.map(|timeout| Seconds::from(timeout) * fraction) {
                Some(usable_timeout) if usable_timeout < max_wait => {
                    (usable_timeout, RejectionCause::ClientTimeout)
                }
                _ => (max_wait, RejectionCause::MaxWait),
            };
        Self {
            attempt_id: AttemptId { instance_id, request_id, attempt_index: 0 },
            client: info.client.into(),
            profile: RequestProfile {
                path: PathPattern::new(info, key),
                fingerprint: info.fingerprint,
                size: info.size,
                configured_limits: policy.limits,
                throttle_count: 0,
                last_throttled_at: None,
                share: ClientShare::new(&policy.client, key),
                is_expected_free: policy.is_expected_free,
                is_retryable: info.retry_safety.is_retryable(),
            },
            group: policy.client.group,
            arrived_at: now,
            deadline: now + max_queue_time,
            reserve_fraction: policy.reserve_fraction,
            retry_time: None,
            queued_at: now,
            deadline_source,
            is_evenly_paced: policy.is_evenly_paced,
            retry_safety: info.retry_safety,
            client_timeout: info.client_timeout.map(Seconds::from),
            first_admitted_at: None,
        }
    }

    /// Applies a new classification and policy, and keeps the queue position and the attempts.
    pub fn reclassify(&mut self, info: &RequestInfo<'_>, policy: RequestPolicy, key: &HashKey) {
        let AttemptId { instance_id, request_id, .. } = self.attempt_id;
        let new = Self::new(self.arrived_at, instance_id, request_id, info, policy, key);
        let RequestProfile { throttle_count, last_throttled_at, .. } = self.profile;
        *self = Self {
            attempt_id: self.attempt_id,
            profile: RequestProfile { throttle_count, last_throttled_at, ..new.profile },
            retry_time: self.retry_time,
            queued_at: self.queued_at,
            first_admitted_at: self.first_admitted_at,
            ..new
        };
    }

    /// Returns the request's id.
    pub fn get_id(&self) -> RequestId {
        self.attempt_id.request_id
    }

    /// Returns the name of its client group, or of its client if that has no group.
    pub fn get_group_name(&self) -> &str {
        self.group.as_ref().map_or(&self.client, ClientGroup::as_str)
    }

    /// Advances the deadline, if needed to leave `rtt` of the client's timeout for the response.
    pub(super) fn reserve_response_time(&mut self, rtt: Seconds) {
        let Some(timeout) = self.client_timeout else { return };
        let deadline =
            self.arrived_at + (timeout - rtt * RTT_MARGIN).max(timeout * MIN_TIMEOUT_FRACTION);
        if deadline < self.deadline {
            (self.deadline, self.deadline_source) = (deadline, RejectionCause::ClientTimeout);
        }
    }

    /// Records the `result` of the attempt that was sent at `sent_at`, and decides on a retry.
    /// After `Ok`, `attempt_id` is that of the next attempt.
    pub(super) fn record_result(
        &mut self,
        now: Timestamp,
        sent_at: Timestamp,
        result: AttemptResult<'_>,
        is_body_buffered: bool,
        jitter: f64,
    ) -> Result<(), NoRetry> {
        if let AttemptResult::Response(info, _) = result
            && info.throttle == ThrottleStatus::Retryable
        {
            self.profile.throttle_count += 1;
            self.profile.last_throttled_at = Some(now);
        }
        let state = RetryState {
            safety: self.retry_safety,
            is_body_buffered,
            throttle_count: self.profile.throttle_count,
            attempt_count: self.attempt_id.attempt_index + 1,
            arrived_at: self.arrived_at,
            deadline: self.deadline,
            first_admitted_at: *self.first_admitted_at.get_or_insert(sent_at),
        };
        self.retry_time = Some(decide_retry(now, &state, result, jitter)?);
        self.attempt_id.attempt_index += 1;
        if self.profile.throttle_count >= DEMOTION_THROTTLE_COUNT {
            self.queued_at = now;
        }
        Ok(())
    }
}
