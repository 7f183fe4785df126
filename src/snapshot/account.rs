//! The stored fields of an account: its routes, attempts, static limits and throttle scopes.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::record::define_records;
use crate::ids::{AttemptId, InstanceId, LimiterId, QuotaId, RequestId, RouteId, StaticLimitId};
use crate::pacing::account::attempts::{Attempt, AttemptTable};
use crate::pacing::account::discovery::{Discovery, DiscoveryPeriod};
use crate::pacing::account::limits::AccountLimits;
use crate::pacing::account::quota::ReportedQuota;
use crate::pacing::account::reported_limits::ReportedLimits;
use crate::pacing::charge::{Charge, Charges, DiscoveryKey, LimitId, ProbeRank};
use crate::pacing::id_table::IdTable;
use crate::pacing::inferred::event::ThrottleEvent;
use crate::pacing::inferred::limiter::InferredLimiter;
use crate::pacing::primitives::pause::Pause;
use crate::pacing::primitives::rtt::{RoundTrip, RttEstimator};
use crate::pacing::primitives::send_log::SendLog;
use crate::pacing::primitives::server_clock::{ServerClock, TimeBounds};
use crate::pacing::primitives::slow_start::SlowStart;
use crate::pacing::profile::RequestProfile;
use crate::pacing::reported::cost::CostEstimator;
use crate::pacing::reported::estimator::QuotaEstimator;
use crate::pacing::request_info::{RequestSize, StaticLimit};
use crate::pacing::routes::path_pattern::{PathPattern, Segment};
use crate::pacing::routes::route::{QuotaBinding, Route};
use crate::pacing::routes::table::{MatchKind, RouteMatch};
use crate::pacing::scope::broken_requests::{
    BrokenRequestDetector, ControlProbe, ThrottledResource,
};
use crate::pacing::scope::scoped_limiter::{
    DeferredThrottle, ScopeProbe, ScopedLimiter, SlotProbe,
};
use crate::pacing::scope::table::{InferredLimits, LimiterMemberships};
use crate::pacing::scope::throttle_scope::{
    ATTRIBUTE_COUNT, AttributeMask, Exclusion, ThrottleScope, ValueSet,
};
use crate::pacing::shares::{ClientShare, GroupTable};
use crate::pacing::static_limits::{StaticLimitUsage, StaticLimits};
use crate::rate_headers::Unit;
use crate::time::Timestamp;

