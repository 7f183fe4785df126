//! An inferred rate, at which requests are spaced evenly.
//!
//! The model is a token bucket. The rate is constant during a step of some successes, and rises
//! after each step: by doubling while it has no upper bound, by bisection while its bounds are far
//! apart, and otherwise by growing increments after a long step at the lower bound.

use super::episode::ThrottleEpisode;
use super::period::SuccessPeriod;
use crate::pacing::delay::{Delay, DelayReason};
use crate::pacing::primitives::backoff::MIN_BACKOFF;
use crate::time::{Seconds, Timestamp};

/// The relative width at which bisection stops, because each miss is a throttled response.
const TOLERANCE: f64 = 0.06;

/// The first relative increase after a hold, and the first decrease after an unexpected throttle.
const MIN_CHANGE: f64 = 0.02;

/// The factor by which each consecutive decrease exceeds the last.
const DECREASE_FACTOR: f64 = 3.0;

/// The same factor if the rate was far too high.
const OVERRUN_FACTOR: f64 = 8.0;

/// The largest relative decrease that is not based on a measurement.
const MAX_DECREASE: f64 = 0.5;

/// Doubling reaches an upper bound that is more than this many times the rate with fewer misses.
const MAX_BISECTED_RATIO: f64 = 4.0;

/// The room that a bucket needs after a pause: a fractional token, and one for jitter.
const SPARE_TOKEN_COUNT: f64 = 2.0;

/// The part of an interval by which timer slack is reduced, so that only high rates use it.
const SLACK_REDUCTION: f64 = 0.1;

/// The fewest successes in a step. Two measure one interval, and the third allows for jitter.
const MIN_STEP_COUNT: f64 = 3.0;

/// The longest search step of a large bucket, whose rate is measured between episodes instead.
const MAX_STEP_DURATION: Seconds = Seconds::new(1.0);

/// A hold lasts this many times the successes that measured the rate, so probes become rarer.
const HOLD_FACTOR: f64 = 4.0;

/// The longest hold, which bounds the time until a raised limit is found.
const MAX_HOLD_DURATION: Seconds = Seconds::new(60.0);

/// The successes that a hold may always last, so that a low rate is not probed at every request.
const MIN_HOLD_COUNT: f64 = 20.0;

/// The fewest successes that a finished bisection counts as evidence.
const MIN_EVIDENCE_COUNT: f64 = 8.0;

/// The most tokens that a correctly measured bucket can save during a hold: one for each period
/// of the length of the measurement, at either end of it.
const MAX_SURPLUS_COUNT: f64 = 2.0 * HOLD_FACTOR;

/// How late a timer may fire without lowering a high rate.
const TIMER_SLACK: Seconds = Seconds::new(0.002);

/// Throttled responses are noise if they persist below this fraction of a sustained rate.
const NOISE_RATE_FRACTION: f64 = 0.8;

/// A period with this many successes replaces the sustained rate, even by a lower one.
const MIN_SUSTAINED_COUNT: f64 = 100.0;

/// The limit is refuted once it is this many times the last throttled rate and no longer binds.
const REFUTING_FACTOR: f64 = 4.0;

/// How many consecutive undelayed requests show that the limit no longer binds.
const REFUTING_COUNT: u32 = 100;

/// The range of rates, per second. It keeps the arithmetic finite.
const MIN_RATE: f64 = 1e-7;
const MAX_RATE: f64 = 1e7;

/// Successes at one rate.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub(crate) started_at: Timestamp,
    pub(crate) first_sent_at: Option<Timestamp>,
    pub(crate) success_count: f64,
    /// The successes of delayed requests that are left until the rate rises.
    pub(crate) remaining_count: f64,
}

