//! Pauses a scope during a throttle episode, and sends one probe at a time.

use super::episode::ThrottleEpisode;
use super::event::ThrottleEvent;
use super::forecast::Forecast;
use crate::pacing::delay::{Delay, DelayReason};
use crate::pacing::primitives::backoff::{MAX_BACKOFF, MIN_BACKOFF};
use crate::pacing::primitives::pause::Pause;
use crate::pacing::primitives::probe_gate::ProbeGate;
use crate::time::{Seconds, Timestamp};

/// How long throttled responses that name no time are retried. It covers two one-minute windows.
const PASS_THROUGH_AFTER: Seconds = Seconds::new(120.0);

/// The same for 5xx responses from a scope that has never succeeded, which is probably being
/// polled for readiness.
const UNREADY_PASS_THROUGH_AFTER: Seconds = Seconds::new(3.0);

/// The most by which a probe follows a candidate time. The margin lets a sliding log expire more than
/// its first entry, and its jitter separates the probes of unrelated proxies.
const MAX_PROBE_MARGIN: Seconds = Seconds::new(0.08);

/// The longest backoff at the start of an episode. It reaches the next whole second.
const INITIAL_MAX_BACKOFF: Seconds = Seconds::new(1.25);

/// The longest backoff later on, as a multiple of the episode's age.
const MAX_BACKOFF_FACTOR: f64 = 2.0;

/// The same for 5xx responses, since an outage can end at any time.
const OUTAGE_BACKOFF_FACTOR: f64 = 0.4;

/// An open circuit breaker. A closed one has no state.
#[derive(Clone, Debug)]
pub struct CircuitBreaker {
    pub episode: ThrottleEpisode,
    pub(crate) pause: Pause,
    pub(crate) probe: ProbeGate,
    pub(crate) pass_through_after: Seconds,
}

impl CircuitBreaker {
    /// Opens the breaker for `event`, which the caller must then record.
    pub fn open(event: &ThrottleEvent, has_succeeded: bool) -> Self {
        let is_unready = event.is_overload && !has_succeeded;
        Self {
            episode: ThrottleEpisode::new(event),
            pause: Pause::default(),
            probe: ProbeGate::default(),
            pass_through_after: if is_unready {
                UNREADY_PASS_THROUGH_AFTER
            } else {
                PASS_THROUGH_AFTER
            },
        }
    }

    pub fn check_request(&self, now: Timestamp, probe_timeout: Seconds) -> Option<Delay> {
        let pause = match self.pause.get_end(now) {
            Some(_) if self.episode.has_retry_after => {
                self.pause.check(now, DelayReason::RetryAfter)
            }
            Some(ends_at) => Delay::until_estimate(now, ends_at, DelayReason::Backoff),
            None => None,
        };
        pause.or_else(|| self.probe.check(now, probe_timeout))
    }

    /// Returns when the probe in flight was sent, if that was at least `timeout` before `now`.
    pub fn get_overdue_probe(&self, now: Timestamp, timeout: Seconds) -> Option<Timestamp> {
        self.get_pending_probe().filter(|&sent_at| now >= sent_at + timeout)
    }

    /// Returns whether a request was sent at `sent_at` during the first pause.
    pub fn is_early_probe(&self, sent_at: Timestamp) -> bool {
        self.episode.failed_probe_count == 0
            && self.episode.is_probe(sent_at)
            && self.pause.get_end(sent_at).is_some()
    }

    pub fn cancel_backoff(&mut self) {
        if !self.episode.has_retry_after {
            self.pause = Pause::default();
        }
    }

    pub fn record_send(&mut self, now: Timestamp) {
        // Requests at their deadline must not keep restarting the timeout of a slow probe.
        if self.get_pending_probe().is_none() {
            self.probe.record_send(now);
        }
    }

    pub fn record_release(&mut self, sent_at: Timestamp) {
        self.probe.record_release(sent_at);
    }