define_records! {
    struct AccountLimits {
        reported: ReportedLimits,
        inferred: InferredLimits,
        configured: StaticLimits,
        declared: StaticLimits,
        attempts: AttemptTable,
        discovery: Discovery,
        ban: Pause,
        resume_slow_start: Option<SlowStart>,
        clock: ServerClock,
        rtt: RttEstimator,
        last_expiry_scan_at: Option<Timestamp>,
    }
    struct Route {
        pattern: PathPattern,
        bindings: SmallVec<QuotaBinding, 2>,
        declared_limits: Vec<StaticLimit>,
        pause: Pause,
        last_response_at: Timestamp,
        rtt: RttEstimator,
        is_provisional: bool,
        response_count: u32,
        has_variable_quota: bool,
        pending_confirmation_count: u8;
        has_reached_limit: bool,
    }
    struct PathPattern { model_hash: u32, segments: SmallVec<Segment, 8> }
    struct Segment(value: u32)
    struct QuotaBinding { quota_id: QuotaId, cost: CostEstimator, miss_count: u8 }
    struct StaticLimit {
        id: StaticLimitId,
        rate: Option<(u32, Duration)>,
        unit: Unit,
        concurrency: Option<u32>,
    }
    struct ReportedQuota {
        estimator: QuotaEstimator,
        model_hash: u32,
        last_sent_at: Timestamp,
        reported_costs: VecDeque<(u32, f64)>;
        groups: GroupTable,
        inherited_cost: f64,
        throttled_probes: Option<(u8, Timestamp)>,
    }
    struct InferredLimits {
        baseline: InferredLimiter,
        limiters: IdTable<LimiterId, ScopedLimiter>,
        next_sequence: u64,
        consecutive_throttle_count: u32,
        revision: u32,
    }
    struct ScopedLimiter {
        limiter: InferredLimiter,
        scope: ThrottleScope,
        deferred_throttle: Option<DeferredThrottle>,
        first_sequence: u64,
        last_sent_at: Timestamp,
        throttling_since: Option<Timestamp> [sole_throttled_request],
        last_throttle: RoundTrip,
        retry_at: Option<TimeBounds>,
        last_success_sent_at: Option<Timestamp>,
        has_successful_retry: bool,
        is_overload: bool,
        throttled_concurrency: u32,
        slot_probe: SlotProbe;
        broken_requests: BrokenRequestDetector [control_probe],
        pending_probe: Option<ScopeProbe>,
    }
    struct ScopeProbe { differences: AttributeMask, sent_at: Timestamp, account_concurrency: u32 }
    enum ControlProbe { Unsent, Sent(sent_at: Timestamp), Succeeded }
    struct BrokenRequestDetector {
        resources: SmallVec<ThrottledResource, 1>;
        control_probe: ControlProbe,
    }
    struct ThrottledResource {
        path_digest: u32,
        throttle_count: u32,
        last_throttled_at: Timestamp;
        last_fingerprint: u64,
        is_request_repeated: bool,
    }
    struct ThrottleScope {
        value_sets: [ValueSet; ATTRIBUTE_COUNT],
        exclusions: SmallVec<Exclusion, 4>,
        throttled_probe_count: u8,
        other_route_probe_count: u8,
    }
    enum ValueSet {
        One(value: Segment),
        OneAndCandidate(first: Segment, second: Segment),
        Two(first: Segment, second: Segment),
        Any,
    }
    struct Exclusion { attributes: AttributeMask, is_certain: bool }
    struct DeferredThrottle { limiter_id: LimiterId, event: ThrottleEvent }
    enum SlotProbe { Unneeded, Scheduled, Sent, Failed }
    struct StaticLimits { usages: Vec<StaticLimitUsage> }
    struct StaticLimitUsage { limit: StaticLimit, in_flight_count: u32, sends: SendLog; groups: GroupTable }
    struct AttemptId { instance_id: InstanceId, request_id: RequestId, attempt_index: u32 }
    struct Attempt {
        profile: RequestProfile,
        sent_at: Timestamp,
        charges: Charges,
        memberships: LimiterMemberships,
        has_response: bool,
        ended_count_at_send: u64,
    }
    struct RequestProfile {
        path: PathPattern,
        fingerprint: u64,
        size: RequestSize,
        configured_limits: SmallVec<StaticLimit, 1>,
        throttle_count: u32,
        last_throttled_at: Option<Timestamp>;
        share: ClientShare,
        is_expected_free: bool,
        is_retryable: bool,
    }
    struct RequestSize { body_bytes: u64, encoded_bytes: u64, max_output_tokens: u64 }
    struct Charges { route_match: RouteMatch, probe_rank: ProbeRank, items: SmallVec<Charge, 4> }
    struct RouteMatch { route_id: Option<RouteId>, kind: MatchKind }
    enum MatchKind { Similar, NewResource { digest: u32 }, Exact }
    enum ProbeRank { NewRoute, Regular, Suspect }
    struct Charge { limit_id: LimitId, cost: f64, min_cost: f64 }
    enum LimitId {
        Reported(value: QuotaId),
        Configured(value: StaticLimitId),
        Declared(value: StaticLimitId),
        Inferred(value: LimiterId),
        Discovery(value: DiscoveryKey),
        Pause,
    }
    enum DiscoveryKey {
        NewRoute,
        InheritedQuota,
        NewResource(value: u32),
        ThrottleScope(value: LimiterId),
    }
    struct LimiterMemberships {
        sequence: u64,
        account_concurrency: u32,
        limiter_concurrencies: SmallVec<(LimiterId, u32), 1>,
    }
    struct Discovery { periods: HashMap<DiscoveryKey, DiscoveryPeriod> }
    struct DiscoveryPeriod {
        started_at: Timestamp,
        last_active_at: Timestamp,
        in_flight_count: u32,
    }
}
