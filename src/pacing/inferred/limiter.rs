//! Decides when the next request of one scope may be sent.

use super::attempts::AttemptCounts;
use super::breaker::CircuitBreaker;
use super::classify::{EpisodeCause, classify_episode};
use super::concurrency::ConcurrencyLimit;
use super::episode::{MIN_OUTAGE_DURATION, ThrottleEpisode};
use super::event::ThrottleEvent;
use super::forecast::forecast_episode;
use super::limit::InferredLimit;
use super::noise::NoiseFilter;
use super::period::{PreviousEpisode, SuccessPeriod};
use super::recovery::Recovery;
use super::selection::select_limit;
use super::summary::InferredLimitSummary;
use crate::pacing::delay::Delay;
use crate::pacing::primitives::rtt::{RoundTrip, RttEstimator};
use crate::time::{Seconds, Timestamp};

/// A request that has been pending for this many round trips of a throttled response is presumed
/// to have been accepted.
const PROBE_TIMEOUT_ROUND_TRIPS: f64 = 4.0;

/// The shortest such timeout, which allows for a new connection.
const MIN_PROBE_TIMEOUT: Seconds = Seconds::new(0.5);

/// While a concurrency limit is suspected, slow start waits for responses up to this long.
const MAX_RESPONSE_TIMEOUT: Seconds = Seconds::new(5.0);

/// A gap this long ends a period that has no limit, because the upstream's capacity went unused.
const IDLE_TIMEOUT: Seconds = Seconds::new(5.0);

/// A limit is forgotten after this long without traffic.
const LIMIT_TTL: Seconds = Seconds::new(600.0);

/// Infers a limit from the sends, successes and throttled responses of one scope, and applies it.
///
/// For each attempt, call `record_send`, then `record_success` or `record_throttle` if it gets a
/// response, and then `record_release`.
#[derive(Clone, Debug, Default)]
pub struct InferredLimiter {
    pub(crate) attempts: AttemptCounts,
    /// The successes since the last episode ended. `None` until the first success.
    pub(crate) period: Option<SuccessPeriod>,
    pub(crate) breaker: Option<CircuitBreaker>,
    pub(crate) recovery: Option<Recovery>,
    pub(crate) limit: Option<InferredLimit>,
    pub(crate) noise: NoiseFilter,
    /// The round-trip time of successes.
    pub(crate) rtt: RttEstimator,
    pub(crate) throttle_rtt: RttEstimator,
    /// The probe that ended an episode before its response, and is already counted as a success.
    pub(crate) presumed_sent_at: Option<Timestamp>,
    /// How many requests the upstream served at once when unrestricted traffic was throttled.
    /// Zero if a concurrency limit has been ruled out.
    pub(crate) burst_concurrency: u32,
    /// Requests sent before this belong to a throttled burst that has been handled.
    pub(crate) handled_until: Option<Timestamp>,
}

impl InferredLimiter {
    /// Returns why a request cannot be sent at `now`, if it cannot.
    pub fn check_request(&self, now: Timestamp) -> Option<Delay> {
        let timeout = self.get_probe_timeout();
        match (&self.breaker, &self.limit, &self.recovery) {
            (Some(breaker), ..) => breaker.check_request(now, timeout),
            (_, Some(limit), _) => limit.check_request(now, &self.attempts, timeout),
            (.., Some(recovery)) => recovery.check_request(now, &self.attempts),
            (None, None, None) => None,
        }
    }

    pub fn get_in_flight_count(&self) -> u32 {
        self.attempts.get_in_flight_count()
    }

    /// Records an attempt that is sent at `now`, which may be in the past.
    pub fn record_send(&mut self, now: Timestamp) {
        let is_expired =
            self.attempts.get_last_sent_at().is_some_and(|time| now - time > LIMIT_TTL);
        if is_expired && self.breaker.is_none() && self.check_request(now - LIMIT_TTL).is_none() {
            self.limit = None;
        }
        self.presume_probe_success(now);
        match (&mut self.breaker, &mut self.limit) {
            (Some(breaker), _) => breaker.record_send(now),
            (None, Some(limit)) => limit.record_send(now, &self.attempts),
            (None, None) => {}
        }
        self.attempts.record_send(now);
    }

    /// Records the end of the attempt that was sent at `sent_at`, with or without a response.
    pub fn record_release(&mut self, sent_at: Timestamp) {
        self.attempts.record_release(sent_at);
        if let Some(breaker) = &mut self.breaker {
            breaker.record_release(sent_at);
        }
    }

