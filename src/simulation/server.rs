//! A mock upstream.

use std::ops::Range;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;

use super::dialect::{Dialect, ResponseAdjuster, TimeFormat};
use super::limiter::{Algorithm, Limiter};
use crate::rate_headers::{self, RateLimitInfo, ThrottleStatus, Unit};

/// What a throttled request costs.
#[derive(Clone, Copy, Debug)]
pub enum Penalty {
    None,
    /// It uses quota like any other request, as in HAProxy's stick tables.
    Counted,
    /// It blocks all requests for this long, as at Airtable.
    Lockout(f64),
}

#[derive(Clone, Debug)]
pub struct Quota {
    pub limiter: Limiter,
    pub name: &'static str,
    /// The prefix of the paths that it counts.
    pub prefix: &'static str,
    pub unit: Unit,
    pub is_hidden: bool,
    /// The fraction that is used at the start.
    pub initial_usage: f64,
    /// Counts only the requests that reach this one of two regions.
    pub region: Option<bool>,
    /// When it applies, in seconds from the start.
    pub during: Range<f64>,
    /// How much of a clock-aligned window has elapsed at the start, in whole seconds.
    pub phase: f64,
    pub penalty: Penalty,
}

impl Quota {
    pub fn new(algorithm: Algorithm, limit: u32, window: f64) -> Self {
        Self {
            limiter: Limiter::new(algorithm, limit.into(), window),
            name: "core",
            prefix: "",
            unit: Unit::Requests,
            is_hidden: false,
            initial_usage: 0.0,
            region: None,
            during: 0.0..f64::INFINITY,
            phase: 0.0,
            penalty: Penalty::None,
        }
    }

    pub fn on(self, prefix: &'static str) -> Self {
        Self { prefix, ..self }
    }

    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub fn during(self, during: Range<f64>) -> Self {
        Self { during, ..self }
    }

    pub fn hidden(self) -> Self {
        Self { is_hidden: true, ..self }
    }
}

/// A request as the server sees it.
#[derive(Clone, Debug)]
pub struct MockRequest {
    pub path: String,
    pub bytes: u64,
    /// Its cost to a request quota. A request with no cost gets a 304.
    pub cost: f64,
    pub region: bool,
}

#[derive(Clone, Debug)]
pub struct Server {
    pub quotas: Vec<Quota>,
    pub dialect: Dialect,
    pub retry_after: TimeFormat,
    /// The status of a throttled response.
    pub throttle_status: u16,
    pub latency: Range<f64>,
    /// How much longer the requests of the first second may take to arrive.
    pub handshake: f64,
    /// How far its clock is ahead.
    pub skew: f64,
    pub max_in_flight: usize,
    /// When it is unavailable, in seconds from the start.
    pub outage: Range<f64>,
    /// The probability that a request is throttled regardless of the quotas.
    pub random_throttle_probability: f64,
    /// External usage in requests per second, which is never throttled.
    pub external_rate: f64,
}

impl Server {
    pub fn new(quotas: impl Into<Vec<Quota>>, dialect: Dialect) -> Self {
        Self {
            quotas: quotas.into(),
            dialect,
            retry_after: TimeFormat::Seconds,
            throttle_status: 429,
            latency: 0.02..0.08,
            handshake: 0.0,
            skew: 0.0,
            max_in_flight: usize::MAX,
            outage: 0.0..0.0,
            random_throttle_probability: 0.0,
            external_rate: 0.0,
        }
    }

    /// Creates a server that sends no rate-limit headers, even when it throttles.
    pub fn without_headers(quotas: impl Into<Vec<Quota>>) -> Self {
        Self { retry_after: TimeFormat::Absent, ..Self::new(quotas, Dialect::default()) }
    }

    pub fn start(&self, start: f64) -> RunningServer {
        let mut server = self.clone();
        // This also aligns the fixed windows, identically for the ideal client.
        let is_running = |quota: &&mut Quota| {
            quota.initial_usage > 0.0
                || matches!(
                    quota.limiter.algorithm,
                    Algorithm::Fixed | Algorithm::Counter | Algorithm::CounterNextUnit
                )
        };
        for quota in server.quotas.iter_mut().filter(is_running) {
            quota.limiter.charge(
                start + self.skew - quota.phase,
                (quota.initial_usage * quota.limiter.limit).floor(),
            );
        }
        RunningServer {
            server,
            start,
            external_count: 0.0,
            locked_until: start,
            adjuster: ResponseAdjuster::default(),
        }
    }
}

pub struct RunningServer {
    server: Server,
    start: f64,
    external_count: f64,
    locked_until: f64,
    adjuster: ResponseAdjuster,
}

