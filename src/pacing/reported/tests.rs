//! Tests one estimator against one mock limiter, with no scheduler between them.

use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::pacing::delay::ReadyAt;
use crate::pacing::primitives::rtt::RoundTrip;
use crate::pacing::primitives::server_clock::ServerClock;
use crate::rate_headers::{ServerTime, Unit};
use crate::simulation::limiter::{Algorithm, Limiter};
use crate::test_support::create_seeded_config;
use crate::time::{Seconds, Timestamp};

const START_TIME: f64 = 1_000_000.25;
const RTT: f64 = 0.02;
const RESET_RESOLUTION: f64 = 0.001;

const REQUEST: ChargeRequest = ChargeRequest {
    cost: 1.0,
    min_cost: 1.0,
    queue_length: 1.0,
    reserved: 0.0,
    instance_count: 1.0,
    is_evenly_paced: false,
    is_at_deadline: false,
    is_retryable: true,
};

/// A limiter, and an estimator that observes its responses to sequential requests.
struct Fixture {
    limiter: Limiter,
    estimator: QuotaEstimator,
    has_reset: bool,
    now: f64,
}

impl Fixture {
    fn new(algorithm: Algorithm, limit: u32, window: f64) -> Self {
        let key = QuotaKey { limit: Some(limit.into()), ..QuotaKey::default() };
        let limiter = Limiter::new(algorithm, limit.into(), window);
        Self { limiter, estimator: QuotaEstimator::new(key), has_reset: true, now: START_TIME }
    }

    /// Sends a request, and returns the sample in its response.
    fn send_request(&mut self) -> QuotaSample {
        let sent_at = Timestamp::new(self.now);
        let round_trip = RoundTrip { sent_at, received_at: sent_at + Seconds::new(RTT) };
        let counted_at = self.now + RTT / 2.0;
        self.now += RTT;
        self.estimator.reserve_cost(sent_at, 1.0);
        let is_throttled = self.limiter.get_remaining(counted_at) < 1.0;
        if !is_throttled {
            self.limiter.charge(counted_at, 1.0);
        }
        let step_count =
            ((self.limiter.get_reset_time(counted_at) - counted_at) / RESET_RESOLUTION).ceil();
        let reset = self.has_reset.then_some(ServerTime {
            value: Duration::from_secs_f64(step_count.max(0.0) * RESET_RESOLUTION),
            is_absolute: false,
            resolution: Duration::from_secs_f64(RESET_RESOLUTION),
        });
        QuotaSample {
            key: self.estimator.get_key().clone(),
            remaining: self.limiter.get_remaining(counted_at).floor().max(0.0),
            reset: reset
                .map(|time| ServerClock::default().convert_to_local_bounds(time, None, round_trip)),
            round_trip,
            cost: if is_throttled { 0.0 } else { 1.0 },
            concurrent_count: 0.0,
            path_digest: 0,
            is_throttled,
            retry_after: None,
            is_overdrawn: false,
        }
    }

    fn observe_sample(&mut self, sample: &QuotaSample) -> Option<CostEvidence> {
        let evidence = self.estimator.observe_sample(sample);
        self.estimator.release_cost(sample.round_trip.sent_at, 1.0);
        evidence
    }

    fn exhaust_quota(&mut self) {
        while self.limiter.get_remaining(self.now) >= 1.0 {
            let sample = self.send_request();
            self.observe_sample(&sample);
        }
    }

    /// Sends a request that is served with a count of zero, whatever the limiter's state.
    fn serve_beyond_limit(&mut self, is_overdrawn: bool) {
        let sample = QuotaSample {
            remaining: 0.0,
            cost: 1.0,
            is_throttled: false,
            is_overdrawn,
            ..self.send_request()
        };
        self.observe_sample(&sample);
    }

    /// Returns the seconds for which `request` is delayed.
    fn get_delay(&self, request: ChargeRequest) -> f64 {
        let delay = check_charge(&self.estimator, Timestamp::new(self.now), request);
        delay.map_or(0.0, |delay| delay.ready.get_wake_time().unwrap().get() - self.now)
    }
}

