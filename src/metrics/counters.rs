//! The counters. Only events outside the fast path take a shared lock or have an origin label.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;

use super::access_log::AccessLog;
use super::client_totals::{ClientCounters, ClientTotals};
use super::summary::{Outcome, RequestSummary};
use super::totals::{ReturnedThrottles, Totals, TunneledHost};
use crate::group_counts::GroupCounts;
use crate::pacing::{NoRetry, RejectionCause};

/// The maximum number of origins with their own series. Later origins are counted as `other`.
pub const MAX_ORIGIN_COUNT: usize = 100;
/// The maximum number of tunnelled hosts listed, which fits a page.
const MAX_TUNNELED_HOST_COUNT: usize = 50;
/// The upper bounds of the queue time histogram, in seconds, up to an hourly window.
const QUEUE_TIME_BUCKETS: [f64; 9] = [0.01, 0.1, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0];

/// Counts what the proxy does.
pub struct Metrics {
    /// Open client connections.
    pub connections: Gauge,
    /// Requests from clients for upstreams.
    pub requests: Counter,
    /// Responses from upstreams, over all attempts.
    pub responses: Counter,
    /// Connections relayed without inspection.
    pub tunnels: Counter,
    /// The queue times of queued requests, in seconds.
    pub queue_times: Histogram,
    /// The log that receives each request's summary, if one is configured.
    pub access_log: Option<AccessLog>,
    clients: ClientCounters,
    origins: Mutex<HashMap<String, OriginCounters>>,
    errors: Mutex<HashMap<&'static str, u64>>,
    tunneled_hosts: Mutex<VecDeque<(Instant, TunneledHost)>>,
}

/// The counts for one origin.
#[derive(Clone, Default)]
pub struct OriginCounters {
    /// Requests that were queued.
    pub queued_count: u64,
    /// Throttled responses.
    pub throttled_count: u64,
    /// Attempts after a request's first.
    pub retry_count: u64,
    /// Requests whose client disconnected while they were queued.
    pub abandoned_count: u64,
    /// Rejected requests.
    pub rejections: HashMap<RejectionCause, u64>,
    /// Throttled responses that reached the client.
    pub returned_throttles: HashMap<NoRetry, u64>,
}

impl Metrics {
    /// Creates the counters, all at zero.
    pub fn new(access_log: Option<AccessLog>) -> Self {
        Self {
            connections: Gauge::default(),
            requests: Counter::default(),
            responses: Counter::default(),
            tunnels: Counter::default(),
            queue_times: Histogram::new(QUEUE_TIME_BUCKETS),
            access_log,
            clients: ClientCounters::default(),
            origins: Mutex::default(),
            errors: Mutex::default(),
            tunneled_hosts: Mutex::default(),
        }
    }

    /// Counts a throttled response from `origin`.
    pub fn record_throttle(&self, origin: &str) {
        self.increment_counter(origin, |counters| &mut counters.throttled_count);
    }

    /// Counts an attempt to `origin` that is not its request's first.
    pub fn record_retry(&self, origin: &str) {
        self.increment_counter(origin, |counters| &mut counters.retry_count);
    }

    /// Counts a request's queue time and outcome, and logs it.
    pub fn record_summary(&self, summary: &RequestSummary<'_>) {
        let RequestSummary { origin, queue_time, .. } = *summary;
        self.clients.record_summary(summary);
        if let Some(access_log) = &self.access_log {
            access_log.record_summary(summary);
        }
        if !queue_time.is_zero() {
            self.queue_times.observe(queue_time.as_secs_f64());
            self.increment_counter(origin, |counters| &mut counters.queued_count);
        }
        match summary.outcome {
            Outcome::Throttled(reason) => self.increment_counter(origin, |counters| {
                counters.returned_throttles.entry(reason).or_default()
            }),
            Outcome::Rejected(cause) => {
                self.increment_counter(origin, |counters| {
                    counters.rejections.entry(cause).or_default()
                });
            }
            Outcome::Abandoned => {
                self.increment_counter(origin, |counters| &mut counters.abandoned_count)
            }
            Outcome::Forwarded | Outcome::Failed | Outcome::Disconnected => {}
        }
    }