    /// Records a response head that is not throttled.
    pub fn record_success(&mut self, round_trip: RoundTrip, concurrency_at_send: u32) {
        self.attempts.record_response(round_trip.sent_at);
        self.noise.record_success();
        self.rtt.observe_round_trip(round_trip);
        if self.presumed_sent_at.take_if(|sent_at| *sent_at == round_trip.sent_at).is_some() {
            return;
        }
        if let Some(breaker) =
            self.breaker.take_if(|breaker| breaker.episode.is_probe(round_trip.sent_at))
        {
            return self.end_episode(&breaker.episode, round_trip);
        }
        if let Some(breaker) = &mut self.breaker {
            breaker.episode.concurrent_success_count += 1;
        }
        self.extend_period(round_trip);
        if let Some(recovery) = &mut self.recovery {
            recovery.record_success();
        }
        self.recovery.take_if(|recovery| recovery.has_ended(round_trip.received_at));
        if let Some(limit) = &mut self.limit {
            limit.record_success(round_trip, concurrency_at_send);
        }
        if let Some(limit) = self.limit.take_if(|limit| limit.is_refuted()) {
            tracing::debug!(limit = ?limit.get_summary(), "successes refuted an inferred limit");
            self.period = Some(SuccessPeriod::new(round_trip, None));
        }
    }

    /// Records a throttled response that no reported quota explains.
    pub fn record_throttle(&mut self, event: ThrottleEvent) {
        let RoundTrip { sent_at, received_at } = event.round_trip;
        self.attempts.record_response(sent_at);
        self.noise.record_throttle();
        self.throttle_rtt.observe_round_trip(event.round_trip);
        let mut breaker = match self.breaker.take() {
            // A request that tests the scope during the pause says nothing about the pause's end.
            Some(breaker) if event.retry_at.is_none() && breaker.is_early_probe(sent_at) => {
                self.breaker = Some(breaker);
                return;
            }
            Some(breaker) => breaker,
            None if self.absorb_throttle(&event) => return,
            None => CircuitBreaker::open(&event, self.period.is_some()),
        };
        let is_first = received_at == breaker.episode.first.received_at;
        let is_new_evidence =
            is_first || breaker.episode.is_probe(sent_at) || event.retry_at.is_some();
        breaker.episode.record_throttle(&event);
        if is_new_evidence {
            let (period, limit) = (self.period.as_ref(), self.limit.as_ref());
            breaker.pause_after(
                &event,
                forecast_episode(received_at, period, &breaker.episode, limit),
            );
        }
        self.breaker = Some(breaker);
    }

    /// Ends the episode if its probe would have been throttled by `now`, as successes may be slow.
    /// Returns when that probe was sent.
    pub fn presume_probe_success(&mut self, now: Timestamp) -> Option<Timestamp> {
        let sent_at = self.breaker.as_ref()?.get_overdue_probe(now, self.get_probe_timeout())?;
        let mut episode = self.breaker.take()?.episode;
        episode.concurrent_success_count += self.attempts.get_in_flight_count().saturating_sub(1);
        self.presumed_sent_at = Some(sent_at);
        self.end_episode(&episode, RoundTrip { sent_at, received_at: now });
        Some(sent_at)
    }

    /// States whether broken resources could explain the current episode, which then sets no limit.
    pub fn set_resource_specific(&mut self, is_resource_specific: bool) {
        if let Some(breaker) = &mut self.breaker {
            breaker.episode.is_resource_specific = is_resource_specific;
        }
    }

    /// Allows a probe at once, if the upstream has named no time.
    pub fn cancel_backoff(&mut self) {
        if let Some(breaker) = &mut self.breaker {
            breaker.cancel_backoff();
        }
    }

    /// Returns whether no request is delayed, now or after more sends.
    pub fn is_unrestricted(&self) -> bool {
        self.breaker.is_none() && self.limit.is_none() && self.recovery.is_none()
    }

    /// Returns whether the episode before the latest successes lasted as long as an outage does.
    pub fn follows_long_episode(&self) -> bool {
        let previous = self.period.as_ref().and_then(|period| period.previous);
        previous.is_some_and(|previous| previous.duration > MIN_OUTAGE_DURATION)
    }

    /// Returns when the current throttle episode started, if there is one.
    pub fn get_episode_start(&self) -> Option<Timestamp> {
        self.breaker.as_ref().map(|breaker| breaker.episode.first.received_at)
    }

    /// Returns whether the upstream has throttled for so long that its responses are not retried.
    pub fn is_pass_through(&self, now: Timestamp) -> bool {
        self.breaker.as_ref().is_some_and(|breaker| breaker.is_pass_through(now))
    }

    pub fn get_summary(&self) -> Option<InferredLimitSummary> {
        self.limit.as_ref().map(InferredLimit::get_summary)
    }

    fn get_probe_timeout(&self) -> Seconds {
        (self.throttle_rtt.get() * PROBE_TIMEOUT_ROUND_TRIPS).max(MIN_PROBE_TIMEOUT)
    }

