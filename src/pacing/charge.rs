//! The limits that apply to a request, and the delays that they cause.

use smallvec::SmallVec;

use super::delay::Delay;
use super::routes::RouteMatch;
use crate::ids::{LimiterId, QuotaId, StaticLimitId};
use crate::time::{Seconds, Timestamp};

/// Anything in an account that can delay a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LimitId {
    /// A quota whose remaining amount responses report.
    Reported(QuotaId),
    /// A limit in the configuration.
    Configured(StaticLimitId),
    /// A limit that responses declare, without a remaining amount.
    Declared(StaticLimitId),
    /// A limit that is inferred from throttled responses.
    Inferred(LimiterId),
    /// The limit on probes in flight, until their responses show which limits apply.
    Discovery(DiscoveryKey),
    /// A ban, a pause that a successful response asked for, or the slow start after a long delay.
    Pause,
}

/// What a set of probes tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DiscoveryKey {
    /// Which quotas an unknown path uses.
    NewRoute,
    /// Whether an unknown path is exempt from the exhausted quota of the most similar route.
    InheritedQuota,
    /// Which quota the resource with this path digest has.
    NewResource(u32),
    /// Whether this limiter's throttle also covers requests that differ from the throttled ones.
    ThrottleScope(LimiterId),
}

/// What a request needs of one limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Charge {
    pub limit_id: LimitId,
    /// The amount to reserve.
    pub cost: f64,
    /// The amount that the request is known to cost.
    pub min_cost: f64,
}

impl Charge {
    pub fn new(limit_id: LimitId, cost: f64) -> Self {
        Self { limit_id, cost, min_cost: cost }
    }
}

/// The dispatch order of queues. Probes come first, since their responses show which limits apply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ProbeRank {
    /// The request is on a route that is unknown, or that a throttle is not known to cover.
    NewRoute,
    #[default]
    Regular,
    /// The request's resource keeps being throttled, so any other request is a better probe.
    Suspect,
}

/// All that a request needs of an account's limits.
#[derive(Clone, Debug, Default)]
pub struct Charges {
    pub route_match: RouteMatch,
    pub probe_rank: ProbeRank,
    pub items: SmallVec<Charge, 4>,
}

impl Charges {
    pub fn contains_limit(&self, limit_id: LimitId) -> bool {
        self.items.iter().any(|charge| charge.limit_id == limit_id)
    }
}

/// The parameters of one admission check.
#[derive(Clone, Copy, Debug)]
pub struct AdmissionContext<'a> {
    /// When the request arrived.
    pub arrived_at: Timestamp,
    /// Whether a throttled response would be retried.
    pub is_retryable: bool,
    /// How many of the client's requests are in the request's queue, including itself.
    pub client_queue_length: usize,
    /// Whether a delay would reject the request, so that only limits known to apply may cause one.
    pub is_at_deadline: bool,
    /// The fraction of each reported quota to leave unused.
    pub reserve_fraction: f64,
    pub is_evenly_paced: bool,
    /// How many instances use the limits without a store to coordinate them, including this one.
    pub instance_count: u32,
    /// The delays of requests that are ahead of this one, which must not lose their quota to it.
    pub blocking_delays: &'a [LimitDelay],
}

/// How much of a limit becomes available in each period.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Capacity {
    /// All of `limit` at each reset.
    Window { limit: f64, window: Seconds },
    /// `limit` over each `window`, gradually or in a way that is not known.
    Gradual { limit: f64, window: Option<Seconds> },
}

impl Capacity {
    pub fn get_limit(self) -> f64 {
        match self {
            Self::Window { limit, .. } | Self::Gradual { limit, .. } => limit,
        }
    }

    /// Estimates how long it takes to admit `total_cost`, from when the limit first has capacity.
    pub fn estimate_drain_time(self, total_cost: f64) -> Seconds {
        let period_count = total_cost / self.get_limit().max(1.0);
        match self {
            Self::Window { window, .. } => window * period_count.floor(),
            Self::Gradual { window, .. } => window.unwrap_or_default() * period_count,
        }
    }
}

/// A delay, with the limit that causes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LimitDelay {
    pub limit_id: LimitId,
    pub delay: Delay,
    pub capacity: Option<Capacity>,
    /// When a request may be sent as a probe, if that is before the delay ends.
    pub probe_at: Option<Timestamp>,
}

impl LimitDelay {
    pub fn new(limit_id: LimitId, delay: Delay) -> Self {
        Self { limit_id, delay, capacity: None, probe_at: None }
    }

    /// Returns when to check the request again, if no response arrives first.
    pub fn get_wake_time(&self) -> Option<Timestamp> {
        self.delay.ready.get_wake_time().into_iter().chain(self.probe_at).min()
    }
}
