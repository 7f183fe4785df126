//! Whether an origin charges for a revalidation, judged by the counts in its responses.
//!
//! The estimate is for all accounts of an origin, because a CI token does not last long enough to
//! show much. Pacing receives it as `RateLimitInfo::is_free`.

use std::time::{Duration, SystemTime};

/// After this many confirmations in a row have each lowered a count by one, they are charged.
const CHARGED_STREAK: u32 = 8;
/// The same once confirmations have been free, since another user can lower the count in step.
const DISPROVING_STREAK: u32 = 32;
/// After this many throttles in a row, the origin confirms nothing while a quota is exhausted.
/// Fewer may be for resources that have changed.
const THROTTLED_STREAK: u32 = 3;
/// How long a conclusion that restricts the cache holds before it is tested again.
const RETEST_INTERVAL: Duration = Duration::from_mins(10);
/// The most by which two responses' times for one reset differ, since both are rounded.
const RESET_TOLERANCE: Duration = Duration::from_millis(1500);

/// One quota's count in one response.
#[derive(Clone, Copy, Debug)]
pub struct CountSample {
    pub remaining: u64,
    pub reset_at: Option<SystemTime>,
    /// The time in which one unit would return, if the quota refills steadily.
    pub refill_interval: Option<Duration>,
}

/// What one confirmation shows about its cost, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CostEvidence {
    /// The count is unchanged, and no refill can have hidden a charge.
    Free,
    /// The count is unchanged, but may have refilled.
    Unchanged,
    Inconclusive,
    /// The count fell by one.
    Charged,
}

/// The latest count of one quota of one account.
#[derive(Clone, Copy, Debug)]
pub struct Counter {
    /// The first sample that had the present count.
    first_sample: CountSample,
    first_seen_at: SystemTime,
    /// How many samples have repeated it.
    repeat_count: u32,
}

impl Counter {
    pub fn new(now: SystemTime, sample: CountSample) -> Self {
        Self { first_sample: sample, first_seen_at: now, repeat_count: 0 }
    }

    /// Records `sample`, and returns what it shows about the cost of its request.
    pub fn observe_sample(&mut self, now: SystemTime, sample: CountSample) -> CostEvidence {
        let first = self.first_sample;
        if sample.remaining != first.remaining {
            *self = Self::new(now, sample);
            let has_fallen_by_one = first.remaining.checked_sub(1) == Some(sample.remaining);
            return if has_fallen_by_one {
                CostEvidence::Charged
            } else {
                CostEvidence::Inconclusive
            };
        }
        self.repeat_count = self.repeat_count.saturating_add(1);
        let elapsed = now.duration_since(self.first_seen_at).unwrap_or(Duration::MAX);
        let outpaces_refill = sample
            .refill_interval
            .is_some_and(|interval| interval.saturating_mul(self.repeat_count) / 2 > elapsed);
        // The reset of a bucket moves with each charge.
        let has_fixed_reset = elapsed > RESET_TOLERANCE * 2
            && first.reset_at.zip(sample.reset_at).is_some_and(|(earlier, later)| {
                later <= earlier + RESET_TOLERANCE && now < earlier
            });
        if outpaces_refill || has_fixed_reset {
            CostEvidence::Free
        } else {
            CostEvidence::Unchanged
        }
    }
}

/// What one kind of revalidation costs at one origin.
#[derive(Clone, Copy, Debug, Default)]
pub struct RevalidationCost {
    is_free: bool,
    charged_streak: u32,
    /// Until when revalidating is held to be no cheaper than a plain request.
    suspended_until: Option<SystemTime>,
    throttled_streak: u32,
    last_throttled_at: Option<SystemTime>,
}

impl RevalidationCost {
    /// Creates the cost of a revalidation that is documented as free.
    pub fn assume_free() -> Self {
        Self { is_free: true, ..Self::default() }
    }

    pub fn is_free(&self) -> bool {
        self.is_free
    }

    /// Returns whether revalidating may cost less than a plain request.
    pub fn is_worthwhile(&self, now: SystemTime) -> bool {
        self.suspended_until.is_none_or(|until| now >= until)
    }

    /// Returns whether a revalidation is likely to succeed although a quota is exhausted.
    pub fn bypasses_quota(&self, now: SystemTime) -> bool {
        let is_throttled = self.throttled_streak >= THROTTLED_STREAK
            && self
                .last_throttled_at
                .is_some_and(|throttled_at| now < throttled_at + RETEST_INTERVAL);
        self.is_free && !is_throttled
    }