/// A search for the highest even rate that the upstream sustains. All rates are per second.
#[derive(Clone, Copy, Debug)]
pub struct RateLimit {
    pub(crate) rate: f64,
    pub(crate) lower_bound: f64,
    /// How many successes agree with the lower bound.
    pub(crate) evidence_count: f64,
    /// The bound towards which to bisect.
    pub(crate) upper_bound: Option<f64>,
    /// An estimate of the bucket's capacity, in requests.
    pub(crate) capacity: f64,
    pub(crate) step: Step,
    /// The next relative increase without an upper bound.
    pub(crate) increase: f64,
    /// The next relative decrease of the lower bound, if a request is throttled below it.
    pub(crate) decrease: f64,
    /// The highest rate that was sustained between two episodes.
    pub(crate) sustained_rate: f64,
    /// The rate after the last episode.
    pub(crate) initial_rate: f64,
    pub(crate) next_send_at: Timestamp,
    /// How many consecutive requests were sent later than the rate allows.
    pub(crate) undelayed_count: u32,
    /// Whether a window limit has failed, so that a long episode must not select one again.
    pub(crate) has_replaced_window: bool,
}

impl RateLimit {
    /// Starts a search upward from `rate`, after a successful probe that was sent at `now`.
    pub fn new(now: Timestamp, rate: f64, capacity: u32) -> Self {
        let rate = rate.clamp(MIN_RATE, MAX_RATE);
        let mut limit = Self {
            rate,
            lower_bound: rate,
            evidence_count: 0.0,
            upper_bound: None,
            capacity: f64::from(capacity.max(1)),
            step: Step {
                started_at: now,
                first_sent_at: None,
                success_count: 0.0,
                remaining_count: 0.0,
            },
            increase: 1.0,
            decrease: MIN_CHANGE,
            sustained_rate: 0.0,
            initial_rate: rate,
            next_send_at: now,
            undelayed_count: 0,
            has_replaced_window: false,
        };
        limit.resume(now, rate, limit.get_search_step_count());
        limit
    }

    /// Continues from a window limit that failed, whose rate was within `bounds`.
    pub fn replace_window(now: Timestamp, bounds: (f64, f64), capacity: u32) -> Self {
        let mut limit = Self::new(now, bounds.0, capacity);
        (limit.upper_bound, limit.has_replaced_window) = (Some(bounds.1), true);
        limit.continue_search(now, 0.0);
        limit
    }

    pub fn has_replaced_window(&self) -> bool {
        self.has_replaced_window
    }

    /// Estimates a rate from an unpaced `period` between two episodes.
    pub fn measure(
        period: &SuccessPeriod,
        episode: &ThrottleEpisode,
        now: Timestamp,
    ) -> Option<Self> {
        let previous = period.previous?;
        let measured_rate = period.measure_rate(episode.first.sent_at)?;
        let count = f64::from(period.success_count);
        let sustained_rate = measured_rate * (1.0 - count.recip());
        let window_rate = f64::from(previous.success_count) / previous.cycle_duration.get();
        let start_search =
            |rate: f64| Self::new(now, rate.max(measured_rate), previous.success_count);
        // A bucket gains a token in each interval, so it cannot be empty for longer than one.
        let blocked_duration =
            previous.blocked_duration.max(episode.blocked_until - period.last_sent_at);
        let max_rate = blocked_duration.get().recip();

        let mut limit = start_search(measured_rate);
        if sustained_rate > max_rate {
            // A sliding window returned part of its capacity, and the rest will follow.
            limit = start_search(window_rate);
        } else if period.repeats_previous_count() {
            // The bucket may have been full for most of the pause.
            limit.upper_bound =
                Some(max_rate).filter(|&rate| rate < MAX_BISECTED_RATIO * measured_rate);
            limit.continue_search(now, count);
        } else if count < MIN_STEP_COUNT {
            limit = start_search(window_rate.min((now - episode.first.sent_at).get().recip()));
        } else {
            limit.hold(now, count);
        }
        Some(Self { sustained_rate, ..limit })
    }

    pub fn get_rate(&self) -> f64 {
        self.rate
    }

    pub fn check_request(&self, now: Timestamp) -> Option<Delay> {
        Delay::until(now, self.next_send_at, DelayReason::InferredRate)
    }

