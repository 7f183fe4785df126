//! An inferred limiter, with its scope and the evidence about that scope.

use super::broken_requests::BrokenRequestDetector;
use super::throttle_scope::{AttributeMask, Attributes, Exclusion, Relation, ThrottleScope};
use crate::ids::LimiterId;
use crate::pacing::delay::{Delay, DelayReason};
use crate::pacing::inferred::{InferredLimiter, ThrottleEvent};
use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::primitives::server_clock::TimeBounds;
use crate::pacing::profile::RequestProfile;
use crate::time::{Seconds, Timestamp};

/// A throttle that asks for a longer pause than this has its scope tested anew, because a wrong
/// scope would cost more than the probes do.
const MAX_UNTESTED_PAUSE: Seconds = Seconds::new(5.0);

/// Two `Retry-After` values of one limit differ by at most this, from rounding and transit time.
const RETRY_TIME_TOLERANCE: Seconds = Seconds::new(2.0);

/// The range of the time that a throttle is given to arrive for a probe of the scope.
const MIN_SCOPE_PROBE_TIMEOUT: Seconds = Seconds::new(0.25);
const MAX_SCOPE_PROBE_TIMEOUT: Seconds = Seconds::new(1.0);

/// A request that has been throttled this many times, while others succeeded, is broken. Fewer
/// throttles happen by chance under a rate limit.
const BROKEN_REQUEST_THROTTLE_COUNT: u32 = 3;

/// The same count once retries have succeeded after 5xx responses, which may come from a limit.
const BROKEN_REQUEST_THROTTLE_COUNT_UNDER_OVERLOAD: u32 = 4;

/// The same count once retries have succeeded after other throttles, which proves a limit. The
/// oldest request is then often the failed probe.
const BROKEN_REQUEST_THROTTLE_COUNT_UNDER_LIMIT: u32 = 8;

/// A limiter that neither delays nor covers a request for this long is removed.
const IDLE_TIMEOUT: Seconds = Seconds::new(600.0);

/// A throttle that may belong to an older limiter, and is passed to it if nothing refutes that.
#[derive(Clone, Copy, Debug)]
pub struct DeferredThrottle {
    pub limiter_id: LimiterId,
    pub event: ThrottleEvent,
}

/// A request outside the scope that is sent during a throttle, and so tests the scope.
#[derive(Clone, Copy, Debug)]
pub struct ScopeProbe {
    /// The attributes in which it differs from the scope.
    pub(crate) differences: AttributeMask,
    pub(crate) sent_at: Timestamp,
    /// How many of the account's requests were in flight then.
    pub(crate) account_concurrency: u32,
}

/// Tests whether a throttled request only lacks a slot of a concurrency limit, which the requests
/// that succeed keep occupied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotProbe {
    Unneeded,
    /// The probe is sent when the next request of the account ends.
    Scheduled,
    Sent,
    Failed,
}

/// One hypothesis about a limit that no header reports.
#[derive(Clone, Debug)]
pub struct ScopedLimiter {
    pub limiter: InferredLimiter,
    pub(crate) scope: ThrottleScope,
    pub(crate) deferred_throttle: Option<DeferredThrottle>,
    /// `limiter` counts every attempt with a lower sequence number, since it began as a copy of
    /// the account's baseline.
    pub(crate) first_sequence: u64,
    /// When a covered request was last sent.
    pub last_sent_at: Timestamp,
    /// The first throttle since the last covered success, if there has been one.
    pub(crate) throttling_since: Option<Timestamp>,
    pub(crate) last_throttle: RoundTrip,
    /// The time that the last throttle named.
    pub(crate) retry_at: Option<TimeBounds>,
    pub(crate) last_success_sent_at: Option<Timestamp>,
    /// Whether a throttled request has later succeeded, which shows that the limit is about time.
    pub(crate) has_successful_retry: bool,
    /// Whether the throttles are 5xx responses. An outage and a limit are separate hypotheses.
    pub(crate) is_overload: bool,
    /// How many of the account's requests were in flight when the last throttled one was sent.
    pub(crate) throttled_concurrency: u32,
    pub(crate) slot_probe: SlotProbe,
    pub(crate) broken_requests: BrokenRequestDetector,
    /// The first probe of the scope since the last throttle, while it has no response.
    pub(crate) pending_probe: Option<ScopeProbe>,
}