    fn extend_period(&mut self, round_trip: RoundTrip) {
        let is_continued = |period: &SuccessPeriod| {
            let cycle_duration = period.previous.map(|previous| previous.cycle_duration);
            let timeout = IDLE_TIMEOUT.max(cycle_duration.unwrap_or_default());
            self.limit.is_some() || round_trip.sent_at - period.last_sent_at <= timeout
        };
        match &mut self.period {
            Some(period) if is_continued(period) => period.record_success(round_trip),
            _ => self.period = Some(SuccessPeriod::new(round_trip, None)),
        }
    }

    /// Handles a throttled response that needs no pause, and returns whether `event` is one.
    fn absorb_throttle(&mut self, event: &ThrottleEvent) -> bool {
        let RoundTrip { sent_at, received_at } = event.round_trip;
        if Some(sent_at) < self.handled_until || self.attribute_to_concurrency(event) {
            return !event.is_blocked_at(received_at);
        }
        // An isolated 5xx among concurrent successes comes from an unreliable server.
        let is_unreliable = event.is_overload
            && self.noise.is_isolated()
            && self.period.as_ref().is_some_and(|period| period.success_count > 1)
            && self.attempts.get_in_flight_count() > 1
            && self.limit.is_none()
            && self.recovery.is_none();
        event.retry_at.is_none() && (is_unreliable || self.noise.is_noisy(received_at))
    }

    /// Infers, corrects or removes a concurrency limit, and returns whether it explains `event`.
    fn attribute_to_concurrency(&mut self, event: &ThrottleEvent) -> bool {
        // Requests that were sent later may have overtaken this one.
        let other_count = self.attempts.get_in_flight_count().saturating_sub(1);
        let concurrency = event.concurrency_at_send.max(other_count);
        match &mut self.limit {
            Some(InferredLimit::Concurrency(limit)) => {
                let is_outage = event.is_overload && !self.noise.is_isolated();
                if is_outage || !limit.explains_throttle(concurrency) {
                    (self.limit, self.burst_concurrency) = (None, 0);
                    return false;
                }
                limit.record_throttle(concurrency);
            }
            Some(InferredLimit::Window(_)) => return false,
            // A 5xx long after the last episode is more likely the start of another outage.
            None if event.is_overload && self.recovery.is_none() => return false,
            Some(InferredLimit::Rate(_)) | None => {
                // An unpaced count that a window would also allow is no evidence.
                let period = self.period.as_ref().filter(|period| match self.limit {
                    Some(_) => concurrency > 1,
                    None => period.exceeds_previous_count(),
                });
                let success_count = period.map_or(0, |period| period.success_count);
                let Some(limit) =
                    ConcurrencyLimit::detect(self.burst_concurrency, concurrency, success_count)
                else {
                    return false;
                };
                tracing::debug!(limit = limit.get_limit(), "inferred a concurrency limit");
                (self.limit, self.recovery) = (Some(InferredLimit::Concurrency(limit)), None);
            }
        }
        self.handled_until = Some(event.round_trip.received_at);
        true
    }

