//! A mock origin whose endpoints and resources have separate limits and faults.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use crate::rate_headers::{Quota, RateLimitInfo, ServerTime, ThrottleStatus};
use crate::simulation::limiter::{Algorithm, Limiter};

/// The time that a throttled response takes, in seconds.
const THROTTLE_LATENCY: f64 = 0.03;

/// What a limit's responses say about it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Disclosure {
    Nothing,
    RetryAfter,
    QuotaHeaders,
}

#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub algorithm: Algorithm,
    pub capacity: u32,
    pub window: f64,
    pub disclosure: Disclosure,
    /// Whether each resource has its own counter, instead of the endpoint having one.
    pub is_per_resource: bool,
}

/// A resource that never succeeds.
#[derive(Clone, Copy, Debug)]
pub struct BrokenResource {
    pub resource_id: u32,
    pub status: u16,
    pub retry_after: Option<f64>,
}

/// Times are in seconds.
#[derive(Clone, Debug, Default)]
pub struct Endpoint {
    pub name: &'static str,
    pub is_post: bool,
    pub latency: f64,
    /// How long a response body stays open after its head.
    pub stream_duration: f64,
    pub limit: Option<Limit>,
    pub broken_resources: Vec<BrokenResource>,
}

/// One request of a workload. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub struct PlannedRequest {
    pub arrival_time: f64,
    pub endpoint_index: usize,
    pub resource_id: u32,
    pub credential: u64,
    pub client_timeout: Option<f64>,
}

/// The endpoint, the resource or 0, and the credential or 0.
pub type CounterKey = (usize, u32, u64);

#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub endpoints: Vec<Endpoint>,
    /// When every request gets a bare 503.
    pub outages: Vec<Range<f64>>,
    /// Whether all credentials use the same counters.
    pub is_quota_shared: bool,
    /// The counters that have run out.
    pub exhausted_counters: BTreeSet<CounterKey>,
    pub throttled_count: usize,
    counters: BTreeMap<CounterKey, Limiter>,
}

/// Times are in seconds.
pub struct Response {
    pub info: RateLimitInfo,
    pub latency: f64,
    pub stream_duration: f64,
}

impl Origin {
    pub fn new(endpoints: Vec<Endpoint>, outages: Vec<Range<f64>>) -> Self {
        Self { endpoints, outages, ..Self::default() }
    }

    pub fn get_counter_key(&self, request: &PlannedRequest) -> CounterKey {
        let is_per_resource =
            self.endpoints[request.endpoint_index].limit.is_some_and(|limit| limit.is_per_resource);
        let resource_id = if is_per_resource { request.resource_id } else { 0 };
        (
            request.endpoint_index,
            resource_id,
            if self.is_quota_shared { 0 } else { request.credential },
        )
    }

    pub fn respond(&mut self, now: f64, request: &PlannedRequest) -> Response {
        let mut info = self.build_response_head(now, request);
        if info.status == 200 {
            let Endpoint { latency, stream_duration, .. } = self.endpoints[request.endpoint_index];
            return Response { info, latency, stream_duration };
        }
        info.throttle = ThrottleStatus::Retryable;
        self.throttled_count += 1;
        Response { info, latency: THROTTLE_LATENCY, stream_duration: 0.0 }
    }

    fn build_response_head(&mut self, now: f64, request: &PlannedRequest) -> RateLimitInfo {
        let (endpoint, key) =
            (&self.endpoints[request.endpoint_index], self.get_counter_key(request));
        let mut info = RateLimitInfo { status: 200, ..RateLimitInfo::default() };
        if self.outages.iter().any(|outage| outage.contains(&now)) {
            return RateLimitInfo { status: 503, ..info };
        }
        if let Some(broken) = endpoint
            .broken_resources
            .iter()
            .find(|broken| broken.resource_id == request.resource_id)
        {
            return RateLimitInfo {
                status: broken.status,
                retry_after: broken.retry_after.map(round_delay),
                ..info
            };
        }
        let Some(limit) = endpoint.limit else { return info };
        let counter = self
            .counters
            .entry(key)
            .or_insert_with(|| Limiter::new(limit.algorithm, limit.capacity.into(), limit.window));
        if counter.get_remaining(now) >= 1.0 {
            counter.charge(now, 1.0);
        } else {
            info.status = 429;
            info.retry_after = (limit.disclosure != Disclosure::Nothing)
                .then(|| round_delay(counter.predict_available_at(now, 1.0) - now));
        }
        if counter.get_remaining(now) < 1.0 {
            self.exhausted_counters.insert(key);
        }
        if limit.disclosure == Disclosure::QuotaHeaders {
            info.quotas.push(Quota {
                limit: Some(limit.capacity.into()),
                remaining: Some(counter.get_remaining(now) as u64),
                reset: Some(round_delay(counter.get_reset_time(now) - now)),
                ..Quota::default()
            });
        }
        info
    }
}

/// Rounds a delay up to whole seconds.
fn round_delay(seconds: f64) -> ServerTime {
    ServerTime {
        value: Duration::from_secs(seconds.ceil() as u64),
        is_absolute: false,
        resolution: Duration::from_secs(1),
    }
}