    /// Records a confirmation, in whose response a quota `is_exhausted` or none is.
    pub fn record_confirmation(
        &mut self,
        now: SystemTime,
        evidence: CostEvidence,
        is_exhausted: bool,
    ) {
        if is_exhausted {
            self.throttled_streak = 0;
        }
        match evidence {
            CostEvidence::Free => (self.is_free, self.charged_streak) = (true, 0),
            CostEvidence::Unchanged => self.charged_streak = 0,
            CostEvidence::Inconclusive => {}
            CostEvidence::Charged => self.charged_streak += 1,
        }
        if self.charged_streak >= if self.is_free { DISPROVING_STREAK } else { CHARGED_STREAK } {
            self.suspend(now);
        }
    }

    /// Records that a revalidation was throttled because a quota is exhausted.
    pub fn record_throttle(&mut self, now: SystemTime) {
        self.throttled_streak = self.throttled_streak.saturating_add(1);
        self.last_throttled_at = Some(now);
    }

    /// Stops revalidations for [`RETEST_INTERVAL`].
    pub fn suspend(&mut self, now: SystemTime) {
        *self = Self { suspended_until: Some(now + RETEST_INTERVAL), ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::test_support::create_seeded_config;

    const START: SystemTime = SystemTime::UNIX_EPOCH;

    /// Returns the cost after a response every `interval`, of which all but the first confirm.
    fn observe_samples(
        interval: Duration,
        sample_count: u32,
        build_sample: impl Fn(u32, SystemTime) -> CountSample,
    ) -> RevalidationCost {
        let mut counter = Counter::new(START, build_sample(0, START));
        let mut cost = RevalidationCost::default();
        for index in 1..=sample_count {
            let now = START + interval * index;
            let evidence = counter.observe_sample(now, build_sample(index, now));
            cost.record_confirmation(now, evidence, false);
        }
        cost
    }

    fn build_hourly_sample(remaining: u64, now: SystemTime) -> CountSample {
        let reset_at = START + Duration::from_hours(1);
        let refill_interval = reset_at.duration_since(now).unwrap() / (5000 - remaining as u32);
        CountSample { remaining, reset_at: Some(reset_at), refill_interval: Some(refill_interval) }
    }

    #[test]
    fn unchanged_count_of_a_fixed_window_is_free() {
        let interval = Duration::from_secs(2);
        assert!(observe_samples(interval, 1, |_, now| build_hourly_sample(4999, now)).is_free());
        assert!(observe_samples(interval, 2, |_, now| build_hourly_sample(3, now)).is_free());
    }

    #[test]
    fn charged_revalidation_is_suspended_and_later_retested() {
        let interval = Duration::from_secs(1);
        let build_sample = |index, now| build_hourly_sample(4000 - u64::from(index), now);
        let cost = observe_samples(interval, CHARGED_STREAK, build_sample);
        let now = START + interval * CHARGED_STREAK;
        assert!(!cost.is_worthwhile(now) && !cost.bypasses_quota(now));
        assert!(cost.is_worthwhile(now + RETEST_INTERVAL));
    }

    #[test]
    fn heavy_external_usage_does_not_suspend_revalidation() {
        let build_sample = |index, now| build_hourly_sample(4000 - 3 * u64::from(index), now);
        assert!(observe_samples(Duration::from_secs(1), 100, build_sample).is_worthwhile(START));
    }

    #[test]
    fn only_consecutive_throttles_end_the_bypass() {
        let mut cost = RevalidationCost::assume_free();
        for _ in 0..10 {
            cost.record_throttle(START);
            cost.record_confirmation(START, CostEvidence::Free, true);
        }
        assert!(cost.bypasses_quota(START));
        (0..THROTTLED_STREAK).for_each(|_| cost.record_throttle(START));
        assert!(!cost.bypasses_quota(START) && cost.bypasses_quota(START + RETEST_INTERVAL));
    }

    proptest! {
        #![proptest_config(create_seeded_config())]

        #[test]
        fn bucket_that_refills_each_charge_is_never_free(
            refill_ms in 10..100_000_u64,
            used in 1..1000_u32,
        ) {
            let interval = Duration::from_millis(refill_ms);
            let cost = observe_samples(interval, 500, |_, now| CountSample {
                remaining: (1000 - used).into(),
                reset_at: Some(now + interval * used),
                refill_interval: Some(interval),
            });
            prop_assert!(!cost.is_free());
        }
    }
}
