//! The stored fields of an inferred limiter.

use super::record::define_records;
use crate::pacing::inferred::attempts::AttemptCounts;
use crate::pacing::inferred::breaker::CircuitBreaker;
use crate::pacing::inferred::concurrency::ConcurrencyLimit;
use crate::pacing::inferred::episode::ThrottleEpisode;
use crate::pacing::inferred::event::ThrottleEvent;
use crate::pacing::inferred::limit::InferredLimit;
use crate::pacing::inferred::limiter::InferredLimiter;
use crate::pacing::inferred::noise::NoiseFilter;
use crate::pacing::inferred::period::{PreviousEpisode, SuccessPeriod};
use crate::pacing::inferred::rate::{RateLimit, Step};
use crate::pacing::inferred::recovery::Recovery;
use crate::pacing::inferred::window::{Trial, WindowLimit};
use crate::pacing::primitives::pause::Pause;
use crate::pacing::primitives::probe_gate::ProbeGate;
use crate::pacing::primitives::rtt::{RoundTrip, RttEstimator};
use crate::pacing::primitives::send_log::SendLog;
use crate::pacing::primitives::server_clock::TimeBounds;
use crate::pacing::primitives::window_length::WindowLength;
use crate::time::{Seconds, Timestamp};

define_records! {
    struct InferredLimiter {
        attempts: AttemptCounts,
        period: Option<SuccessPeriod>,
        breaker: Option<CircuitBreaker>,
        recovery: Option<Recovery>,
        limit: Option<InferredLimit>,
        noise: NoiseFilter,
        rtt: RttEstimator,
        throttle_rtt: RttEstimator,
        presumed_sent_at: Option<Timestamp>,
        burst_concurrency: u32,
        handled_until: Option<Timestamp>,
    }
    struct AttemptCounts {
        in_flight_count: u32,
        restarted_at: Option<Timestamp>,
        recent_count: u32,
        pending_count: u32,
        last_sent_at: Option<Timestamp>,
    }
    struct SuccessPeriod {
        previous: Option<PreviousEpisode>,
        started_at: Timestamp,
        last_sent_at: Timestamp,
        success_count: u32,
        max_gap: Seconds,
        log: SendLog,
    }
    struct PreviousEpisode {
        started_at: Timestamp,
        duration: Seconds,
        blocked_duration: Seconds,
        min_window: Seconds,
        cycle_duration: Seconds,
        success_count: u32,
    }
    struct CircuitBreaker {
        episode: ThrottleEpisode,
        pause: Pause,
        probe: ProbeGate,
        pass_through_after: Seconds,
    }
    struct ThrottleEpisode {
        first: RoundTrip,
        last_sent_at: Timestamp,
        blocked_until: Timestamp,
        concurrent_success_count: u32,
        failed_probe_count: u32,
        is_overload: bool,
        has_retry_after: bool;
        is_resource_specific: bool,
    }
    struct Recovery {
        increase: f64,
        expected_count: Option<u32>,
        success_count: u32,
        started_at: Timestamp,
        probe_timeout: Seconds,
        slow_start_ends_at: Timestamp,
        ends_at: Timestamp,
    }
    enum InferredLimit {
        Concurrency(value: ConcurrencyLimit),
        Rate(value: RateLimit),
        Window(value: WindowLimit),
    }
    struct ConcurrencyLimit {
        limit: u32,
        success_count: u32,
        probe_interval_rounds: u32,
        stall_timeout: Seconds,
        stall_probe_sent_at: Option<Timestamp>,
        increase_count: u32,
        min_limit: u32,
        is_settled: bool,
    }
    struct RateLimit {
        rate: f64,
        lower_bound: f64,
        evidence_count: f64,
        upper_bound: Option<f64>,
        capacity: f64,
        step: Step,
        increase: f64,
        decrease: f64,
        sustained_rate: f64,
        initial_rate: f64,
        next_send_at: Timestamp,
        undelayed_count: u32,
        has_replaced_window: bool,
    }
    struct Step {
        started_at: Timestamp,
        first_sent_at: Option<Timestamp>,
        success_count: f64,
        remaining_count: f64,
    }
    struct WindowLimit {
        limit: u32,
        max_limit: u32,
        confirmed_limit: u32,
        length: WindowLength,
        trial: Trial,
        probe_interval_windows: u32,
        started_at: Timestamp,
        success_count: u32,
        log: SendLog,
    }
    enum Trial {
        ShorterLength { length: Seconds, fallback: Option<WindowLength> },
        HigherLimit { remaining_windows: u32 },
    }
    struct NoiseFilter { throttled_fraction: f64, noisy_until: Option<Timestamp> }
    struct ThrottleEvent {
        round_trip: RoundTrip,
        concurrency_at_send: u32,
        retry_at: Option<TimeBounds>,
        is_overload: bool,
        jitter: f64,
    }
}
