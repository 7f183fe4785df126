//! The stored fields of a reported quota.

use std::collections::VecDeque;

use compact_str::CompactString;
use smallvec::SmallVec;

use super::record::define_records;
use crate::pacing::primitives::pause::Pause;
use crate::pacing::primitives::probe_gate::ProbeGate;
use crate::pacing::primitives::rtt::RttEstimator;
use crate::pacing::primitives::send_log::SendLog;
use crate::pacing::primitives::server_clock::TimeBounds;
use crate::pacing::primitives::window_length::WindowLength;
use crate::pacing::reported::cost::CostEstimator;
use crate::pacing::reported::count_lag::{CountLag, LagState};
use crate::pacing::reported::enforcement::Enforcement;
use crate::pacing::reported::estimator::QuotaEstimator;
use crate::pacing::reported::history::QuotaHistory;
use crate::pacing::reported::models::fixed_window::FixedWindow;
use crate::pacing::reported::models::sliding_counter::SlidingCounter;
use crate::pacing::reported::models::sliding_log::SlidingLog;
use crate::pacing::reported::models::steady_refill::SteadyRefill;
use crate::pacing::reported::models::token_bucket::TokenBucket;
use crate::pacing::reported::recent_samples::{LATEST_COUNT, ROUND_TRIP_COUNT, RecentSamples};
use crate::pacing::reported::remaining_bound::RemainingBound;
use crate::pacing::reported::reset_tracker::{ResetRounding, ResetTracker};
use crate::pacing::reported::sample::{Observation, QuotaKey};
use crate::pacing::reported::selection::{Candidate, ModelCandidates};
use crate::pacing::reported::usage_residual::{Checkpoint, Interval, UsageResidual};
use crate::rate_headers::Unit;
use crate::time::{Seconds, Timestamp};

define_records! {
    struct CostEstimator {
        current_min_gap: Option<f64>,
        previous_min_gap: Option<f64>,
        sample_count: u8,
        zero_gap_count: u8,
    }
    struct QuotaEstimator {
        history: QuotaHistory,
        candidates: ModelCandidates,
        enforcement: Enforcement,
        count_lag: CountLag,
        probe: ProbeGate,
        pause: Pause,
        unreported_cost: f64,
        last_path_digest: u32,
    }
    struct QuotaHistory {
        key: QuotaKey,
        remaining: RemainingBound,
        recent: RecentSamples,
        resets: ResetTracker,
        residual: UsageResidual,
        sends: SendLog,
        window_search: Option<WindowLength>,
        in_flight_cost: f64,
        throttled_since: Option<Timestamp>,
        max_observed_capacity: f64,
        rtt: RttEstimator,
        max_rtt: Seconds;
        first_use: Option<(Timestamp, Timestamp)>,
    }
    struct QuotaKey {
        name: Option<CompactString>,
        unit: Unit,
        limit: Option<f64>,
        window: Option<Seconds>,
    }
    struct RemainingBound { observations: VecDeque<Observation>, latest_sent_at: Option<Timestamp> }
    struct Observation { received_at: Timestamp, remaining: f64 }
    struct RecentSamples {
        latest: SmallVec<Observation, LATEST_COUNT>,
        by_round_trip: SmallVec<Observation, ROUND_TRIP_COUNT>,
    }
    struct ResetTracker {
        reset: Option<TimeBounds>,
        rounding: ResetRounding,
        is_rolling: bool,
        window_started_at: Option<Timestamp>,
        is_opened_locally: bool,
        max_delay: Seconds,
        disputed_window: Option<Seconds>,
        ended_window_count: u16,
    }
    enum ResetRounding { Unknown, Exact, Up, Down, Unreliable }
    struct UsageResidual {
        closed: Interval,
        total: Interval,
        start: Option<Checkpoint>,
        cost_since_start: f64,
        request_count_since_start: f64,
    }
    struct Interval {
        elapsed: Seconds,
        decrease: f64,
        local_cost: f64,
        request_count: f64,
        max_undercount: f64,
        max_overcount: f64,
    }
    struct Checkpoint { time: Timestamp, remaining: f64, uncertainty: f64 }
    struct ModelCandidates {
        token_bucket: Candidate<TokenBucket>,
        sliding_counter: Candidate<SlidingCounter>,
        steady_refill: Candidate<SteadyRefill>,
        sliding_log: Candidate<SlidingLog>,
        fixed_window: FixedWindow,
    }
    struct Candidate<M> { model: M, is_confirmed: bool, contradiction_count: u8 }
    struct TokenBucket { min_rate: f64, max_rate: f64 }
    struct SlidingCounter { decay_rate: f64 }
    struct SteadyRefill {
        exhausted_at: Option<Timestamp>,
        served_cost: f64,
        measured_rate: Option<f64>,
    }
    struct SlidingLog {}
    struct FixedWindow { is_tested: bool }
    enum Enforcement { Assumed, Unconfirmed { success_count: u8 }, Confirmed, Refuted }
    struct CountLag { state: LagState, local_cost: f64, reported_usage: f64, has_stalled: bool }
    enum LagState { Unknown, Lagging, Current }
}