    /// Counts an error response of paceline's own, by its `Proxy-Status` error type.
    pub fn record_error(&self, error_type: &'static str) {
        *self.errors.lock().entry(error_type).or_default() += 1;
    }

    /// Counts a connection to `host` that is relayed without inspection, and so is not paced.
    pub fn record_tunnel(&self, host: &str, reason: String) {
        self.tunnels.inc();
        let mut hosts = self.tunneled_hosts.lock();
        let index = hosts.iter().position(|(_, entry)| entry.host == host);
        let previous = index.and_then(|index| hosts.remove(index));
        let connections = previous.map_or(0, |(_, entry)| entry.connections) + 1;
        let entry = TunneledHost { host: host.into(), why: reason, connections, last_s: 0 };
        hosts.push_front((Instant::now(), entry));
        hosts.truncate(MAX_TUNNELED_HOST_COUNT);
    }

    /// Returns the counts since the start.
    pub fn get_totals(&self) -> Totals {
        let mut clients = ClientTotals::default();
        self.collect_client_totals().iter().for_each(|(_, &totals)| clients += totals);
        let origins = self.origins.lock();
        let sum = |get_count: fn(&OriginCounters) -> u64| origins.values().map(get_count).sum();
        Totals {
            requests: self.requests.get(),
            held: clients.held,
            held_s: clients.held_s,
            throttled: sum(|counters| counters.throttled_count),
            throttles_returned: sum(|counters| counters.returned_throttles.values().sum()),
            retries: sum(|counters| counters.retry_count),
            refused: clients.refused,
            errors: self.errors.lock().values().sum(),
            abandoned: clients.abandoned,
            cache_hits: clients.cache_hits,
            quota_saved: clients.quota_saved,
            tunnels: self.tunnels.get(),
        }
    }

    /// Returns the counts of each client group.
    pub(crate) fn collect_client_totals(&self) -> GroupCounts<ClientTotals> {
        self.clients.collect_totals()
    }

    /// Returns the counts of each origin.
    pub fn get_origin_counters(&self) -> HashMap<String, OriginCounters> {
        self.origins.lock().clone()
    }

    /// Returns the number of error responses of each `Proxy-Status` error type.
    pub fn get_error_counts(&self) -> HashMap<&'static str, u64> {
        self.errors.lock().clone()
    }

    /// Lists the throttled responses that reached clients, largest count first.
    pub fn list_returned_throttles(&self) -> Vec<ReturnedThrottles> {
        let mut entries = Vec::new();
        for (origin, counters) in self.origins.lock().iter() {
            for (&reason, &count) in &counters.returned_throttles {
                entries.push(ReturnedThrottles { origin: origin.clone(), reason, count });
            }
        }
        entries.sort_by_cached_key(|entry| (Reverse(entry.count), entry.origin.clone()));
        entries
    }

    /// Lists the recently tunnelled hosts, most recent first.
    pub fn list_tunneled_hosts(&self) -> Vec<TunneledHost> {
        let with_age = |(started_at, entry): &(Instant, TunneledHost)| TunneledHost {
            last_s: started_at.elapsed().as_secs(),
            ..entry.clone()
        };
        self.tunneled_hosts.lock().iter().map(with_age).collect()
    }

    fn increment_counter(
        &self,
        origin: &str,
        select: impl FnOnce(&mut OriginCounters) -> &mut u64,
    ) {
        let mut origins = self.origins.lock();
        let has_own_series = origins.len() < MAX_ORIGIN_COUNT || origins.contains_key(origin);
        let label = if has_own_series { origin } else { "other" };
        *select(origins.entry(label.into()).or_default()) += 1;
    }
}