    pub fn record_send(&mut self, now: Timestamp) {
        let interval = Seconds::new(self.rate.recip());
        let credit = self.get_burst_credit().max(TIMER_SLACK - interval * SLACK_REDUCTION);
        let is_delayed = now < self.next_send_at + interval / 2.0 + TIMER_SLACK;
        self.undelayed_count = if is_delayed { 0 } else { self.undelayed_count.saturating_add(1) };
        // Throttled responses are quick, so doubling need not wait for slow successes.
        let is_doubling = self.upper_bound.is_none() && self.increase >= 1.0;
        let is_unanswered = self.step.success_count == 0.0
            && now - self.step.started_at >= (interval * 2.0).max(MAX_STEP_DURATION / 2.0);
        if is_delayed && is_doubling && is_unanswered {
            self.start_step(now, self.rate * 2.0, self.get_search_step_count());
        }
        // A request that was sent without waiting, as a probe is, must not starve those that wait.
        if now >= self.next_send_at {
            self.next_send_at = self.next_send_at.max(now - credit) + interval;
        }
    }

    pub fn record_success(&mut self, sent_at: Timestamp) {
        let step = &mut self.step;
        if sent_at < step.started_at {
            return;
        }
        step.success_count += 1.0;
        step.remaining_count -= f64::from(self.undelayed_count == 0);
        let elapsed = (sent_at - *step.first_sent_at.get_or_insert(sent_at)).get();
        if step.remaining_count > 0.0 || elapsed <= 0.0 {
            return;
        }
        // At most `capacity` of the successes came from saved tokens.
        let proven_rate = (step.success_count - self.capacity) / elapsed;
        self.lower_bound = self.lower_bound.max(proven_rate.min(self.rate));
        match self.upper_bound {
            Some(upper_bound) if upper_bound > self.rate * (1.0 + TOLERANCE) => {
                self.start_step(
                    sent_at,
                    (self.rate * upper_bound).sqrt(),
                    self.get_search_step_count(),
                );
            }
            Some(_) => {
                (self.upper_bound, self.increase) = (None, MIN_CHANGE);
                self.start_step(
                    sent_at,
                    self.rate,
                    self.get_hold_count(self.evidence_count.max(MIN_EVIDENCE_COUNT)),
                );
            }
            None => {
                self.start_step(
                    sent_at,
                    self.rate * (1.0 + self.increase),
                    self.get_search_step_count(),
                );
                self.increase = (self.increase * 2.0).min(1.0);
            }
        }
    }

    /// Returns when the upstream should have capacity after a request sent at `throttled_at`.
    pub fn predict_capacity_at(&self, throttled_at: Timestamp) -> Timestamp {
        let interval = Seconds::new(self.lower_bound.recip());
        let shortfall = interval - Seconds::new(self.rate.recip());
        // Saved tokens absorb jitter, so a bucket that can hold them is left to gain a few.
        let min_pause = self.get_burst_credit().min(MIN_BACKOFF);
        throttled_at + interval.min(shortfall.max(MAX_STEP_DURATION)).max(min_pause)
    }

    /// Returns whether `period` ended in an isolated throttled response although the rate is well
    /// below one that the upstream has sustained.
    pub fn is_ineffective(&self, period: &SuccessPeriod, episode: &ThrottleEpisode) -> bool {
        self.is_at_lower_bound()
            && !Self::is_overrun(period, episode)
            && self.rate < self.sustained_rate * NOISE_RATE_FRACTION
    }

    /// Narrows the bounds by `episode`, which a successful probe sent at `now` has ended.
    pub fn revise(&mut self, period: &SuccessPeriod, episode: &ThrottleEpisode, now: Timestamp) {
        let count = f64::from(period.success_count);
        let measured_rate = period.measure_rate(episode.first.sent_at).unwrap_or(0.0);
        let is_unexpected = self.is_at_lower_bound();
        if count >= MIN_HOLD_COUNT {
            // A rare throttle is jitter, and costs less than a much lower rate would.
            self.decrease = MIN_CHANGE;
        }
        if is_unexpected {
            self.lower_bound = self.rate * (1.0 - self.decrease);
            let factor =
                if Self::is_overrun(period, episode) { OVERRUN_FACTOR } else { DECREASE_FACTOR };
            self.decrease = (self.decrease * factor).min(MAX_DECREASE);
        }

        // Either end of the period can be off by one token.
        let is_below_bound = measured_rate * (1.0 + count.recip()) < self.lower_bound;
        let is_exact =
            !self.may_have_filled(period, measured_rate) && (is_unexpected || !is_below_bound);
        let has_fallen = is_unexpected && is_below_bound;
        let min_lower_bound = match (has_fallen && is_exact, count < MIN_STEP_COUNT) {
            (false, _) => self.lower_bound,
            (true, true) => self.lower_bound * (1.0 - MAX_DECREASE),
            (true, false) => MIN_RATE,
        };
        self.lower_bound = measured_rate.max(min_lower_bound).min(self.rate).max(MIN_RATE);
        self.evidence_count = count + if has_fallen { 0.0 } else { self.evidence_count };
        let earlier_rate = if count < MIN_SUSTAINED_COUNT { self.sustained_rate } else { 0.0 };
        self.sustained_rate = earlier_rate.max(measured_rate * (1.0 - count.recip()));

        if is_exact {
            self.hold(now, self.evidence_count);
        } else {
            self.upper_bound = Some(self.rate);
            self.continue_search(now, self.evidence_count);
        }
    }