    /// Pauses until the next probe, which `forecast` schedules unless `Retry-After` contradicts it.
    pub fn pause_after(&mut self, event: &ThrottleEvent, forecast: Forecast) {
        let now = event.round_trip.received_at;
        let age = now - self.episode.first.received_at;
        let probe_at = match (event.retry_at, forecast) {
            // `Retry-After` is rounded up, so the inferred limit may know a more exact time.
            (Some(retry_at), Forecast::Capacity(time)) if !event.is_blocked_at(time) => {
                time.min(retry_at.latest.max(now + retry_at.resolution))
            }
            // A delay of zero, or one that keeps failing, must not cause a busy loop.
            (Some(retry_at), _) => {
                retry_at.latest.max(now + retry_at.resolution.max(age).min(MIN_BACKOFF))
            }
            (None, _) if self.is_pass_through(now) => now,
            (None, Forecast::Capacity(time) | Forecast::Probe(time)) => time,
            (None, Forecast::Search { candidate, earliest, min_age }) => {
                let factor =
                    if event.is_overload { OUTAGE_BACKOFF_FACTOR } else { MAX_BACKOFF_FACTOR };
                let max_backoff = age.max(min_age) * factor;
                let latest = earliest + max_backoff.clamp(INITIAL_MAX_BACKOFF, MAX_BACKOFF);
                let margin = MAX_PROBE_MARGIN * (1.0 + event.jitter) / 2.0;
                candidate.map_or(latest, |time| time.min(latest)) + margin
            }
        };
        self.pause.extend_to(probe_at);
    }

    /// Returns whether the upstream has throttled for so long that its responses are not retried.
    pub fn is_pass_through(&self, now: Timestamp) -> bool {
        !self.episode.has_retry_after && now - self.episode.first.sent_at >= self.pass_through_after
    }

    /// Returns when the probe in flight was sent, if its success would end the episode.
    fn get_pending_probe(&self) -> Option<Timestamp> {
        let sent_at = self.probe.get_expiry(Seconds::ZERO)?;
        let is_early = self.episode.has_retry_after && self.pause.get_end(sent_at).is_some();
        (!is_early && self.episode.is_probe(sent_at)).then_some(sent_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pacing::inferred::fixtures::*;

    fn get_probe_time(event: &ThrottleEvent, forecast: Forecast) -> f64 {
        let mut breaker = CircuitBreaker::open(event, true);
        breaker.episode.record_throttle(event);
        breaker.pause_after(event, forecast);
        let delay = breaker.check_request(event.round_trip.received_at, Seconds::new(1.0));
        (delay.unwrap().ready.get_wake_time().unwrap().get() * 100.0).round() / 100.0
    }

    #[test]
    fn inferred_limit_refines_retry_after_only_within_its_rounding() {
        let event = create_throttle_with_delay(0.0, 3.0);
        let [early, plausible, late] = [0.5, 2.5, 9.0].map(Timestamp::new);
        assert_eq!(get_probe_time(&event, Forecast::Capacity(plausible)), 2.5);
        for forecast in
            [Forecast::Capacity(early), Forecast::Capacity(late), Forecast::Probe(plausible)]
        {
            assert_eq!(get_probe_time(&event, forecast), 3.0, "{forecast:?}");
        }
    }

    #[test]
    fn retry_after_of_zero_still_pauses() {
        let forecast = Forecast::Probe(Timestamp::new(0.0));
        assert_eq!(get_probe_time(&create_throttle_with_delay(0.0, 0.0), forecast), 0.25);
    }

    #[test]
    fn one_probe_is_in_flight_until_its_release_or_timeout() {
        let mut breaker = CircuitBreaker::open(&create_throttle(0.0), true);
        let is_delayed = |breaker: &CircuitBreaker, now| {
            breaker.check_request(Timestamp::new(now), Seconds::new(2.0)).is_some()
        };
        breaker.record_send(Timestamp::new(1.0));
        breaker.record_release(Timestamp::new(0.0));
        assert!(is_delayed(&breaker, 2.9) && !is_delayed(&breaker, 3.0));
        breaker.record_release(Timestamp::new(1.0));
        assert!(!is_delayed(&breaker, 1.1));
    }

    #[test]
    fn later_sends_do_not_restart_the_timeout_of_a_probe() {
        let mut breaker = CircuitBreaker::open(&create_throttle(0.0), true);
        for sent_at in [1.0, 1.4] {
            breaker.record_send(Timestamp::new(sent_at));
        }
        let probe = breaker.get_overdue_probe(Timestamp::new(1.5), Seconds::new(0.5));
        assert_eq!(probe, Some(Timestamp::new(1.0)));
    }

    #[test]
    fn scope_that_has_never_succeeded_passes_server_errors_through_early() {
        let event = create_overload(0.0);
        let is_pass_through = |has_succeeded, now| {
            CircuitBreaker::open(&event, has_succeeded).is_pass_through(Timestamp::new(now))
        };
        assert!(
            is_pass_through(false, 3.0)
                && !is_pass_through(true, 119.0)
                && is_pass_through(true, 120.0)
        );
    }
}