impl ScopedLimiter {
    pub(super) fn new(
        limiter: InferredLimiter,
        scope: ThrottleScope,
        first_sequence: u64,
        event: &ThrottleEvent,
    ) -> Self {
        let throttle = event.round_trip;
        Self {
            limiter,
            scope,
            deferred_throttle: None,
            first_sequence,
            last_sent_at: throttle.sent_at,
            throttling_since: None,
            last_throttle: throttle,
            retry_at: None,
            last_success_sent_at: None,
            has_successful_retry: false,
            is_overload: event.is_overload,
            throttled_concurrency: 0,
            slot_probe: SlotProbe::Unneeded,
            broken_requests: BrokenRequestDetector::default(),
            pending_probe: None,
        }
    }

    /// Returns the delay of a covered request. Only a time that the upstream named is certain.
    pub fn check_request(&self, now: Timestamp) -> Option<Delay> {
        let delay = self.limiter.check_request(now)?;
        match delay.ready.get_certain_time() {
            Some(ready_at) if delay.reason != DelayReason::RetryAfter => {
                Delay::until_estimate(now, ready_at, delay.reason)
            }
            _ => Some(delay),
        }
    }

    /// Returns whether the request is sent despite the limiter's delay, because other requests
    /// have caused the delay by failing repeatedly, and may be broken.
    pub fn needs_control_probe(&self, profile: &RequestProfile) -> bool {
        self.is_control_probe_due() && self.broken_requests.is_control_request(profile)
    }

    /// Returns whether a request that has just been throttled needs its own backoff, because the
    /// limiter does not time its retry.
    pub fn needs_request_backoff(&self, now: Timestamp, profile: &RequestProfile) -> bool {
        let has_retried = profile.throttle_count > 0;
        !self.scope.covers_request(&Attributes::new(profile))
            || self.limiter.get_episode_start().is_none()
                && self.check_request(now).is_none()
                && (has_retried || self.limiter.get_summary().is_none())
    }

    /// Returns whether no covered request has succeeded since the last throttle.
    pub fn is_throttling(&self) -> bool {
        self.throttling_since.is_some()
    }

    pub fn get_last_throttle(&self) -> RoundTrip {
        self.last_throttle
    }

    /// Returns after how long a probe of the scope is presumed not to be throttled.
    pub fn get_scope_probe_timeout(&self) -> Seconds {
        (self.last_throttle.get_duration() * 2.0)
            .clamp(MIN_SCOPE_PROBE_TIMEOUT, MAX_SCOPE_PROBE_TIMEOUT)
    }

    /// Returns whether the request is a poor probe, because its resource may be broken.
    pub(super) fn is_suspect(&self, profile: &RequestProfile) -> bool {
        self.is_throttling() && self.broken_requests.count_throttles(profile) > 1
    }

    pub(super) fn is_expired(&self, now: Timestamp) -> bool {
        now - self.last_sent_at > IDLE_TIMEOUT && self.limiter.check_request(now).is_none()
    }

    pub(super) fn was_sent_while_throttling(&self, sent_at: Timestamp) -> bool {
        self.throttling_since.is_some_and(|since| sent_at >= since)
    }

    /// Returns whether the throttle `event` of a request with `relation` may delay the whole scope.
    pub(super) fn accepts_throttle(
        &self,
        profile: &RequestProfile,
        relation: Relation,
        event: &ThrottleEvent,
    ) -> bool {
        event.is_overload == self.is_overload
            && match relation {
                Relation::Covered => !self.scope.is_general() || self.is_same_pause(event),
                Relation::Untested { is_other_route } => {
                    self.is_wider_scope_likely(profile, is_other_route, event)
                        && self.is_same_pause(event)
                }
                Relation::Excluded => false,
            }
    }