    pub fn is_refuted(&self) -> bool {
        self.rate >= MAX_RATE
            || self.rate > self.initial_rate * REFUTING_FACTOR
                && self.undelayed_count > REFUTING_COUNT
    }

    /// Returns whether tokens may have overflowed during `period`, which would make its
    /// `measured_rate` too low.
    fn may_have_filled(&self, period: &SuccessPeriod, measured_rate: f64) -> bool {
        let pause = period.previous.map(|previous| period.started_at - previous.started_at);
        let saved_count = pause.unwrap_or_default().get() * measured_rate;
        let surplus_count =
            f64::from(period.success_count) * (1.0 - self.initial_rate / measured_rate);
        self.has_replaced_window
            || saved_count + SPARE_TOKEN_COUNT > self.capacity
            || surplus_count > (self.capacity / 2.0).min(MAX_SURPLUS_COUNT)
            || period.max_gap.get() * measured_rate >= self.capacity
    }

    fn is_at_lower_bound(&self) -> bool {
        self.rate < self.lower_bound * (1.0 + MIN_CHANGE / 2.0)
    }

    /// Returns whether the rate was so far above the limit that throttling was not isolated.
    fn is_overrun(period: &SuccessPeriod, episode: &ThrottleEpisode) -> bool {
        episode.failed_probe_count > 0 || f64::from(period.success_count) < MIN_STEP_COUNT
    }

    fn continue_search(&mut self, now: Timestamp, success_count: f64) {
        let rate = match self.upper_bound {
            None => self.lower_bound * 2.0,
            Some(upper_bound) if upper_bound > self.lower_bound * (1.0 + TOLERANCE) => {
                (self.lower_bound * upper_bound).sqrt()
            }
            Some(_) => return self.hold(now, success_count.max(MIN_EVIDENCE_COUNT)),
        };
        self.resume(now, rate, self.get_search_step_count());
    }

    /// Stays at the lower bound, which `success_count` successes have measured.
    fn hold(&mut self, now: Timestamp, success_count: f64) {
        self.upper_bound = None;
        self.increase = success_count.recip().max(MIN_CHANGE);
        self.resume(now, self.lower_bound, self.get_hold_count(success_count));
    }

    fn resume(&mut self, now: Timestamp, rate: f64, success_count: f64) {
        self.start_step(now, rate, success_count);
        self.initial_rate = self.rate;
        self.next_send_at = now + Seconds::new(self.rate.recip());
    }

    fn start_step(&mut self, now: Timestamp, rate: f64, remaining_count: f64) {
        self.rate = rate.clamp(MIN_RATE, MAX_RATE);
        self.step =
            Step { started_at: now, first_sent_at: None, success_count: 0.0, remaining_count };
    }

    fn get_search_step_count(&self) -> f64 {
        // Only a step that outlasts the bucket's saved tokens can raise the lower bound.
        let max_count = if self.upper_bound.is_some() {
            f64::INFINITY
        } else {
            self.rate * MAX_STEP_DURATION.get()
        };
        (self.capacity * MIN_STEP_COUNT).min(max_count).max(MIN_STEP_COUNT)
    }

    fn get_hold_count(&self, success_count: f64) -> f64 {
        let max_count = (self.lower_bound * MAX_HOLD_DURATION.get()).max(MIN_HOLD_COUNT);
        (success_count * HOLD_FACTOR).min(max_count)
    }