    /// Updates the limit by `episode`, which the successful `probe` has ended.
    fn end_episode(&mut self, episode: &ThrottleEpisode, probe: RoundTrip) {
        let period =
            self.period.take().unwrap_or_else(|| SuccessPeriod::create_empty(episode.first));
        let cause = classify_episode(&period, episode, probe.sent_at, self.limit.as_ref());
        self.limit = select_limit(cause, self.limit.take(), &period, episode, probe);
        tracing::debug!(
            ?cause,
            success_count = period.success_count,
            duration = %(probe.sent_at - episode.first.sent_at),
            limit = ?self.get_summary(),
            "a throttle episode ended",
        );

        if period.previous.is_none() {
            self.burst_concurrency = episode.get_burst_concurrency(self.rtt.get());
        }
        if cause == EpisodeCause::Noise {
            self.noise.start_ignoring(probe.received_at);
        }
        let is_limit = !matches!(cause, EpisodeCause::Outage | EpisodeCause::Noise);
        let previous = is_limit.then(|| PreviousEpisode::new(&period, episode, probe));
        let may_be_outage = episode.is_overload
            && (episode.failed_probe_count > 0 || probe.get_duration() >= MIN_PROBE_TIMEOUT);
        let mut timeout = self.get_probe_timeout();
        // A longer timeout also prolongs the recovery, in which a second outage looks like a limit.
        if self.burst_concurrency > 0 && !episode.is_overload {
            timeout = timeout.max((self.rtt.get() * 2.0).min(MAX_RESPONSE_TIMEOUT));
        }
        let suspected = previous.filter(|_| !may_be_outage);
        self.recovery = self.limit.is_none().then(|| Recovery::new(probe, timeout, suspected));
        self.period = Some(SuccessPeriod::new(probe, previous));
        self.attempts.restart(probe.received_at);
        self.handled_until = Some(probe.sent_at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pacing::inferred::fixtures::*;

    /// Sends a request as soon as `limiter` allows from `now` on, and returns when that was.
    fn send_request(limiter: &mut InferredLimiter, mut now: f64) -> f64 {
        while let Some(delay) = limiter.check_request(Timestamp::new(now)) {
            now = delay.ready.get_wake_time().unwrap().get();
        }
        limiter.record_send(Timestamp::new(now));
        now
    }

    /// Completes `count` requests in sequence, which get 503 before `outage_end`. Returns the end.
    fn run_batch(limiter: &mut InferredLimiter, mut now: f64, count: u32, outage_end: f64) -> f64 {
        let mut success_count = 0;
        while success_count < count {
            now = send_request(limiter, now);
            if now < outage_end {
                limiter.record_throttle(create_overload(now));
            } else {
                limiter.record_success(create_round_trip(now), 0);
                success_count += 1;
            }
            limiter.record_release(Timestamp::new(now));
            now += LATENCY;
        }
        now
    }

    #[test]
    fn repeated_outages_leave_no_limit() {
        for (outage_duration, interval) in [(3.0, 2.0), (0.2, 2.0), (3.0, 30.0), (20.0, 4.0)] {
            let (mut limiter, mut now) = (InferredLimiter::default(), 0.0);
            for _ in 0..5 {
                now = run_batch(&mut limiter, now, 20, 0.0);
                now = run_batch(&mut limiter, now, 20, now + outage_duration) + interval;
            }
            assert_eq!(limiter.get_summary(), None, "{outage_duration} s every {interval} s");
            assert!(run_batch(&mut limiter, now, 200, 0.0) - now < 0.21);
        }
    }

    /// Creates a limiter that has had one 503 beside four slow requests, and then `count` successes
    /// that are `interval` apart. Four requests are in flight again at the returned time.
    fn create_busy_limiter(count: u32, interval: f64) -> (InferredLimiter, f64) {
        let mut limiter = InferredLimiter::default();
        let mut now = run_batch(&mut limiter, 0.0, 1, 0.0);
        (0..5).for_each(|_| limiter.record_send(Timestamp::new(now)));
        limiter.record_throttle(create_overload(now));
        (0..4).for_each(|_| limiter.record_success(create_round_trip(now), 0));
        (0..5).for_each(|_| limiter.record_release(Timestamp::new(now)));
        for _ in 0..count {
            now = run_batch(&mut limiter, now + interval, 1, 0.0);
        }
        (0..4).for_each(|_| limiter.record_send(Timestamp::new(now)));
        (limiter, now)
    }

    fn throttle_concurrent_request(limiter: &mut InferredLimiter, now: f64) {
        limiter.record_send(Timestamp::new(now));
        limiter.record_throttle(create_overload(now));
        limiter.record_release(Timestamp::new(now));
    }

    #[test]
    fn overload_is_a_concurrency_limit_only_during_recovery() {
        let expected_limit = InferredLimitSummary::Concurrency { limit: 4 };
        for (interval, expected) in [(0.1, Some(expected_limit)), (1.0, None)] {
            let (mut limiter, now) = create_busy_limiter(20, interval);
            throttle_concurrent_request(&mut limiter, now);
            assert_eq!(limiter.get_summary(), expected, "successes {interval} s apart");
        }
    }

    #[test]
    fn outage_under_a_concurrency_limit_starts_an_episode() {
        let (mut limiter, now) = create_busy_limiter(20, 0.1);
        for index in 0..3 {
            assert_eq!(limiter.get_episode_start(), None);
            throttle_concurrent_request(&mut limiter, now + f64::from(index) * 0.01);
        }
        assert!(limiter.get_episode_start().is_some() && limiter.get_summary().is_none());
    }

    #[test]
    fn open_streams_do_not_slow_recovery() {
        let mut limiter = InferredLimiter::default();
        for _ in 0..10 {
            let sent_at = send_request(&mut limiter, 0.0);
            limiter.record_success(create_round_trip(sent_at), 0);
        }
        limiter.record_send(Timestamp::new(1.0));
        limiter.record_throttle(create_throttle_with_delay(1.0, 1.0));
        limiter.record_release(Timestamp::new(1.0));
        let end = run_batch(&mut limiter, 1.1, 30, 0.0);
        assert!((2.0..2.1).contains(&end), "{end}");
    }

    #[test]
    fn recovery_ends_after_one_episode() {
        let mut limiter = InferredLimiter::default();
        let now = run_batch(&mut limiter, 0.0, 20, 0.0);
        let now = run_batch(&mut limiter, now, 1, now + 0.1);
        assert!(!limiter.is_unrestricted());
        run_batch(&mut limiter, now, 300, 0.0);
        assert!(limiter.is_unrestricted());
    }
}