    /// Returns whether the request, which has just been throttled again, or its resource fails
    /// by itself.
    pub(super) fn is_request_broken(&self, profile: &RequestProfile) -> bool {
        let detector = &self.broken_requests;
        // Among concurrent requests, the control probe may merely have found a free slot.
        if detector.has_failed_beside_control(profile) && self.throttled_concurrency <= 1 {
            return true;
        }
        let min_throttle_count = match (self.has_successful_retry, self.is_overload) {
            (false, _) => BROKEN_REQUEST_THROTTLE_COUNT,
            (true, true) => BROKEN_REQUEST_THROTTLE_COUNT_UNDER_OVERLOAD,
            (true, false) => BROKEN_REQUEST_THROTTLE_COUNT_UNDER_LIMIT,
        };
        // A failed probe of a limit says nothing about the request.
        let is_probe_of_limit = self.has_successful_retry
            && self.throttling_since.is_some_and(|since| {
                !self.is_overload || !detector.is_throttled_alone(profile, since)
            });
        self.scope.is_general()
            && !is_probe_of_limit
            && detector.has_failed_before(
                profile,
                min_throttle_count - 1,
                self.last_success_sent_at,
            )
    }

    /// Records a covered request that is sent at `now`, before `limiter` does. Returns whether any
    /// request's relation or rank may have changed.
    pub(super) fn record_covered_send(&mut self, now: Timestamp, profile: &RequestProfile) -> bool {
        if self.is_control_probe_due() && self.check_request(now).is_some() {
            self.broken_requests.record_control_probe(now);
        }
        self.last_sent_at = now;
        if let Some(sent_at) = self.limiter.presume_probe_success(now) {
            self.last_success_sent_at = self.last_success_sent_at.max(Some(sent_at));
            // The next throttle starts a new streak, although no success has arrived yet.
            self.throttling_since = None;
            return true;
        }
        if let Some(since) = self.throttling_since {
            let detector = &self.broken_requests;
            // After an outage, the scope's width is no evidence that a single throttle is a limit.
            let is_suspected = detector.find_suspect(since).is_some()
                || self.is_overload && self.limiter.follows_long_episode();
            self.limiter.set_resource_specific(
                is_suspected && detector.is_explained_by_others(profile, since),
            );
        }
        false
    }

    /// Records an untested request that is sent at `now`, during the throttle.
    pub(super) fn record_scope_probe(
        &mut self,
        now: Timestamp,
        attributes: &Attributes,
        account_concurrency: u32,
    ) {
        let differences = self.scope.find_differences(attributes);
        self.pending_probe.get_or_insert(ScopeProbe {
            differences,
            sent_at: now,
            account_concurrency,
        });
    }

    /// Applies the pending probe of the scope if it would have been throttled by `now`, since
    /// successes may be slow. Returns whether it did.
    pub(super) fn presume_exclusion(&mut self, now: Timestamp) -> bool {
        let timeout = self.get_scope_probe_timeout();
        let probe = self.pending_probe.take_if(|probe| now - probe.sent_at >= timeout);
        let probe = probe.filter(|_| self.is_throttling());
        probe.map(|probe| self.exclude_probe(probe, false)).is_some()
    }

    pub(super) fn record_throttle(&mut self, attributes: &Attributes, event: ThrottleEvent) {
        let RoundTrip { sent_at, received_at } = event.round_trip;
        let is_probe = self.was_sent_while_throttling(sent_at);
        if is_probe && self.scope.covers_request(attributes) {
            self.scope.confirm_exclusions();
        }
        self.scope.include_request(attributes, is_probe);
        if self.has_successful_retry && !self.is_throttling() && event.retry_at.is_none() {
            self.scope.generalize_ids();
        }
        if self.slot_probe == SlotProbe::Sent {
            self.slot_probe = SlotProbe::Failed;
        }
        self.pending_probe = None;
        self.throttling_since.get_or_insert(received_at);
        self.last_sent_at = self.last_sent_at.max(sent_at);
        self.last_throttle = event.round_trip;
        self.retry_at = event.retry_at;
        self.limiter.record_throttle(event);
    }