/// The status of a throttled response, and when the request would succeed.
pub type Throttle = (u16, f64);

impl RunningServer {
    /// Counts a request, unless it is throttled.
    pub fn admit(
        &mut self,
        now: f64,
        request: &MockRequest,
        in_flight: usize,
    ) -> Result<(), Throttle> {
        let Server { skew, throttle_status, external_rate, .. } = self.server;
        while self.external_count + 1.0 <= (now - self.start) * external_rate {
            self.external_count += 1.0;
            let at = self.start + self.external_count / external_rate;
            self.server.quotas[0].limiter.charge(at + skew, 1.0);
        }
        if self.server.outage.contains(&(now - self.start)) {
            return Err((503, self.start + self.server.outage.end));
        }
        if now < self.locked_until {
            return Err((throttle_status, self.locked_until));
        }
        if in_flight >= self.server.max_in_flight {
            return Err((throttle_status, now + 0.002));
        }
        let retry_times = self.select_quotas(now, request).filter_map(|(quota, cost)| {
            let is_exhausted = quota.limiter.get_remaining(now + skew) < cost;
            is_exhausted.then(|| quota.limiter.predict_available_at(now + skew, cost) - skew)
        });
        if let Some(until) = retry_times.reduce(f64::max) {
            return Err((throttle_status, until));
        }
        self.select_quotas(now, request)
            .for_each(|(quota, cost)| quota.limiter.charge(now + skew, cost));
        Ok(())
    }

    pub fn respond(
        &mut self,
        now: f64,
        request: &MockRequest,
        in_flight: usize,
        rng: &mut StdRng,
    ) -> RateLimitInfo {
        let Server { skew, dialect, retry_after, random_throttle_probability, .. } = self.server;
        let clock = now + skew;
        let mut info = RateLimitInfo {
            status: if request.cost == 0.0 { 304 } else { 200 },
            date: Some(Duration::from_secs(clock as u64)),
            ..RateLimitInfo::default()
        };
        if rng.random_bool(random_throttle_probability) {
            return RateLimitInfo {
                status: self.server.throttle_status,
                throttle: ThrottleStatus::Retryable,
                ..info
            };
        }
        if let Err((status, until)) = self.admit(now, request, in_flight) {
            self.apply_penalties(now, request);
            let until = until.max(self.locked_until);
            (info.status, info.throttle) = (status, ThrottleStatus::Retryable);
            info.retry_after = retry_after.format_time(clock, until + skew, false);
        }
        if info.status == 503 || !dialect.count {
            return info;
        }
        for (quota, _) in self.select_quotas(now, request).filter(|(quota, _)| !quota.is_hidden) {
            let reset = quota.limiter.get_reset_time(clock)
                + f64::from(rng.random_bool(dialect.reset_jitter));
            info.quotas.push(rate_headers::Quota {
                name: dialect.name.then(|| quota.name.into()),
                unit: quota.unit,
                limit: dialect.limit.then_some(quota.limiter.limit as u64),
                remaining: Some(quota.limiter.get_remaining(clock) as u64),
                reset: dialect.reset.format_time(clock, reset, dialect.rounds_down),
                window: dialect.window.then(|| Duration::from_secs_f64(quota.limiter.window)),
                ..Default::default()
            });
        }
        if !dialect.all {
            info.quotas.sort_by_key(|quota| quota.remaining);
            info.quotas.truncate(1);
        }
        self.adjuster.adjust_response(dialect, &mut info, clock);
        info
    }

    fn apply_penalties(&mut self, now: f64, request: &MockRequest) {
        let (server_time, mut locked_until) = (now + self.server.skew, self.locked_until);
        for (quota, cost) in self.select_quotas(now, request) {
            match quota.penalty {
                Penalty::Counted => quota.limiter.charge(server_time, cost),
                Penalty::Lockout(duration) if now >= locked_until => locked_until = now + duration,
                Penalty::Lockout(_) | Penalty::None => {}
            }
        }
        self.locked_until = locked_until;
    }

    /// Returns the quotas that count a request, with its cost to each.
    fn select_quotas(
        &mut self,
        now: f64,
        request: &MockRequest,
    ) -> impl Iterator<Item = (&mut Quota, f64)> {
        let elapsed = now - self.start;
        let counts = move |quota: &&mut Quota| {
            request.path.starts_with(quota.prefix)
                && quota.during.contains(&elapsed)
                && quota.region.is_none_or(|region| region == request.region)
        };
        self.server.quotas.iter_mut().filter(counts).map(|quota| {
            let tokens = (request.bytes as f64 / 3.2).floor() + 64.0;
            let cost = if quota.unit == Unit::Tokens { tokens } else { request.cost };
            (quota, cost)
        })
    }
}