/// Exhausts the quota, sends requests as the estimator allows for two windows, and then continues
/// with an idle time before each request. Asserts that `expected_kind` is selected, and that its
/// bounds then contain the true remaining quota.
fn assert_bounds_hold(mut fixture: Fixture, expected_kind: ModelKind, idle_unit_counts: &[f64]) {
    let Limiter { limit, window, .. } = fixture.limiter;
    // Bursts at two times tell a sliding log from a fixed window.
    let first_sample = fixture.send_request();
    fixture.observe_sample(&first_sample);
    fixture.now += window / 3.0;
    fixture.exhaust_quota();
    let mut idle_times = idle_unit_counts.iter().map(|unit_count| unit_count * window / limit);
    loop {
        let is_warm = fixture.now > START_TIME + 2.0 * window;
        let Some(idle_time) = (if is_warm { idle_times.next() } else { Some(0.0) }) else { return };
        fixture.now += idle_time;
        fixture.now += fixture.get_delay(REQUEST);
        let now = Timestamp::new(fixture.now);
        let (lower_bound, actual) =
            (fixture.estimator.get_available(now), fixture.limiter.get_remaining(fixture.now));
        assert!(
            !is_warm || lower_bound <= actual + 1e-3,
            "lower bound {lower_bound} is above {actual} at {now:?}"
        );

        let sample = fixture.send_request();
        let (history, model) = (&fixture.estimator.history, fixture.estimator.get_model());
        if let Some(baseline) = history.find_baseline(&sample).filter(|_| is_warm) {
            assert_eq!(model.get_kind(), expected_kind);
            let upper_bound = model.get_upper_bound(history, baseline, sample.round_trip);
            assert!(
                sample.remaining <= upper_bound,
                "upper bound {upper_bound} is below {sample:?}"
            );
        }
        fixture.observe_sample(&sample);
    }
}

fn generate_idle_unit_counts() -> impl Strategy<Value = Vec<f64>> {
    prop::collection::vec(prop_oneof![8 => Just(0.0), 4 => 0.0..2.0, 1 => 0.0..15.0], 50..100)
}

macro_rules! test_bounds {
    ($($name:ident: $algorithm:ident => $kind:ident, $has_reset:literal;)*) => {proptest! {
        #![proptest_config(ProptestConfig { cases: 48, ..create_seeded_config() })]
        $(
            #[test]
            fn $name(limit in 20..60_u32, window in 10..200_u32, idle_unit_counts in generate_idle_unit_counts()) {
                let fixture = Fixture { has_reset: $has_reset, ..Fixture::new(Algorithm::$algorithm, limit, window.into()) };
                assert_bounds_hold(fixture, ModelKind::$kind, &idle_unit_counts);
            }
        )*
    }};
}

test_bounds! {
    fixed_window_bounds_hold_for_aligned_windows: Fixed => FixedWindow, true;
    fixed_window_bounds_hold_for_anchored_windows: Anchored => FixedWindow, true;
    sliding_log_bounds_hold: Log => SlidingLog, true;
    sliding_counter_bounds_hold: Counter => SlidingCounter, true;
    token_bucket_bounds_hold: Bucket => TokenBucket, true;
    steady_refill_bounds_hold: BucketNextUnit => TokenBucket, true;
    count_only_bounds_hold: Bucket => CountOnly, false;
}

#[test]
fn window_of_a_bucket_is_its_time_to_fill() {
    let mut fixture = Fixture::new(Algorithm::Bucket, 100, 600.0);
    for _ in 0..10 {
        let sample = fixture.send_request();
        fixture.observe_sample(&sample);
    }
    let window = fixture.estimator.estimate_window().unwrap().get();
    assert!((570.0..630.0).contains(&window), "{window} s");
}

#[test]
fn small_daily_quota_resumes_at_its_reset() {
    let mut fixture = Fixture::new(Algorithm::Anchored, 25, 86_400.0);
    fixture.exhaust_quota();
    let lateness = fixture.now + fixture.get_delay(REQUEST) - (START_TIME + 86_400.0);
    assert!((0.0..0.1).contains(&lateness), "{lateness} s late");
}

#[test]
fn free_request_ignores_an_exhausted_quota() {
    let mut fixture = Fixture::new(Algorithm::Anchored, 5, 1800.0);
    fixture.exhaust_quota();
    let mut cost = CostEstimator::default();
    for _ in 0..2 {
        let sample = QuotaSample { cost: 1.0, is_throttled: false, ..fixture.send_request() };
        cost.observe_gap(fixture.observe_sample(&sample).unwrap());
    }
    assert_eq!(
        fixture.get_delay(ChargeRequest { min_cost: cost.get_lower_bound(), ..REQUEST }),
        0.0
    );
    assert!(fixture.get_delay(REQUEST) > 1790.0);

    let throttled_sample = fixture.send_request();
    cost.observe_gap(fixture.observe_sample(&throttled_sample).unwrap());
    assert_eq!(cost.get_lower_bound(), 1.0);
}