    /// Records a success of any request of the account. Returns whether any request's relation may
    /// have changed.
    pub(super) fn record_success(
        &mut self,
        profile: &RequestProfile,
        attributes: &Attributes,
        account_concurrency: u32,
        sent_at: Timestamp,
    ) -> bool {
        let relation = self.scope.classify_request(attributes);
        self.broken_requests.record_success(profile, sent_at, relation == Relation::Covered);
        self.pending_probe.take_if(|probe| probe.sent_at == sent_at);
        if relation == Relation::Covered {
            self.last_success_sent_at = self.last_success_sent_at.max(Some(sent_at));
            self.has_successful_retry |= profile.throttle_count > 0;
        }
        match relation {
            _ if !self.was_sent_while_throttling(sent_at) => return false,
            Relation::Excluded => return false,
            Relation::Covered => {
                self.throttling_since = None;
                self.scope.record_throttle_end();
                if std::mem::replace(&mut self.slot_probe, SlotProbe::Unneeded) == SlotProbe::Sent {
                    self.scope.remove_all_exclusions();
                }
            }
            Relation::Untested { .. } => {
                let differences = self.scope.find_differences(attributes);
                let is_certain = self.retry_at.is_some_and(|retry_at| sent_at < retry_at.earliest);
                self.exclude_probe(
                    ScopeProbe { differences, sent_at, account_concurrency },
                    is_certain,
                );
            }
        }
        true
    }

    /// Records the end of a request that was sent at `sent_at`, which leaves the account with
    /// `in_flight_count`.
    pub(super) fn record_release(&mut self, sent_at: Timestamp, in_flight_count: u32) {
        self.pending_probe.take_if(|probe| probe.sent_at == sent_at);
        if self.slot_probe == SlotProbe::Scheduled && in_flight_count < self.throttled_concurrency {
            self.slot_probe = SlotProbe::Sent;
            self.limiter.cancel_backoff();
        }
    }

    /// Excludes the requests that differ from the scope as the successful `probe` does.
    fn exclude_probe(&mut self, probe: ScopeProbe, is_certain: bool) {
        self.scope.add_exclusion(Exclusion { attributes: probe.differences, is_certain });
        if self.slot_probe == SlotProbe::Unneeded
            && self.retry_at.is_none()
            && probe.account_concurrency < self.throttled_concurrency
        {
            self.slot_probe = SlotProbe::Scheduled;
        }
    }

    fn is_control_probe_due(&self) -> bool {
        self.throttling_since.and_then(|since| self.broken_requests.find_suspect(since)).is_some()
            && self.last_sent_at <= self.last_throttle.sent_at
    }

    /// Returns whether the throttle `event` of an untested request probably has the same cause as
    /// the scope's throttles.
    fn is_wider_scope_likely(
        &self,
        profile: &RequestProfile,
        is_other_route: bool,
        event: &ThrottleEvent,
    ) -> bool {
        // One limiter either names a time or does not.
        if self.retry_at.is_some() != event.retry_at.is_some() {
            return false;
        }
        // The backoff of a broken request is long, and must not be passed on to others.
        let is_broken_request = self.retry_at.is_none()
            && !self.scope.is_general()
            && !self.has_successful_retry
            && self.broken_requests.get_max_throttle_count() > BROKEN_REQUEST_THROTTLE_COUNT;
        if is_broken_request {
            return false;
        }
        match (self.is_throttling(), is_other_route) {
            (true, false) => true,
            // One resource is no evidence about its route, however often it is throttled.
            (true, true) => self.broken_requests.count_throttles(profile) == 0,
            // A sequential client meets a limit on one route with a new request each time.
            (false, false) => self.has_successful_retry,
            (false, true) => false,
        }
    }

    /// Returns whether `event` agrees with the current pause, or both are too short to matter.
    fn is_same_pause(&self, event: &ThrottleEvent) -> bool {
        let is_long = |retry_at: Option<TimeBounds>| {
            retry_at.is_some_and(|time| time.delay > MAX_UNTESTED_PAUSE)
        };
        let known_retry_at = self.retry_at.filter(|_| self.is_throttling());
        match (known_retry_at, event.retry_at) {
            _ if !is_long(known_retry_at) && !is_long(event.retry_at) => true,
            (Some(known), Some(new)) => {
                known.delay == new.delay
                    || (known.latest - new.latest).abs() <= RETRY_TIME_TOLERANCE
            }
            _ => false,
        }
    }
}