    /// Returns how much idle time may be made up by a burst: that of half the bucket.
    fn get_burst_credit(&self) -> Seconds {
        Seconds::new((self.capacity - 1.0) / 2.0 / self.rate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pacing::inferred::fixtures::*;
    use crate::pacing::inferred::period::PreviousEpisode;

    /// Sends `count` requests as fast as `limit` allows to a bucket that holds one token and gains
    /// `true_rate` a second. Returns how many were throttled.
    fn run_against_bucket(limit: &mut RateLimit, true_rate: f64, count: u32) -> u32 {
        let mut last_success_at = limit.step.started_at.get();
        let mut period = create_period(last_success_at, 1, 0.0, None);
        let mut throttled_count = 0;
        for _ in 0..count {
            let mut now = limit.next_send_at.get();
            limit.record_send(Timestamp::new(now));
            if (now - last_success_at) * true_rate >= 1.0 {
                limit.record_success(Timestamp::new(now));
                period.record_success(create_round_trip(now));
            } else {
                throttled_count += 1;
                let episode = create_episode(&[now]);
                now = limit
                    .predict_capacity_at(Timestamp::new(now))
                    .get()
                    .max(last_success_at + 1.0 / true_rate);
                limit.revise(&period, &episode, Timestamp::new(now));
                let previous = PreviousEpisode::new(&period, &episode, create_round_trip(now));
                period = create_period(now, 1, 0.0, Some(previous));
            }
            last_success_at = now;
        }
        throttled_count
    }

    #[test]
    fn search_converges_from_far_below_with_few_misses() {
        for true_rate in [0.7, 3.0, 20.0, 170.0] {
            let mut limit = RateLimit::new(Timestamp::new(0.0), true_rate / 40.0, 1);
            let throttled_count = run_against_bucket(&mut limit, true_rate, 150);
            let fraction = limit.lower_bound / true_rate;
            assert!(
                (0.94..=1.0).contains(&fraction) && throttled_count <= 9,
                "{true_rate}/s: {fraction}, {throttled_count}"
            );
        }
    }

    #[test]
    fn rate_follows_a_limit_that_falls_and_rises() {
        let mut limit = RateLimit::new(Timestamp::new(0.0), 10.0, 1);
        for true_rate in [50.0, 10.0, 50.0] {
            run_against_bucket(&mut limit, true_rate, 4000);
            let fraction = limit.lower_bound / true_rate;
            assert!((0.9..=1.0).contains(&fraction), "{true_rate}/s: {fraction}");
            limit.step.started_at = limit.next_send_at - Seconds::new(limit.rate.recip());
        }
    }

    #[test]
    fn request_that_does_not_wait_delays_no_other() {
        let mut limit = RateLimit::new(Timestamp::new(0.0), 1.0, 1);
        limit.record_send(Timestamp::new(0.9));
        assert_eq!(limit.check_request(Timestamp::new(1.0)), None);
    }

    #[test]
    fn idle_time_in_a_period_makes_its_rate_only_a_lower_bound() {
        let limit = RateLimit::new(Timestamp::new(0.0), 10.0, 10);
        let mut period = create_period(0.25, 100, 0.1, Some(create_previous(10, 0.0, 0.25)));
        assert!(!limit.may_have_filled(&period, 10.0));
        period.record_success(create_round_trip(12.0));
        assert!(limit.may_have_filled(&period, 10.0));
    }

    #[test]
    fn partial_refill_measures_the_rate() {
        let period = create_period(1.0, 10, 0.0, Some(create_previous(50, 0.0, 1.0)));
        let limit = RateLimit::measure(&period, &create_episode(&[1.0]), Timestamp::new(1.25));
        assert_eq!(limit.unwrap().get_rate(), 10.0);
    }

    #[test]
    fn rate_is_finite_for_any_initial_value() {
        for rate in [0.0, f64::MIN_POSITIVE, f64::INFINITY] {
            let limit = RateLimit::new(Timestamp::new(0.0), rate, 0);
            assert!(
                limit.get_rate().is_normal() && limit.next_send_at.get() <= MIN_RATE.recip() + 1.0
            );
        }
    }
}