#[test]
fn request_served_during_a_pause_ends_it() {
    let mut fixture = Fixture::new(Algorithm::Anchored, 5, 60.0);
    let first_sample = fixture.send_request();
    fixture.observe_sample(&first_sample);
    fixture.estimator.extend_pause(Timestamp::new(START_TIME + 86_400.0));
    assert!(fixture.get_delay(REQUEST) > 80_000.0);
    let probe_sample = fixture.send_request();
    fixture.observe_sample(&probe_sample);
    assert_eq!(fixture.get_delay(REQUEST), 0.0);
}

#[test]
fn throttled_request_is_retried_after_its_retry_after_and_not_at_the_reset() {
    let mut fixture = Fixture::new(Algorithm::Bucket, 20, 20.0);
    fixture.limiter.charge(START_TIME, 20.0);
    let throttled_sample = fixture.send_request();
    fixture.observe_sample(&throttled_sample);
    fixture.estimator.extend_pause(Timestamp::new(fixture.now + 1.0));
    assert_eq!(fixture.get_delay(REQUEST), 1.0);
}

#[test]
fn zero_reset_at_a_window_boundary_does_not_imply_rounding_down() {
    let mut fixture = Fixture::new(Algorithm::Anchored, 20, 1.0);
    for reset_seconds in [1, 1, 0] {
        let sample = fixture.send_request();
        let (value, resolution) = (Duration::from_secs(reset_seconds), Duration::from_secs(1));
        let time = ServerTime { value, is_absolute: false, resolution };
        let reset = ServerClock::default().convert_to_local_bounds(time, None, sample.round_trip);
        fixture.observe_sample(&QuotaSample { reset: Some(reset), ..sample });
    }
    assert_eq!(fixture.estimator.get_window(), Some(Seconds::new(1.0)));
}

#[test]
fn stale_count_is_probed_before_a_rejection() {
    let mut fixture = Fixture::new(Algorithm::Anchored, 5, 86_400.0);
    fixture.exhaust_quota();
    let request = ChargeRequest { is_at_deadline: true, ..REQUEST };
    assert!(fixture.get_delay(request) > 80_000.0);
    fixture.now += 601.0;
    assert_eq!(fixture.get_delay(request), 0.0);
}

#[test]
fn overdrawn_limit_is_dropped_until_a_request_is_throttled() {
    let mut fixture = Fixture { has_reset: false, ..Fixture::new(Algorithm::Anchored, 1, 3600.0) };
    fixture.serve_beyond_limit(true);
    assert_eq!(fixture.get_delay(REQUEST), 0.0);
    let throttled_sample = fixture.send_request();
    fixture.observe_sample(&throttled_sample);
    assert!(fixture.get_delay(REQUEST) > 0.0);
}

#[test]
fn limit_is_dropped_after_successes_at_a_count_of_zero() {
    let mut fixture =
        Fixture { has_reset: false, ..Fixture::new(Algorithm::Anchored, 100, 3600.0) };
    for _ in 0..200 {
        fixture.serve_beyond_limit(false);
        fixture.now += fixture.get_delay(REQUEST);
    }
    assert!(fixture.now - START_TIME < 200.0 * RTT + 5.0, "took {} s", fixture.now - START_TIME);
}

#[test]
fn token_quota_without_reset_waits_for_the_response_in_flight() {
    let mut fixture = Fixture { has_reset: false, ..Fixture::new(Algorithm::Bucket, 1000, 3.0) };
    fixture.estimator =
        QuotaEstimator::new(QuotaKey { unit: Unit::Tokens, ..fixture.estimator.get_key().clone() });
    for _ in 0..4 {
        let sample = QuotaSample { remaining: 500.0, cost: 300.0, ..fixture.send_request() };
        fixture.observe_sample(&sample);
        fixture.now += 1.0;
    }
    let now = Timestamp::new(fixture.now);
    fixture.estimator.reserve_cost(now, 300.0);
    let delay = check_charge(
        &fixture.estimator,
        now,
        ChargeRequest { cost: 750.0, min_cost: 750.0, ..REQUEST },
    );
    assert_eq!(delay.unwrap().ready, ReadyAt::NextResponse { timeout: None });
}
